"""The tagging network: a word's own vector and one read from its characters, then a bidirectional layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatework.data.ragged import Ragged
from gatework.data.text import compose
from gatework.data.vocabulary import UNKNOWN, Vocabulary, commonest
from gatework.jobs.base import output_size
from gatework.jobs.labelling import small_embedding
from gatework.jobs.training import Rows
from gatework.nn import Last, Recurrent

_ENDS = 10  # characters that are read from each end of a longer word
_WORD_WIDTH, _CHARACTER_WIDTH, _SPELLING_UNITS = 64, 32, 64


class Batch(NamedTuple):
    """Each different token of a batch is spelt out once."""

    tokens: Tensor  # [sentences, steps], as positions in the four below
    lengths: Tensor  # [sentences]
    words: Tensor  # [different tokens]
    counts: Tensor  # [different tokens], of each word in the corpus
    characters: Tensor  # [different tokens, characters]
    word_lengths: Tensor  # [different tokens]


class Corpus:
    """Sentences as numbers. Words are known in lower case, and their characters as written."""

    def __init__(self, sentences: Sequence[Sequence[str]], words: Sequence[str], characters: Sequence[str]) -> None:
        different, alphabet = Vocabulary(commonest(sentences), reserved=0), Vocabulary(characters)
        self.tokens = Ragged([different.encode(sentence) for sentence in sentences])
        spelt = [compose(token) for token in different.symbols] or [""]
        self.words = Vocabulary(words).encode(token.lower() for token in spelt)
        occurrences = np.bincount(self.words[self.tokens.values], minlength=1 + len(words))
        self.counts = occurrences[self.words]
        self.characters = Ragged([alphabet.encode(token[:_ENDS] + token[_ENDS:][-_ENDS:]) for token in spelt])

    def batch(self, rows: Rows, device: torch.device) -> Batch:
        tokens, lengths = self.tokens.padded(rows)
        different, positions = np.unique(tokens, return_inverse=True)
        characters, word_lengths = self.characters.padded(different)
        arrays = (
            positions.reshape(tokens.shape),
            lengths,
            self.words[different],
            self.counts[different],
            characters,
            word_lengths,
        )
        return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


class TagNetwork(nn.Module):
    def __init__(
        self, words: int, characters: int, tags: int, recurrent: Callable[..., Recurrent], hidden_size: int
    ) -> None:
        super().__init__()
        self.words = small_embedding(1 + words, _WORD_WIDTH, 0.1)
        self.characters = small_embedding(1 + characters, _CHARACTER_WIDTH, 1.0)
        self.spelling = recurrent(_CHARACTER_WIDTH, _SPELLING_UNITS, bidirectional=True)
        self.last = Last(output_size(self.spelling) // 2)
        self.sentence = recurrent(_WORD_WIDTH + output_size(self.spelling), hidden_size, bidirectional=True)
        self.character_dropout, self.word_dropout, self.dropout = nn.Dropout(0.25), nn.Dropout(0.5), nn.Dropout(0.3)
        self.head = nn.Linear(output_size(self.sentence), tags)

    def forward(self, batch: Batch) -> Tensor:
        """Logits of [sentences, steps, tags]."""
        words, characters = batch.words[batch.tokens], batch.characters
        if self.training:
            # A new word is like the rare ones, so they most often leave their tags to the spelling and the context.
            words = _hide(words, 0.1 + 0.9 * 2 / (2 + batch.counts[batch.tokens]))
            characters = _hide(characters, 0.05)
        read = self.spelling(self.character_dropout(self.characters(characters)), lengths=batch.word_lengths)[0]
        spelt = self.last(read, batch.word_lengths)
        x = torch.cat([self.words(words), nn.functional.embedding(batch.tokens, spelt)], 2)
        logits: Tensor = self.head(self.dropout(self.sentence(self.word_dropout(x), lengths=batch.lengths)[0]))
        return logits


def _hide(symbols: Tensor, share: float | Tensor) -> Tensor:
    return symbols.masked_fill(torch.rand(symbols.shape, device=symbols.device) < share, UNKNOWN)
