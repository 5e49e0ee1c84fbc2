"""Which columns tell the time, reading them, and writing times back in their form."""

import datetime as dt
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from gatework.data import dates
from gatework.data.columns import Column, Floats, Integers, as_text, first, is_missing, listing, quote, words
from gatework.data.dates import DAY, HOUR, NO_TIME, SECOND, Stamps
from gatework.data.layout import Layout
from gatework.data.numbers import to_numbers

MAX_REMARKS = 0.1  # share of rows that may have words, such as "Subtotal", in place of a time
FRACTION = 1_000_000  # ticks in 1.0, where the time is a number with decimals

_PARTS = {
    "year": {"year", "yr", "yyyy", "jahr", "año", "ano", "année", "annee"},
    "quarter": {"quarter", "qtr"},
    "month": {"month", "mnth", "mon", "mo", "monat", "mes", "mois"},
    "week": {"week", "wk"},
    "day": {"day", "dy", "dd", "tag", "día", "dia", "jour"},
    "hour": {"hour", "hr", "hh", "stunde", "hora", "heure"},
    "minute": {"minute"},
    "second": {"second"},
}
_DATE_WORDS = {"date", "datetime", "timestamp", "datum", "fecha", "ds"}
_COUNTER_NAMES = {"time", "t", "ts", "step", "timestep", "period", "epoch", "unix", "index", "seconds", "zeit"}
_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_NUMBER = r"[-+]?[0-9]*[.,]?[0-9]*"
_DATE_DIGITS = r"(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])(?:[0-3][0-9])?"
_SERIAL_ZERO = -25569 * DAY  # spreadsheets count days from 1899-12-30


@dataclass(frozen=True)
class Times:
    """The time of each row."""

    stamps: Stamps  # for numbers, `wall` holds the number itself
    kind: Literal["date", "integer", "fraction"]
    dtype: Any = None  # the column's own, where that is not text
    encode: Callable[[pd.DatetimeIndex], Any] | None = None  # dates to the numbers that the column had for them
    how: str = ""  # for the notes


def find_time(frame: pd.DataFrame, ids: Sequence[Hashable], taken: Sequence[Hashable]) -> list[Hashable]:
    """The columns that hold the time, or none. Those in `taken` have another role."""
    labels: list[Hashable] = [
        label for label in frame.columns[~frame.columns.duplicated(keep=False)] if label not in taken
    ]
    samples = {label: _sample(frame[label]) for label in labels}
    labels = [label for label in labels if len(samples[label])]
    parts: dict[str, Hashable] = {}
    for label in sorted(labels, key=lambda label: len(words(label))):
        if part := _part(label):
            parts.setdefault(part, label)

    dated = [label for label in labels if _holds_dates(frame[label], samples[label])]
    if not dated and "year" in parts:
        inner = [p for p in ("month", "week", "quarter") if p in parts][:1]
        wanted = ["year", *inner] + ["day", "hour", "minute", "second"] * (inner in ([], ["month"]))
        found = [parts[part] for part in wanted[: next((i for i, p in enumerate(wanted) if p not in parts), None)]]
        if len(found) > 1:
            return found + _clock_columns(frame, found, ids, samples, parts) * (found[-1] == parts.get("day"))
    if not dated:
        named = [label for label in labels if words(label) & _DATE_WORDS]
        counters = [label for label in labels if words(label) and words(label) <= _COUNTER_NAMES]
        alone = [label for label in parts.values() if len(words(label)) == 1 or label == parts.get("year")]
        digits = [label for label in labels if samples[label].str.fullmatch(_DATE_DIGITS).all()]
        dated = named or digits or counters or alone
    if len(dated) > 1:  # a column of months beside one of days, or the date of the export, says less
        distinct = {label: frame[label].nunique() for label in dated}
        dated = [label for label in dated if 2 * distinct[label] > max(distinct.values())]
    if len(dated) > 1:
        raise ValueError(f"The time could be in any of the columns {listing(dated)}. Name it with --time.")
    return dated + _clock_columns(frame, dated, ids, samples, parts) if dated else []


def read_times(columns: Sequence[Column], layout: Layout) -> Times:
    """Read one column; a date and its time of day; or a year, a month and so on, known by their names."""
    if len(columns) == 1:
        return _read_column(columns[0], layout)
    parts = {_part(column.name): column for column in columns}
    if "year" in parts and len(parts) == len(columns):
        times = Times(Stamps(_from_parts(parts)), "date")
        clocks = [column for part, column in parts.items() if part in (None, "hour", "minute", "second")]
    else:
        day = max(columns, key=lambda column: _holds_dates(column, _sample(column)))
        times = _read_column(day, layout)
        clocks = [column for column in columns if column is not day]
        if times.kind != "date":
            raise ValueError(
                f"The columns {listing([column.name for column in columns])} do not make a time. Give --time a date "
                "and a time of day, or columns whose names hold year, month, day and hour."
            )
    wall = times.stamps.wall
    for column in clocks:
        clock = _read_clocks(column)
        wall = np.where((wall == NO_TIME) | (clock == NO_TIME), NO_TIME, wall + clock)
    is_datetime = getattr(times.dtype, "kind", None) == "M"
    return Times(replace(times.stamps, wall=wall), "date", times.dtype if is_datetime else None, how=times.how)


def iso_text(times: pd.DatetimeIndex, days_only: bool) -> "pd.Index[str]":
    if days_only:
        return times.strftime("%Y-%m-%d")
    codes, distinct = pd.factorize(times)
    text: pd.Index[str] = pd.Index([time.isoformat() for time in distinct], dtype=str)
    return text.take(codes)


def _part(label: Hashable) -> str | None:
    found = [part for part, names in _PARTS.items() if words(label) & names]
    if "of" in words(label) and set(found) in ({"day", "month"}, {"day", "year"}):
        return "day"
    if "of" in words(label) and len(found) == 2 and found[1] != "day":
        return found[1]  # the hour of the day, the week of the year
    return found[0] if len(found) == 1 else None


def _sample(column: Column) -> Column:
    """Some filled cells from all along a column, as text."""
    text = as_text(column.iloc[:: max(1, len(column) // 40)])
    return text[~is_missing(text)]


def _holds_dates(column: Column, sample: Column) -> bool:
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    return not sample.str.fullmatch(_NUMBER).all() and dates.look_like_dates(sample)


def _clock_columns(
    frame: pd.DataFrame,
    days: list[Hashable],
    ids: Sequence[Hashable],
    samples: dict[Hashable, Column],
    parts: dict[str, Hashable],
) -> list[Hashable]:
    """The columns with the time of day, where rows share a day."""
    clocks = [
        label
        for label, sample in samples.items()
        if label not in days
        and len(sample)
        and (sample.str.contains(":").all() or words(label) & {"time", "zeit", "uhrzeit", *_PARTS["hour"]})
        and (frame[label].dtype.kind == "m" or all(dates.read_clock(cell) != NO_TIME for cell in sample))
    ]
    if not clocks and "hour" in parts and parts["hour"] not in days:
        clocks = [parts[part] for part in ("hour", "minute") if part in parts]
    else:
        clocks = clocks[:1] or [label for label in samples if words(label) == {"time"} and label not in days][:1]
    return clocks if clocks and frame.duplicated([*ids, *days]).mean() > 0.25 else []


def _read_column(column: Column, layout: Layout) -> Times:
    column = column.infer_objects() if column.dtype == object else column
    dtype, date_format = column.dtype, layout.date_format
    if isinstance(dtype, pd.PeriodDtype):
        return Times(dates.from_datetimes(pd.PeriodIndex(column).to_timestamp()), "date", dtype)
    if dtype.kind == "M":
        return Times(dates.from_datetimes(pd.DatetimeIndex(column)), "date", dtype)
    if dtype.kind == "m":
        raise ValueError(f"Column {quote(column.name)} holds durations. Add them to a date, or pass --time none.")
    has_format = date_format is not None and date_format not in dates.ORDERS
    if dtype.kind in "iuf" and not has_format:
        return replace(_from_numbers(column), dtype=dtype)
    text = as_text(column)
    text = text.where(~is_missing(text), "")
    if (remarks := ~text.str.contains("[0-9０-９]|^$")).mean() <= MAX_REMARKS:
        text = text.where(~remarks, "")
    if not has_format and text.head(1000).str.fullmatch(r"(?:[-+]?[0-9]+(?:[.,][0-9]+)?)?").all():
        is_month = text[text != ""].str.fullmatch(r"(?:0[1-9]|1[0-2])\.[12][0-9]{3}|[12][0-9]{3}\.(?:0[1-9]|1[0-2])")
        if not is_month.all():
            return _from_numbers(text, layout.decimal)
    stamps = dates.from_text(text.where(~text.isin([str(mark) for mark in layout.missing]), ""), date_format)
    times = Times(stamps, "date", how=f"read {stamps.order.replace('-', ' ')}" if stamps.order else "")
    if pd.api.types.infer_dtype(column) == "date" and type(column.dropna().iloc[0]) is dt.date:
        return replace(times, dtype=dtype, encode=lambda times: times.date)
    if dtype.kind in "iu" and date_format is not None:
        return replace(times, dtype=dtype, encode=lambda times: times.strftime(date_format).astype(np.int64))
    return times


def _from_numbers(column: Column, decimal: str | None = None) -> Times:
    """Numbers that stand for dates, such as 20240131 or Unix time, or else plain steps."""
    values, _ = to_numbers(column, decimal=decimal)
    known = ~np.isnan(values)
    if not known.any():
        raise ValueError(f"Column {quote(column.name)} holds no times. Name another with --time, or pass --time none.")
    low, high = values[known].min(), values[known].max()
    whole = bool((values[known] % 1 == 0).all())

    def stamps(ticks: Floats | Integers) -> Stamps:
        return Stamps(np.where(known, np.round(np.nan_to_num(ticks)).astype(np.int64), NO_TIME))

    if whole and (form := _DIGITS.get(len(f"{low:.0f}"))) and high < 1e14:
        codes, distinct = pd.factorize(np.where(known, values, low).astype(np.int64))
        days = pd.to_datetime(distinct.astype(str), format=form, errors="coerce")
        if days.notna().all() and days.year.min() >= 1800 and days.year.max() < 2200:
            wall = stamps(dates.microseconds(days)[codes])
            return Times(wall, "date", encode=lambda t: t.strftime(form).astype(np.int64), how=f"read as {form}")
    for unit, per_second in (("seconds", 1), ("milliseconds", 10**3), ("microseconds", 10**6), ("nanoseconds", 10**9)):
        if 1e8 * per_second <= low and high < 5e9 * per_second:
            return Times(
                stamps(values * (SECOND / per_second)),
                "date",
                encode=lambda times, scale=per_second / SECOND: dates.microseconds(times) * scale,  # type: ignore[misc]
                how=f"read as Unix time in {unit}",
            )
    # An hour is 0.041666... of a day, where a counter of seconds would have round decimals.
    is_clock = words(column.name) == {"time"} and not np.array_equal(values[known], values[known].round(3))
    if low >= 10_000 and high < 80_000 and (words(column.name) & _DATE_WORDS or _part(column.name) or is_clock):
        return Times(
            stamps(np.round(values * (DAY / SECOND)) * SECOND + _SERIAL_ZERO),
            "date",
            encode=lambda times: (dates.microseconds(times) - _SERIAL_ZERO) / DAY,
            how="read as a spreadsheet's day numbers",
        )
    months = np.round(values[known] * 12)
    if not whole and low >= 1000 and high < 3000 and np.abs(values[known] * 12 - months).max() < 0.07:
        starts = (np.round(np.nan_to_num(values) * 12).astype(np.int64) - 1970 * 12).astype("M8[M]")
        wall = stamps(starts.astype("M8[us]").view(np.int64))
        return Times(wall, "date", encode=lambda t: t.year + (t.month - 1) / 12, how="read as years with fractions")
    if max(-low, high) * (1 if whole else FRACTION) > 2**53:
        raise ValueError(
            f"The numbers in column {quote(column.name)} are too large for times. Name another with --time."
        )
    return Times(stamps(values), "integer") if whole else Times(stamps(values * FRACTION), "fraction")


def _whole_numbers(column: Column, low: int, high: int) -> Floats:
    """A part of a date. Months may be named, and quarters and weeks written Q1 and W1."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = as_text(pd.Series(distinct)).str.lower()
    names = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
    months = text.str[:3].map({name: str(number) for number, name in enumerate(names, 1)})
    values = pd.to_numeric(text.where(months.isna(), months).str.lstrip("qwm"), errors="coerce")
    numbers = values.to_numpy(np.float64, na_value=np.nan)
    wrong = ~is_missing(text) & ~((numbers >= low) & (numbers <= high) & (numbers == np.round(numbers)))
    if wrong.any():
        raise ValueError(
            f"In column {quote(column.name)}, {first(column, wrong[codes])} is not a whole number from {low} to "
            f"{high}. If that column is no part of the time, name those that are with --time."
        )
    return numbers[codes]


def _from_parts(parts: dict[str | None, Column]) -> Integers:
    def read(part: str, high: int) -> Floats:
        return _whole_numbers(parts[part], 1, high) - 1 if part in parts else np.zeros(len(year))

    year = _whole_numbers(parts["year"], 1000, 9998)
    has_month, has_week = "month" in parts, "week" in parts and "month" not in parts
    month = read("month", 12) if has_month else 3 * read("quarter", 4)
    day = 7 * read("week", 53) if has_week else read("day", 31 if has_month else 366)
    known = ~np.isnan(year + month + day)
    months = np.where(known, (year - 1970) * 12 + month, 0).astype(np.int64).astype("M8[M]")
    start = months.astype("M8[D]")
    if has_week:  # ISO 8601: week 1 holds January 4
        start = np.busday_offset(start + 3, 0, roll="backward", weekmask="Mon")
    days = start + np.where(known, day, 0).astype(np.int64)
    span = "M8[M]" if has_month else "M8[Y]"
    if "day" in parts and not has_week and (wrong := days.astype(span) != months.astype(span)).any():
        raise ValueError(f"In column {quote(parts['day'].name)}, there is no day {first(parts['day'], wrong)}.")
    return np.where(known, days.astype("M8[us]").view(np.int64), NO_TIME)


def _read_clocks(column: Column) -> Integers:
    if column.dtype.kind == "m":
        return column.to_numpy("m8[us]").view(np.int64)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    text = as_text(pd.Series(distinct))
    empty = is_missing(text)
    if text[~empty].str.fullmatch(r"[0-9]{1,4}").all() and text.str.len().max() == 4:  # 930 is 09:30
        text = text.str.zfill(4).str.replace(r"(..)(..)", r"\1:\2", regex=True)
    elif text[~empty].str.fullmatch(r"[0-9]+(?:\.0)?").all():
        unit, high = {"minute": (60 * SECOND, 59), "second": (SECOND, 59)}.get(_part(column.name) or "", (HOUR, 24))
        values = _whole_numbers(column, 0, high)
        return np.where(np.isnan(values), NO_TIME, np.nan_to_num(values).astype(np.int64) * unit)
    clocks = np.array([dates.read_clock(cell) for cell in text], np.int64)
    if (wrong := (clocks == NO_TIME) & ~empty).any():
        raise ValueError(f"In column {quote(column.name)}, {first(column, wrong[codes])} is not a time of day.")
    return np.where(empty, NO_TIME, clocks)[codes]
