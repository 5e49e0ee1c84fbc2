"""Gradients against lag, measured by backpropagation.

A gradient of ±1 on every unit is set off from one step, the origin. The mean square of what arrives q steps earlier is
an unbiased estimate of the mean squared singular value of the Jacobian between the two steps. Several origins are
used where there are few sequences. Shapes are as in `capture`, and Q counts lags from 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gatework.report.capture import Run

_SAMPLES = 8  # origins in all, at the least


class Flow(NamedTuple):
    """Root mean squares for one state in one direction, each [Q, units]. They are 1 at lag 0."""

    measured: Tensor
    forget_product: Tensor | None


class _Mean:
    """At each lag, the mean over the origins that have a step so far away."""

    def __init__(self, lengths: Tensor) -> None:
        self._lengths, self._lags = lengths[:, None], torch.arange(int(lengths.max()), device=lengths.device)
        self._total = self._count = torch.zeros((), device=lengths.device)

    def gathered(self, values: Tensor, origins: Tensor, *, later: bool) -> tuple[Tensor, Tensor]:
        """From [B, T, width] to [B, Q, width], with the mask of the lags that lie inside each sequence."""
        steps = origins[:, None] + (self._lags if later else -self._lags)
        inside = (steps >= 0) & (steps < self._lengths)
        return values.take_along_dim((steps * inside)[..., None], 1), inside[..., None]

    def add(self, values: Tensor, inside: Tensor) -> None:
        self._total, self._count = self._total + torch.where(inside, values, 0).sum(0), self._count + inside.sum(0)

    def result(self) -> Tensor:
        return self._total / self._count


def across_rows(run: Run, values: Tensor) -> Tensor:
    """The mean of [B, T, R, width] over the rows that are real."""
    return values.sum(2) / run.valid.sum(2, keepdim=True).clamp(min=1)


def state_flow(run: Run, state: str, direction: int, generator: torch.Generator) -> Flow:
    reverse, lengths = run.reverse[direction], run.lengths
    measured, product = _Mean(lengths), _Mean(lengths)
    factor = None
    if state in run.factors:
        factor = across_rows(run, run.laid_out(run.factors[state].chunk(len(run.reverse), -1)[direction])).double()
    for origins in _origins(lengths, 0.0 if reverse else 1.0, 0.5):
        value = run.values[state]
        (gradient,) = torch.autograd.grad(value, run.probes[state], run.seed(value, origins, generator), True)
        squares = across_rows(run, run.laid_out(gradient[direction]).double().square())
        measured.add(*measured.gathered(squares, origins, later=reverse))
        if factor is not None:
            factors, inside = product.gathered(factor, origins, later=reverse)
            passed = torch.cat([torch.ones_like(factors[:, :1]), factors[:, :-1]], 1)
            product.add(passed.square().cumprod(1), inside)
    return Flow(measured.result().sqrt(), None if factor is None else product.result().sqrt())


def sensitivity(layers: Sequence[Sequence[Run]], generator: torch.Generator) -> Tensor:
    """[Q]: the mean size of the gradient of the top layer's output by the first layer's input, as a share of its peak.

    The top layer is the last that depends on the first and has the same steps. Where the model reads both ways, a lag
    stands for the two steps at that distance.
    """
    first, lengths = layers[0], layers[0][0].lengths
    inputs = [run.x for run in first]
    for depth in reversed(range(len(layers))):
        top = layers[depth]
        if not torch.equal(top[0].lengths, lengths):
            continue
        sides = {reverse for layer in layers[: depth + 1] for run in layer for reverse in run.reverse}
        span = (1.0, 0.0) if len(sides) == 2 else (0.0 if True in sides else 1.0, 0.5)
        means = {later: _Mean(lengths) for later in sides}
        for origins in _origins(lengths, *span):
            seeds = [run.seed(run.y, origins, generator) for run in top]
            found = torch.autograd.grad([run.y for run in top], inputs, seeds, retain_graph=True, allow_unused=True)
            parts = [run.laid_out(part).double() for run, part in zip(first, found, strict=True) if part is not None]
            if not parts:
                break
            sizes = torch.linalg.vector_norm(torch.stack(parts).sum(0), dim=(2, 3))[..., None]
            for later, mean in means.items():
                mean.add(*mean.gathered(sizes, origins, later=later))
        else:
            break
    curve = torch.stack([mean.result()[:, 0] for mean in means.values()]).sum(0)
    curve[0] /= len(means)  # the origin lies on both sides
    return curve / curve.nan_to_num(0, 0).max().clamp(min=torch.finfo(curve.dtype).tiny)


def _origins(lengths: Tensor, start: float, end: float) -> Tensor:
    """[rounds, B]: steps spread evenly from the share `start` of each sequence to the share `end`."""
    rounds = -(-_SAMPLES // int(lengths.count_nonzero()))
    shares = torch.linspace(start, end, max(rounds, 3 if abs(start - end) == 1 else 1), device=lengths.device)
    return (shares[:, None] * (lengths - 1).clamp(min=0)).round().long()
