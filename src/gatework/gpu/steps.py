"""The general schedule's time loop: at each step, for each stage, one kernel and cuBLAS.

Launching these from Python takes longer than running them, so spans of steps are captured as CUDA graphs. All that a
graph has built in belongs to a Stepper: the table, the recurrent weights, and one step's operands and results.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from gatework.gpu import cuda, kernels
from gatework.gpu.launch import Kernel
from gatework.gpu.plan import Buffer, Plan, Rows

SPANS = (16, 4, 1)  # steps a graph; any length is a sum of these
MOST_STEPPERS = 64

# These are never dropped: graphs that were captured on one stream share a cuBLAS workspace, which torch may free
# with any one of them. Once there is no more room, further loops are launched from Python.
_steppers: dict[Hashable, "Stepper"] = {}
_lock = threading.Lock()  # two threads may share a stream, and so a stepper


class Stepper:
    def __init__(self, plan: Plan, launches: Sequence[Kernel], like: Tensor, *, captures: bool) -> None:
        self._plan, self._launches, self._like, self._captures = plan, launches, like.new_empty(0), captures
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._scratch: dict[int, dict[Buffer, Tensor]] = {}
        self._table = self._zeros(len(kernels.words(0, 0, [0] * plan.axes, [0] * len(plan.buffers))), dtype=torch.int64)
        self._matrices = {
            each.matrix: self._zeros(sum(node.width for node in each.operands), each.matrix.width)
            for each in plan.recurrent
        }

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        with torch.inference_mode(False):  # or no later call outside that mode could write to it
            return torch.zeros(shape, dtype=dtype or self._like.dtype, device=self._like.device)

    def run(self, arrays: Mapping[Buffer, Tensor], steps: int, batch: int, lags: Sequence[int]) -> None:
        plan, rows = self._plan, _rounded(batch)
        if rows not in self._scratch:
            self._scratch[rows] = {b: self._zeros(rows, b.width) for b in plan.buffers if b.rows is Rows.BATCH}
        for buffer, matrix in self._matrices.items():
            matrix.copy_(arrays[buffer])
        every = {**arrays, **self._scratch[rows]}
        cuda.write(self._table, kernels.words(steps, batch, lags, (every[b].data_ptr() for b in plan.buffers)))
        for span in SPANS:
            count, steps = divmod(steps, span)
            for _ in range(count):
                if not self._captures:
                    self._launch(rows, span)
                elif (rows, span) in self._graphs:
                    self._graphs[rows, span]()
                else:
                    self._graphs[rows, span] = cuda.run_and_capture(partial(self._launch, rows, span))
        self._launches[0](rows, self._table)

    def _launch(self, rows: int, span: int) -> None:
        """Take `span` turns. This must allocate nothing, and depend on nothing but its arguments."""
        scratch = self._scratch[rows]
        for offset in range(span):
            for kernel, part in zip(self._launches, self._plan.during, strict=False):
                kernel(rows, self._table, offset)
                for _, _, matrix, source, target in part.products:
                    assert source is not None
                    torch.mm(scratch[source], self._matrices[matrix], out=scratch[target])
        self._table[0].add_(span)


def run(
    plan: Plan, launches: Sequence[Kernel], arrays: Mapping[Buffer, Tensor], steps: int, batch: int, lags: Sequence[int]
) -> None:
    like = arrays[plan.ring]
    setting = cuda.graph_key(like.device)
    with _lock:
        stepper = _steppers.get(key := (plan, setting))
        if stepper is None:
            captures = setting is not None and len(_steppers) < MOST_STEPPERS
            stepper = Stepper(plan, launches, like, captures=captures)
            if captures:
                _steppers[key] = stepper
        stepper.run(arrays, steps, batch, lags)


def _rounded(batch: int) -> int:
    """Four sizes to each doubling, so that batches of many sizes share a few graphs."""
    return batch + -batch % (1 << max(batch.bit_length() - 3, 0))
