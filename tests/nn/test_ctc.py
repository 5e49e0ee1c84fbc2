import itertools
import math
from collections import defaultdict

import pytest
import torch

import gatework as gw


def collapse(path, blank):
    return tuple(label for label, _ in itertools.groupby(path) if label != blank)


def labellings(logits, blank=0):
    """Every labelling's probability, summed over every path."""
    probabilities, sums = logits.softmax(-1).tolist(), defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        sums[collapse(path, blank)] += math.prod(frame[label] for frame, label in zip(probabilities, path, strict=True))
    return sums


def ragged_logits(lengths, classes, seed=0):
    shape = (max(lengths), len(lengths), classes)
    logits = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    for sample, length in enumerate(lengths):
        logits[length:, sample] = math.nan
    return logits


@pytest.mark.parametrize("joined", [False, True])
def test_loss_is_the_sum_over_paths(joined):
    lengths, targets = [5, 3, 4, 0, 2], [[1, 2, 1], [2, 2], [], [], [1]]
    logits = ragged_logits(lengths, 3)
    given = [x for row in targets for x in row] if joined else [row + [-9] * (4 - len(row)) for row in targets]
    losses = gw.nn.ctc_loss(logits, given, lengths, list(map(len, targets)), reduction="none")
    expected = [-math.log(labellings(logits[:n, i])[tuple(targets[i])]) for i, n in enumerate(lengths)]
    assert losses.tolist() == pytest.approx(expected, abs=1e-12)


def test_loss_has_torchs_arguments_and_mean():
    logits, targets = torch.randn(6, 2, 4), torch.tensor([[0, 1, 1], [2, 0, 0]])
    expected = torch.nn.functional.ctc_loss(logits.log_softmax(-1), targets, [6, 4], [3, 1], 3)
    torch.testing.assert_close(
        gw.nn.ctc_loss(logits.transpose(0, 1), targets, [6, 4], [3, 1], 3, batch_first=True), expected
    )


def test_gradient_is_right_for_any_input_and_ignores_padding():
    def loss(logits):
        return gw.nn.ctc_loss(logits, [[1, 1], [2, 0], [0, 0]], [4, 2, 3], [2, 1, 0])

    logits = ragged_logits([4, 2, 3], 3)
    assert torch.autograd.gradcheck(loss, logits.nan_to_num().requires_grad_())
    (gradient,) = torch.autograd.grad(loss(logits.requires_grad_()), logits)
    assert (gradient[logits.isnan()] == 0).all()


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("targets", [[], [[], []]])
def test_all_targets_may_be_empty(steps, targets):
    logits = torch.randn(steps, 2, 3, requires_grad=True)
    loss = gw.nn.ctc_loss(logits, targets, None, [0, 0], reduction="sum")
    expected = -logits.log_softmax(-1)[..., 0].sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


def test_refuses_exactly_where_torchs_loss_is_infinite():
    logits = torch.zeros(5, 1, 3)
    for frames, target in itertools.product(range(1, 6), itertools.product([1, 2], repeat=3)):
        arguments = torch.tensor([target]), [frames], [3]
        if torch.nn.functional.ctc_loss(logits.log_softmax(-1), *arguments).isinf():
            with pytest.raises(ValueError, match=f"sample 0 has {frames} and needs"):
                gw.nn.ctc_loss(logits, *arguments)
        else:
            assert gw.nn.ctc_loss(logits, *arguments).isfinite()


@pytest.mark.parametrize(
    ("targets", "lengths", "sizes", "message"),
    [
        ([[1, 1], [1, 2], [2, 2]], [2, 2, 1], [2, 2, 2], "sample 0 has 2 and needs 3, sample 2 has 1 and needs 3"),
        ([[1, 1], [1, 0], [3, 2]], None, [1, 2, 2], "not the blank, 0. Look at the targets of sample 1, sample 2"),
        ([[1], [1], [1]], [4, 5, 4], [1, 1, 1], "from 0 to 4, but sample 1 has 5"),
        ([[1], [1], [1]], None, [1, 1, 2], "target_lengths must be from 0 to 1"),
        ([1, 2, 1], None, [1, 1, 0], "add up to 2"),
        ([[1.5], [1], [1]], None, None, "whole numbers"),
    ],
)
def test_loss_names_what_is_wrong(targets, lengths, sizes, message):
    with pytest.raises(ValueError, match=message):
        gw.nn.ctc_loss(torch.zeros(4, 3, 3), targets, lengths, sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_class_may_be_masked_with_minus_infinity_unless_a_target_needs_it(dtype):
    logits = ragged_logits([6, 4], 3).to(dtype).requires_grad_()
    masked = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
    found, expected = (gw.nn.ctc_loss(each, [[1, 2], [2, 2]], [6, 4], [2, 2]) for each in (masked, logits))
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, logits)] for loss in (found, expected)))
    with pytest.raises(ValueError, match=r"every path to the targets of sample 1\."):
        gw.nn.ctc_loss(masked, [[1, 2], [2, 3]], [6, 4], [2, 2])


def test_greedy_merges_repeats_and_then_drops_blanks():
    paths = torch.tensor([[1, 1, 0, 1, 2, 2], [0, 2, 0, 0, 1, 1], [1, 1, 1, 1, 1, 1]])
    logits = torch.nn.functional.one_hot(paths).float()
    assert gw.nn.ctc_greedy(logits, [6, 4, 0], batch_first=True) == [[1, 1, 2], [2], []]
    assert gw.nn.ctc_greedy(logits.transpose(0, 1), blank=2) == [[1, 0, 1], [0, 0, 1], [1]]


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_gives_every_labelling_its_probability(blank):
    lengths = [5, 0, 1, 4]
    logits = ragged_logits(lengths, 3, seed=blank)
    for sample, found in enumerate(gw.nn.ctc_beam_search(logits, lengths, beam_size=100, blank=blank)):
        exact = sorted(labellings(logits[: lengths[sample], sample], blank).items(), key=lambda item: -item[1])
        assert [tuple(each.tokens) for each in found] == [tokens for tokens, _ in exact]
        assert [math.exp(each.score) for each in found] == pytest.approx([p for _, p in exact], rel=1e-12)


@pytest.mark.parametrize("beam_size", [1, 2, 5])
def test_a_narrow_beam_sums_the_paths_whose_prefixes_all_stayed_in_it(beam_size):
    logits = ragged_logits([6] * 8, 4, seed=beam_size)
    for sample, found in enumerate(gw.nn.ctc_beam_search(logits, beam_size=beam_size)):
        paths = {(): 1.0}
        for frame in logits[:, sample].softmax(-1).tolist():
            paths = {(*path, label): p * q for path, p in paths.items() for label, q in enumerate(frame)}
            sums = defaultdict(float)
            for path, p in paths.items():
                sums[collapse(path, 0)] += p
            best = sorted(sums, key=sums.get, reverse=True)[:beam_size]
            paths = {path: p for path, p in paths.items() if collapse(path, 0) in best}
        assert [tuple(each.tokens) for each in found] == best
        assert [math.exp(each.score) for each in found] == pytest.approx([sums[tokens] for tokens in best], rel=1e-12)


def test_the_likeliest_labelling_need_not_have_the_likeliest_path():
    logits = torch.tensor([[[0.6, 0.4, 0.0]]] * 2).log()
    assert gw.nn.ctc_greedy(logits) == [[]]
    assert gw.nn.ctc_beam_search(logits) == [
        [([1], pytest.approx(math.log(0.64))), ([], pytest.approx(math.log(0.36)))]
    ]


@pytest.mark.parametrize("decode", [gw.nn.ctc_greedy, gw.nn.ctc_beam_search])
def test_decoding_refuses_nan(decode):
    with pytest.raises(ValueError, match="NaN or infinite in sample 1"):
        decode(ragged_logits([3, 2], 3))
