"""A graph's kernels, compiled as they are first needed, and the plans for calling them."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gatework._lazy import lazy
from gatework.cpu import target
from gatework.cpu import threads as system
from gatework.cpu.kernel import Kernel
from gatework.cpu.layout import Layout
from gatework.cpu.plan import Costs, Division, Plan, divide, plan
from gatework.graph import program
from gatework.graph.serialize import from_json


class Wanted(NamedTuple):
    """The gradients that a backward pass gives, besides the initial states'."""

    inputs: tuple[int, ...]
    parameters: bool


class Pass:
    def __init__(self, source: program.Program, itemsize: int) -> None:
        self.target = target.host()
        self.layout = Layout(source, self.target, itemsize)
        self.costs = Costs(self.layout)

    @lazy
    def kernel(self) -> Kernel:
        return Kernel(self.layout, self.target)


class Passes:
    """The forward pass alone, or if gradients are `wanted`, one that writes a tape and the backward pass."""

    def __init__(self, text: str, itemsize: int, wanted: Wanted | None) -> None:
        self.graph, self.itemsize, self.wanted = from_json(text), itemsize, wanted
        if wanted is None:
            self._programs: tuple[program.Program, ...] = (program.inference(self.graph),)
        else:
            self._programs = program.training(self.graph, wanted.inputs, parameters=wanted.parameters)
        self.all = [Pass(source, itemsize) for source in self._programs]
        self.forward, self.backward = self.all[0], self.all[-1]

    @lazy
    def replay(self) -> Pass:
        """A forward pass that writes only the tape."""
        return Pass(replace(self._programs[0], outputs=()), self.itemsize)


passes_for = lru_cache(maxsize=256)(Passes)


@lru_cache(maxsize=1024)
def _division(passes: Passes, steps: int, batch: int, directions: int, threads: int) -> Division:
    return divide([each.costs for each in passes.all], steps, batch, directions, threads)


@lru_cache(maxsize=1024)
def plan_for(
    passes: Passes, which: Pass, steps: int, batch: int, directions: int, threads: int, lags: tuple[int, ...]
) -> Plan:
    threads = min(threads, system.cores)  # a thread without a core keeps its whole team spinning at each barrier
    division = _division(passes, 1 << max(steps.bit_length() - 1, 0), batch, directions, threads)
    return plan(which.layout, which.costs, division, steps, batch, directions, lags)
