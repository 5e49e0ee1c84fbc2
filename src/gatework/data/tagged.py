"""Sentences whose tokens have tags: CoNLL-U, or a token a line with its tag beside it."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_id_value

from gatework.data.columns import as_text, count, first, fold, listing, quote, words
from gatework.data.source import Source
from gatework.data.tables import find_column
from gatework.data.text import split

_TOKEN_NAMES = {"token", "tokens", "word", "words", "form"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "upos"}
_COMMENT = re.compile(r"# [^\t]* = |-DOCSTART-")
_MOST_SPACED = 0.25  # the share of lines with a space, such as "New York", in a list of tokens


@dataclass(frozen=True)
class Tagged:
    sentences: list[list[str]]
    tags: list[list[str]]  # empty text where a token has none
    notes: list[str] = field(default_factory=list)

    def with_tags(self, tags: Sequence[Sequence[str]]) -> str:
        """The text of a file that gives the tokens these tags."""
        pairs = (zip(*sentence, strict=True) for sentence in zip(self.sentences, tags, strict=True))
        return "".join("".join(f"{token}\t{tag}\n" for token, tag in sentence) + "\n" for sentence in pairs)


@dataclass(frozen=True, kw_only=True)
class _Treebank(Tagged):
    lines: list[str]
    word_lines: list[int]
    position: int  # of the tags' field

    def with_tags(self, tags: Sequence[Sequence[str]]) -> str:
        # Parsing and serialising would merge repeated comments and respell other fields.
        lines = list(self.lines)
        for index, tag in zip(self.word_lines, chain.from_iterable(tags), strict=True):
            fields = lines[index].split("\t")
            fields[self.position] = tag
            lines[index] = "\t".join(fields)
        return "\n".join(lines)


def to_tagged(
    data: Any, tags: Any = None, column: str | int | None = None, known: Collection[str] | None = None
) -> Tagged:
    """From a file, a DataFrame, or lists of tokens and of `tags`.

    `column` names or numbers the tags' column. Given a model's `known` tags, the data need not have any.
    """
    name = None if column is None else str(column)
    if not isinstance(data, str | os.PathLike | pd.DataFrame):
        return _from_lists(data, tags, known is None)
    if tags is not None:
        raise ValueError("A file or a DataFrame holds its own tags. Give tags apart only with lists of tokens.")
    if isinstance(data, pd.DataFrame):
        return _from_columns(_numbered(data), name, known is None)
    if isinstance(data, str) and " " in data and not os.path.exists(data):  # noqa: PTH110
        raise ValueError(f"There is no file {quote(data)}. To tag one sentence, put it in a list.")
    return _from_file(Source.of(data), name, known)


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Like a table from a text file: its index counts the rows."""
    return frame.rename(columns=str).set_axis(range(1, len(frame) + 1))


def _from_lists(data: Any, tags: Any, needs_tags: bool) -> Tagged:
    if needs_tags and tags is None:
        raise ValueError("These sentences have no tags. Give a list of tags for each, as a second argument.")
    try:
        cut = str.split if needs_tags else lambda text: split(" ".join(text.split()), "word")
        sentences = [cut(each) if isinstance(each, str) else list(each) for each in data]
        given = [[""] * len(each) for each in sentences] if tags is None else tags
        rows = [
            each.split() if isinstance(each, str) else ["" if pd.isna(t) else str(t) for t in each] for each in given
        ]
    except TypeError:
        raise ValueError("Give each sentence as a list of tokens, and its tags as another list.") from None
    if not sentences or len(rows) != len(sentences):
        raise ValueError(f"There are {count(len(sentences), 'sentence')} and {count(len(rows), 'list')} of tags.")
    for number, (sentence, row) in enumerate(zip(sentences, rows, strict=True), 1):
        if others := [token for token in sentence if not isinstance(token, str)]:
            raise ValueError(f"Tokens must be text, but sentence {number} holds {quote(others[0])}.")
        if len(row) != len(sentence):
            raise ValueError(f"Sentence {number} has {count(len(sentence), 'token')} and {count(len(row), 'tag')}.")
    return Tagged(sentences, rows)


def _from_file(path: Source, column: str | None, known: Collection[str] | None) -> Tagged:
    if path.is_table:
        table = path.table(footer=False)
        if not _is_header(table.columns, column):
            table = path.table(header=False, footer=False)
        return _from_columns(
            _numbered(table) if path.path.suffix.lower() in (".parquet", ".pq") else table, column, known is None
        )
    lines = path.text().split("\n")
    filled = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    if not filled:
        raise ValueError(f"Cannot read {path}: it has no tokens.")
    top = next((line for line in filled if line[0] != "#"), "")
    if ".conllu" in path.path.name.lower() or (top[:1].isdigit() and top.count("\t") == len(DEFAULT_FIELDS) - 1):
        return _from_conllu(path, lines, column or "upos")
    tabs = 2 * sum("\t" in line for line in filled) > len(filled)
    if known is not None and not tabs:
        if _is_prose(filled, known):
            sentences = [split(line, "word") for line in filled]
            return Tagged(sentences, [[""] * len(each) for each in sentences], ["Read each line as a sentence."])
        tabs = 2 * sum(len(line.split()) == 1 for line in filled) > len(filled)  # so that a token may hold a space
    return _from_columns(_grid(path, lines, "\t" if tabs else None, known is None, column), column, known is None)


def _from_conllu(path: Source, lines: list[str], column: str) -> Tagged:
    choices = [name for name in DEFAULT_FIELDS if name not in ("id", "form", "head", "deps")]
    name = DEFAULT_FIELDS[int(column) - 1] if column in map(str, range(1, 11)) else fold(column)
    if name not in choices:
        raise ValueError(f"The tags of a CoNLL-U file are in one of {listing(choices)}, not {quote(column)}.")
    position, word_lines, tokens, tags, starts = DEFAULT_FIELDS.index(name), [], [], [], []
    for index, line in enumerate(lines):
        if not line.strip() or line[0] == "#":
            continue
        fields = line.split("\t")
        try:
            if len(fields) != len(DEFAULT_FIELDS):
                raise ParseException(f"it has {count(len(fields), 'field')}, and CoNLL-U has 10 with tabs between")
            number = parse_id_value(fields[0])
        except ParseException as error:
            raise ValueError(f"Cannot read line {index + 1} of {path}: {str(error).rstrip('.')}.") from None
        if isinstance(number, int):  # not a range such as 1-2 or an empty node such as 8.1
            word_lines.append(index)
            starts.append(number == 1)
            tokens.append(fields[1])
            # A word may well have no features, but it has a part of speech even where the file does not give it.
            tags.append("" if fields[position] == "_" and name not in ("feats", "misc") else fields[position].strip())
    if not tokens:
        raise ValueError(f"Cannot read {path}: it has no tokens.")
    return _Treebank(_cut(tokens, starts), _cut(tags, starts), lines=lines, word_lines=word_lines, position=position)


def _is_prose(lines: list[str], known: Collection[str]) -> bool:
    """Whether lines of several words are sentences, not tokens with their tags."""
    telling = {tag for tag in known if any(map(str.isalnum, tag))}  # Penn's "." and "," are also tokens of prose
    rests = [line.split()[1:] for line in lines]
    spaced, tagged = sum(map(bool, rests)), sum(len(rest) < 10 and not telling.isdisjoint(rest) for rest in rests)
    return spaced > _MOST_SPACED * len(rests) and 2 * tagged <= len(rests)


def _grid(path: Source, lines: list[str], separator: str | None, even: bool, column: str | None) -> pd.DataFrame:
    """The lines as a table, indexed by their numbers. There is no quoting: a quotation mark is a token."""
    rows = {n: line.split(separator) for n, line in enumerate(lines, 1) if line.strip() and not _COMMENT.match(line)}
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    rows = {number: row for number, row in rows.items() if len(row) == width or not row[0].startswith("#")}
    for number, row in rows.items():
        if "".join(row[width:]).strip() or (even and len(row) < width):
            raise ValueError(
                f"Cannot read line {number} of {path}: it has {count(len(row), 'column')}, and most have {width}. "
                "Give each token a line, with its tag after a tab, and put an empty line between sentences."
            )
    cells = [(row + [""] * width)[:width] for row in rows.values()]
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for row in cells for cell in row):
        cells = [[cell[1:-1].replace('""', '"') for cell in row] for row in cells]
    table = pd.DataFrame(cells, list(rows), [f"column {position + 1}" for position in range(width)])
    # A sentence may well start with "Word" or "Form".
    is_data = table.iloc[1:, -1].eq(cells[0][-1]).any() if width > 1 else cells[0] != ["token"]
    if len(table) > 1 and not is_data and _is_header(cells[0], column):
        return table.iloc[1:].set_axis(cells[0], axis="columns")
    return table


def _is_header(row: Iterable[object], column: str | None) -> bool:
    named = set() if column is None or column.isdigit() else {fold(column)}
    return bool(set(map(fold, row)) & (_TOKEN_NAMES | _TAG_NAMES | named))


def _from_columns(table: pd.DataFrame, column: str | None, needs_tags: bool) -> Tagged:
    names, notes = [str(name) for name in table.columns], list(table.attrs.get("notes", []))
    if (table := table[(table.apply(as_text) != "").any(axis="columns")] if table.size else table).empty:
        raise ValueError("The table has no rows.")
    # One empty cell makes pandas turn whole numbers into floats.
    cells = [as_text(table.iloc[:, position].convert_dtypes()) for position in range(len(names))]
    sentence = next((j for j, name in enumerate(names) if words(name) & {"sentence", "sent"}), None)
    counted = len(cells) > 1 and cells[0].str.fullmatch("[0-9]+").all()
    free = [j for j, each in enumerate(cells) if j != sentence and not (counted and j == 0) and (each != "").any()]
    tag = next((j for j in free if fold(names[j]) in _TAG_NAMES), None)
    if column is not None and (needs_tags or (column.isdigit() and len(free) > 1)):
        positions = {str(j + 1): j for j in range(len(names))}
        tag = positions[column] if column in positions else names.index(str(find_column(table, column)))
    if not (free := [j for j in free if j != tag]):
        raise ValueError(f"There is no column of tokens among {listing(names)}. Give each token a row.")
    token = next((j for j in free if fold(names[j]) in _TOKEN_NAMES), free[0])

    if not needs_tags:
        tag = None
    elif tag is None:
        tag = next((j for j in reversed(free) if j != token), None)
        if tag is None:
            raise ValueError("There is no column of tags. Give each token a line, with its tag after a tab.")
        if cells[tag].nunique() > 2 * cells[token].nunique():
            raise ValueError(f"{quote(names[tag])} has too many values to be the tags. Name or number their --column.")
    if tag is not None:
        notes.append(f"The tokens are in {quote(names[token])} and the tags in {quote(names[tag])}.")
    if isinstance(table.iloc[0, token], list | np.ndarray):  # a sentence a row, as Parquet can hold them
        lists = _from_lists(table.iloc[:, token], None if tag is None else table.iloc[:, tag], needs_tags)
        return replace(lists, notes=notes)
    if (is_empty := (cells[token] == "").to_numpy(bool)).mean() > 0.5:
        raise ValueError(f"Most cells of {quote(names[token])} are empty. Name the tokens' column token in a header.")
    if (is_spaced := cells[token].str.contains(r"\s").to_numpy(bool)).mean() > 0.5:
        raise ValueError(
            f"Most cells of {quote(names[token])} hold several words, as does {first(cells[token], is_spaced)}. Give "
            "each token a row. To tag whole sentences, put one on each line of a .txt file."
        )

    if sentence is None and counted and (cells[0] != cells[0].shift()).mean() < 0.5:
        sentence = 0  # it numbers the sentences, not the tokens
    if sentence is None:
        starts = np.diff(table.index, prepend=-1) > 1  # after an empty row
        if counted:
            starts |= np.diff(cells[0].astype(float), prepend=0) < 0  # or where the tokens' numbers start again
    else:
        numbers = cells[sentence].where(cells[sentence] != "").ffill().fillna("")  # often given on the first row only
        starts = np.diff(pd.factorize(numbers)[0], prepend=-1) != 0
    tags = [""] * len(table) if tag is None else cells[tag].tolist()
    if is_empty.any():
        row = table.index[is_empty][0]
        notes.append(f"Left out {count(is_empty.sum(), 'row')} without a token, the first in row {row}.")
    starts = np.diff(np.cumsum(starts)[~is_empty], prepend=-1) > 0
    tokens, tags = (list(compress(part, ~is_empty)) for part in (cells[token], tags))
    return Tagged(_cut(tokens, starts), _cut(tags, starts), notes)


def _cut(items: list[str], starts: Iterable[bool]) -> list[list[str]]:
    sentences: list[list[str]] = []
    for item, start in zip(items, starts, strict=True):
        if start or not sentences:
            sentences.append([])
        sentences[-1].append(item)
    return sentences
