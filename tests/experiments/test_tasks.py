"""Each generator against a plain reading of its paper, one sequence at a time."""

import re

import numpy as np
import pytest

from gatework import experiments

# The Reber grammar, as a regular expression.
REBER = "B(?:TS*X(?:XT*VP)*(?:S|XT*VV)|PT*V(?:V|P(?:XT*VP)*(?:S|XT*VV)))E"


def each(generator, *arguments, count=400, **options):
    data = generator(np.random.default_rng(0), count, *arguments, **options)
    assert (len(data.lengths), data.lengths.sum()) == (count, len(data.x))
    ys = np.split(data.y, data.starts[1:]) if data.has_step_targets else data.y
    return list(zip(np.split(data.x, data.starts[1:]), ys, strict=True))


def spelt(tokens, symbols="BTPSXVE"):
    return "".join(symbols[token] for token in tokens)


def test_reber_strings_are_grammatical_and_twelve_long_on_average():
    strings = []
    for x, y in each(experiments.embedded_reber, count=2000):
        assert list(y.argmax(1)[:-1]) == list(x[1:])
        strings.append(spelt([*x, y[-1].argmax()]))
        assert re.fullmatch(rf"B([TP]){REBER}\1E", strings[-1])
    assert min(map(len, strings)) == 9
    assert np.mean([len(string) for string in strings]) == pytest.approx(12, abs=0.3)


def test_the_legal_symbols_are_those_that_do_follow():
    sequences, followers = each(experiments.embedded_reber, count=3000, legal=True, continual=True), {}
    for x, _ in sequences:
        for end, following in enumerate(spelt(x[1:]) + "B", 1):
            followers.setdefault(spelt(x[:end]), []).append(following)
    for x, y in sequences[:200]:
        for end, row in enumerate(y, 1):
            seen, legal = followers[spelt(x[:end])], set(spelt(np.flatnonzero(row)))
            assert set(seen) == legal or (set(seen) < legal and len(seen) < 20 and len(legal) == 2)


@pytest.mark.parametrize("random", [False, True])
def test_fillers_end_as_they_began(random):
    sequences = each(experiments.filler, 6, random=random)
    for x, y in sequences:
        assert list(y.argmax(1)) == [*x[1:], x[0]]
        assert x[0] in (5, 6)
        assert x[1:].max() < 5
    assert (len({tuple(x) for x, _ in sequences}) == 2) != random


def test_long_lags_have_the_papers_lengths():
    sequences = each(experiments.long_lag, 50, 7, count=2000)
    for x, y in sequences:
        assert re.fullmatch(rf"b{'xy'[y.argmax()]}a{{50,}}e", spelt(x, "aaaaaaaebxy"))
    assert min(len(x) for x, _ in sequences) + 1 == 50 + 4
    assert np.mean([len(x) + 1 for x, _ in sequences]) == pytest.approx(50 + 13, abs=0.7)


def test_two_classes_have_the_papers_noise():
    clean = each(experiments.two_classes)
    assert all(list(x[:3, 0]) == [2 * y[0] - 1] * 3 for x, y in clean)
    assert {len(x) for x, _ in clean} == set(range(100, 111))
    assert np.concatenate([x[3:] for x, _ in clean]).var() == pytest.approx(0.2, rel=0.03)
    noisy = each(experiments.two_classes, noisy_signal=True)
    assert np.var([x[:3] - (2 * y - 1) for x, y in noisy]) == pytest.approx(0.2, rel=0.15)
    blurred = each(experiments.two_classes, targets=(0.2, 0.8), target_variance=0.1, count=2000)
    assert np.mean([(y - (0.5 - 0.3 * x[0])) ** 2 for x, y in blurred]) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    ("generator", "target", "lowest", "neutral"),
    [(experiments.adding, lambda a, b: 0.5 + (a + b) / 4, -1, 0), (experiments.multiplication, np.multiply, 0, 1)],
)
def test_marked_values_make_the_target(generator, target, lowest, neutral):
    sequences = each(generator)
    for x, y in sequences:
        first, second = np.flatnonzero(x[:, 1] == 1)
        assert first < 10
        assert second < 50
        assert y[0] == pytest.approx(target(x[first, 0], x[second, 0]))
        assert list(np.flatnonzero(x[:, 1] == -1)) == [0, len(x) - 1][int(first == 0) :]
        assert first or x[0, 0] == neutral
    assert min(x[:, 0].min() for x, _ in sequences) == pytest.approx(lowest, abs=0.001)


@pytest.mark.parametrize("windows", [[(10, 20), (50, 60)], [(10, 20), (33, 43), (66, 76)]])
def test_temporal_order_names_its_symbols(windows):
    places = []
    for x, y in each(experiments.temporal_order, len(windows)):
        text = spelt(x, "EBabcd01")
        assert re.fullmatch("E[a-d01]{98,108}B", text)
        assert int("".join(re.findall("[01]", text)), 2) == y.argmax()
        places.append(np.flatnonzero(x >= 6) + 1)
    assert list(zip(np.min(places, 0), np.max(places, 0), strict=True)) == windows


def test_timing_tasks():
    for x, y in each(experiments.spike_delays, 10, (0, 2)):
        assert list(x[:, 0]) == [0] * (9 + int(y[0])) + [1]
    for x, y in each(experiments.timed_spikes, 10, (0, 2)):
        assert set(x[:, 0]) == {len(x) - 10}
        assert list(y[:, 0]) == [0] * (len(x) - 1) + [1]
    for shape, values in {"cosine": [0.5, 1, 0.5, 0], "triangle": [0.5, 1, 0.5, 0], "rectangle": [0, 0, 1, 0]}.items():
        np.testing.assert_allclose(each(experiments.periodic, 4, shape)[1][1][:, 0], values, atol=1e-7)


def test_the_two_limits():
    for x, y in each(experiments.delayed_xor, 10):
        first, second = np.flatnonzero(x[:, 1])
        assert second < 5
        assert y[0] == (x[first, 0] * x[second, 0] == -1)
    for x, y in each(experiments.counting):
        assert 150 <= len(x) <= 200
        assert list(np.flatnonzero(x[::-1])) == [99 + y[0]]


@pytest.mark.parametrize(
    ("generator", "options", "message"),
    [
        (experiments.adding, {"length": 5}, "at least 20"),
        (experiments.adding, {"length": 100.5}, "whole"),
        (experiments.two_classes, {"signal": 0}, "signal"),
        (experiments.two_classes, {"targets": (0, 1, 2)}, "two targets"),
        (experiments.spike_delays, {"delays": (-10, 0)}, "delays"),
        (experiments.counting, {"ages": (3, 4, 5)}, "two different ages"),
    ],
)
def test_settings_that_make_no_task_are_refused(generator, options, message):
    with pytest.raises(ValueError, match=message):
        generator(np.random.default_rng(0), 1, **options)


@pytest.mark.parametrize("name", [name for name in experiments.__all__ if name != "Sequences"])
def test_every_generator_gives_no_sequences_and_refuses_a_seed_for_a_generator(name):
    generator = getattr(experiments, name)
    assert [len(part) for part in generator(np.random.default_rng(0), 0)] == [0, 0, 0]
    with pytest.raises(ValueError, match="default_rng"):
        generator(0, 1)
