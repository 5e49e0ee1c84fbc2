"""Training without a tape of the whole sequence.

In place of a tape, the forward pass keeps the states at the start of each span of steps. The backward pass runs each
span forward again, onto a short tape that stays in the cache, and then back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gatework.cpu import memory
from gatework.cpu.extent import Extent
from gatework.cpu.launch import Direction, Launch, Slot
from gatework.cpu.passes import Passes

SPAN = 128


def checkpoints_size(passes: Passes, steps: int, batch: int) -> int:
    """In bytes, for one direction."""
    return (steps // SPAN + 1) * batch * sum(state.node.width for state in passes.graph.states) * passes.itemsize


def _spans(extent: Extent, direction: Direction) -> Iterator[tuple[int, int]]:
    """Each span's number and first step, in the direction's order."""
    return enumerate(range(0, max(extent.steps, 1), SPAN)[:: -1 if direction.number else 1])


def _checkpoint(passes: Passes, extent: Extent, start: Slot | int, number: int) -> list[Slot]:
    assert isinstance(start, Slot)
    sizes = (extent.batch * state.node.width * passes.itemsize for state in passes.graph.states)
    *offsets, size = accumulate(sizes, initial=0)
    return [start.after(number * size + offset) for offset in offsets]


@dataclass(frozen=True)
class Forward:
    """Called like a Launch. `passes` is the forward pass alone."""

    passes: Passes
    threads: int
    directions: Sequence[Direction]

    def __call__(self, extent: Extent, addresses: list[int]) -> None:
        for direction in self.directions:
            # A span of no steps copies the initial states, the caller's or the cell's own, to the first checkpoint.
            spans = [extent.between(0, 0), *(extent.between(t, t + SPAN) for _, t in _spans(extent, direction))]
            states = direction.initial
            for number, span in enumerate(spans):
                is_last = span is spans[-1]
                after = direction.final if is_last else _checkpoint(self.passes, extent, direction.tape, number)
                words = direction._replace(initial=states, final=after)
                Launch(self.passes, self.passes.forward, span, self.threads, [words])(span, addresses)
                states = after


@dataclass(frozen=True)
class Backward:
    """Called like a Launch."""

    passes: Passes
    threads: int
    directions: Sequence[Direction]

    def __call__(self, extent: Extent, addresses: list[int]) -> None:
        passes, tape = self.passes, Slot(len(addresses))
        tape_size = min(SPAN, extent.steps) * extent.batch * passes.replay.layout.tape_stride * passes.itemsize
        buffer = memory.borrow(tape_size + checkpoints_size(passes, 0, extent.batch) + 1)
        addresses = [*addresses, buffer.ctypes.data]
        carried = _checkpoint(passes, extent, tape.after(tape_size), 0)
        for direction in self.directions:
            inputs = direction.inputs[: 3 * len(passes.graph.inputs)]  # the outputs' gradients follow these
            for turn, (number, start) in enumerate(reversed(list(_spans(extent, direction)))):
                span, states = extent.between(start, start + SPAN), _checkpoint(passes, extent, direction.tape, number)
                words = Direction(direction.number, tape, inputs, (), states, [0] * len(states), direction.parameters)
                Launch(passes, passes.replay, span, self.threads, [words])(span, addresses)
                words = direction._replace(
                    tape=tape,
                    initial=carried if turn else direction.initial,
                    final=carried if number else direction.final,
                )
                Launch(passes, passes.backward, span, self.threads, [words], accumulate=turn > 0)(span, addresses)
