"""A compiled pass, and the call to it. It takes addresses on trust: callers check every shape, type and stride."""

import ctypes
from array import array
from collections.abc import Sequence

from gatework.cpu import entry, memory, threads
from gatework.cpu.arguments import direction_words
from gatework.cpu.layout import LINE, Layout
from gatework.cpu.machine_code import Library
from gatework.cpu.plan import Plan
from gatework.cpu.target import Target

_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Kernel:
    def __init__(self, layout: Layout, target: Target) -> None:
        self._library = Library(entry.emit(layout, target), target)
        self._run, self._run_openmp = _Run(self._library.address("run")), self._library.address("run_openmp")
        self._direction_words = direction_words(layout)

    def __call__(self, plan: Plan, directions: Sequence[int], ends: int = 0, order: int = 0, pad: bool = False) -> None:
        """Run the pass. `gatework.cpu.arguments` gives the words that make up `directions`."""
        header = plan.header
        assert len(directions) == header.directions * self._direction_words
        address, _held = memory.workspace(plan.workspace_bytes)
        words = array("q", [*header, address, ends, order, pad, threads.RELAX, *plan.lags, *directions])
        if header.threads == 1:
            self._run(words.buffer_info()[0], 0, 1)
        else:
            ctypes.memset(address, 0, (header.threads + 1) * LINE)
            threads.launch(self._run, self._run_openmp, words, header.threads)
