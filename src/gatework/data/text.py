"""Plain text: reading it, and cutting it into characters or words."""

import os
import re
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path

from gatework.data.tables import read_bytes

UNITS = ("character", "word")

# Scripts without spaces go a character at a time. Python's \w lacks the combining marks of Indic scripts and others.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_LETTERS = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff])+"
_WORD = re.compile(rf"{_LETTERS}(?:['’]{_LETTERS})*|\S|\n")
_CLOSE_UP = re.compile(rf" (?=[\n.,;:!?)\]%])|(?<=[\n(\[]) |(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file, perhaps gzipped, with every line ending as "\\n"."""
    try:
        text = read_bytes(Path(path)).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: byte {error.start:,} is not UTF-8. Save it as UTF-8 text.") from None
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split(text: str, unit: str) -> list[str]:
    """The characters, or else the words, punctuation marks and line ends. An accent reads alike in either encoding."""
    text = unicodedata.normalize("NFC", text)
    return list(text) if unit == "character" else _WORD.findall(text)


def join(symbols: Iterable[str], unit: str) -> str:
    """Undo `split`, as far as the spaces between words can be guessed."""
    return "".join(symbols) if unit == "character" else _CLOSE_UP.sub("", " ".join(symbols))
