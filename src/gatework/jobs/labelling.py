"""What the classifier and the tagger share: held-out examples, the length of a run, and batches to predict in."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from gatework.data.columns import Integers
from gatework.jobs.training import Rows

MAX_CLASSES = 10_000
_MOST_HELD_OUT = 2_000
_PADDED_STEPS = 16_384  # of one batch to predict


def hold_out(groups: Integers, share: float, seed: int) -> tuple[Rows, Rows]:
    """The examples to train on, and about `share` of each group to validate on. A rare group is left whole."""
    every = math.ceil(max(1 / share, len(groups) / _MOST_HELD_OUT))
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), groups))
    is_first = np.diff(groups[order], prepend=-1) != 0
    held = (np.arange(len(order)) % every == every - 1) & ~is_first
    return np.sort(order[~held]), np.sort(order[held])


def plan_steps(lengths: Integers, batch_size: int, *, passes: int, fewest: int, work: float) -> int:
    """Steps for `passes` over the examples, or as many as read `work` of their items, but for two passes at least."""
    batches = math.ceil(len(lengths) / batch_size)
    affordable = max(2 * batches, int(batches * work / max(int(lengths.sum()), 1)))
    return max(fewest, min(passes * batches, affordable))


def by_length(lengths: Integers, rows: Rows) -> Iterator[Rows]:
    """Positions in `rows`, in batches of similar length and bounded size."""
    order = np.argsort(-lengths[rows], kind="stable")
    while len(order):
        size = max(1, _PADDED_STEPS // max(int(lengths[rows[order[0]]]), 1))
        yield order[:size]
        order = order[size:]


def soft_errors(logits: Tensor, answers: Tensor) -> Tensor:
    """For each row, the chance that a label drawn at temperature 1/2 is wrong.

    On a few held-out examples the error rate is too noisy to choose weights by, and the loss turns back up while the
    answers still improve.
    """
    return 1 - (2 * logits).softmax(1).gather(1, answers[:, None])[:, 0]


def small_embedding(symbols: int, width: int, deviation: float) -> nn.Embedding:
    """Torch's own start, N(0, 1), would leave a rare symbol's vector as noise."""
    embedding = nn.Embedding(symbols, width)
    nn.init.normal_(embedding.weight, std=deviation)
    return embedding
