"""Where a kernel keeps things: the columns of its working rows, its packed weights, and the tape.

    step rows     one for each row of the group; values that live within a step
    chunk rows    one for each row of each step of a chunk; values that pass between phases
    state rows    one for each row of the group, for each state (and in a grid, for each step of the state's lag)
    the tape      one row for each row of each step, in the order of the forward pass

Columns start on whole vectors, so kernels move whole vectors there and ignore what the last lanes hold.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations
from typing import Any

from gatework.cpu.ir import round_up
from gatework.cpu.products import Packing
from gatework.cpu.target import Target
from gatework.graph.node import Node
from gatework.graph.program import Program
from gatework.graph.stages import DURING, Loop, Products, schedule

LINE = 64  # bytes
TABLE_COLUMNS = 4  # of a team's row table, in words; see `time_loop`

# A narrower input is not worth a second trip through the results.
_HOIST_FROM = 64


class Layout:
    """All offsets and sizes are in elements."""

    def __init__(self, program: Program, target: Target, itemsize: int, hoist_from: int = _HOIST_FROM) -> None:
        self.schedule, self.hoist_from = schedule(program, hoist_from), hoist_from
        self.program = program = self.schedule.program
        self.itemsize, self.lanes, self.line = itemsize, target.vector_bytes // itemsize, LINE // itemsize
        stages = [stage for phase in self.schedule.phases for stage in phase]
        self.products = [group for stage in stages for group in stage.products]
        self.loops = [work for stage in stages for work in stage.rows if isinstance(work, Loop)]

        runs = [group.results for group in self.products if group.state is None]  # a group's results must adjoin
        runs += [(node,) for loop in self.loops for node in loop.keeps + loop.reductions]
        runs += [(work,) for stage in stages for work in stage.rows if isinstance(work, Node)]
        lasting = self.schedule.lasting
        self.chunk_columns, self.chunk_stride = self._columns(n for run in runs if lasting & set(run) for n in run)
        self.step_columns, self.step_stride = self._columns(n for run in runs if not lasting & set(run) for n in run)
        self.state_strides = {state.node: self._columns([state.node])[1] for state in program.states}
        self.axes = 1 + max((state.axis for state in program.states if state.axis is not None), default=-1)

        widths = [self.padded(node.width) for node in program.saves or program.saved]
        self.tape_columns, end = [0] * len(widths), 0
        for index in sorted(range(len(widths)), key=lambda index: widths[index] < self.lanes):
            self.tape_columns[index], end = end, end + widths[index]
        self.tape_stride: int = round_up(end, self.lanes)

        self.packings = {group: self._packing(group, target) for group in self.products}
        *starts, self.packed_size = accumulate((round_up(p.size, self.line) for p in self.packings.values()), initial=0)
        self.packed_starts = dict(zip(self.packings, starts, strict=True))
        stepwise = [group for stage in self.schedule.phases[DURING] for group in stage.products]
        self.longest_product = max(stepwise, key=lambda group: self.packings[group].size, default=None)
        self.can_skip_packing = all(
            len({block.transposed for block in result.attribute}) == 1
            for group in self.products
            for result in group.results
        )

        shapes = program.parameters if program.gives_gradients else {}
        self.gradient_sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        *starts, self.gradients_size = accumulate(
            (round_up(n, self.line) for n in self.gradient_sizes.values()), initial=0
        )
        self.gradient_starts = dict(zip(self.gradient_sizes, starts, strict=True))
        # Where blocks cover a matrix exactly once, its gradient needs no clearing: the first sums overwrite it.
        areas = Counter[str]()
        for block, left, right in program.outers:
            areas[block.parameter] += left.width * right.width
        self.overwritten = {n for n, size in self.gradient_sizes.items() if areas[n] == size and not self.overlaps(n)}

    def padded(self, width: int) -> int:
        """The lanes that loops use for `width` units: whole vectors, or for less than one, a power of two."""
        return int(round_up(width, self.lanes)) if width > self.lanes else 1 << (width - 1).bit_length()

    def team_sizes(self, rows: Any, chunk_rows: Any, members: Any, lags: Sequence[Any]) -> list[Any]:
        """The parts of a team's workspace: the row tables, chunk rows, step rows and each state's rows.

        Python sizes the workspace with this, and the kernel divides it with this.
        """
        sizes = [self.table_size(chunk_rows) * members, chunk_rows * self.chunk_stride, rows * self.step_stride]
        for state in self.program.states:
            sizes.append(rows * self.state_strides[state.node] * (1 if state.axis is None else lags[state.axis]))
        return sizes

    def table_size(self, chunk_rows: Any) -> Any:
        return round_up(chunk_rows * (TABLE_COLUMNS * 8 // self.itemsize), self.line)

    def overlaps(self, parameter: str) -> bool:
        """Whether two products share weights in `parameter`, so that threads must add their gradients in turn."""
        rectangles = [
            (range(block.row, block.row + left.width), range(block.column, block.column + right.width))
            for block, left, right in self.program.outers
            if block.parameter == parameter
        ]
        return any(
            all(a.start < b.stop and b.start < a.stop for a, b in zip(*pair, strict=True))
            for pair in combinations(rectangles, 2)
        )

    def _columns(self, nodes: Iterable[Node]) -> tuple[dict[Node, int], int]:
        unique = list(dict.fromkeys(nodes))
        *starts, end = accumulate((round_up(node.width, self.lanes) for node in unique), initial=0)
        lines = -(-end // self.line)
        return dict(zip(unique, starts, strict=True)), (lines | 1) * self.line  # an odd stride uses every cache set

    def _packing(self, group: Products, target: Target) -> Packing:
        return Packing.of(
            [node.width for node in group.operands], [node.width for node in group.results], target, self.lanes
        )
