import numpy as np
import pytest

from gatework.jobs.transduction import error_rates, hold_out, sized_batches


@pytest.mark.parametrize("seed", range(5))
def test_batches_hold_each_row_once_and_stay_within_their_size(seed):
    rng = np.random.default_rng(seed)
    lengths, rows = (rng.pareto(1, 3000) * 5).astype(np.int64), np.arange(0, 3000, 2)
    for shuffler in (None, rng):
        batches = sized_batches(rows, lengths, 200, shuffler)
        assert sorted(np.concatenate(batches)) == list(rows)
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= 200 for batch in batches)


def test_equal_inputs_are_held_out_together_and_a_small_set_is_left_whole():
    training, held_out = hold_out([number % 2000 for number in range(5000)], seed=1)
    assert sorted([*training, *held_out]) == list(range(5000))
    assert len(set(held_out % 2000)) == 100
    assert not set(held_out % 2000) & set(training % 2000)
    assert len(hold_out(range(999), seed=1)[1]) == 0


def test_error_rates_count_edits_to_the_nearest_answer():
    assert error_rates(["kitten", "ab", ""], [["sitting"], ["xyz", "ab"], ["abc"]]) == (2 / 3, (3 + 0 + 3) / 12)
    assert error_rates([["AH", "B"]], [[["A", "HB"]]]) == (1, 1)
    assert error_rates([""], [[""]]) == (0, 0)
