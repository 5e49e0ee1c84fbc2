"""Forecasts from past origins, scored against what followed and beside the naive forecasts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from gatework.data.columns import Floats, Integers
from gatework.data.panel import Panel
from gatework.jobs.forecast.network import ForecastNetwork
from gatework.jobs.forecast.recipe import mean_size
from gatework.jobs.forecast.windows import Windows

MOST_DRAWN = 6
_STEPS_AT_ONCE = 2**15
_MOST_POINTS = 2_000_000
# Intervals fitted on training rows are a little narrow on new ones. This is believed until held-out rows say otherwise.
_USUAL_ALLOWANCE, _WORTH_OF_BELIEF = 1.12, 30.0


def run_network(network: ForecastNetwork, windows: Windows, origins: Integers) -> Floats:
    """[3, origins, horizon]: the median and the reaches below and above it, in each window's units."""
    pieces = math.ceil(len(origins) * (windows.recipe.window + windows.recipe.horizon) / _STEPS_AT_ONCE)
    with torch.no_grad():
        outputs = [
            torch.stack(network(windows.cut(some, network.trust.device))).cpu()
            for some in np.array_split(origins, max(1, min(pieces, len(origins))))
        ]
    return torch.cat(outputs, 1).double().numpy()


def with_interval(windows: Windows, origins: Integers, outputs: Floats, widening: float) -> Floats:
    """[3, origins, horizon]: the forecast, lower and upper bound in the target's units."""
    median, below, above = outputs
    bounds = windows.restore(origins, np.stack([median, median - widening * below, median + widening * above]))
    if not np.isfinite(bounds).all():
        raise ValueError(
            "the model gives NaN or infinite forecasts on this data; check the cell for a state that overflows"
        )
    return bounds


def rolling_origins(windows: Windows, starts: Integers, ends: Integers, most: int | None = None) -> Integers:
    """Origins for forecasting each series' steps from `starts` up to `ends`, in whole horizons if they fit."""
    horizon = windows.recipe.horizon
    origins = windows.origins(starts - 1, np.minimum(np.maximum(ends - 1 - horizon, starts - 1), ends - 2))
    answered = windows.timeline.mean(windows.target, horizon, horizon)
    if np.isnan(answered[origins]).all():  # a gap covers those origins
        origins = windows.origins(starts - 1, ends - 2)
    origins = origins[~np.isnan(answered[origins])]
    most = most or max(_MOST_POINTS // (windows.recipe.window + horizon), len(starts))
    if len(origins) <= most:
        return origins
    # At random, since a fixed stride could meet every cycle at the same phase.
    return np.sort(np.random.default_rng(0).choice(origins, most, replace=False))


class Sample(NamedTuple):
    """Some of one series' backtest forecasts, which do not overlap."""

    times: "pd.Index[Any]"  # [origins * horizon]
    bounds: Floats  # [3, origins, horizon]


@dataclass(frozen=True)
class Backtest:
    windows: Windows
    origins: Integers
    ends: Integers  # each series is scored before this step
    outputs: Floats

    @classmethod
    def run(cls, network: ForecastNetwork, windows: Windows, origins: Integers, ends: Integers) -> "Backtest":
        return cls(windows, origins, ends, run_network(network, windows, origins))

    @property
    def actual(self) -> Floats:
        windows, origins = self.windows, self.origins
        return np.where(windows.before(origins, self.ends), windows.target[windows.ahead(origins)], np.nan)

    def error(self) -> float:
        return mean_size(self.actual - with_interval(self.windows, self.origins, self.outputs, 1.0)[0])

    def scores(self, widening: float) -> dict[str, float]:
        actual = self.actual
        forecast, lower, upper = with_interval(self.windows, self.origins, self.outputs, widening)
        known, slack = ~np.isnan(actual), 1e-12 * np.abs(actual)
        scores = {
            "mae": mean_size(actual - forecast),
            "rmse": math.sqrt(mean_size((actual - forecast) ** 2)),
            "coverage": mean_size(((lower - slack <= actual) & (actual <= upper + slack))[known].astype(float)),
            "baseline_mae": mean_size(actual - self.windows.target[self.origins, None]),
        }
        if season := self.windows.recipe.naive_season:
            scores["seasonal_baseline_mae"] = mean_size(actual - self._seasonal_naive(season))
        return scores | {"origins": len(self.origins), "points": int(known.sum())}

    def sample(self, panel: Panel, widening: float) -> dict[str, Sample]:
        """For the plot, by each series' identity."""
        line, horizon, samples = self.windows.timeline, self.windows.recipe.horizon, {}
        bounds = with_interval(self.windows, self.origins, self.outputs, widening)
        bounds[:, ~self.windows.before(self.origins, self.ends)] = np.nan
        for index, series in enumerate(panel.series[:MOST_DRAWN]):
            chosen: list[int] = []
            for place in np.flatnonzero(line.series[self.origins] == index)[::-1]:
                if not chosen or self.origins[place] + horizon <= self.origins[chosen[0]]:
                    chosen.insert(0, int(place))
            steps = line.steps[self.windows.ahead(self.origins[chosen])]
            samples[panel.identity(series)] = Sample(panel.times(series, steps.ravel()), bounds[:, chosen])
        return samples

    def _seasonal_naive(self, season: int) -> Floats:
        """The same step of the last cycle; if that is missing, of an earlier one, or else the last value."""
        windows, at = self.windows, self.origins[:, None]
        back = season - 1 - np.arange(windows.recipe.horizon) % season
        forecast = np.full((len(at), len(back)), np.nan)
        for lag in (*(back + cycle * season for cycle in range(4)), np.zeros_like(back)):
            earlier = np.where(lag <= windows.timeline.steps[at], windows.target[np.maximum(at - lag, 0)], np.nan)
            forecast = np.where(np.isnan(forecast), earlier, forecast)
        return forecast


def needed_widening(test: Backtest | None, level: float) -> tuple[float, float]:
    """The factor at which the intervals would cover `level` of these points, and how many points' worth say so."""
    if test is None:
        return 1.0, 0.0
    windows, (median, below, above) = test.windows, test.outputs
    error = windows.answers(test.origins, test.ends, torch.device("cpu")).numpy() - median
    if not (usable := ~np.isnan(error) & (windows.scale[test.origins, None] > 0)).any():
        return 1.0, 0.0
    needed = np.maximum(-error / (below + 1e-9), error / (above + 1e-9))[usable]
    # Errors at neighbouring steps go together, so a horizon's worth of steps counts for only a few.
    evidence = len(np.unique(windows.ahead(test.origins)[usable])) / math.sqrt(windows.recipe.horizon)
    return float(np.clip(np.quantile(needed, level), 0.1, 10.0)), evidence


def allowance(held_out: Backtest | None, level: float, in_training: float) -> float:
    """How much wider intervals must be on new rows than on training rows (split conformal prediction)."""
    needed, evidence = needed_widening(held_out, level)
    belief = evidence / (evidence + _WORTH_OF_BELIEF)
    return _USUAL_ALLOWANCE * math.pow(needed / in_training / _USUAL_ALLOWANCE, belief)


def describe(scores: dict[str, float], season: int | None, level: float) -> str:
    """The scores as a small table, and a plain verdict."""
    if not scores:
        return "There is no backtest, because too few of the newest values are known."
    baselines = {"last value": scores["baseline_mae"]}
    if season:
        baselines[f"seasonal naive ({season})"] = scores["seasonal_baseline_mae"]
    lines = [f"Mean absolute error over {scores['points']:,} held-out forecasts from {scores['origins']:,} origins:"]
    lines += [f"  {name:<26}{error:.5g}" for name, error in {"model": scores["mae"], **baselines}.items()]
    if not season:
        lines.append(f"  {'seasonal naive':<26}none: no cycle shows in the training rows")
    lines.append(f"The {100 * level:g}% interval covered {scores['coverage']:.0%} of them.")
    rival = min(baselines, key=baselines.__getitem__)
    if scores["mae"] < baselines[rival]:
        lines.append(f"The model's error is {1 - scores['mae'] / baselines[rival]:.1%} below that of {rival}.")
    elif math.isclose(scores["mae"], baselines[rival], abs_tol=1e-12):
        lines.append(f"The model is no better than {rival} on this data.")
    else:
        lines.append(f"The model loses to {rival} on this data: that simple forecast had the smaller error.")
    return "\n".join(lines)
