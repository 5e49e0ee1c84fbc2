"""Beam search over a batch, for any model that scores the next token."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes each beam's last token and the place of the beam that it grew from, both [batch, beams]. Gives the next
token's log-probabilities, [batch, beams, tokens], and a value to keep for this step, [batch, beams, any]."""


class Beams(NamedTuple):
    tokens: Tensor  # [batch, beams, steps], with the end token from the first end on
    scores: Tensor  # [batch, beams], log-probabilities, best first; minus infinity where there are too few sequences
    kept: Tensor  # [batch, beams, steps, any]


def search(advance: Advance, end: int, limits: Tensor, beam_size: int, length_penalty: float = 0.0) -> Beams:
    """Grow sequences from the token `end`, which is the last of the tokens, until all have come to it again.

    A finished sequence keeps its place in the beam until better ones push it out. One that holds its sample's limit of
    tokens must end next, and pays that token's price, so every score is a whole sequence's log-probability.
    Sequences compete by score / length ** `length_penalty`, or else a few short ones would crowd out every long one.
    """
    batch, device = len(limits), limits.device
    tokens = torch.full((batch, 1), end, device=device)
    parents, scores = torch.zeros_like(tokens), torch.zeros(batch, 1, device=device)
    ended = torch.zeros(batch, 1, dtype=torch.bool, device=device)
    lengths = torch.ones(batch, 1, device=device)  # of each beam once it has grown, counting the end
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    while not history or not ended.all():
        log_probabilities, kept = advance(tokens, parents)
        if log_probabilities.isnan().any():
            raise ValueError("the model's outputs are NaN. Look for NaN or infinite values in its input and weights")
        grown = scores[..., None] + log_probabilities.masked_fill(ended[..., None], 0)
        grown[..., :end].masked_fill_((ended | (limits[:, None] <= len(history)))[..., None], -math.inf)
        merits = grown / lengths[..., None] ** length_penalty if length_penalty else grown
        places = merits.flatten(1).topk(min(beam_size, grown.shape[1] * grown.shape[2])).indices
        scores, parents, tokens = grown.flatten(1).gather(1, places), places // (end + 1), places % (end + 1)
        tokens = tokens.masked_fill(scores == -math.inf, end)
        ended = tokens == end
        lengths = lengths.gather(1, parents) + ~ended
        history.append((tokens, parents, kept))

    samples = torch.arange(batch, device=device)[:, None]
    places = torch.arange(scores.shape[1], device=device).expand_as(scores)
    backwards = []
    for tokens, parents, kept in reversed(history):
        chosen, places = tokens[samples, places], parents[samples, places]
        backwards.append((chosen, kept[samples, places]))
    all_tokens, all_kept = (torch.stack(parts[::-1], 2) for parts in zip(*backwards, strict=True))
    return Beams(all_tokens, scores, all_kept)
