import copy

import numpy as np

import gatework as gw
from gatework.online import Learner
from gatework.online.streams import Streams


def by_hand(learner, x, y, starts, steps, tolerance):
    def is_clean(start, length, learn):
        learner.reset()
        for row in range(start, start + length):
            prediction = learner.step(x[row], y[row] if learn else None)
            if abs(prediction - y[row]) >= tolerance:
                return False
        return True

    for number, (firsts, lengths) in enumerate(zip(starts, steps, strict=True), 1):
        is_clean(firsts[0], lengths[0], learn=True)
        if all(is_clean(*stream, learn=False) for stream in zip(firsts[1:], lengths[1:], strict=True)):
            return number, True
    return len(starts), False


def test_rounds_are_streams_that_end_at_their_first_miss(monkeypatch):
    monkeypatch.setattr("gatework.online.streams._STEPS_PER_CALL", 20)
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 1)).astype(np.float32)
    y = np.where(rng.random((200, 1)) < 0.2, np.nan, x)
    starts, steps = rng.integers(150, size=(500, 4)), rng.integers(10, 30, (500, 4))
    learner = Learner(gw.cells.lstm, 1, 4, 1, learning_rate=0.01)
    twin, streams = copy.deepcopy(learner), Streams(learner, x, y, 0.2)
    done, is_solved = 0, False
    while not is_solved and done < 500:
        taken, is_solved = streams.rounds(starts[done:], steps[done:])
        done += taken
    assert (done, is_solved) == by_hand(twin, x, y, starts, steps, 0.2)
    assert 10 < done < 500
    for name, weight in learner.weights.items():
        np.testing.assert_array_equal(weight, twin.weights[name])
