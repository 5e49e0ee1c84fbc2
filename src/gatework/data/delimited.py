"""CSV and TSV: the separator, the quoting, and rows of the wrong length."""

import csv
import io
import re
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from gatework.data.columns import TEXT
from gatework.data.outline import SAMPLE_ROWS, cut_table, find_outline

MAX_COLUMNS = 10_000
_SEPARATORS = "\t;|,"  # in order of preference: a comma is the likeliest to be part of a cell
_SAMPLE_BYTES = 1 << 22


def read_delimited(data: bytes, header: bool, wanted: str | None, footer: bool) -> pd.DataFrame:
    """Every cell of some UTF-8 as text, indexed by its row's number in the file."""
    if b"\0" in data[:8]:
        raise ValueError(
            "it starts with zero bytes, so it is not UTF-8 text. If it is UTF-16, pass --encoding utf-16-le"
        )
    separator = _find_separator(_first_lines(data), header, wanted)
    mark = separator.encode()
    if separator != "\t" and mark + b' "' in data and mark + b'"' not in data:
        data = data.replace(mark + b' "', mark + b'"')  # a quote after a space still opens a cell

    # A quote that is never closed swallows the rows after it. Most TSV has no quoting at all, so there it is text.
    stray = _stray_quote(data, mark)
    quoted = stray is None or separator != "\t"
    lines = _first_lines(data)
    sample, ends = _split(lines, separator, quoted)
    if not any(cell.strip() for row in sample for cell in row):
        raise ValueError("it is empty")
    outline = find_outline(sample, header, wanted)
    offset = len("".join(lines[: ends[outline.body]]).encode())
    if quoted and stray is not None and (stray := _stray_quote(data, mark, offset)) is not None:
        line = len(data[: stray + 1].splitlines())
        raise ValueError(f'a cell in line {line} opens with a quote (") but does not end with one. Mend that line')

    width = len(sample[outline.header]) if outline.header is not None else _usual_width(sample)[0]
    body, too_long = _read_rows(pa.py_buffer(data)[offset:], separator, quoted, width, outline.body + 1)
    table = cut_table(body, sample, outline)
    kept = table.index[: len(table) - footer * table.attrs["footer"]]
    if len(rows := kept.intersection(too_long)):
        raise ValueError(f"row {rows[0]} has more than {width} cells. Put quotes around cells that hold {separator!r}")
    table.attrs["separator"] = separator
    return table


def _first_lines(data: bytes) -> list[str]:
    return list(islice(io.StringIO(data[:_SAMPLE_BYTES].decode(errors="ignore"), newline=""), SAMPLE_ROWS))


def _split(lines: list[str], separator: str, quoted: bool = True) -> tuple[list[list[str]], list[int]]:
    """The rows, and the number of lines before each and after the last."""
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows, ends = [], [0]
    for row in reader:
        rows.append(row)
        ends.append(reader.line_num)
    return rows, ends


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of cells in a row, and the share of rows that have it."""
    widths = Counter(len(row) for row in rows if any(map(str.strip, row)))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(1, widths.total())


def _find_separator(lines: list[str], header: bool, wanted: str | None) -> str:
    """The separator that splits the header, and the most rows evenly. A tab if there is only one column."""
    best, best_merit = "\t", (False, 0.0)
    for separator in _SEPARATORS:
        try:
            rows = _split(lines, separator, quoted=separator != "\t")[0]
        except csv.Error:  # a cell without end
            continue
        width, share = _usual_width(rows)
        if (widest := max(map(len, rows), default=0)) > MAX_COLUMNS:
            raise ValueError(f"it has a row of {widest:,} cells, and the limit is {MAX_COLUMNS:,}")
        if width < 2 and not (header and rows and len(rows[0]) > 1 and separator == ","):
            continue
        position = find_outline(rows, header, wanted).header if width else None
        names = rows[position] if position is not None else []
        named = len(names) > 1 and any(character.isalpha() for character in "".join(names))
        if not named and separator == "," and header and position and len(rows[position - 1]) == 1 and width == 2:
            continue  # one column of numbers with decimal commas
        if (named or share > 0.6) and (named, share) > best_merit:
            best, best_merit = separator, (named, share)
    return best


def _stray_quote(data: bytes, separator: bytes, start: int = 0) -> int | None:
    """Where the first cell is that starts with a quote and does not end with one."""
    inner = rb"[^%b\r\n]" % re.escape(separator)
    sound = re.compile(rb'(?:[^"]++|(?<=%b)"|"(?:[^"]++|"")*+" *+(?!%b))*+' % (inner, inner))
    match = sound.match(data, start) if b'"' in data else None
    return match.end() if match and match.end() < len(data) else None


def _read_rows(
    data: pa.Buffer, separator: str, quoted: bool, width: int, first_row: int
) -> tuple[pd.DataFrame, list[int]]:
    """The rows, with short ones padded, and the numbers of those that had to be cut."""
    if not data.size:
        return pd.DataFrame(columns=range(width), dtype=TEXT), []
    uneven: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1 + first_row] = row.text
        return "skip"

    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_SAMPLE_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    body: pd.DataFrame = table.to_pandas(types_mapper=lambda _: TEXT).set_axis(range(width), axis="columns")
    numbers = np.arange(first_row, first_row + len(body) + len(uneven))
    body.index = pd.Index(np.delete(numbers, np.fromiter(uneven, np.int64) - first_row))
    parts, too_long = [body], []
    rows = iter(uneven.items())
    while batch := dict(islice(rows, 50_000)):  # as Python lists, cells take ten times the memory
        cells = _split(list(batch.values()), separator, quoted)[0]
        too_long += [number for number, row in zip(batch, cells, strict=True) if "".join(row[width:]).strip()]
        parts.append(pd.DataFrame([(row + [""] * width)[:width] for row in cells], list(batch), dtype=TEXT))
    return pd.concat(parts).sort_index() if uneven else body, too_long
