import numpy as np
import pytest

from gatework.jobs.batches import hold_out, sized_batches

TENTH = {"one_in": 10, "fewest": 500, "most": 150}


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_its_share_and_none_leaves_training(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat(np.arange(32), [600, 300, *[1] * 30]))
    kept, held = hold_out(range(len(classes)), seed, **TENTH, classes=classes)
    assert sorted([*kept, *held]) == list(range(len(classes)))
    assert np.bincount(classes[held]).tolist() == [60, 30]


def test_equal_inputs_are_held_out_together_and_a_small_set_is_left_whole():
    kept, held = hold_out([number % 3000 for number in range(5000)], 1, **TENTH)
    assert sorted([*kept, *held]) == list(range(5000))
    assert len(set(held % 3000)) == 150
    assert not set(held % 3000) & set(kept % 3000)
    assert len(hold_out([*range(499)] * 2, 1, **TENTH)[1]) == 0


def test_one_long_example_does_not_pad_the_others():
    lengths = np.array([5, 100_000, 0, *[7] * 5_000])
    batches = sized_batches(np.arange(len(lengths)), lengths)
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.01 * lengths.sum()


@pytest.mark.parametrize("seed", range(5))
def test_batches_hold_each_row_once_and_stay_within_their_size(seed):
    rng = np.random.default_rng(seed)
    lengths, rows = (rng.pareto(1, 3000) * 5).astype(np.int64), np.arange(0, 3000, 2)
    for shuffler in (None, rng):
        batches = sized_batches(rows, lengths, 200, shuffler)
        assert sorted(np.concatenate(batches)) == list(rows)
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= 200 for batch in batches)
