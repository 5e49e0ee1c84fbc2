"""The back end that takes a batch through each graph with the kernels that training uses."""

import os

import numpy as np

from gatework.cpu import extent
from gatework.cpu.launch import Direction as Words
from gatework.cpu.launch import Launch, Slot
from gatework.cpu.passes import passes_for
from gatework.graph.serialize import to_json
from gatework.runtime.chain import Array, Chain, Direction, Step
from gatework.runtime.evaluation import Backend


def default_threads() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Batched:
    def __init__(self, chain: Chain) -> None:
        self._texts = {step: to_json(step.graph) for step in chain.steps}
        self._weights = {
            step: [np.require(step.weights[name], requirements="CA") for name in step.graph.parameters]
            for step in chain.steps
        }

    def backend(self, threads: int) -> Backend:
        def run(step: Step, x: Array, lengths: Array | None, states: list[Array], y: Array) -> None:
            batch, steps, _ = x.shape
            if not (batch and steps):
                return
            x, passes = np.ascontiguousarray(x), passes_for(self._texts[step], y.itemsize, None)
            finals = [np.empty_like(state) for state in states]
            arrays = [x, y, *states, *finals, *self._weights[step]]
            slots = [Slot(number) for number in range(len(arrays))]
            x_words, y_words = (
                [slot, array.strides[1] // y.itemsize, array.strides[0] // y.itemsize]
                for slot, array in zip(slots, (x, y), strict=False)
            )
            reverse, count = int(isinstance(step, Direction) and step.reverse), len(states)
            words = Words(reverse, 0, x_words, y_words, slots[2:][:count], slots[2 + count :][:count], slots[2 + 2 * count :])
            covered = extent.Extent(steps, batch) if lengths is None else extent.padded(steps, batch, lengths)
            Launch(passes, passes.forward, covered, threads, [words])(covered, [array.ctypes.data for array in arrays])
            states[:] = finals

        return run
