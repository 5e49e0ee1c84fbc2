"""One side of the pairs: how its texts are cut into symbols, and which symbols the model knows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from gatework.data.columns import count
from gatework.data.ragged import Ragged
from gatework.data.text import compose
from gatework.data.vocabulary import UNKNOWN, Vocabulary, commonest

UNITS = ("character", "token")

_MOST_SYMBOLS = 10_000
_MOST_IN_AN_ALPHABET = 500


def cut(text: str, unit: str) -> list[str]:
    text = compose(text)
    return list(text) if unit == "character" else text.split()


def choose_unit(texts: Sequence[str]) -> str:
    """Tokens where they form an alphabet, as phonemes do: few, and hardly any seen just once. Otherwise characters."""
    counts = Counter(chain.from_iterable(map(str.split, texts)))
    is_spaced = counts.total() >= 1.5 * len(texts)
    is_closed = sum(times == 1 for times in counts.values()) <= 0.05 * len(counts)
    return "token" if is_spaced and is_closed and len(counts) <= _MOST_IN_AN_ALPHABET else "character"


def learn_symbols(sequences: Sequence[list[str]], unit: str, *, is_source: bool) -> dict[str, Any]:
    """The arguments of `Symbols`, as JSON values."""
    known = commonest(sequences, most=_MOST_SYMBOLS)
    if is_source and unit == "token" and len(known) > _MOST_IN_AN_ALPHABET:
        known = commonest(sequences, least=2, most=_MOST_SYMBOLS) or known  # the rest teach what an unknown word is
    return {"unit": unit, "known": known, "longest": max(map(len, sequences))}


class Symbols:
    def __init__(self, unit: str, known: Sequence[str], longest: int) -> None:
        if unit not in UNITS or not all(isinstance(symbol, str) for symbol in known) or not 0 < longest < 2**16:
            raise ValueError("its symbols are not sound")
        self.unit, self.vocabulary, self.longest = unit, Vocabulary(known), int(longest)

    def __str__(self) -> str:
        return f"by {self.unit} ({count(len(self.vocabulary.symbols), 'kind')})"

    def cut(self, text: str) -> list[str]:
        return cut(text, self.unit)

    def encode(self, sequences: Iterable[list[str]]) -> Ragged:
        return Ragged([self.vocabulary.encode(symbols) for symbols in sequences])

    def decode(self, numbers: Iterable[int]) -> list[str]:
        unknown = "\ufffd" if self.unit == "character" else "<unk>"
        return [unknown if number == UNKNOWN else self.vocabulary.decode([number])[0] for number in numbers]

    def join(self, symbols: Iterable[str]) -> str:
        return ("" if self.unit == "character" else " ").join(symbols)
