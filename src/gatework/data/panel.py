"""Regularly spaced series, and the times of their steps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gatework.data.columns import Floats, Integers
from gatework.data.frequency import Calendar, Frequency
from gatework.data.layout import Layout
from gatework.data.times import FRACTION, Times, iso_text


@dataclass(frozen=True)
class Series:
    key: tuple[Any, ...]  # its ids
    start: int  # the tick of step 0
    target: Floats  # [steps], NaN where missing; the first and the last are known
    past: Floats  # [steps, past columns]
    future: Floats  # [steps + steps known ahead, future columns]


@dataclass(frozen=True)
class Panel:
    series: list[Series]
    layout: Layout  # as it was resolved
    notes: list[str]
    time_name: str
    keys: pd.DataFrame = field(repr=False)  # one row a series, in the id columns' own dtypes
    calendar: Calendar = field(repr=False)
    source: Times = field(repr=False)

    @property
    def frequency(self) -> Frequency:
        return self.calendar.frequency

    @property
    def lengths(self) -> Integers:
        return np.array([len(series.target) for series in self.series])

    def name(self, series: Series) -> str:
        pairs = zip(self.layout.ids, series.key, strict=True)
        return ", ".join(f"{column}={value}" for column, value in pairs) or str(self.layout.target)

    def identity(self, series: Series) -> str:
        """What a saved model knows a series by, however a later table spells its columns or types its ids."""
        return json.dumps([str(int(i) if isinstance(i, float) and i.is_integer() else i) for i in series.key])

    def times(self, series: Series, steps: ArrayLike) -> "pd.Index[Any]":
        """The times of any steps, before the start and after the end too, as a local clock shows them."""
        times = self._times(series.start + np.asarray(steps, np.int64) * self.frequency.step)
        return times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times

    def rows(self, steps: Sequence[ArrayLike], *, iso: bool = False) -> pd.DataFrame:
        """The ids and times of some steps of each series, in the source's own dtypes or with ISO 8601 times."""
        pairs = zip(self.series, steps, strict=True)
        ticks = [series.start + np.asarray(some, np.int64) * self.frequency.step for series, some in pairs]
        rows = self.keys.iloc[np.repeat(np.arange(len(ticks)), list(map(len, ticks)))].reset_index(drop=True)
        rows[self.time_name] = self.labels(np.concatenate(ticks), iso=iso)
        return rows

    def labels(self, ticks: Integers, *, iso: bool = True) -> "pd.Index[Any]":
        times, dtype = self._times(ticks), self.source.dtype
        if isinstance(times, pd.DatetimeIndex):
            if iso or dtype is None:
                has_clock = self.frequency.unit == "microsecond" or self.calendar.time_of_day != 0
                return iso_text(times, days_only=not has_clock and times.tz is None)
            if isinstance(dtype, pd.PeriodDtype):
                return pd.PeriodIndex(times, dtype=dtype)
            if self.source.encode is not None:
                times = pd.Index(self.source.encode(times))
        if iso or dtype is None:
            return times
        if dtype.kind in "iu":
            times = pd.Index(np.asarray(times).round().astype(np.int64))
            limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            if len(times) and not limits.min <= times.min() <= times.max() <= limits.max:
                return times  # the steps ahead have outgrown a narrow integer
        times = times.astype(dtype)
        return times

    def _times(self, ticks: Integers) -> "pd.Index[Any]":
        if not self.frequency.dated:
            return pd.Index(ticks / FRACTION if self.frequency.unit == "fraction" else ticks)
        times, zone = pd.DatetimeIndex(self.calendar.microseconds(ticks).view("M8[us]")), self.source.stamps.zone
        if zone is None:
            return times
        if self.frequency.unit == "microsecond":
            return times.tz_localize("UTC").tz_convert(zone)
        return times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
