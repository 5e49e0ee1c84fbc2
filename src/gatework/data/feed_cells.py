"""Numbers and times, one cell at a time. A feed cannot look ahead, so the cells seen so far settle a spelling."""

import datetime as dt
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

import dateutil.parser

from gatework.data.dates import ORDERS
from gatework.data.numbers import _PLAIN, _spelling

MAX_SIZE = 1e100

_SPELLINGS = {mark: re.compile(_spelling(mark)) for mark in ".,"}
_ORNATE = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[$€£¥₹]?) ?(?P<number>[-+]?[0-9.,][0-9., '’]*?) ?(?P<after>[^0-9.,]{0,6})"
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/. ](\d\d?)[-/. ]\d{2,4}(?!\d)")
_EPOCH = dt.datetime(1970, 1, 1)


class Unreadable(ValueError):
    """A cell that is left out. The message says why, and follows the cell in a sentence."""


@dataclass
class Numbers:
    """One column's numbers."""

    decimal: str | None = None
    unit: str | None = None  # what stood around the first number

    def read(self, cell: str, separator: str) -> float:
        text, unit = cell, ""
        if not re.fullmatch(_PLAIN, text):
            text = re.sub(
                r"^\((.+)\)$|^(.*[0-9])-$", r"-\1\2", re.sub("[−–]", "-", unicodedata.normalize("NFKC", text))
            )
            if ornate := _ORNATE.fullmatch(text):
                text = ornate["sign"] + re.sub(r"[ '’](?=[0-9]{3})", "", ornate["number"])
                unit = ornate["before"] + ornate["after"]
        readings = {
            mark: float(text.replace("," if mark == "." else ".", "").replace(mark, "."))
            for mark, spelling in _SPELLINGS.items()
            if self.decimal in (None, mark) and spelling.fullmatch(text)
        }
        if not readings or (unit and self.unit not in (None, unit)):
            mark = (
                f" with the decimal mark {self.decimal!r}" if self.decimal and re.fullmatch("[-+0-9.,]+", text) else ""
            )
            raise Unreadable(f"is not a number{mark}")
        if len(set(readings.values())) > 1:
            if "," in text or separator == ";":
                raise Unreadable("could have a decimal mark or a mark between thousands (say which with --decimal)")
            del readings[","]
        elif len(readings) == 1 and (self.unit is None or separator == ";" or "." in readings):  # else it may be a slip
            (self.decimal,) = readings
        value = next(iter(readings.values()))
        if not abs(value) <= MAX_SIZE:
            raise Unreadable(f"is beyond {MAX_SIZE:g}")
        self.unit = unit if self.unit is None else self.unit
        return value


@dataclass
class Clock:
    """One column's times, as seconds; or as they are, if they are numbers."""

    date_format: str | None = None  # strptime's codes, or one of ORDERS

    def read(self, cell: str) -> float:
        try:
            if self.date_format not in (None, *ORDERS):
                return _seconds(dt.datetime.strptime(cell, str(self.date_format)))
            with suppress(ValueError):
                return _seconds(dt.datetime.fromisoformat(cell))
            if re.fullmatch(_PLAIN, number := cell.replace(",", ".")) and math.isfinite(float(number)):
                return float(number)
            is_day_first, is_year_first = self._order(cell) == "day-first", self.date_format == "year-first"
            cell = re.sub(r"(?<= )(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", cell)
            return _seconds(dateutil.parser.parse(cell, default=_EPOCH, dayfirst=is_day_first, yearfirst=is_year_first))
        except Unreadable:
            raise
        except (ValueError, OverflowError):
            raise Unreadable("is not a time (give its form with --date-format)") from None

    def _order(self, cell: str) -> str | None:
        if not (match := _DAY_AND_MONTH.match(cell)):
            return None
        first, second = map(int, match.groups())
        if self.date_format is None and first != second:
            if max(first, second) <= 12:
                raise Unreadable("could be day-first or month-first (say which with --date-format)")
            self.date_format = "day-first" if first > 12 else "month-first"
        return self.date_format


def _seconds(time: dt.datetime) -> float:
    return time.timestamp() if time.tzinfo else (time - _EPOCH).total_seconds()
