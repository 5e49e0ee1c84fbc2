import numpy as np
import pytest

from gatework.jobs.labelling import by_length, hold_out


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_its_share_and_none_leaves_training(seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(np.arange(32), [600, 300, *[1] * 30]))
    kept, held = hold_out(groups, 0.1, seed)
    assert sorted([*kept, *held]) == list(range(len(groups)))
    assert np.bincount(groups[held]).tolist() == [60, 30]


def test_one_long_example_does_not_pad_the_others():
    lengths = np.array([5, 100_000, 0, *[7] * 5_000])
    rows = np.arange(len(lengths))[::-1]
    batches = [rows[positions] for positions in by_length(lengths, rows)]
    assert sorted(np.concatenate(batches)) == sorted(rows)
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.01 * lengths.sum()
