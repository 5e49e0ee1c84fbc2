"""Matrix products in register tiles.

    rows      rows of the batch, from one step or from several
    depth     the axis that is summed over: the operands' units, or for a weight's gradient, the rows
    vectors   the results' units, in SIMD vectors; each result starts on a new vector
    panel     as many vectors as a tile is wide

Packed weights are [panel][depth][vector][lane], so a tile reads them as one stream.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gatework.cpu.ir import Function, Int, Matrix, Pointer, Value, Variable, round_up, share
from gatework.cpu.target import Target

_CHAINS = 8  # multiply-adds that must be independent to hide their latency
_UNROLL = 2


class Tile(NamedTuple):
    rows: int
    vectors: int


def largest_tile(target: Target) -> Tile:
    """The accumulators, with a row of weights and a broadcast operand, just fill the registers."""
    return Tile(6, 4) if target.registers >= 32 else Tile(6 if target.has_fma else 4, 2)


def _balanced(count: int, most: int) -> int:
    """The size of the fewest, most nearly equal parts of `count` that are no larger than `most`."""
    return -(-count // -(-count // most))


class Packing(NamedTuple):
    """The shape of a group of products' packed weights."""

    depths: tuple[int, ...]
    vectors: int
    panel: int
    lanes: int

    @classmethod
    def of(cls, depths: Sequence[int], widths: Sequence[int], target: Target, lanes: int) -> "Packing":
        vectors = sum(-(-width // lanes) for width in widths)
        return cls(tuple(depths), vectors, _balanced(vectors, largest_tile(target).vectors), lanes)

    @property
    def panels(self) -> int:
        return -(-self.vectors // self.panel)

    @property
    def panel_size(self) -> int:
        return sum(self.depths) * self.panel * self.lanes

    @property
    def size(self) -> int:
        return self.panels * self.panel_size

    def column(self, packed: Pointer, vector: Int, term: int) -> Matrix:
        """One vector of the results, for each unit of one operand."""
        start = packed + (vector // self.panel * self.panel_size + vector % self.panel * self.lanes)
        return Matrix(start + sum(self.depths[:term]) * self.panel * self.lanes, self.panel * self.lanes)


class _Sums:
    """A tile of accumulators. Where it is too small to hide latency, `copies` of it take turns along the depth."""

    def __init__(self, code: Function, tile: Tile, copies: int = 1, start: Matrix | None = None) -> None:
        self.code, self.tile = code, tile

        def initial(copy: int, row: int, vector: int) -> Value:
            return code.filled(0) if start is None or copy else start.at(row, vector * code.lanes).load(code.lanes)

        self.copies = [
            {place: Variable(code, initial(copy, *place)) for place in self.places()} for copy in range(copies)
        ]

    def places(self) -> list[tuple[int, int]]:
        return [(row, vector) for row in range(self.tile.rows) for vector in range(self.tile.vectors)]

    def add(self, steps: int, scalar: Callable[[int, int], Pointer], vectors: Matrix) -> None:
        """Add `steps` outer products: of `scalar(row, step)` with row `step` of `vectors`."""
        lanes, sums = self.code.lanes, dict[Variable, Value]()
        for step in range(steps):
            copy = self.copies[step % len(self.copies)]
            right = [vectors.at(step, vector * lanes).load(lanes) for vector in range(self.tile.vectors)]
            for row in range(self.tile.rows):
                left = scalar(row, step).load(1).splat(lanes)
                for vector, weights in enumerate(right):
                    variable = copy[row, vector]
                    sums[variable] = left.fma(weights, sums[variable] if variable in sums else variable.value)
        for variable, value in sums.items():
            variable.value = value

    def totals(self) -> Iterator[tuple[int, int, Value]]:
        for place in self.places():
            yield *place, total([copy[place].value for copy in self.copies])


def total(values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else total(values[: len(values) // 2]) + total(values[len(values) // 2 :])


class Shape(NamedTuple):
    """All that is constant in a group of products."""

    packing: Packing
    operand_strides: tuple[int, ...]
    result_stride: int
    accumulate: bool
    sequential: bool  # the next step waits for it, so latency counts for more than a fixed order of summing
    fetch: int  # elements to prefetch for each row of each panel


def multiply(
    code: Function,
    shape: Shape,
    rows: Value,
    first: Value,
    last: Value,
    backwards: Value,
    soon: Pointer,
    packed: Pointer,
    result: Pointer,
    *operands: Pointer,
) -> None:
    """result (+)= operands · weights, for the panels from `first` to `last`.

    Going `backwards` on every other step finds the panels that were used last still in the cache. Products
    leave the memory bus idle and loops wait on it, so the tiles meanwhile fetch what is needed `soon`.
    """
    packing, most = shape.packing, largest_tile(code.module.target).rows
    tiles = (rows + most - 1) // most
    short, taller = Variable(code, rows), Variable(code, 0)  # tiles are as even as can be: this many have a row more
    with code.when(tiles > 1):
        short.value, taller.value = rows // tiles, rows % tiles
    fetched = Variable(code, first * rows * shape.fetch)
    with code.loop(first, last) as turn:
        panel = backwards.equals(0).choose(turn, first + last - 1 - turn)
        weights, columns = packed + panel * packing.panel_size, result + panel * (packing.panel * code.lanes)
        vectors = (packing.vectors - panel * packing.panel).at_most(packing.panel)
        with code.loop(0, tiles) as index:
            row, height = (
                index * short.value + index.at_most(taller.value),
                short.value + (index < taller.value).choose(1, 0),
            )
            inputs = [start + row * stride for start, stride in zip(operands, shape.operand_strides, strict=True)]
            pointers = soon + fetched.value, weights, columns + row * shape.result_stride, *inputs
            for width in sorted({packing.panel, packing.vectors % packing.panel} - {0}):
                with code.when(vectors.equals(width)):
                    for tall in range(most, 0, -1):
                        with code.when(height.equals(tall)):
                            code.invoke(_tile, (shape, Tile(tall, width)), *pointers)
            fetched.value += height * shape.fetch


def _tile(
    code: Function, shape: Shape, tile: Tile, soon: Pointer, weights: Pointer, output: Pointer, *inputs: Pointer
) -> None:
    result, stride = Matrix(output, shape.result_stride), shape.packing.panel * code.lanes
    copies = -(-_CHAINS // (tile.rows * tile.vectors)) if shape.sequential else 1
    sums = _Sums(code, tile, copies, result if shape.accumulate else None)
    pace = -(-tile.rows * shape.fetch // sum(shape.packing.depths))  # elements fetched for each unit of depth
    for start, row_stride, depth in zip(inputs, shape.operand_strides, shape.packing.depths, strict=True):
        for unit, count in code.spans(depth, round_up(_UNROLL, copies)):
            for offset in range(0, count * pace, 64 // code.module.itemsize)[:count]:
                (soon + unit * pace + offset).prefetch(level=2)
            sums.add(count, Matrix(start + unit, row_stride).at, Matrix(weights + unit * stride, stride))
        weights, soon = weights + depth * stride, soon + depth * pace
    for row, vector, value in sums.totals():
        result.at(row, vector * code.lanes).store(value)


def add_outer(
    code: Function,
    size: tuple[int, int],
    strides: tuple[int, int],
    depth: Value,
    member: Value,
    members: Value,
    gradient: Pointer,
    left: Pointer,
    right: Pointer,
) -> None:
    """gradient += leftᵀ · right, over `depth` rows: this member's share of a block of `size` in a weight's gradient."""
    (height, width), (gradient_stride, stride), lanes = size, strides, code.lanes
    largest = largest_tile(code.module.target)
    panel = _balanced(-(-width // lanes), largest.vectors)
    tall = _balanced(height, min(largest.rows * largest.vectors // panel, 16))
    first, last = share(-(-height // tall), member, members)
    for column, count in code.spans(width, panel * lanes):
        with code.loop(first, last) as index:
            row = index * tall
            for rows in sorted({tall, height % tall} - {0}):
                with code.when((height - row).at_most(tall).equals(rows)):
                    block = Matrix(gradient, gradient_stride).at(row, column)
                    code.invoke(_outer_tile, (rows, count, strides), depth, block, left + row, right + column)


def _outer_tile(
    code: Function,
    rows: int,
    width: int,
    strides: tuple[int, int],
    depth: Value,
    corner: Pointer,
    left: Pointer,
    right: Pointer,
) -> None:
    block, stride, lanes = Matrix(corner, strides[0]), strides[1], code.lanes
    sums = _Sums(code, Tile(rows, -(-width // lanes)))
    for row in range(rows):
        for column in range(0, width, 64 // code.module.itemsize):
            block.at(row, column).prefetch(write=True)
    with code.loop(0, depth) as index:
        scalars = left + index * stride
        sums.add(1, lambda row, _: scalars + row, Matrix(right + index * stride, stride))
    for row, vector, value in sums.totals():
        place, count = block.at(row, vector * lanes), min(lanes, width - vector * lanes)
        place.store(place.load(count, lanes) + value, count)


def add_total(code: Function, width: int, stride: int, depth: Value, gradient: Pointer, values: Pointer) -> None:
    """gradient += the sum of `depth` rows of `values`."""
    for column, count in code.spans(width, 4 * code.lanes):
        lanes = round_up(count, code.lanes)
        sums = Variable(code, code.filled(0, lanes))
        with code.loop(0, depth) as row:
            sums.value += Matrix(values, stride).at(row, column).load(lanes)
        place = gradient + column
        place.store(place.load(count, lanes) + sums.value, count)
