"""A plan's kernels. Each program of a kernel takes one row, and holds all of its units in registers.

    row     a sequence of the batch; outside the time loop, one step of one sequence
    turn    how many steps the pass has taken. The backward pass's turn 0 is the last step
    table   64-bit words: see `words`

Kernels get all their sizes and addresses from the table. So a new time or batch size compiles nothing, every offset
has 64 bits, and a CUDA graph of their launches serves any later call.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import add

from gatework.gpu import maths
from gatework.gpu.launch import Kernel
from gatework.gpu.plan import Buffer, Part, Plan, Rows, Slot
from gatework.gpu.source import Code, Value, padded
from gatework.graph.graph import State
from gatework.graph.node import Node, ordered

_SIZES = ("first", "steps", "batch", "last_place")
_WARP_BYTES = 32 * 64 * 4  # of weights that a warp keeps in registers: 64 a thread, of the 128 that it may have
_MOST_WARPS = 16
PERSISTENT_BYTES = _MOST_WARPS * _WARP_BYTES


def ring_places(lags: Sequence[int]) -> int:
    return padded(max(lags, default=1) + 1)


def words(steps: int, batch: int, lags: Sequence[int], addresses: Iterable[int]) -> list[int]:
    """The table: _SIZES, each buffer's address, and in a grid each axis's lag. `first` is the turn at offset 0."""
    return [0, steps, batch, ring_places(lags) - 1, *addresses, *lags]


def weight_bytes(plan: Plan, itemsize: int) -> int:
    """What the persistent kernel keeps in registers."""
    sides = ([sum(padded(node.width) for node in side) for side in (p.operands, p.blocks)] for p in plan.recurrent)
    return itemsize * sum(depth * width for depth, width in sides)


class _Emitter:
    def __init__(self, plan: Plan, itemsize: int, fuses: bool) -> None:
        self.plan, self.code, self.fuses = plan, Code(itemsize), fuses
        self.row = self.code.fixed("row", "tl.program_id(0).to(tl.int64)")

    def size(self, name: str) -> Value:
        return self.code.fixed(name, f"tl.load(table + {_SIZES.index(name)})")

    def lag(self, state: State) -> Value | None:
        """How many turns pass before a state is read. None stands for 1."""
        if state.axis in (None, self.plan.axes - 1):
            return None
        index = len(_SIZES) + len(self.plan.buffers) + (state.axis or 0)
        return self.code.fixed(f"lag_{state.axis}", f"tl.load(table + {index})")

    def start(self, buffer: Buffer) -> Value:
        index = len(_SIZES) + self.plan.buffers.index(buffer)
        return self.code.fixed(buffer.name, f"tl.load(table + {index}).to(tl.pointer_type({self.code.dtype}))")

    def in_sequence(self, turn: Value) -> Value:
        step = self.size("steps") - 1 - turn if self.plan.program.is_backward else turn
        return step * self.size("batch") + self.row

    def in_ring(self, turn: Value | int) -> Value:
        return (self.size("last_place") & turn) * self.size("batch") + self.row

    def _access(self, slot: Slot, row: Value | None) -> tuple[str, str]:
        start = f"{self.start(slot.buffer)} + " + ("" if row is None else f"{row} * {slot.buffer.width} + ")
        mask = "" if slot.width == padded(slot.width) else f", mask={self.code.inside(slot.width)}"
        return f"{start}{slot.column} + {self.code.units(slot.width)}", mask

    def load(self, slot: Slot, row: Value | None) -> Value:
        pointers, mask = self._access(slot, row)
        return self.code.let(f"tl.load({pointers}{mask}{mask and ', other=0.0'})")

    def store(self, slot: Slot, row: Value, value: Value) -> None:
        pointers, mask = self._access(slot, row)
        self.code.line(f"tl.store({pointers}, {value}{mask})")

    def compute(self, roots: Iterable[Node], values: dict[Node, Value]) -> None:
        for node in ordered(roots, stop=values.__contains__):
            if node not in values:
                values[node] = maths.evaluate(self.code, node, [values[arg] for arg in node.args])

    def run(self, part: Part, turn: Value | None, states: Sequence[State] = ()) -> None:
        """Emit `part` at `turn`, or outside the time loop, and then the update of `states`."""
        rows = {Rows.SEQUENCE: self.row, Rows.BATCH: self.row}
        if turn is not None:
            rows |= {Rows.SEQUENCE: self.in_sequence(turn), Rows.RING: self.in_ring(turn)}
        is_live = self.load(self.plan.live, rows[Rows.SEQUENCE]).differs(0.0)
        values = {
            node: reduce(add, [self.load(slot, rows.get(slot.buffer.rows)) for slot in slots])
            for node, slots in part.reads.items()
        }
        self.compute([*(node for node, _ in part.writes), *(state.update for state in states)], values)
        for node, slot in part.writes:
            self.store(slot, rows[slot.buffer.rows], is_live.choose(values[node], 0.0))
        for state in states:
            assert turn is not None
            self.hand_on(state, turn, is_live.choose(values[state.update], values[state.node]))

    def hand_on(self, state: State, turn: Value, value: Value) -> None:
        self.store(self.plan.states[state.node], self.in_ring(turn + (self.lag(state) or 1)), value)

    def kernel(self, warps: int = 1) -> Kernel:
        return Kernel(str(self.code), min(max(warps, self.code.widest // 64), _MOST_WARPS), self.fuses)


def whole(plan: Plan, part: Part, itemsize: int, fuses: bool) -> Kernel:
    """A part outside the time loop, over all steps' rows."""
    emit = _Emitter(plan, itemsize, fuses)
    emit.run(part, None)
    return emit.kernel()


def general(plan: Plan, itemsize: int, fuses: bool) -> list[Kernel]:
    """The kernel that goes before each stage's products. It may be given more programs than the batch has rows.

    The first also finishes the turn before, which saves a launch a step. So it runs once more after the last turn.
    """
    *leading, last = plan.during
    parts: Sequence[Part | None] = leading
    kernels: list[Kernel] = []
    for part in parts or [None]:
        emit = _Emitter(plan, itemsize, fuses)
        code, is_row = emit.code, emit.row < emit.size("batch")
        turn = code.fixed("turn", f"{emit.size('first')} + offset")
        if not kernels:
            with code.block(f"if {is_row} & ({turn} > 0)"):
                emit.run(last, turn - 1, plan.program.states)
            code.line("tl.debug_barrier()")  # a thread may read a state that another has just written
        if part:
            with code.block(f"if {is_row} & ({turn} < {emit.size('steps')})"):
                emit.run(part, turn)
        kernels.append(emit.kernel())
    return kernels


def persistent(plan: Plan, itemsize: int, fuses: bool) -> Kernel:
    """The whole time loop, with the recurrent weights and the states in registers throughout."""
    emit = _Emitter(plan, itemsize, fuses)
    code, states, steps = emit.code, plan.program.states, emit.size("steps")
    reads = [(node, slot) for part in plan.during for node, slots in part.reads.items() for slot in slots]
    writes = [(node, slot) for part in plan.during for node, slot in part.writes if slot.buffer.rows is Rows.SEQUENCE]
    streamed = {node: slot for node, slot in reads if slot.buffer.rows is Rows.SEQUENCE}

    terms = _load_matrices(emit)
    values = {node: emit.load(slot, None) for node, slot in dict(reads).items() if slot.buffer is plan.vectors}
    held = {s.node: emit.load(plan.states[s.node], emit.row) for s in states if emit.lag(s) is None}
    slots, row = [plan.live, *streamed.values()], emit.in_sequence(steps * 0)
    fetched = [emit.load(slot, row) for slot in slots]

    with code.block(f"for turn in range({steps})"):
        # Each turn asks for the next one's data first, so that the wait for memory overlaps its arithmetic.
        turn, (live, *current) = Value(code, "turn"), [code.let(value.name) for value in fetched]
        ahead = emit.in_sequence((steps - 1).call("minimum", turn + 1))
        for variable, slot in zip(fetched, slots, strict=True):
            code.line(f"{variable} = {emit.load(slot, ahead)}")
        given = dict(zip(streamed, current, strict=True))
        values |= held | {node: value for node, value in given.items() if node not in terms}
        values |= {s.node: emit.load(plan.states[s.node], emit.in_ring(turn)) for s in states if s.node not in held}
        for node, tiles in terms.items():
            emit.compute((operand for operand, _ in tiles), values)
            product = _multiply(code, tiles, values)
            values[node] = product + given[node] if node in given else product
        emit.compute([*(node for node, _ in writes), *(state.update for state in states)], values)
        is_live, row = live.differs(0.0), emit.in_sequence(turn)
        for node, slot in writes:
            emit.store(slot, row, is_live.choose(values[node], 0.0))
        for state, new in [(s, is_live.choose(values[s.update], values[s.node])) for s in states]:
            if state.node in held:
                code.line(f"{held[state.node]} = {new}")
            else:
                emit.hand_on(state, turn, new)
        if len(held) < len(states):
            code.line("tl.debug_barrier()")
    if not plan.axes:  # nothing leaves a grid at its edges
        code.line("tl.debug_barrier()")  # the final states may take the place of the initial ones
        for node, value in held.items():
            emit.store(plan.states[node], emit.in_ring(steps), value)
    return emit.kernel(padded(max(-(-weight_bytes(plan, itemsize) // _WARP_BYTES), 1)))


def _load_matrices(emit: _Emitter) -> dict[Node, list[tuple[Node, Value]]]:
    """For each recurrent product, in order: its operands, each with a tile of [operand's lanes, result's lanes]."""
    code, terms = emit.code, dict[Node, list[tuple[Node, Value]]]()
    for operands, results, matrix, _, _ in emit.plan.recurrent:
        for node, left in zip(results, accumulate((node.width for node in results), initial=0), strict=False):
            terms[node] = []
            for operand, top in zip(operands, accumulate((n.width for n in operands), initial=0), strict=False):
                rows, columns = f"{code.units(operand.width)}[:, None]", f"{code.units(node.width)}[None, :]"
                pointers = f"{emit.start(matrix)} + ({top} + {rows}) * {matrix.width} + {left} + {columns}"
                mask = f"({rows} < {operand.width}) & ({columns} < {node.width})"
                terms[node].append((operand, code.let(f"tl.load({pointers}, mask={mask}, other=0.0)")))
    return terms


def _multiply(code: Code, tiles: Sequence[tuple[Node, Value]], values: Mapping[Node, Value]) -> Value:
    """A row times a matrix, in full precision. Tiles of one shape share a reduction, which is the costly part."""
    scaled: dict[int, list[Value]] = {}
    for operand, tile in tiles:
        column = f"{maths.trimmed(values[operand], operand.width)}[:, None]"
        scaled.setdefault(padded(operand.width), []).append(code.let(f"{column} * {tile}"))
    total: Value = reduce(add, [reduce(add, alike).call("reduce", 0, "plus") for alike in scaled.values()])
    return total
