"""Running a language model over tokens, with its state carried: to score them, or to draw more."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gatework.data.columns import Floats, Integers
from gatework.jobs.language.runs import advance

_MOST_LOGITS = 1 << 22  # computed at once
_MOST_TOKENS = 1 << 14
_OVERFLOW = "The network overflows on so long a text. Train a cell with bounded states."


def score(network: nn.Sequential, tokens: Integers, lengths: Integers) -> tuple[Floats, Tensor]:
    """Each padded row's summed loss over all its tokens but the first, and the log-probabilities after its last."""
    losses, after = np.zeros(len(tokens)), torch.zeros(len(tokens), len(network.get_parameter("head.bias")))
    answers = torch.from_numpy(np.roll(tokens, -1, axis=1))
    for start, logs, _ in _chunks(network, tokens, None):
        left = lengths[:, None] - 1 - np.arange(start, start + logs.shape[1])  # tokens that follow in the row
        chosen = logs.gather(2, answers[:, start : start + logs.shape[1], None])[..., 0].double().numpy()
        losses -= np.where(left > 0, chosen, 0).sum(axis=1)
        rows, steps = np.nonzero(left == 0)
        after[rows] = logs[rows, steps]
    if np.isnan(losses).any() or after.isnan().any():
        raise ValueError(_OVERFLOW)
    return losses, after


def draw(
    network: nn.Sequential, prompt: Integers, temperature: float, top_k: int | None, rng: np.random.Generator
) -> Iterator[int]:
    """The tokens that follow `prompt`, without end."""
    tokens, state = prompt[None], None
    while True:
        for _, logs, reached in _chunks(network, tokens, state):
            state, scores = reached, logs[0, -1, 1:].double().numpy()  # the unknown token cannot be written
        if not np.isfinite(scores.max()):
            raise ValueError(_OVERFLOW)
        allowed = np.arange(len(scores)) if top_k is None else np.argsort(-scores, kind="stable")[:top_k]
        # The largest of the scores plus Gumbel noise is a draw from their softmax.
        token = 1 + int(allowed[(scores[allowed] + temperature * rng.gumbel(size=len(allowed))).argmax()])
        yield token
        tokens = np.array([[token]])


def _chunks(network: nn.Sequential, tokens: Integers, state: Any) -> Iterator[tuple[int, Tensor, Any]]:
    """Each chunk's offset, the log-probabilities after each of its tokens, and the state at its end."""
    bias = network.get_parameter("head.bias")
    size = max(1, min(_MOST_LOGITS // len(bias), _MOST_TOKENS) // len(tokens))
    for start in range(0, tokens.shape[1], size):
        with torch.no_grad():
            logits, state = advance(network, torch.from_numpy(tokens[:, start : start + size]).to(bias.device), state)
        yield start, logits.log_softmax(2).cpu(), state
