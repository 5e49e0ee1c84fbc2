"""The sizes of the network and of its training, from the amount of data."""

from typing import NamedTuple

import numpy as np

from gatework.jobs.training import Rows

_PASSES = 30
_FEWEST_STEPS = 1200
_MOST_SYMBOLS_READ = 6_500_000  # over a whole run, which keeps it to minutes on a CPU
_COSTLY_VOCABULARY = 4000  # of targets: this many double the work for each symbol


class Plan(NamedTuple):
    hidden_size: int
    batch_symbols: int
    steps: int
    learning_rate: float
    dropout: float
    smoothing: float


def plan_training(lengths: Rows, target_symbols: int, steps: int | None) -> Plan:
    """`lengths` holds the longer side of each training pair."""
    total = int(lengths.sum())
    is_large = total >= 300_000
    rows = 128 if is_large else 64 if total >= 50_000 else 32
    batch_symbols = int(min(rows * lengths.mean(), 1536))
    most = _MOST_SYMBOLS_READ / (1 + target_symbols / _COSTLY_VOCABULARY)
    steps = steps or max(_FEWEST_STEPS, int(min(_PASSES * total, most) / batch_symbols))
    # Dropout slows learning, and pays only where the same pairs come round often.
    dropout = float(np.interp(steps * batch_symbols / total, [10, 25], [0, 0.2]))
    # Smoothing takes its share from every right symbol, so on long targets a false early end would come out likelier.
    smoothing = min(0.1, 5 / int(lengths.max()))
    return Plan(128 if is_large else 64, batch_symbols, steps, 3e-3 if is_large else 5e-3, dropout, smoothing)
