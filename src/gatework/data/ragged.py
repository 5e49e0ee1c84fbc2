"""Sequences of different lengths, stored end to end and padded a batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Ragged:
    """One or more arrays that differ only in the length of their first axis."""

    def __init__(self, sequences: Sequence[NDArray[Any]]) -> None:
        self.values = np.concatenate(sequences)
        self.lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, rows: NDArray[np.int64], fill: float = 0) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Those sequences as [rows, steps, ...], with at least one step, and their lengths."""
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max(initial=1))
        within = steps < lengths[:, None]
        batch = np.full((*within.shape, *self.values.shape[1:]), fill, self.values.dtype)
        batch[within] = self.values[(self.starts[rows, None] + steps)[within]]
        return batch, lengths
