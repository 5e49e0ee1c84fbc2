"""Faults that show in a layer's values and gradients, in plain words and each with its remedy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gatework.data.columns import count
from gatework.report.measures import Array, Layer

_FEWEST_STEPS = 8  # over fewer, "always" and "never" say nothing
_MANY_UNITS = 0.2  # every trained layer has a few odd ones
_STUCK = 0.01  # so near to 0 or 1, a gate's slope is a 25th of its steepest
_MEMORY_GATES = ("input", "forget", "update")
_DRIFTING_UNITS, _DRIFT_SIZE, _DRIFT_GROWTH = 0.05, 5.0, 1.5  # tanh(5) is 0.9999; a straight line grows by 2.3
_VANISHED, _VANISHED_WITHIN = 1e-3, 30
_EXPLODED = 100.0
_SHORTEST_WINDOW, _WINDOW_OVER_REACH = 50, 10


@dataclass(frozen=True)
class Finding:
    """One thing that looks wrong in a model, and what to do about it.

    kind     overflow, exploding gradient, vanishing gradient, drift, dead gate, saturated, constant or long window
    layer    the layer's name, or None for the model as a whole
    message  what was seen
    remedy   what to do about it
    value    the gate or state in which it shows, if there is one
    units    the units in which it shows
    """

    kind: str
    layer: str | None
    message: str
    remedy: str
    value: str | None = None
    units: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}{f' in {self.layer}' if self.layer else ''}. {self.message}\n  {self.remedy}"


def examine(layers: Sequence[Layer], sensitivity: Array, window: int, *, input_varies: bool) -> list[Finding]:
    """The gravest first. On an input that never varies, a constant output is no fault."""
    if broken := [finding for layer in layers for finding in _overflow(layer)]:
        return broken[:1]  # which spoils every layer after it, and every other measure
    found = [finding for check in (_exploding, _vanishing) for layer in layers for finding in check(layer)]
    for check in (_drift, _stuck_gates, _saturated_values, *[_constants] * input_varies):
        found += [each for layer in layers if layer.lengths.max() >= _FEWEST_STEPS for each in check(layer)]
    return [*found, *_long_window(sensitivity, window)]


def overflows(found: Sequence[Finding]) -> bool:
    return any(finding.kind == "overflow" for finding in found)


def all_clear(layers: Sequence[Layer]) -> str:
    """What to say where there is no finding."""
    if layers[0].lengths.max() < _FEWEST_STEPS:
        return f"The input is too short to judge: most faults show only in a sequence of {_FEWEST_STEPS} steps or more."
    return "No fault was found: no stuck gates, drift or constant cells, and no vanishing or exploding gradient."


def reach(sensitivity: Array, share: float) -> int:
    if not np.isfinite(sensitivity).all():
        return len(sensitivity) - 1
    totals = sensitivity.cumsum()
    return int(totals.searchsorted(share * totals[-1]))


def duration(steps: float) -> str:
    if not math.isfinite(steps):
        return "unknown" if math.isnan(steps) else "too long to measure"
    return f"{steps:,.{1 if steps < 9.95 else 0}f} steps"


def _overflow(layer: Layer) -> Iterator[Finding]:
    for name in layer.gradients:
        if (broken := np.count_nonzero(~np.isfinite(layer._real(name)), 0) > 0).any():
            yield Finding(
                "overflow",
                layer.name,
                f"The state {name} becomes NaN or infinite in {_share(broken)}.",
                "Look for NaN among the weights, and scale the input as in training. If the state itself runs away, "
                "use a cell that bounds it, such as an LSTM, a GRU or the stable MDLSTM.",
                name,
                _which(broken),
            )


def _exploding(layer: Layer) -> Iterator[Finding]:
    sizes = np.nan_to_num(list(layer.gradients.values()), nan=np.inf, posinf=np.inf).max(0)
    if sizes.max() > _EXPLODED:
        peak = f"{sizes.max():.1e} times" if np.isfinite(sizes.max()) else "more than a float holds"
        yield Finding(
            "exploding gradient",
            layer.name,
            f"The gradient has grown {_EXPLODED:.0f} times by lag {(sizes > _EXPLODED).argmax():,}, and reaches {peak}."
            " A tiny change early on alters everything after it, and one batch can undo the training.",
            "Clip the gradient's norm, and lower the learning rate. Start from small or orthogonal recurrent weights.",
        )


def _vanishing(layer: Layer) -> Iterator[Finding]:
    sizes = np.max(list(layer.gradients.values()), 0)
    gone = 1 + int(np.flatnonzero(~(sizes < _VANISHED))[-1])
    if gone <= min(_VANISHED_WITHIN, len(sizes) // 2) and len(sizes) >= _FEWEST_STEPS:
        yield Finding(
            "vanishing gradient",
            layer.name,
            f"From lag {gone} on, less than a thousandth of the gradient is left in any state, so the layer can hardly "
            "learn from anything further back.",
            "If the task needs longer lags, start the forget gates open: forget_bias=1 or more, or chrono= the longest "
            "lag that matters. In a cell of your own, set that gate's bias_init."
            if layer.forget_products
            else "If the task needs longer lags, use a cell with a forget gate, such as an LSTM or a GRU.",
        )


def _drift(layer: Layer) -> Iterator[Finding]:
    name, progress = layer.memory_state, _progress(layer)
    sizes = np.abs(layer.values[name])
    early, late = sizes[(progress >= 0.25) & (progress < 0.5)].mean(0), sizes[progress >= 0.75].mean(0)
    drifting = (late > _DRIFT_SIZE) & (late > _DRIFT_GROWTH * early)
    if drifting.mean() >= _DRIFTING_UNITS:
        yield Finding(
            "drift",
            layer.name,
            f"The state {name} keeps growing in {_share(drifting)}, up to {sizes[..., drifting].max():.3g}. Such a "
            "unit soon gives the same output whatever it reads, and behaves differently on longer inputs.",
            "Give the cell a forget gate or lower its bias; coupled=True bounds an LSTM's state. Or mark where each "
            "episode starts, with resets=.",
            name,
            _which(drifting),
        )


def _stuck_gates(layer: Layer) -> Iterator[Finding]:
    for name in filter(layer._is_gate, layer.values):
        values = layer._real(name)
        # A long memory needs gates near their ends. They are stuck only if little would pass in the whole sequence.
        margin = min(_STUCK, 0.5 / layer.lengths.max()) if name.endswith(_MEMORY_GATES) else _STUCK
        if (shut := values.max(0) < margin).mean() >= _MANY_UNITS:
            yield Finding(
                "dead gate",
                layer.name,
                f"The {name} gate never opens in {_share(shut)}: it stays below {margin:.2g}. Nothing passes it, and "
                "almost no gradient reaches the weights that could open it.",
                "Start its bias nearer 0, standardise the input and lower the learning rate. If the model does well as "
                "it is, try fewer units.",
                name,
                _which(shut),
            )
        if (open_ := values.min(0) > 1 - margin).mean() >= _MANY_UNITS:
            yield Finding(
                "saturated",
                layer.name,
                f"The {name} gate never closes in {_share(open_)}: it stays within {margin:.2g} of 1. It selects "
                "nothing, and its slope there is too flat to learn from.",
                "Start its bias nearer 0, and standardise the input. Weight decay or layer norm keeps it in range.",
                name,
                _which(open_),
            )


def _saturated_values(layer: Layer) -> Iterator[Finding]:
    """Values that swing from one end of their range to the other, as they do when the input is not scaled."""
    pinned = {}
    for name in layer.values:
        values, operation = layer._real(name), layer._operations[name]
        if operation == "tanh" or (operation == "sigmoid" and name in layer.gradients):
            at_ends = np.abs(values if operation == "tanh" else 2 * values - 1) > 1 - _STUCK
            pinned[name] = at_ends.mean(0) > 0.9
    for name, units in pinned.items():
        if units.mean() >= _MANY_UNITS:
            yield Finding(
                "saturated",
                layer.name,
                f"The value of {name} is at an end of its range on nine steps in ten, in {_share(units)}. There it is "
                "flat, and passes almost no gradient.",
                "Check that the input is scaled as it was in training, and standardise it if it never was. Weight "
                "decay or layer_norm=True keeps values in range.",
                name,
                _which(units),
            )


def _constants(layer: Layer) -> Iterator[Finding]:
    name = next(iter(layer.gradients))
    settled = layer.values[name][_progress(layer) >= 0.25].astype(np.float64)
    constant = settled.std(0) <= 0.01 * np.abs(settled.mean(0)) + 1e-5
    if constant.mean() >= _MANY_UNITS:
        yield Finding(
            "constant",
            layer.name,
            f"The output {name} settles on one value and stays there in {_share(constant)}. On this input they serve "
            "only as biases.",
            "Use fewer units. Or start the output gates with a negative bias, so that cells come into use one by one.",
            name,
            _which(constant),
        )


def _long_window(sensitivity: Array, window: int) -> Iterator[Finding]:
    lag = reach(sensitivity, 0.9)
    needed = _WINDOW_OVER_REACH * (lag + 1)
    if window >= max(_SHORTEST_WINDOW, needed) and len(sensitivity) >= needed and sensitivity.any():
        yield Finding(
            "long window",
            None,
            f"The model is given {window:,} steps at a time, but 90% of its sensitivity lies within a lag of {lag:,}, "
            f"and 99% within {reach(sensitivity, 0.99):,}.",
            "If that is all that the task needs, shorter windows will give the same result for less work. If not, "
            "lengthen the memory with forget_bias= or chrono=.",
        )


def _progress(layer: Layer) -> Array:
    """[sequences, steps]: how far the layer has got, from 0 to 1. -1 in the padding and in very short sequences."""
    steps, lengths = np.arange(next(iter(layer.values.values())).shape[1]), layer.lengths[:, None]
    done = (lengths - 1 - steps if layer.reverse else steps) / np.maximum(lengths, 1)
    return np.where((steps < lengths) & (lengths >= _FEWEST_STEPS), done, -1)


def _share(marked: Array) -> str:
    return f"{marked.sum():,} of {count(len(marked), 'unit')}"


def _which(marked: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(marked).tolist())
