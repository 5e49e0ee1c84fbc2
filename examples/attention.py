"""Attention beside none, as inputs grow longer.

Two models learn to copy strings of 1 to 30 random letters. Without attention, the whole string must pass through one
vector, so long strings come out wrong (Bahdanau, Cho & Bengio 2015, figure 2).
"""

import torch
from _shared import options, train

import gatework as gw

LETTERS, LONGEST, BATCH = 20, 30, 32
TESTED = [2, 5, 10, 20, 30]


def trained(attention):
    encoder = gw.nn.LSTM(32, 32, batch_first=True, bidirectional=True)
    decoder = gw.nn.LSTM(32, 64, batch_first=True)
    model = gw.nn.Seq2Seq(encoder, decoder, LETTERS, LETTERS, attention=attention)

    def loss():
        longest = int(torch.randint(1, LONGEST + 1, ()))
        strings = torch.randint(LETTERS, (BATCH, longest))
        lengths = torch.randint(longest // 2 + 1, longest + 1, (BATCH,))
        return model.loss(strings, strings, lengths, lengths)

    train(model, loss, arguments.steps, learning_rate=1e-2)
    return model


def share_copied(model, length):
    strings = torch.randint(LETTERS, (200, length), generator=torch.Generator().manual_seed(length))
    copies = [found[0].tokens for found in model.beam_search(strings)]
    return sum(copy == string for copy, string in zip(copies, strings.tolist(), strict=True)) / len(strings)


arguments = options(__doc__, steps=3000, digits=False)
print("strings copied without a mistake, by length")
print(" " * 12, *(f"{length:6}" for length in TESTED))
for name, attention in (("attention", True), ("no attention", False)):
    model = trained(attention)
    print(f"{name:12}", *(f"{share_copied(model, length):6.1%}" for length in TESTED), flush=True)
