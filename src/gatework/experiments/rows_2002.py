"""The timing tasks of Gers, Schraudolph & Schmidhuber (2002).

The settings are from published notes on the article. Its tables were not at hand, so their figures are unverified.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gatework.experiments import nets, tasks
from gatework.experiments.protocols import Continual, Exam, Protocol, Task
from gatework.experiments.rows import Case, Published, Row

Figures = tuple[int, int | None]  # per cent solved, and thousands of training streams


def _rows(name: str, setting: str, protocol: Protocol, without: Figures, with_peepholes: Figures) -> Iterator[Row]:
    give_up = 10**8 if name in ("nmsd", "msd") else 10**7
    case = Case(name, setting, protocol, 1000 * (with_peepholes[1] or 0), give_up)
    momentum = {"nmsd": 0.99, "msd": 0.9999, "gts": 0.999, "pfg": 0.99}[name]
    for method, (solved, thousands) in {"no peepholes": without, "peepholes": with_peepholes}.items():
        net = nets.timing(momentum, peephole=method == "peepholes", linear=name == "pfg")
        yield case.row("paper", method, net, Published(solved, thousands and 1000 * thousands, is_verified=False))
    swapped = replace(net, biases={"i": [0], "f": [2], "o": [-2]})
    if name == "pfg":
        yield case.row("departure", "peepholes, rate 0.001", replace(net, rate=1e-3))
    elif name == "nmsd":
        yield case.row("departure", "peepholes, biases swapped, rate 0.001", replace(swapped, rate=1e-3))
    else:
        yield case.row("departure", "peepholes, biases swapped", swapped)
    yield case.today()


def _streams(task: Task, tolerance: float) -> Continual:
    return Continual(task, tolerance, training=100, testing=1000, tests=1, window=8)


def timing() -> Iterator[Row]:
    never = 0, None
    for interval, without, with_peepholes in [(10, (100, 160), (100, 125)), (50, never, (10, 32_000))]:
        task = Task(partial(tasks.spike_delays, interval=interval), 1, 1, interval)
        yield from _rows("nmsd", f"F={interval}", Exam(task, 0.49), without, with_peepholes)
    yield from _rows("msd", "F=10", _streams(Task(tasks.spike_delays, 1, 1, 10), 0.49), (10, 9_000), (20, 29_000))
    for interval, thousands in [(10, 41), (50, 2_500)]:
        task = Task(partial(tasks.timed_spikes, interval=interval), 1, 1, interval)
        yield from _rows("gts", f"F={interval}", _streams(task, 0.49), never, (100, thousands))
    for shape, without, with_peepholes in [
        ("cosine", (90, 2_500), (100, 145)),
        ("triangle", never, (100, 870)),
        ("rectangle", never, (80, 1_100)),
    ]:
        task = Task(partial(tasks.periodic, shape=shape), 1, 1, 10, is_regression=True)
        yield from _rows("pfg", f"{shape} F=10", _streams(task, 0.3), without, with_peepholes)


ROWS = list(timing())
