import torch

from gatework.nn import beam


def test_a_length_penalty_keeps_short_sequences_from_crowding_out_a_long_one():
    """Token 0 has a chance of 0.9 for forty steps, and then the end is certain. Any early end is likelier in all."""

    def best(length_penalty):
        steps = iter(range(99))

        def advance(tokens, parents):
            chances = torch.tensor([0.9, 0.1] if next(steps) < 40 else [0.0, 1.0])
            return chances.log().expand(*tokens.shape, 2), torch.zeros(*tokens.shape, 0)

        return int((beam.search(advance, 1, torch.tensor([50]), 3, length_penalty).tokens[0, 0] == 0).sum())

    assert (best(0), best(1)) == (0, 40)
