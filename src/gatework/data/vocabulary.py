"""Symbols to numbers and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

UNKNOWN = 0


class Vocabulary:
    """Numbers `symbols` from `reserved` on. The numbers below are the caller's, and 0 stands for any other symbol."""

    def __init__(self, symbols: Sequence[str], reserved: int = 1) -> None:
        self.symbols, self.reserved = list(symbols), reserved
        self._numbers = {symbol: number for number, symbol in enumerate(symbols, reserved)}

    def __len__(self) -> int:
        return self.reserved + len(self.symbols)

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._numbers

    def encode(self, symbols: Iterable[str]) -> NDArray[np.int64]:
        return np.fromiter(map(self._numbers.get, symbols, repeat(UNKNOWN)), np.int64)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        """The symbols, without those of reserved numbers."""
        return [self.symbols[number - self.reserved] for number in numbers if number >= self.reserved]


def commonest(sequences: Iterable[Iterable[str]], *, least: int = 1, most: int | None = None) -> list[str]:
    """Up to `most` of the symbols that occur `least` times or more, the commonest first."""
    counts = Counter(chain.from_iterable(sequences))
    return [symbol for symbol, count in counts.most_common(most) if count >= least]
