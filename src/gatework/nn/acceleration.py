"""Converting an existing model."""

import warnings
from typing import Any, TypeVar

import torch

from gatework.nn.stock import GRU, LSTM, RNN

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}


def accelerate(model: Model) -> Model:
    """Turn each `torch.nn.LSTM`, `GRU` and `RNN` in `model` into gatework's, in place, and return `model`.

    Each layer stays the same object, with the same parameters and hooks, so optimisers and checkpoints carry on.
    A subclass may compute something else, so it is left as it is, with a warning.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}. Pass the module inside it")
    layer: Any
    for name, layer in model.named_modules():
        if type(layer) in _REPLACEMENTS:
            layer.__class__ = _REPLACEMENTS[type(layer)]
            layer._set_up()
        elif isinstance(layer, tuple(_REPLACEMENTS)):
            warnings.warn(
                f"{name or 'the model'} is a {type(layer).__name__}, a subclass of one of torch's layers, and is "
                "left as it is. Derive it from gatework's layer instead, or accelerate before adding a parametrization",
                stacklevel=2,
            )
    return model
