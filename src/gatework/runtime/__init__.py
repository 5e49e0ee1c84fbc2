"""Trained models without PyTorch: their description, their file, and running them. Start from `gw.load`."""

from gatework.runtime.network import Network
from gatework.runtime.stream import Stream

__all__ = ["Network", "Stream"]
