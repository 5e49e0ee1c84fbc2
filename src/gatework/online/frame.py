"""Nodes to IR, for a single row.

Every value has an address. A narrow one lies on the stack and is reached by constant offsets, so LLVM keeps it in
registers: a net of a hundred weights becomes straight-line code, and a wide one loops, from the same emitter.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from gatework.cpu import maths
from gatework.cpu.ir import Function, Int, Matrix, Pointer, Value, Variable
from gatework.graph.node import ELEMENTWISE, IDENTITIES, Node, ordered
from gatework.online.layout import padded

_UNROLLED = 4  # vectors


def spans(code: Function, width: int, size: int, unrolled: int = _UNROLLED) -> Iterator[tuple[Int, int]]:
    """Cover `width` with (start, count): by plain numbers if that takes few spans, and otherwise by a loop."""
    if width <= size * unrolled:
        yield from ((start, min(size, width - start)) for start in range(0, width, size))
    else:
        yield from code.spans(width, size)


def copy(code: Function, width: int, source: Pointer, destination: Pointer) -> None:
    """Exactly `width` numbers."""
    for unit, count in spans(code, width, code.lanes):
        (destination + unit).store((source + unit).load(count))


def clear(code: Function, width: int, destination: Pointer) -> None:
    for unit, count in spans(code, width, code.lanes):
        (destination + unit).store(code.filled(0, count))


class Scratch:
    """Hands out room for values."""

    def __init__(self, code: Function, start: Pointer) -> None:
        self.code, self._start, self.size = code, start, 0

    def take(self, width: int) -> Pointer:
        code, lanes = self.code, min(padded(width, self.code.lanes), self.code.lanes)
        vectors = -(-width // lanes)
        if vectors <= _UNROLLED:
            return Pointer(code, code.reserve(f"[{vectors} x <{lanes} x {code.real}>]"), code.real)
        self.size += vectors * lanes
        return _Offset(self._start, self.size - vectors * lanes)


class _Offset(Pointer):
    """An address that is worked out again at each use, so that it is valid outside the branch that first names it."""

    def __init__(self, start: Pointer, offset: int) -> None:
        super().__init__(start.code, "", start.element)
        self._start, self._offset = start, offset

    def __str__(self) -> str:
        return str(self._start + self._offset)


class Frame:
    """The values that are known at a point in the code. Those of a branch or a loop's body go in a `child`."""

    def __init__(self, scratch: Scratch, weights: Mapping[str, Matrix], known: Mapping[Node, Pointer]) -> None:
        self.code, self.scratch, self.weights, self.known = scratch.code, scratch, weights, dict(known)
        self.hot: dict[Node, Value] = {}  # for a value that is 1 at one unit and 0 elsewhere, that unit

    def child(self, known: Mapping[Node, Pointer] | None = None) -> "Frame":
        child = Frame(self.scratch, self.weights, {**self.known, **(known or {})})
        child.hot = self.hot
        return child

    def compute(self, root: Node) -> Pointer:
        """Work out `root`, and keep the values on the way that are worth keeping."""
        for node in self._missing([root]):
            if node is root or not (node.op in ("multiply", "constant") or _is_splat(node)):
                self._keep(node)
        return self.known[root]

    def hoist(self, roots: Iterable[Node], varying: Collection[Node]) -> None:
        """Before a loop, compute all of `roots` that does not depend on `varying`."""
        varying = set(varying)
        for node in self._missing(roots):
            if not varying.isdisjoint(node.args):
                varying.add(node)
                for arg in node.args:
                    if arg not in varying and arg.op != "constant":
                        self.compute(arg.args[0] if _is_splat(arg) else arg)

    def assign(self, pairs: Iterable[tuple[Pointer, Node]]) -> None:
        """Store each value, in one loop for each width. A destination may be what the values are computed from."""
        pairs = list(pairs)
        for node in self._missing(node for _, node in pairs):
            if _is_splat(node):
                self._keep(node.args[0])
            elif node.op not in ELEMENTWISE and node.op != "constant":
                self._keep(node)
        for width in dict.fromkeys(node.width for _, node in pairs):
            chosen = [(destination, node) for destination, node in pairs if node.width == width]
            nodes = self._missing(node for _, node in chosen)
            for unit, count in spans(self.code, padded(width, self.code.lanes), self.code.lanes):
                values: dict[Node, Value] = {}
                for node in nodes:
                    if node.width == width:
                        values[node] = self._element(node, values, unit, count)
                for destination, node in chosen:
                    (destination + unit).store(values[node])

    def _missing(self, roots: Iterable[Node]) -> list[Node]:
        return ordered(roots, stop=self.known.__contains__)

    def _keep(self, node: Node) -> Pointer:
        if node in self.known:
            return self.known[node]
        if node.op in IDENTITIES:
            result = self._keep(node.args[0])
        else:
            result = self.scratch.take(node.width)
            if node.op in ELEMENTWISE or node.op == "constant" or _is_splat(node):
                self.assign([(result, node)])
            elif node.op == "vector":  # a copy, since the weights may change before its last use
                copy(
                    self.code, padded(node.width, self.code.lanes), self.weights[node.attribute.parameter].start, result
                )
            else:
                _MOVES[node.op](self, node, [self._keep(arg) for arg in node.args], result)
        self.known[node] = result
        return result

    def _element(self, node: Node, values: Mapping[Node, Value], unit: Int, count: int) -> Value:
        if node in self.known:
            return (self.known[node] + unit).load(count)
        if node.op == "constant":
            return self.code.filled(node.attribute, count)
        if _is_splat(node):
            return self.known[node.args[0]].load(1).splat(count)
        args = [values[arg] for arg in node.args]
        if node.op == "add":
            for product, addend in zip(node.args[::-1], args, strict=True):
                if product.op == "multiply" and product not in self.known:
                    return values[product.args[0]].fma(values[product.args[1]], addend)
        if node.op in IDENTITIES:
            return args[0]
        if node.op == "where":
            return args[0].differs(0).choose(args[1], args[2])
        if node.op in maths.TESTS:
            return maths.TESTS[node.op](*args).choose(args[0].like(1), 0)
        return maths.OPERATIONS[node.op](*args)


def _is_splat(node: Node) -> bool:
    return node.op == "repeat" and node.args[0].width == 1 and node.width > 1


def _product(frame: Frame, node: Node, operands: list[Pointer], result: Pointer) -> None:
    code = frame.code
    terms = list(zip(node.attribute, node.args, operands, strict=True))
    if node.attribute[0].transposed:
        for unit, _ in spans(code, node.width, 1, unrolled=code.lanes):
            pairs = [(arg.width, frame.weights[b.parameter].at(b.column + unit), given) for b, arg, given in terms]
            dots = [_reduced(code, "sum", *pair) for pair in pairs]
            (result + unit).store(sum(dots[1:], dots[0]))
        return
    for unit, count in spans(code, padded(node.width, code.lanes), _UNROLLED * code.lanes, unrolled=1):
        # Several sums at once, since each multiply-add must wait for the one before it.
        sums = [Variable(code, code.filled(-0.0, count)) for _ in range(4 if count <= code.lanes else 2)]
        for block, arg, operand in terms:
            matrix = frame.weights[block.parameter]
            if arg in frame.hot:
                sums[0].value += matrix.at(block.column + frame.hot[arg], unit).load(count)
                continue
            for first, columns in spans(code, arg.width, 4, unrolled=2):
                for column in (first + offset for offset in range(columns)):
                    sums.append(sums.pop(0))
                    weights = matrix.at(block.column + column, unit).load(count)
                    sums[0].value = weights.fma((operand + column).load(1).splat(count), sums[0].value)
        values = [each.value for each in sums]
        while len(values) > 1:
            values = [*values[2:], values[0] + values[1]]
        (result + unit).store(values[0])


def _reduced(code: Function, op: str, width: int, source: Pointer, factor: Pointer | None = None) -> Value:
    """The sum or the largest of `width` numbers, each times its `factor`. Both are padded if there is a factor."""
    combine, neutral = (maths.OPERATIONS["add"], -0.0) if op == "sum" else (maths.OPERATIONS["maximum"], -math.inf)
    lanes = min(padded(width, code.lanes), code.lanes)
    partial = Variable(code, code.filled(neutral, lanes))
    for unit, count in spans(code, width, lanes):
        if factor is None:
            part = (source + unit).load(count, lanes)
        else:
            part = (source + unit).load(lanes) * (factor + unit).load(lanes)
        part = part.shuffle(
            [min(lane, count - 1) + lanes * (lane >= count) for lane in range(lanes)], part.like(neutral)
        )
        partial.value = combine(partial.value, part)
    value = partial.value
    while (half := value.lanes // 2) > 0:
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, value.lanes)))
    return value


def _reduction(frame: Frame, node: Node, sources: list[Pointer], result: Pointer) -> None:
    code, width = frame.code, node.args[0].width
    group = width // node.width
    if node.op == "sum" and node.width > 1 and width <= 2 * code.lanes:
        whole = sources[0].load(padded(width, code.lanes))
        firsts = [min(unit, node.width - 1) * group for unit in range(padded(node.width, code.lanes))]
        parts = [whole.shuffle([first + offset for first in firsts]) for offset in range(group)]
        result.store(sum(parts[1:], parts[0]))
    else:
        for unit, _ in spans(code, node.width, 1):
            (result + unit).store(_reduced(code, node.op, group, sources[0] + unit * group))


def _repeat(frame: Frame, node: Node, sources: list[Pointer], result: Pointer) -> None:
    code, width = frame.code, node.args[0].width
    times = node.width // width
    if node.width <= 2 * code.lanes:
        picks = [min(unit // times, width - 1) for unit in range(padded(node.width, code.lanes))]
        result.store(sources[0].load(padded(width, code.lanes)).shuffle(picks))
    else:
        with code.loop(0, node.width) as unit:
            result[unit] = sources[0][unit // times]


def _concat(frame: Frame, node: Node, sources: list[Pointer], result: Pointer) -> None:
    for arg, source in zip(node.args, sources, strict=True):
        copy(frame.code, arg.width, source, result)
        result += arg.width


_MOVES: dict[str, Callable[[Frame, Node, list[Pointer], Pointer], None]] = {
    "product": _product,
    "sum": _reduction,
    "max": _reduction,
    "repeat": _repeat,
    "slice": lambda frame, node, sources, result: copy(frame.code, node.width, sources[0] + node.attribute, result),
    "concat": _concat,
}
