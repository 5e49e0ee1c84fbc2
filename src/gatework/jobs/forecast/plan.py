"""How the rows are split by time, and how long and on which windows a network trains."""

import math
from dataclasses import dataclass

import numpy as np

from gatework.data.columns import Floats, Integers
from gatework.jobs.forecast.recipe import typical_length
from gatework.jobs.forecast.windows import Windows

FEWEST_STEPS = 8
_HORIZONS_FOR_HALF_TRUST = 120
_CAUTION = 0.04  # for one horizon of data; it fades as there is more
_PASSES = (15, 60)  # over the windows: without validation, and at most with it
_AFFORDABLE_CELL_STEPS = 6e6  # batches × windows × their length; about six seconds on two cores


def split(lengths: Integers, horizon: int, calendar: tuple[int, ...]) -> tuple[Integers, Integers]:
    """The step of each series where validation starts, and where the backtest does.

    Short data has no validation rows, and the two are equal: a few points would only pick a checkpoint by chance.
    """
    length = typical_length(lengths)
    enough = max(30 * horizon, 200, *(2 * season for season in calendar[:-1]))
    held = min(max(2 * horizon, min(length // 10, enough)), length // 4)
    backtest = np.maximum(lengths - held, np.minimum(lengths, 2))
    validation = np.maximum(backtest - held, np.minimum(lengths, 2))
    is_worthwhile = 5 * held <= length and (backtest - validation).sum() >= max(4 * horizon, 30)
    return (validation if is_worthwhile else backtest), backtest


@dataclass(frozen=True)
class Plan:
    origins: Integers
    cumulative_odds: Floats
    trust: float  # in the recurrent layer
    caution: float  # the weight in the loss of the blend's departure from its start
    batch_size: int
    safe_steps: int  # what this much data bears without validation
    most_steps: int

    def epoch(self, rng: np.random.Generator) -> Integers:
        """A hundred batches of origins."""
        draws = rng.random((100, self.batch_size)) * self.cumulative_odds[-1]
        return np.asarray(self.origins[np.searchsorted(self.cumulative_odds, draws)])


def plan_training(windows: Windows, ends: Integers) -> Plan:
    """For learning from each series' steps before `ends`."""
    recipe, line, length = windows.recipe, windows.timeline, typical_length(ends)
    # Windows from before the profiles have seen a cycle are unlike those that will be forecast from.
    season = max([season for season in recipe.seasons if 3 * season <= length], default=1)
    origins = windows.origins(min(max(season + min(season // 2, recipe.window), 4), length // 2), ends - 2)
    if not len(origins):
        raise ValueError("too few values of the target are known to train on; fill the gaps, or use coarser steps")
    horizons = len(origins) / recipe.horizon
    trust = horizons**2 / (horizons**2 + _HORIZONS_FOR_HALF_TRUST**2)

    # Errors are scaled window by window, but count in the target's units, so large series are drawn more often.
    series = line.series[origins]
    swings = np.nan_to_num(np.abs(windows.target - line.lagged(windows.target, 1))[origins])
    sizes = np.sqrt(np.bincount(series, swings) / np.maximum(np.bincount(series), 1))[series]
    odds = np.clip(sizes / sizes.mean(), 0.2, 5) if sizes.any() else np.ones(len(origins))
    odds *= np.exp(-2 * trust * (ends[series] - line.steps[origins]) / ends.max())  # as is the recent past

    width = recipe.window + recipe.horizon
    batch_size = 64 if width <= 160 else 32 if width <= 400 else 16
    affordable = int(np.clip(_AFFORDABLE_CELL_STEPS / (batch_size * width), 200, 1200))
    per_pass = len(origins) / batch_size
    safe, most = (min(max(math.ceil(passes * per_pass), 100), affordable) for passes in _PASSES)
    return Plan(origins, np.cumsum(odds), trust, _CAUTION / horizons, batch_size, safe, most)
