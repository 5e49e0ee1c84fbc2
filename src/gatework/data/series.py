"""From a table's rows to regularly spaced series, with notes on all that was understood or left out."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gatework.data.categories import find_categories, indicators
from gatework.data.columns import Column, Floats, Integers, as_text, count, first, fold, listing, quote
from gatework.data.dates import NO_TIME, Stamps
from gatework.data.frequency import Calendar, Frequency, find_calendar
from gatework.data.grid import Rows, fill, place
from gatework.data.layout import Layout
from gatework.data.numbers import to_numbers
from gatework.data.panel import Panel, Series
from gatework.data.tables import find_column
from gatework.data.text import compose
from gatework.data.times import Times, find_time, read_times

__all__ = ["Layout", "Panel", "Series", "to_panel"]

MAX_ODD = 0.1  # share of the rows that may clash with another, or lie far from any step
MAX_SIZE = 1e100  # of a value, so that sums of squares cannot overflow


def to_panel(
    frame: pd.DataFrame, layout: Layout, frequency: Frequency | None = None, *, ahead: pd.DataFrame | None = None
) -> Panel:
    """Sort the rows of `frame` into series and put each on regular steps, with NaN in the gaps.

    `frequency` is a trained model's, which later data must fit. Values of the future columns beyond a series' last
    target come from the rows of `frame` that follow it, and from `ahead`.
    """
    frame = _with_index(frame)
    notes = list(earlier) if isinstance(earlier := frame.attrs.get("notes"), list) else []
    layout = _resolve(frame, layout, frequency)
    series, keys = _group(frame, layout.ids, notes)
    if layout.time:
        times = read_times([frame[label] for label in layout.time], layout)
        layout = replace(layout, date_format=layout.date_format or times.stamps.order)
    else:
        times = Times(Stamps(_positions(series) + 1), "integer")
    if not (timed := times.stamps.wall != NO_TIME).all():
        if 2 * timed.sum() < len(timed):
            raise ValueError(f"Most rows have no time in {listing(layout.time)}. Fill it in, or name another --time.")
        notes.append(f"Left out {count((~timed).sum(), 'row')} without a time, first row {frame.index[~timed][0]}.")
        frame, series, times = frame[timed], series[timed], replace(times, stamps=times.stamps.select(timed))
    inputs = layout.past + layout.future
    if layout.categories is None:
        layout = replace(layout, categories=[find_categories(frame[label], layout) for label in inputs])
    values = [_read_values(frame[layout.target], layout, notes), *_read_inputs(frame, inputs, layout, notes)]
    if np.isnan(values[0]).all():
        raise ValueError(f"Column {quote(layout.target)} holds no numbers.")

    calendar = find_calendar(times, series, frequency) if layout.time else Calendar(Frequency("row"))
    ticks = calendar.ticks(times.stamps)
    source = replace(times, stamps=Stamps(ticks[:0], zone=times.stamps.zone))
    panel = Panel([], layout, notes, _time_name(frame, layout), keys, calendar, source)
    if layout.time:
        notes.append(f"The time is in {listing(layout.time)}{', ' * bool(times.how)}{times.how}.")
    else:
        notes.append("No column is read as the time, so each row is one step after the row above. See --time.")

    phase, steps, error = place(ticks, series, calendar.frequency.step, len(keys))
    rows = Rows(series, steps, values)
    _check_clashes(panel, frame, rows, ticks, error, imposed=frequency is not None)
    _check_spacing(panel, frame, rows, error, imposed=frequency is not None)
    later = _read_ahead(ahead, panel, rows, phase) if ahead is not None and layout.future else None
    return fill(panel, rows, later, phase)


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with an index of times or ids among its columns."""
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"Expected a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.empty:
        raise ValueError("The table has no rows.")
    names = list(frame.index.names)
    if names == [None] and isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        names = ["time"]
    levels = {name: level for level, name in enumerate(names) if name is not None and name not in frame.columns}
    if not levels:
        return frame
    index, frame = frame.index, frame.reset_index(drop=True)
    for name, level in levels.items():
        frame[name] = index.get_level_values(level)
    return frame


def _resolve(frame: pd.DataFrame, layout: Layout, frequency: Frequency | None) -> Layout:
    """The layout in the frame's own labels, with the time's columns found."""

    def find(names: Sequence[Hashable]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(find_column(frame, name) for name in names))  # type: ignore[misc]

    (target,), ids, past, future = find([layout.target]), find(layout.ids), find(layout.past), find(layout.future)
    roles = [target, *ids, *past, *future]
    if twice := [label for label in roles if roles.count(label) > 1]:
        raise ValueError(f"Column {quote(twice[0])} can be only one of --target, --id, --past and --future.")
    if [fold(name) for name in layout.time] == ["none"] or (frequency is not None and frequency.unit == "row"):
        time: tuple[str, ...] = ()
    else:
        time = find(layout.time or find_time(frame, ids, [target, *ids]))
        if twice := [label for label in time if label in (target, *ids)]:
            raise ValueError(f"Column {quote(twice[0])} cannot be the time, as it is the target or an id.")
        if not time and (frequency is not None or layout.date_format is not None):
            raise ValueError(f"None of the columns {listing(list(frame))} looks like a time. Name it with --time.")
    return replace(layout, target=target, time=time, ids=ids, past=past, future=future)


def _time_name(frame: pd.DataFrame, layout: Layout) -> str:
    if len(layout.time) == 1:
        return layout.time[0]
    dated = [label for label in layout.time if "date" in fold(label)]
    names = [*dated, "date", "time"] if layout.time else ["step", "row"]
    return next((name for name in names if name not in (*layout.ids, layout.target)), "time of step")


def _clean_ids(column: Column) -> Column:
    """Ids that differ only in what nobody can see are the same."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    clean = [compose(cell).strip() if isinstance(cell, str) else cell for cell in distinct]
    return pd.Series(clean, dtype=column.dtype, name=column.name).take(codes).set_axis(column.index)


def _group(frame: pd.DataFrame, ids: Sequence[str], notes: list[str]) -> tuple[Integers, pd.DataFrame]:
    """The number of each row's series, and the ids of each series."""
    if not ids:
        return np.zeros(len(frame), np.int64), pd.DataFrame(index=[0])
    columns = pd.DataFrame({label: _clean_ids(frame[label].reset_index(drop=True)) for label in ids})
    series = np.asarray(columns.groupby(list(ids), dropna=False, observed=True).ngroup(), np.int64)
    keys = columns.iloc[np.unique(series, return_index=True)[1]].reset_index(drop=True)
    for label in ids:
        names = as_text(keys[label]).drop_duplicates()
        if (names == "").any():
            notes.append(f"Some rows have no {quote(label)}; they form series of their own.")
        plain = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if len(twins := plain[plain.duplicated()]):
            alike = listing(names[plain == twins.iloc[0]].tolist())
            notes.append(f"In {quote(label)}, {alike} look alike but are kept as different series.")
    return series, keys


def _positions(series: Integers) -> Integers:
    return np.asarray(pd.Series(series).groupby(series).cumcount(), np.int64)


def _read_values(column: Column, layout: Layout, notes: list[str]) -> Floats:
    values, remarks = to_numbers(column, missing=layout.missing, decimal=layout.decimal)
    notes += remarks
    if (absurd := np.abs(values) > MAX_SIZE).any():
        raise ValueError(
            f"In column {quote(column.name)}, {first(column, absurd)} is beyond the limit of {MAX_SIZE:g}. Use a "
            "larger unit or, if it marks a missing value, name it with --missing."
        )
    known = values[~np.isnan(values)]
    for mark in (-99, -200, -999, -9999, -99.9, -999.9):
        others = known[known != mark]
        if len(known) - len(others) > 1 and len(others) and others.min() > mark / 2:
            notes.append(
                f"{quote(column.name)} is {mark} in {count(len(known) - len(others), 'row')}, far below its other "
                f"values. If that means missing, pass --missing {mark}."
            )
    return values


def _read_inputs(frame: pd.DataFrame, labels: Sequence[str], layout: Layout, notes: list[str]) -> list[Floats]:
    values = []
    for label, categories in zip(layout.past + layout.future, layout.categories or [], strict=True):
        if label in labels:
            column = frame[find_column(frame, label)]
            values += (
                indicators(column, categories, layout, notes) if categories else [_read_values(column, layout, notes)]
            )
    return values


def _check_clashes(
    panel: Panel, frame: pd.DataFrame, rows: Rows, ticks: Integers, error: Floats, imposed: bool
) -> None:
    """Refuse a table in which many rows give different targets for one step."""
    known = np.flatnonzero(~np.isnan(rows.values[0]))
    cells = pd.DataFrame({"series": rows.series[known], "step": rows.steps[known], "value": rows.values[0][known]})
    repeats = cells.duplicated(["series", "step"]).to_numpy(bool)
    if not repeats.any():
        return
    clashes = repeats & ~cells.duplicated().to_numpy(bool)
    row = known[(clashes if clashes.any() else repeats).argmax()]
    example = f"{panel.labels(ticks[[row]])[0]} in row {frame.index[row]}"
    if clashes.sum() <= max(2, MAX_ODD * (~repeats).sum()):
        panel.notes.append(f"Averaged {count(repeats.sum(), 'row')} with another of the same time, such as {example}.")
        return
    if (error[known[clashes]] > 0).mean() > 0.5:
        return  # their times differ, so this is a matter of spacing
    problem = f"{count(clashes.sum(), 'row')} share a time with another but not its value, such as {example}."
    if imposed:
        raise ValueError(f"{problem} The model's series run {panel.frequency}, with one row a step.")
    flags = " ".join(f"--id {quote(label)}" for label in _splitting_columns(frame, panel.layout, rows))
    raise ValueError(
        f"{problem} If the table holds several series, name the columns that tell them apart with --id"
        f"{f', as in: {flags}' if flags else ''}. If the time is spread over several columns, give --time for each. "
        "To take the rows in order, pass --time none."
    )


def _splitting_columns(frame: pd.DataFrame, layout: Layout, rows: Rows) -> list[Hashable]:
    """Columns of few values that together leave one row a step."""
    taken = (layout.target, *layout.time, *layout.ids)
    others = frame.loc[:, ~frame.columns.duplicated() & ~frame.columns.isin(taken)].iloc[:, :30]
    codes = {label: pd.factorize(as_text(column))[0] for label, column in others.items()}
    codes = {label: code for label, code in codes.items() if 0 < code.max() < len(frame) / 3}
    groups, chosen = pd.MultiIndex.from_arrays([rows.series, rows.steps]).factorize()[0], []
    for label in sorted(codes, key=lambda label: codes[label].max()):
        finer = pd.factorize(groups * len(frame) + codes[label])[0]
        if finer.max() > 1.2 * groups.max():
            groups = finer
            chosen.append(label)
    return [*layout.ids, *chosen] if groups.max() + 1 >= (1 - MAX_ODD) * len(frame) else []


def _check_spacing(panel: Panel, frame: pd.DataFrame, rows: Rows, error: Floats, imposed: bool) -> None:
    if (far := error > 0.25).mean() > MAX_ODD:
        expected = "The model's series run" if imposed else "The times are not evenly spaced: most run"
        raise ValueError(
            f"{expected} {panel.frequency}, but row {frame.index[far][0]} and {far.sum() - 1:,} more fall between "
            f"steps. Resample the data to even steps{'' if imposed else ', or pass --time none to take rows in order'}."
        )
    if error.any():
        moved = count(np.count_nonzero(error), "row")
        panel.notes.append(f"Moved {moved} to the nearest step, first row {frame.index[error > 0][0]}.")
    if imposed and len(gaps := rows.gaps()) >= 8 and gaps.min() > 1:
        raise ValueError(
            f"The model's series run {panel.frequency}, but these rows are {gaps.min()} steps apart or more."
        )


def _read_ahead(ahead: pd.DataFrame, panel: Panel, rows: Rows, phase: Integers) -> Rows:
    """The future columns of a second table, on the steps of the first. Rows of other series are of no use."""
    ahead, layout = _with_index(ahead), panel.layout
    series = np.zeros(len(ahead), np.int64)
    if layout.ids:
        theirs = [as_text(_clean_ids(ahead[find_column(ahead, label)])) for label in layout.ids]
        ours = pd.MultiIndex.from_arrays([as_text(panel.keys[label]) for label in layout.ids])
        series = ours.get_indexer(pd.MultiIndex.from_arrays(theirs)).astype(np.int64)
    ahead, series = ahead[series >= 0], series[series >= 0]
    if ahead.empty:
        raise ValueError(f"The table of future values has none of the series in {listing(layout.ids)}.")
    values = _read_inputs(ahead, layout.future, layout, panel.notes)
    if not layout.time:
        return Rows(series, rows.extent(len(phase))[1][series] + 1 + _positions(series), values)

    names = layout.time if all(fold(name) in map(fold, ahead.columns) for name in layout.time) else [panel.time_name]
    times = read_times([ahead[find_column(ahead, name)] for name in names], layout)
    stamps, zone = times.stamps, panel.source.stamps.zone
    if times.kind != panel.source.kind or (stamps.zone is None) != (zone is None) or (stamps.wall == NO_TIME).any():
        raise ValueError(
            "Each row of future values needs a time of the same kind as the history's, time zone included."
        )
    _, steps, error = place(panel.calendar.ticks(stamps.in_zone(zone)), series, panel.frequency.step, len(phase), phase)
    if (error > 0.25).any():
        row = ahead.index[error > 0.25][0]
        raise ValueError(f"Row {row} of the future values falls between steps, which run {panel.frequency}.")
    return Rows(series, steps, values)
