"""Rival estimates of a series' season, level and slope at each row, and how well each has been forecasting.

A series' own track record says which estimates suit it, so that even one too short to learn from is served well. All
of it is known at its row: no value depends on a later one.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from gatework.data.columns import Floats
from gatework.jobs.forecast.recipe import Recipe
from gatework.jobs.forecast.seasons import compute_profiles, steady_profile
from gatework.jobs.forecast.timeline import Timeline

LEVEL_DECAYS = (1e-3, 0.5, 0.8, 0.95)
_WORST_RECORD = 3.0


class Smoothers:
    def __init__(self, recipe: Recipe, line: Timeline, values: Floats) -> None:
        self._recipe, self._line, self._values = recipe, line, values
        horizon, self._season = recipe.horizon, min(recipe.seasons, default=1)
        self._gaps = sorted({1, max(horizon // 2, 1)})
        self._decay = 1 - 1 / (8 * max(min(self._season, 4 * recipe.window), horizon, 4))

        self.profiles = compute_profiles(recipe.profiles, line, values)
        self.means = np.stack([line.mean(values, span) for span in recipe.spans], axis=1)
        growth = (values - line.lagged(values, self._season)) / self._season
        memories = (max(horizon / 2, 3), max(4 * horizon, 12), max(30 * horizon, 100))
        self.slopes = np.nan_to_num(np.stack([line.decayed(growth, 1 - 1 / steps) for steps in memories], axis=1))

    def records(self) -> Floats:
        """[rows, choices]: the logarithm of each choice's recent error, less that of its best rival.

        The choices are, for each group of profiles, none and then each of them; the levels and the means; and no slope,
        the running slopes and the newest.
        """
        line, profiles = self._line, self._recipe.profiles
        # Until a cycle has passed, no profile has anything to say.
        values = np.where(line.steps >= self._season * bool(profiles), self._values, np.nan)
        adjusted = values - np.nan_to_num(self.profiles[:, steady_profile(profiles)]) if profiles else values
        contests = []
        for group in dict.fromkeys(profile.group for profile in profiles):
            rivals = [index for index, profile in enumerate(profiles) if profile.group == group]
            contests.append(self._compare(self._season_errors(adjusted if group else values, rivals)))
        contests += [self._compare(self._level_errors(adjusted)), self._compare(self._slope_errors())]
        known = np.maximum(line.steps - self._season, 0)[:, None]
        contests.append(contests[-1][:, 1:2])  # the newest slope stands or falls with the quickest running one
        records = np.hstack(contests)
        records *= known / (known + 4)  # a few errors prove little
        return records

    def _season_errors(self, values: Floats, rivals: list[int]) -> Iterator[Floats]:
        for index in (None, *rivals):
            rest = values if index is None else values - np.nan_to_num(self.profiles[:, index])
            level = self._line.decayed(rest, 0.5)
            yield self._recent(rest - self._line.lagged(level, gap) for gap in self._gaps)

    def _level_errors(self, adjusted: Floats) -> Iterator[Floats]:
        line, drift = self._line, self.slopes[:, -1] / 2
        levels = [(line.decayed(adjusted, decay), decay / (1 - decay)) for decay in LEVEL_DECAYS]
        for level, age in [*levels, *zip(self.means.T, self._recipe.span_ages, strict=True)]:
            yield self._recent(adjusted - line.lagged(level + drift * (age + gap), gap) for gap in self._gaps)

    def _slope_errors(self) -> Iterator[Floats]:
        line, gap = self._line, self._season * math.ceil(self._gaps[-1] / self._season)
        change = np.where(line.steps > self._season + gap, self._values - line.lagged(self._values, gap), np.nan)
        yield self._recent([change])
        for slope in self.slopes.T:
            yield self._recent([change - gap * line.lagged(slope, gap)])

    def _recent(self, errors: Iterable[Floats]) -> Floats:
        logs = [np.log(self._line.decayed(np.abs(error), self._decay) + 1e-100) for error in errors]
        return np.asarray(np.mean(logs, axis=0), np.float32)

    @staticmethod
    def _compare(errors: Iterable[Floats]) -> Floats:
        table = np.stack(list(errors), axis=1)
        table -= table.min(axis=1, keepdims=True)
        return np.nan_to_num(table).clip(0, _WORST_RECORD)
