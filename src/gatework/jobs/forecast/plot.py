"""The picture of a forecast."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gatework._files import atomic_path
from gatework.data.columns import Floats
from gatework.data.panel import Panel
from gatework.jobs.forecast.backtest import MOST_DRAWN, Sample

# Names come from users' files: a dollar sign in one is not mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_HORIZONS_SHOWN = 12


def check_picture_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{path}: a plot's name must end in .png, .svg or .pdf")


def draw(
    panel: Panel, forecasts: Floats, backtest: Mapping[str, Sample], level: float, path: str | os.PathLike[str]
) -> None:
    """`forecasts` is [3, series, horizon]: the forecast, its lower and its upper bound."""
    check_picture_path(path)
    shown, horizon = panel.series[:MOST_DRAWN], forecasts.shape[2]
    with rc_context(_STYLE):
        figure = Figure(figsize=(11, 2 + 2.2 * len(shown)), dpi=110, layout="constrained")
        for index, (series, axes) in enumerate(
            zip(shown, figure.subplots(len(shown), squeeze=False)[:, 0], strict=True)
        ):
            end = len(series.target)
            steps = np.arange(max(end - max(_HORIZONS_SHOWN * horizon, 100), 0), end)
            times = panel.times(series, steps)
            axes.plot(times, series.target[steps], ".-", color="0.25", linewidth=1, markersize=2, label="history")
            if sample := backtest.get(panel.identity(series)):
                for place in range(sample.bounds.shape[1]):
                    ahead = sample.times[place * horizon : (place + 1) * horizon]
                    if times[0] <= ahead[0] <= times[-1]:
                        _draw_forecast(axes, ahead, sample.bounds[:, place], "tab:orange", "backtest", None)
            ahead = panel.times(series, end + np.arange(horizon))
            _draw_forecast(axes, ahead, forecasts[:, index], "tab:blue", "forecast", f"{100 * level:g}% interval")
            axes.set_title(panel.name(series)[:120], loc="left")
            axes.grid(alpha=0.25)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        entries = dict(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=4, frameon=False)
        if panel.layout.ids:
            figure.suptitle(f"{panel.layout.target}: {len(shown)} of {len(panel.series):,} series")
        with atomic_path(path) as draft:
            figure.savefig(draft, format=Path(path).suffix[1:].lower())


def _draw_forecast(
    axes: Axes, times: "pd.Index[Any]", bounds: Floats, colour: str, label: str, band: str | None
) -> None:
    axes.plot(times, bounds[0], color=colour, linewidth=1.6, marker="." if len(times) < 4 else "", label=label)
    # The edge keeps the interval of a single step visible.
    axes.fill_between(times, bounds[1], bounds[2], color=colour, alpha=0.2, linewidth=4 * (len(times) == 1), label=band)
