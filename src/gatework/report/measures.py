"""What is measured on one direction of one recurrent layer."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gatework.report import lags
from gatework.report.capture import Run

Array = NDArray[Any]

_TIMES = np.geomspace(0.01, 1e7, 1000)  # a longer memory time counts as infinite


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One direction of one layer. Steps are in the input's order; lags count back along the layer's own direction.

    name, cell       such as "encoder layer 0, reverse", and "lstm"
    reverse          whether it reads the input backwards
    lengths          the steps in each sequence
    values           each state and recorded value: [sequences, steps, units], zero in the padding
    gradients        for each state, the size of its gradient by itself at each lag: [lags], 1 at lag 0
    forget_products  the same through the forget gates alone, for the states that have them
    memory_times     for each unit of the state `memory_state`, the steps in which its content fades to 1/e; infinite
                     if that is too long to measure
    """

    name: str
    cell: str
    reverse: bool
    lengths: Array
    values: dict[str, Array]
    gradients: dict[str, Array]
    forget_products: dict[str, Array]
    memory_state: str
    memory_times: Array
    _operations: dict[str, str] = field(default_factory=dict)
    _path: str = ""

    def __repr__(self) -> str:
        return f"<Layer {self.name}: {self.cell}, with {', '.join(self.values)}>"

    def _real(self, name: str) -> Array:
        """[steps of all the sequences, units]"""
        values = self.values[name]
        return values[np.arange(values.shape[1]) < self.lengths[:, None]]

    def _is_gate(self, name: str) -> bool:
        if name in self.gradients or name.endswith("candidate") or self._operations[name] in ("tanh", "relu"):
            return False
        return not ((self.values[name] < 0) | (self.values[name] > 1)).any()


def measure(run: Run, direction: int, name: str, generator: torch.Generator) -> Layer:
    def own(tensor: Tensor) -> Tensor:
        return lags.across_rows(run, run.laid_out(tensor.chunk(len(run.reverse), -1)[direction]))

    flows = {state: lags.state_flow(run, state, direction, generator) for state in run.probes}
    memory_state, lengths = next(iter(run.factors or run.probes)), run.lengths.numpy(force=True)
    if run.factors:
        times = _forgetting_times(own(run.factors[memory_state]).numpy(force=True), lengths)
    else:
        times = _fading_times(flows[memory_state].measured).numpy(force=True)
    return Layer(
        name,
        run.cell,
        run.reverse[direction],
        lengths,
        {key: own(value).numpy(force=True) for key, value in run.values.items()},
        {state: _over_units(flow.measured) for state, flow in flows.items()},
        {state: _over_units(flow.forget_product) for state, flow in flows.items() if flow.forget_product is not None},
        memory_state,
        times,
        run.operations,
        run.path,
    )


def _over_units(sizes: Tensor) -> Array:
    return sizes.square().mean(1).sqrt().numpy(force=True)


def _forgetting_times(factors: Array, lengths: Array) -> Array:
    """-1 / log f, for the steady forget gate f that would keep as much, summed over all stretches of the input.

    The mean gate would not do: a unit that holds on through each quotation, and is shut between them, has a low one.
    """
    held, kept = np.zeros(factors[:, 0].shape), np.zeros(factors.shape[2])
    for step in np.minimum(np.abs(factors), 1).swapaxes(0, 1):
        held = step * (held + 1)
        kept += held.sum(0)
    spans = np.arange(1, lengths.max() + 1)
    stretches = np.maximum(lengths[:, None] - spans + 1, 0).sum(0)
    steady = [stretches @ np.exp(-spans / time) for time in _TIMES]
    return np.exp(np.interp(kept, steady, np.log(_TIMES), right=math.inf))


def _fading_times(sizes: Tensor) -> Tensor:
    """Where each unit's gradient, [lags, units], falls below 1/e for good. Between two lags it decays exponentially."""
    logs = sizes.nan_to_num(math.inf).log()
    lag = torch.arange(len(logs), device=logs.device)[:, None]
    last = torch.where(logs >= -1, lag, 0).amax(0, keepdim=True)
    before, after = logs.gather(0, last), logs.gather(0, (last + 1).clamp(max=len(logs) - 1))
    return torch.where(last == len(logs) - 1, math.inf, last + (before + 1) / (before - after))[0]
