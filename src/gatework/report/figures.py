"""An analysis as Matplotlib figures. They belong to no window: show them in a notebook, or call `savefig`."""

from typing import TYPE_CHECKING

import numpy as np

from gatework.report.analysis import Analysis
from gatework.report.measures import Layer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SMALLEST, LARGEST = 1e-12, 1e12  # a chart of gradients shows no more than this


def plot_values(analysis: Analysis, name: str, *, layer: int = 0, sequence: int = 0) -> "Figure":
    """A heat map of one gate or state: units over time. `layer` counts through `analysis.layers`."""
    chosen = _layer(analysis, layer)
    if name not in chosen.values:
        raise ValueError(f"{chosen.name} has no value {name!r}. It has {', '.join(chosen.values)}")
    if not (0 <= sequence < len(chosen.lengths) and chosen.lengths[sequence]):
        raise ValueError(f"sequence must be one that has steps, from 0 to {len(chosen.lengths) - 1}, not {sequence!r}")
    values = chosen.values[name][sequence, : chosen.lengths[sequence]].T
    low, high = colour_range(chosen, name)
    figure, axes = _figure(f"{name} in {chosen.name}", "step", "unit")
    colours = "RdBu_r" if low < 0 else "viridis"
    figure.colorbar(axes.imshow(values, colours, aspect="auto", interpolation="nearest", vmin=low, vmax=high))
    return figure


def plot_gradients(analysis: Analysis, *, layer: int = 0) -> "Figure":
    """The gradient against lag for each state of one layer, beside its forget gates' product and the input's."""
    chosen = _layer(analysis, layer)
    figure, axes = _figure(f"Gradient flow in {chosen.name}", "lag, in steps", "size of the gradient")
    for state, sizes in chosen.gradients.items():
        (line,) = axes.plot(sizes, label=f"{state}, measured")
        if state in chosen.forget_products:
            axes.plot(chosen.forget_products[state], "--", color=line.get_color(), label=f"{state}, forget gates alone")
    axes.plot(analysis.sensitivity, color="0.45", label="the model's input")
    axes.set_yscale("log", nonpositive="mask")
    low, high = axes.get_ylim()
    peak = np.nanmax([1, *np.concatenate(list(chosen.gradients.values()))])
    axes.set_ylim(max(low, SMALLEST), min(high, LARGEST, 10 * peak))
    axes.legend(frameon=False)
    return figure


def plot_memory(analysis: Analysis) -> "Figure":
    """Each unit's memory time, longest first, for every layer. Those that outlast the input are drawn at its length."""
    figure, axes = _figure("Memory times", "units, by rank", "steps")
    for layer in analysis.layers:
        axes.plot(np.sort(np.minimum(layer.memory_times, layer.lengths.max()))[::-1], ".-", label=layer.name)
    axes.set_yscale("symlog", linthresh=1)
    axes.set_ylim(0)
    axes.legend(frameon=False)
    return figure


def colour_range(layer: Layer, name: str) -> tuple[float, float]:
    """0 to 1 for a gate. Otherwise most of the values, so that a spike or a few drifting units do not hide the rest."""
    if layer._is_gate(name):
        return 0.0, 1.0
    values = np.nan_to_num(layer._real(name), posinf=0, neginf=0)
    usual, large, largest = np.quantile(np.abs(values), [0.75, 0.99, 1])
    high = float(min(5 * usual, large) or large or largest or 1)
    return -high if (values < 0).any() else 0.0, high


def _layer(analysis: Analysis, index: int) -> Layer:
    if not isinstance(index, int) or not -len(analysis.layers) <= index < len(analysis.layers):
        raise ValueError(f"layer must be a number from 0 to {len(analysis.layers) - 1}, not {index!r}")
    return analysis.layers[index]


def _figure(title: str, across: str, up: str) -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure  # slow to import, and the pages do without it

    figure = Figure((8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.set_title(title, parse_math=False)
    return figure, axes
