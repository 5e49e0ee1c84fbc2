"""Whole jobs on users' own data, each with `fit`, `predict`, `evaluate`, `save` and `load`."""

from gatework.jobs.forecast.forecaster import Forecaster

__all__ = [
    "Forecaster",
]
