"""Read 8 random symbols out of 16 and then write them out, with a Grid LSTM and with a stacked LSTM."""

import torch
from _shared import accuracy, options, train

import gatework as gw

LENGTH, SYMBOLS, UNITS = 8, 16, 32


class Memoriser(torch.nn.Module):
    def __init__(self, layer, width):
        super().__init__()
        self.layer, self.output = layer, torch.nn.Linear(width, SYMBOLS)

    def forward(self, symbols):
        """After the symbols the net sees only a delimiter: what it writes is not fed back."""
        steps = torch.cat([symbols, torch.full_like(symbols, SYMBOLS)], 1)
        y, _ = self.layer(torch.nn.functional.one_hot(steps, SYMBOLS + 1).float())
        return self.output(y[:, LENGTH:])


def stacked(depth):
    return Memoriser(gw.nn.LSTM(SYMBOLS + 1, UNITS, depth, batch_first=True, forget_bias=2), UNITS)


def grid(depth):
    return Memoriser(gw.nn.GridLSTM(SYMBOLS + 1, UNITS, depth, batch_first=True, forget_bias=2), 2 * UNITS)


def trial(model):
    def loss():
        symbols = torch.randint(SYMBOLS, (16, LENGTH))
        return torch.nn.functional.cross_entropy(model(symbols).mT, symbols)

    train(model, loss, arguments.steps, learning_rate=1e-2)
    symbols = torch.randint(SYMBOLS, (1000, LENGTH))
    weights = sum(parameter.numel() for parameter in model.parameters())
    return f"{weights:,} weights, {accuracy(model, symbols, symbols):.1%} of symbols right"


arguments = options(__doc__, steps=1500, digits=False)
for depth in (1, 4, 12):
    for build in (stacked, grid):
        print(f"{build.__name__}, depth {depth}: {trial(build(depth))}", flush=True)
