"""A column to numbers, with one decimal mark decided for all of it."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gatework.data.columns import Column, Floats, Mask, as_text, count, first, is_missing, quote

MAX_UNREADABLE = 0.05  # share of a column's filled cells that may be left out as not numbers

_PLAIN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "f": 0.0}


def to_numbers(
    column: Column, *, missing: Sequence[str | float] = (), decimal: str | None = None
) -> tuple[Floats, list[str]]:
    """The column's values, NaN where there is none, and notes on how they were read.

    `missing` lists the user's own marks for no value. `decimal`, "." or ",", settles a column such as 1,234 and 2,500
    that reads either way.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {quote(column.name)} holds {column.dtype} values, not real numbers.")
    notes: list[str] = []
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan, copy=True)
    elif column.dtype == object:  # from a sheet or a user: cells that are numbers already have no marks to decide
        # Whole numbers go with the text, since 987 beside "1.012" says something about that mark.
        written = column.map(lambda cell: type(cell) is int or isinstance(cell, str)).to_numpy(bool)
        values = np.empty(len(column))
        values[written] = _from_text(as_text(column[written]), missing, decimal, notes, (~written).sum())
        values[~written] = _from_text(as_text(column[~written]), missing, ".", notes, written.sum())
    else:
        values = _from_text(as_text(column), missing, decimal, notes)

    for mark in missing:
        with contextlib.suppress(ValueError):
            number = float(str(mark).replace(",", "."))
            values[values == (np.float32(number) if column.dtype == np.float32 else number)] = np.nan
    if (infinite := np.isinf(values)).any():
        notes.append(f"Left out {count(infinite.sum(), 'infinite value')} of {quote(column.name)}.")
        values[infinite] = np.nan
    return values, notes


def _from_text(
    text: Column, missing: Sequence[str | float], decimal: str | None, notes: list[str], others: int = 0
) -> Floats:
    if _has_plain_points(text):
        with contextlib.suppress(pa.ArrowInvalid):  # the usual case, in one pass
            return _parse(text.where(text != ""))
    name = quote(text.name)
    values = np.full(len(text), np.nan)
    filled = ~is_missing(text, missing)
    text = text[filled]
    cells = text
    if not _matches(cells, "[-+]?[0-9.,]+").all():
        lower = cells.str.lower()
        if lower.isin(list(_TRUTH)).all():
            values[filled] = lower.map(_TRUTH).to_numpy(np.float64)
            return values
        cells = _without_ornaments(cells, notes)

    mark = _decimal_mark(cells, decimal)
    if mark == "," or cells.str.contains(",", regex=False).any():
        grouping = "." if mark == "," else ","
        sound = _matches(cells, _spelling(mark))
        if mark == ",":
            notes.append(f"Read {name} with a decimal comma.")
        cells = cells.str.replace(grouping, "", regex=False).str.replace(mark, ".", regex=False).where(sound, "")

    readable = _matches(cells, _PLAIN + r"|(?i:[-+]?inf(?:inity)?)")
    if unreadable := int((~readable).sum()):
        example = first(text, ~readable)
        if unreadable > max(1, MAX_UNREADABLE * (len(text) + others)) or unreadable == len(text) + others:
            raise ValueError(
                f"Column {name} must hold numbers, but has {count(unreadable, 'other value')}, such as {example}. "
                "If that marks a missing value, name it with --missing."
            )
        notes.append(f"Left out {count(unreadable, 'cell')} of {name} without a number, such as {example}.")
    values[np.flatnonzero(filled)[readable]] = _parse(cells[readable])
    return values


def _matches(cells: Column, pattern: str) -> Mask:
    return cells.str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def _has_plain_points(cells: Column) -> bool:
    """Whether there is no point, or one early on that cannot be a mark between thousands."""
    plain = cells.head(1000).str.contains(r"^[-+]?[0-9]*\.(?:[0-9]{1,2}|[0-9]{4,})$").any()
    return bool(plain or not cells.str.contains(".", regex=False).any())


def _parse(cells: Column) -> Floats:
    return np.array(pa.array(cells, pa.large_string()).cast(pa.float64()), np.float64)


def _spelling(mark: str) -> str:
    """A number with this decimal mark, and perhaps the other between its thousands (or lakhs)."""
    grouping = "[.]" if mark == "," else ","
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{2,3}})*{grouping}[0-9]{{3}})"
    return rf"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _without_ornaments(cells: Column, notes: list[str]) -> Column:
    """Drop currency signs, a unit and the spaces between thousands, and write negatives with a leading minus."""
    if cells.str.contains(r"[^ -~]").any():
        cells = cells.str.normalize("NFKC").str.replace("[−–]", "-", regex=True)
    for _ in range(2):  # one pass takes every other space, as matches cannot overlap
        cells = cells.str.replace(r"([0-9])[ '’]([0-9]{3})", r"\1\2", regex=True)
    cells = cells.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^(.*[0-9])-$", r"-\1", regex=True)
    units = cells.str.replace(r"[-+]?[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?|^-", "", regex=True).str.strip()
    units = units[(units != "") & cells.str.contains("[0-9]")]
    # Only a sign or a unit that the whole column shares: 900 beside 1.2k, or 5 kg beside 300 g, must not be read.
    if len(units) and units.nunique() == 1:
        unit = units.iloc[0]
        if unit in tuple("$€£¥₹") or (len(units) == cells.str.contains("[0-9]").sum() and _is_unit(unit, cells)):
            notes.append(f"Read {quote(cells.name)} without its {quote(unit)}.")
            cells = cells.str.replace(unit, "", regex=False).str.replace(r"^(-?) +| +$", r"\1", regex=True)
    return cells


def _is_unit(text: str, cells: Column) -> bool:
    """Units follow the number, and only currencies lead it: "store 7" is a name."""
    return bool(cells.str.endswith(text).any()) or text[-1] in "$€£¥₹" or text in ("USD", "EUR", "GBP", "CHF")


def _decimal_mark(cells: Column, preferred: str | None) -> str:
    has_comma = cells.str.contains(",", regex=False).any()
    if not has_comma and _has_plain_points(cells):
        return "."
    point, comma = _matches(cells, _spelling(".")), _matches(cells, _spelling(","))
    only_point, only_comma = point & ~comma, comma & ~point
    either = point & comma & cells.str.contains("[.,]").to_numpy(bool)
    if only_point.any() and only_comma.any() and either.any() and preferred is None:
        raise ValueError(
            f"Column {quote(cells.name)} has decimal points, as in {first(cells, only_point)}, and decimal commas, as "
            f"in {first(cells, only_comma)}. Say which is meant with --decimal."
        )
    # One mistyped cell must not turn all the others into thousands.
    if only_point.any() != only_comma.any() and (only_point | only_comma).sum() > either.sum() / 50:
        return "." if only_point.any() else ","
    if preferred is not None or not either.any():
        return preferred or ("," if only_comma.sum() > only_point.sum() else ".")

    # Every mark is followed by three digits. A point is a decimal point unless something speaks against it: the
    # semicolons of a country with decimal commas, or 987 beside 1.012.
    bare = np.abs(_parse(cells[point & comma & ~either]))
    marked = np.abs(_parse(cells[either].str.replace(",", ".", regex=False)))
    jumps = len(bare) > 0 and np.median(bare) >= 100 and np.median(bare) > 10 * np.median(marked)
    if cells[either].str.contains(",", regex=False).all():
        if jumps:
            return "."
    elif not has_comma and not jumps and cells.attrs.get("separator") != ";":
        return "."
    raise ValueError(
        f"In column {quote(cells.name)}, {first(cells, either)} could have a decimal mark or a mark between "
        "thousands. Give the file's decimal mark: --decimal . or --decimal ,"
    )
