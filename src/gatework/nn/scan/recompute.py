"""Training without a tape of the whole sequence.

The forward pass keeps only the states at the start of each span of steps. The backward pass runs each span forward
again, onto a short tape that stays in the cache, and then back. Arguments are one direction's kernel words.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gatework.cpu import memory
from gatework.cpu.extent import Extent
from gatework.cpu.passes import Pass, Passes, plan_for

SPAN = 128


def checkpoints_size(passes: Passes, steps: int, batch: int) -> int:
    """In bytes: the states at the start of each span."""
    return (steps // SPAN + 1) * batch * sum(state.node.width for state in passes.graph.states) * passes.itemsize


def _spans(extent: Extent, direction: int) -> list[Extent]:
    spans = [extent.between(start, start + SPAN) for start in range(0, max(extent.steps, 1), SPAN)]
    return spans[::-1] if direction else spans


def _checkpoint(passes: Passes, batch: int, start: int, index: int) -> list[int]:
    *offsets, size = accumulate(
        (batch * state.node.width * passes.itemsize for state in passes.graph.states), initial=0
    )
    return [start + index * size + offset for offset in offsets]


def _run(passes: Passes, which: Pass, span: Extent, threads: int, direction: int, words: list[int]) -> None:
    plan = plan_for(passes, which, span.steps, span.batch, 1, threads, ())
    span.run(which.kernel, plan, [*span.direction(direction), *words])


def forward(
    passes: Passes,
    extent: Extent,
    threads: int,
    direction: int,
    checkpoints: int,
    sequences: list[int],
    initial: list[int],
    final: list[int],
    weights: list[int],
) -> None:
    # A span of no steps copies the initial states, be they the caller's or the cell's own, to the first checkpoint.
    states = initial
    spans = [extent.between(0, 0), *_spans(extent, direction)]
    for index, span in enumerate(spans):
        after = final if span is spans[-1] else _checkpoint(passes, extent.batch, checkpoints, index)
        _run(passes, passes.forward, span, threads, direction, [0, *sequences, *states, *after, *weights])
        states = after


def backward(
    passes: Passes,
    extent: Extent,
    threads: int,
    direction: int,
    checkpoints: int,
    inputs: list[int],
    sequences: list[int],
    at_final: list[int],
    for_initial: list[int],
    weights: list[int],
    gradients: Sequence[Tensor],
) -> None:
    tape_size = min(SPAN, extent.steps) * extent.batch * passes.replay.layout.tape_stride * passes.itemsize
    buffer = memory.borrow(tape_size + checkpoints_size(passes, 0, extent.batch) + 1)
    tape, carried = buffer.ctypes.data, _checkpoint(passes, extent.batch, buffer.ctypes.data + tape_size, 0)
    parts = [torch.empty_like(gradient.zero_()) for gradient in gradients]
    for index, span in reversed(list(enumerate(_spans(extent, direction)))):
        states = _checkpoint(passes, extent.batch, checkpoints, index)
        _run(passes, passes.replay, span, threads, direction, [tape, *inputs, *states, *[0] * len(states), *weights])
        words = [tape, *sequences, *at_final, *(carried if index else for_initial), *weights]
        _run(passes, passes.backward, span, threads, direction, words + [part.data_ptr() for part in parts])
        at_final = carried
        for gradient, part in zip(gradients, parts, strict=True):
            gradient += part
