"""Write a recurrent cell as its equations; get fused forward and backward kernels for it."""

from gatework._version import __version__

__all__ = ["__version__"]
