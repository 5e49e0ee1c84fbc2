"""The work within a row: element-wise loops, reductions, and moves across units."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from gatework._lazy import lazy
from gatework.cpu import maths
from gatework.cpu.arguments import Arguments
from gatework.cpu.ir import Function, Int, Matrix, Pointer, Value, Variable
from gatework.cpu.layout import TABLE_COLUMNS, Layout
from gatework.graph import masks
from gatework.graph.node import Node, Span
from gatework.graph.stages import Loop, is_splat

# A loop takes this many vectors at a time. Sigmoid and tanh are long chains, which would leave the processor waiting.
_INTERLEAVE = 4

_COMBINE: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (maths.OPERATIONS["add"], 0.0),
    "max": (maths.OPERATIONS["maximum"], -math.inf),
}


class Rows(NamedTuple):
    """The rows that a stage works on: one step's, or a whole chunk's."""

    arguments: Arguments
    size: Value  # how many
    table: Pointer  # for each row: its position in time, its place in the batch, and its row of the tape
    chunk: Pointer
    step: Pointer
    states: dict[Node, Pointer]

    def matrix(self, node: Node) -> Matrix:
        """Where a state or a kept value lies."""
        layout = self.arguments.layout
        if node.op == "state":
            return Matrix(self.states[node], layout.state_strides[node])
        if node in layout.chunk_columns:
            return Matrix(self.chunk + layout.chunk_columns[node], layout.chunk_stride)
        return Matrix(self.step + layout.step_columns[node], layout.step_stride)


class Row:
    """The addresses of one row's values."""

    def __init__(self, rows: Rows, index: Value) -> None:
        self.rows, self.index, self.arguments = rows, index, rows.arguments
        self.layout: Layout = rows.arguments.layout
        entry = rows.table + index * TABLE_COLUMNS
        self.position, self.place = entry[0], entry[1]
        self._tape: Pointer = self.arguments.tape + entry[2] * self.layout.tape_stride

    def kept(self, node: Node) -> Pointer:
        return self.rows.matrix(node).at(self.index)

    def tape(self, index: int) -> Pointer:
        return self._tape + self.layout.tape_columns[index]

    def source(self, node: Node) -> Pointer:
        if node.op == "input":
            return self.arguments.inputs[node].at(self.position, self.place)
        if node.op == "vector":
            span: Span = node.attribute
            return self.arguments.parameters[span.parameter] + span.start
        return self.tape(node.attribute) if node.op == "saved" else self.kept(node)


def emit_loop(code: Function, loop: Loop, row: Row) -> None:
    program = row.layout.program
    updates = [program.states[index] for index in loop.states]
    # (value, destination, whether the destination is the caller's, and so ends exactly at the value's width)
    stores = [(node, row.kept(node), False) for node in loop.keeps]
    stores += [(program.saves[index], row.tape(index), False) for index in loop.saves]
    stores += [(state.update, row.kept(state.node), False) for state in updates]
    stores += [(program.outputs[i], row.arguments.outputs[i].at(row.position, row.place), True) for i in loop.outputs]

    needed = [arg for node in loop.computes + loop.reductions for arg in node.args] + [node for node, *_ in stores]
    given = [node for node in dict.fromkeys(needed) if node not in loop.computes]
    sources = {node: row.source(node) for node in given if node.op != "constant" and not is_splat(node)}
    scalars = {
        node: row.source(node.args[0]).load(1) for node in given if is_splat(node) and node.args[0].op != "constant"
    }

    narrow = min(row.layout.padded(loop.width), code.lanes)
    partial = {node: Variable(code, code.filled(_COMBINE[node.op][1], narrow)) for node in loop.reductions}
    for unit, count in code.spans(loop.width, _INTERLEAVE * code.lanes):
        span = _Span(code, unit, count, max(row.layout.padded(count), narrow), sources, scalars)
        for node in loop.computes:
            span.compute(node)
        values = [span.value(node) for node, *_ in stores]
        for node, variable in partial.items():
            combine, neutral = _COMBINE[node.op]
            variable.value = combine(
                variable.value, _fold(_only(span.value(node.args[0]), count, neutral), narrow, combine)
            )
        for value, (_, destination, is_exact) in zip(values, stores, strict=True):
            (destination + unit).store(value, count if is_exact else 0)
    for node, variable in partial.items():
        row.kept(node).store(_fold(variable.value, 1, _COMBINE[node.op][0]))


class _Span:
    """The values of `count` units from `unit` on, in vectors of `lanes`."""

    def __init__(
        self,
        code: Function,
        unit: Int,
        count: int,
        lanes: int,
        sources: dict[Node, Pointer],
        scalars: dict[Node, Value],
    ) -> None:
        self.code, self.unit, self.count, self.lanes = code, unit, count, lanes
        self.sources, self.scalars = sources, scalars
        self.values: dict[Node, Value] = {}
        self.truths: dict[Node, Value] = {}

    def value(self, node: Node) -> Value:
        if node not in self.values:
            if node in self.scalars:
                self.values[node] = self.scalars[node].splat(self.lanes)
            elif node in self.sources:
                is_callers = node.op in ("input", "vector")
                self.values[node] = (self.sources[node] + self.unit).load(
                    self.count if is_callers else self.lanes, self.lanes
                )
            else:
                self.values[node] = self.code.filled((node.args[0] if node.args else node).attribute, self.lanes)
        return self.values[node]

    def compute(self, node: Node) -> None:
        args = [self.value(arg) for arg in node.args]
        if node.op in maths.OPERATIONS:
            self.values[node] = maths.OPERATIONS[node.op](*args)
        elif node.op == "where":
            truth = self.truths[node.args[0]] if node.args[0] in self.truths else args[0].differs(0)
            self.values[node] = truth.choose(args[1], args[2])
        else:
            if node.op == "mask":
                self.truths[node] = masks.is_kept(node.attribute, args[0].cast("fptosi", "i32"), self.units)
            else:
                self.truths[node] = maths.TESTS[node.op](*args)
            self.values[node] = self.truths[node].choose(args[0].like(1), 0)

    @lazy
    def units(self) -> Value:
        lanes = Value(self.code, f"<{', '.join(f'i32 {lane}' for lane in range(self.lanes))}>", "i32", self.lanes)
        return self.code.integer(self.unit).cast("trunc", "i32").splat(self.lanes) + lanes


def _only(vector: Value, count: int, neutral: float) -> Value:
    """The first `count` lanes, and `neutral` in the rest."""
    picks = [lane if lane < count else vector.lanes + lane for lane in range(vector.lanes)]
    return vector if count == vector.lanes else vector.shuffle(picks, vector.like(neutral))


def _fold(vector: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > lanes:
        size = lanes if vector.lanes // lanes % 2 else vector.lanes // 2
        vector = reduce(combine, (vector.shuffle(range(at, at + size)) for at in range(0, vector.lanes, size)))
    return vector


def emit_move(code: Function, node: Node, row: Row) -> None:
    result, sources = row.kept(node), [row.kept(arg) for arg in node.args]
    if node.op == "slice":
        copy(code, node.width, sources[0] + node.attribute, result)
    elif node.op == "concat":
        for source, arg in zip(sources, node.args, strict=True):
            copy(code, arg.width, source, result)
            result += arg.width
    elif node.op == "repeat":
        times = node.width // node.args[0].width
        with code.loop(0, node.args[0].width) as unit:
            fill(code, times, (sources[0] + unit).load(1), result + unit * times)
    else:
        group = node.args[0].width // node.width
        lanes = min(row.layout.padded(group), code.lanes)
        with code.loop(0, node.width) as unit:
            partial = Variable(code, code.filled(0, lanes))
            for offset, count in code.spans(group, lanes):
                partial.value += (sources[0] + unit * group + offset).load(count, lanes)
            (result + unit).store(_fold(partial.value, 1, _COMBINE["sum"][0]))


def copy(code: Function, width: int, source: Pointer, destination: Pointer) -> None:
    for unit, count in code.spans(width, code.lanes):
        (destination + unit).store((source + unit).load(count))


def fill(code: Function, width: int, value: Value, destination: Pointer) -> None:
    for unit, count in code.spans(width, code.lanes):
        (destination + unit).store(value.splat(count))
