"""Checks for your own cells."""

from gatework.testing.check import check_cell

__all__ = ["check_cell"]
