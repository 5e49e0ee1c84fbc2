"""The gradients of three steps of training. As a script under torchrun, each process writes its own to a folder."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

import gatework as gw
from gatework.jobs.session import Session
from gatework.jobs.training import Schedule, train


def gradients():
    session, found = Session(), []
    with session.running():
        layer = gw.nn.Recurrent(gw.cells.lstm, 4, 32, batch_first=True)
        x, lengths = torch.randn(13, 9, 4), torch.randint(1, 10, (13,))

        def loss(rows):
            return (layer(x[rows], lengths=lengths[rows])[0] - 0.5).square().sum(), lengths[rows].sum().item()

        def look():
            found.append(torch.cat([weight.grad.flatten() for weight in layer.parameters()]))
            return 0.0

        # The processes get unequal numbers of rows and of steps, and in the last batch one of them gets none.
        batches = np.split(np.arange(13), [7, 12])
        train(session, layer, lambda _: batches, loss, Schedule(3, clip=1e9, checks=3), validate=look)
    return torch.stack(found)


if __name__ == "__main__":
    torch.save(gradients(), Path(sys.argv[1]) / f"{os.environ['RANK']}.pt")
