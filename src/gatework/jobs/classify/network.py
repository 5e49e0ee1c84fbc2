"""The classifying network: a front end, a bidirectional layer, and each unit's mean and peak over the steps."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gatework.data.vocabulary import UNKNOWN
from gatework.jobs.base import output_size
from gatework.jobs.classify.encoding import SeriesEncoding, TextEncoding
from gatework.jobs.labelling import small_embedding
from gatework.nn import Recurrent
from gatework.nn.padding import valid_steps


class TextFront(nn.Module):
    def __init__(self, encoding: TextEncoding) -> None:
        super().__init__()
        by_word = encoding.unit == "word"
        self.width, self.hidden_share = (64, 0.4) if by_word else (32, 0.02)
        self.embedding = small_embedding(1 + len(encoding.symbols), self.width, 0.1 if by_word else 1.0)
        self.dropout = nn.Dropout(0.5 if by_word else 0.1)

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:  # no one word may decide, and the unknown word gets a vector
            tokens = tokens.masked_fill(torch.rand(tokens.shape, device=tokens.device) < self.hidden_share, UNKNOWN)
        return self.dropout(self.embedding(tokens)), lengths


class SeriesFront(nn.Module):
    """A short series goes through as it is. A long one is shortened by overlapping filters."""

    def __init__(self, encoding: SeriesEncoding) -> None:
        super().__init__()
        self.stride, self.width, self.filters = encoding.stride, encoding.width, None
        if self.stride > 1:
            self.width = 64
            self.filters = nn.Linear(3 * self.stride * encoding.width, self.width)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            valid = valid_steps("lengths", lengths, len(x), x.shape[1], x.device)[..., None]
            x = x + 0.2 * torch.randn_like(x) * valid
        if self.filters is None:
            return x, lengths
        # Training shifts the frames at random, so that it does not matter where in a frame a pattern falls.
        shift = int(torch.randint(self.stride, ())) if self.training else self.stride // 2
        padded = nn.functional.pad(x, (0, 0, self.stride + shift, 2 * self.stride - shift - 1))
        frames = padded.unfold(1, 3 * self.stride, self.stride).flatten(2)
        return self.filters(frames).relu(), (lengths + self.stride - 1) // self.stride


class ClassifyNetwork(nn.Module):
    def __init__(
        self,
        encoding: TextEncoding | SeriesEncoding,
        classes: int,
        recurrent: Callable[..., Recurrent],
        hidden_size: int,
    ) -> None:
        super().__init__()
        self.front = TextFront(encoding) if isinstance(encoding, TextEncoding) else SeriesFront(encoding)
        self.recurrent = recurrent(self.front.width, hidden_size, bidirectional=True)
        self.dropout = nn.Dropout(0.5 if isinstance(encoding, TextEncoding) and encoding.unit == "word" else 0.3)
        self.head = nn.Linear(2 * output_size(self.recurrent), classes)

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Logits of [batch, classes], from a padded batch. An empty text gets the head's bias."""
        x, lengths = self.front(inputs, lengths)
        y = self.recurrent(x, lengths=lengths)[0]
        valid = valid_steps("lengths", lengths, len(y), y.shape[1], y.device)[..., None]
        mean = y.sum(1) / valid.sum(1).clamp(min=1)
        peak = torch.where(valid[:, 0], y.masked_fill(~valid, -torch.inf).max(1).values, 0)
        logits: Tensor = self.head(self.dropout(torch.cat([mean, peak], 1)))
        return logits
