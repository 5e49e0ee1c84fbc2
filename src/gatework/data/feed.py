"""A table that arrives line by line. No bad row stops it: each is left out or read as missing, with a note."""

import csv
import gzip
import io
import math
import re
import statistics
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from gatework.data.columns import NO_VALUE, count, fold, listing, quote, words
from gatework.data.feed_cells import Clock, Numbers, Unreadable
from gatework.data.source import Source

MAX_LINE = 100_000  # characters
MAX_PREAMBLE = 30  # lines above the header
MAX_NOTES = 5  # of each kind; the rest are only counted

_SEPARATORS = ",\t;|"
_TIME_WORDS = {"date", "datetime", "timestamp", "time", "ts", "ds", "datum", "zeit", "fecha"}
_DATE = re.compile(
    r"(?i)\d{4}[-/]\d\d|\d\d?[-/.]\w{1,3}[-/.]\d\d|.*\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec).*\d{4}"
)
_STEPS_REMEMBERED = 15


class Row(NamedTuple):
    label: str  # its time as written, or its number
    values: list[float]  # NaN where there is none
    missed: int  # steps that the times skip before it


@dataclass
class Memory:
    """All that a feed knows of the rows so far, which a restart must know too."""

    columns: list[str]  # the target, and then the other inputs
    time: list[str] | None = None  # None until they are found
    missing: list[str] = field(default_factory=list)
    numbers: list[Numbers] = field(default_factory=list)
    clock: Clock = field(default_factory=Clock)
    header: list[str] = field(default_factory=list)
    separator: str = ","
    rows: int = 0
    last_time: float | None = None
    rows_at_last_time: int = 0  # and those after them whose times could not be read
    was_untimed: bool = False  # the last row was one of those
    steps: list[float] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Memory":
        parts: dict[str, Any] = {"numbers": [Numbers(**n) for n in data["numbers"]], "clock": Clock(**data["clock"])}
        return cls(**data | parts)


def lines_of(source: Source, wanted: str) -> Iterator[str]:
    """The lines of a file, or of standard input for "-". A line that is too long comes cut short, as one line."""
    suffix = source.path.suffix.lower()
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq"):
        yield from source.table(wanted=wanted).to_csv(index=False).splitlines()
        return
    if str(source) == "-" and sys.stdin is None:
        raise ValueError("Standard input is closed. Pipe the rows in, or name a file.")
    opener: Any = gzip.open if suffix == ".gz" else open
    file = sys.stdin.buffer if str(source) == "-" else opener(source, "rb")
    try:
        with io.TextIOWrapper(file, source.encoding or "utf-8", errors="replace") as text:
            while rest := (line := text.readline(MAX_LINE)):
                while len(rest) == MAX_LINE and not rest.endswith("\n"):
                    rest = text.readline(MAX_LINE)
                yield line.removeprefix("\ufeff")
    except (LookupError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {source}: {error}.") from None


class Feed:
    def __init__(self, memory: Memory, say: Callable[[str], None]) -> None:
        self.memory, self._say = memory, say
        self._notes: Counter[str] = Counter()
        self._line = 0
        self._places: list[int] = []  # of the columns, and then of the time
        self._to_skip = memory.rows_at_last_time  # while above 0, rows may be ones that an earlier run saw
        self._skipped, self._is_at_last_time = 0, False
        self._names = re.compile(re.escape(max(fold(memory.columns[0]).split() or [""], key=len)))

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        preamble: list[str] = []
        for self._line, line in enumerate(lines, 1):
            if not line.strip(f'{_SEPARATORS} "\r\n') or self._takes_header(line):
                continue
            if not self.memory.header:
                preamble.append(line)
                self._note("line above the header", f"it does not name {quote(self.memory.columns[0])}; left out")
                if len(preamble) > MAX_PREAMBLE:
                    break
            elif row := self._row(_split(line, self.memory.separator)):
                yield row
        if not self.memory.header:
            raise self._no_header(preamble)

    def finish(self) -> None:
        """Say what the notes left unsaid."""
        self._report_skipped()
        for kind, number in self._notes.items():
            if number > MAX_NOTES:
                self._say(f"Rows with a note on a {kind}: {number:,} in all.")

    def _takes_header(self, line: str) -> bool:
        """The header is any line that names the target, so it may come again, as where files were joined."""
        if not self._names.search(fold(line)):
            return False
        target = fold(self.memory.columns[0])
        splits = [(cells, mark) for mark in _SEPARATORS if target in map(fold, cells := _split(line, mark))]
        splits = [split for split in splits if not (self.memory.header and self._holds_value(split[0]))]
        if splits:
            self.memory.header, self.memory.separator = max(splits, key=lambda split: len(split[0]))
            self._places = []
        return bool(splits)

    def _holds_value(self, cells: list[str]) -> bool:
        return any(cell[:1].isdigit() and cell not in self.memory.header for cell in cells)

    def _no_header(self, preamble: list[str]) -> ValueError:
        if not preamble:
            return ValueError("The input is empty. It must start with a line of column names.")
        names = max((_split(line, mark) for line in preamble for mark in _SEPARATORS), key=len)
        if re.search("[\0\ufffd]", "".join(names)):
            return ValueError("The input is not UTF-8 text. Name its encoding, as in --encoding utf-16 or cp1252.")
        return ValueError(f"There is no column {quote(self.memory.columns[0])}. The columns are {listing(names)}.")

    def _place(self, name: str) -> int:
        header = self.memory.header
        found = [i for i, cell in enumerate(header) if cell == name]
        found = found or [i for i, cell in enumerate(header) if fold(cell) == fold(name)]
        if len(found) != 1:
            problem = f"{len(found)} columns are called" if found else "There is no column"
            raise ValueError(f"{problem} {quote(name)}. The columns are {listing(header)}.")
        return found[0]

    def _find_time(self, cells: list[str]) -> list[str]:
        taken = set(map(fold, self.memory.columns))
        free = {name: cell for name, cell in zip(self.memory.header, cells, strict=False) if fold(name) not in taken}
        dated = [name for name, cell in free.items() if _DATE.match(cell)]
        found = (dated or [name for name in free if words(name) and words(name) <= _TIME_WORDS])[:1]
        clocks = [
            name for name, cell in free.items() if re.fullmatch(r"(?i)\d\d?(:\d\d|[:.]\d\d[:.]\d\d)( ?[ap]m)?", cell)
        ]
        return found + [name for name in clocks if name not in found and ":" not in free[found[0]]][:1] if found else []

    def _row(self, cells: list[str]) -> Row | None:
        memory, width = self.memory, len(self.memory.header)
        if width == 1 and len(cells) == 2 and cells[1]:
            cells = [",".join(cells)]  # a decimal comma, in a file with no separator
        if memory.time is None:
            if not any(map(str.isdigit, "".join(cells))):
                self._note("line that is not data", "it holds no number; left out")
                return None
            memory.time = self._find_time(cells)
        self._places = self._places or [self._place(name) for name in (*memory.columns, *memory.time)]
        chosen = [cells[place] if place < len(cells) else "" for place in self._places]
        given, label = chosen[: len(memory.columns)], " ".join(chosen[len(memory.columns) :]).strip()
        if memory.time and not any(map(str.isdigit, label)) and (label or not given[0]):
            self._note("line that is not data", f"{quote(label)} is not a time; left out")
            return None
        missed = self._advance(label) if memory.time else 0
        if missed is None:
            return None
        memory.rows += 1
        if any(cells[width:]):
            self._note("row that is too long", f"it has more than {count(width, 'cell')}; read as missing")
            values = [math.nan] * len(given)
        else:
            values = [self._value(index, cell) for index, cell in enumerate(given)]
        return Row(label if memory.time else str(memory.rows), values, missed)

    def _value(self, index: int, cell: str) -> float:
        memory, name = self.memory, quote(self.memory.columns[index])
        if not (re.fullmatch(NO_VALUE, cell.lower()) or cell in memory.missing):
            try:
                value = memory.numbers[index].read(cell, memory.separator)
            except Unreadable as cause:
                self._note("value that cannot be read", f"{quote(cell)} in {name} {cause}; read as missing")
                return math.nan
            if value not in _as_numbers(memory.missing):
                return value
        self._note("missing value", f"{name} has no value")
        return math.nan

    def _advance(self, label: str) -> int | None:
        """The steps that were missed before this time, or None if an earlier run saw the row."""
        memory = self.memory
        try:
            time = memory.clock.read(label)
        except Unreadable as cause:
            if self._to_skip and self._skipped:
                self._skip()
                return None
            self._note("time that cannot be read", f"{quote(label)} {cause}; taken as the next step")
            memory.rows_at_last_time += memory.last_time is not None
            memory.was_untimed = True
            return 0
        step = math.nan if memory.last_time is None else time - memory.last_time
        if self._to_skip and (step < 0 or (step == 0 and (self._skipped or self._to_skip == 1))):
            self._is_at_last_time = step == 0
            self._skip()
            return None
        self._to_skip = 0
        self._report_skipped()
        memory.last_time, memory.rows_at_last_time = time, 1 + (memory.rows_at_last_time if step == 0 else 0)
        step, memory.was_untimed = math.nan if memory.was_untimed else step, False
        usual = statistics.median_low(memory.steps) if len(memory.steps) >= 3 else math.nan
        if not math.isnan(step):
            memory.steps = [*memory.steps, step][-_STEPS_REMEMBERED:]
        if memory.rows == len(memory.steps) == 3 and max(memory.steps) < 0:
            raise ValueError(f"The times run backwards, as at {quote(label)}. Put the oldest row first.")
        if step < 0 or (step == 0 and usual > 0):
            self._note("time out of order", f"{quote(label)} is not later than the row before; taken as the next step")
        missed = round(min(step / usual, 1e15)) - 1 if usual > 0 and step > 1.5 * usual else 0
        if missed:
            self._note("gap", f"a gap of {count(missed, 'step')} before {quote(label)}")
        return missed

    def _skip(self) -> None:
        self._to_skip -= self._is_at_last_time
        self._skipped += 1

    def _report_skipped(self) -> None:
        if self._skipped and not self._notes["restart"]:
            self._notes["restart"] = 1
            self._say(f"Passed over {count(self._skipped, 'row')} that the saved state has seen.")

    def _note(self, kind: str, text: str) -> None:
        self._notes[kind] += 1
        if self._notes[kind] <= MAX_NOTES:
            more = " Further notes of this kind are only counted." if self._notes[kind] == MAX_NOTES else ""
            self._say(f"Line {self._line}: {text}.{more}")


def _split(line: str, separator: str) -> list[str]:
    """One line is one row, so a quote that is never closed spoils no other."""
    return [cell.strip() for cell in next(csv.reader([line.strip("\r\n")], delimiter=separator, skipinitialspace=True))]


def _as_numbers(marks: list[str]) -> Iterator[float]:
    for mark in marks:
        with suppress(ValueError):
            yield float(mark.replace(",", "."))
