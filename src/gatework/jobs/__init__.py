"""Whole jobs on users' own data, each with `fit`, `predict`, `evaluate`, `save` and `load`."""

__all__: list[str] = []
