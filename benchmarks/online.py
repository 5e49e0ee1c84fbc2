"""The online learner's speed and memory: python benchmarks/online.py"""

import resource
import sys

import numpy as np
import torch
from timing import processor, race, table

import gatework as gw
from gatework.experiments import tasks

ROWS = 2000
TORCH_ROWS = 50


def adding_net():
    cell = gw.cells.lstm1997.with_options(block_size=2)
    return gw.online.Learner(cell, 2, 4, 1, output_activation="sigmoid", optimizer="sgd", learning_rate=0.01)


def learning_against_forward():
    learner, data = adding_net(), tasks.adding(np.random.default_rng(0), 1000)
    every, resets = data.y.repeat(data.lengths, 0), np.isin(np.arange(len(data.x)), data.starts)
    works = {
        "a target at the end of each sequence": lambda learn: learner.run_sequences(*data, learn=learn),
        "a target at every step": lambda learn: learner.run(data.x, every, resets=resets, learn=learn),
    }
    for name, work in works.items():
        times = race({learn: lambda work=work, learn=learn: work(learn) for learn in (False, True)})
        forward, learning = (times[learn].median / len(data.x) * 1e9 for learn in (False, True))
        yield name, f"{forward:.0f} ns", f"{learning:.0f} ns", f"{learning / forward:.2f}"


def against_torch(units, optimizer):
    series = np.sin(np.arange(ROWS + 1, dtype=np.float32) / 5)[:, None]
    x, y = series[:-1], series[1:]
    learner = gw.online.Learner(gw.cells.lstm, 1, units, 1, optimizer=optimizer, learning_rate=0.002)
    cell, readout = torch.nn.LSTMCell(1, units), torch.nn.Linear(units, 1)
    weights = [*cell.parameters(), *readout.parameters()]
    update = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer](weights, lr=0.002, fused=True)
    pairs = list(zip(torch.tensor(x)[:TORCH_ROWS, None], torch.tensor(y)[:TORCH_ROWS, None], strict=True))

    def theirs():
        """The cheapest loop that learns: its gradient goes back one step, where the learner's has no horizon."""
        state = None
        for row, target in pairs:
            state = cell(row, state)
            update.zero_grad()
            torch.nn.functional.mse_loss(readout(state[0]), target).backward()
            update.step()
            state = state[0].detach(), state[1].detach()

    def stepped():
        for row, target in zip(x, y, strict=True):
            learner.step(row, target)

    times = race({"run": lambda: learner.run(x, y), "step": stepped, "torch": theirs})
    rates = {name: (TORCH_ROWS if name == "torch" else ROWS) / timing.median for name, timing in times.items()}
    ours = (f"{rates[name]:,.0f} ({rates[name] / rates['torch']:.0f}×)" for name in ("run", "step"))
    return units, optimizer, f"{rates['torch']:,.0f}", *ours


def memory():
    """One sequence, never reset."""
    learner, rng = gw.online.Learner(gw.cells.lstm, 1, 8, 1), np.random.default_rng(0)
    for block in range(1, 101):
        series = rng.normal(size=100_001)
        learner.run(series[:-1], series[1:])
        if block in (10, 100):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
                1 << 20 if sys.platform == "darwin" else 1 << 10
            )
            yield f"{block * 100_000:,}", f"{peak:.1f} MiB"


def main():
    torch.set_num_threads(1)  # which is its fastest at these sizes
    print(f"{processor()}, one thread, torch {torch.__version__}, float32")
    table(["steps", "the process's peak memory"], memory())
    table(["the 93-weight adding net", "forward step", "learning step", "ratio"], learning_against_forward())
    rows = (against_torch(units, optimizer) for units in (8, 32, 128) for optimizer in ("sgd", "adam"))
    table(["LSTM units", "optimiser", "torch, rows a second", "`run`", "`step`"], rows)


if __name__ == "__main__":
    main()
