"""What the jobs that write sequences share: batches of equal size, held-out rows and error rates."""

from collections.abc import Hashable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from gatework.jobs.training import Rows

_FEWEST_TO_HOLD_OUT = 1000  # a twentieth of fewer is too noisy to stop by
_MOST_HELD_OUT = 1000
_BATCHES_A_POOL = 64


def sized_batches(rows: Rows, lengths: Rows, size: int, rng: np.random.Generator | None = None) -> list[Rows]:
    """Batches of similar lengths that hold, with padding, about `size` steps or else one row. `rng` shuffles them."""
    rows = rows if rng is None else rng.permutation(rows)
    bounds = np.maximum(lengths[rows], 1.0)
    pools = [np.arange(len(rows))]
    if rng is not None:
        pools = np.array_split(pools[0], 1 + int(bounds.sum()) // (size * _BATCHES_A_POOL))
        bounds *= rng.uniform(1, 1.25, len(rows))  # or else a small set would give the same batches at every pass
    batches = []
    for pool in pools:
        left = pool[np.argsort(-bounds[pool], kind="stable")]
        while len(left):
            taken = max(1, int(size / bounds[left[0]]))
            batches.append(rows[left[:taken]])
            left = left[taken:]
    return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]


def hold_out(inputs: Sequence[Hashable], seed: int) -> tuple[Rows, Rows]:
    """The rows to train on and those to validate on. Rows with equal inputs stay together."""
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(each, len(numbers)) for each in inputs])
    held = min(len(numbers) // 20, _MOST_HELD_OUT) if len(numbers) >= _FEWEST_TO_HOLD_OUT else 0
    is_held = np.random.default_rng(seed).permutation(len(numbers))[groups] < held
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def error_rates(outputs: Sequence[Sequence[str]], answers: Sequence[Sequence[Sequence[str]]]) -> tuple[float, float]:
    """The share of outputs that equal none of their answers, and the edits to each one's nearest over its length."""
    nearest = [
        min((Levenshtein.distance(output, answer), -len(answer)) for answer in allowed)
        for output, allowed in zip(outputs, answers, strict=True)
    ]
    wrong, edits = sum(distance > 0 for distance, _ in nearest), sum(distance for distance, _ in nearest)
    return wrong / len(nearest), edits / max(1, -sum(length for _, length in nearest))
