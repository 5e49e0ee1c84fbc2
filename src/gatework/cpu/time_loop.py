"""One team's passage through time, for each of its groups of rows.

Steps are taken a chunk at a time. A table lists the chunk's rows, step after step, and all access to the caller's
arrays goes through it, so lengths, packing, direction and scan order are nothing but the table's contents. A group's
rows are sorted by length: those alive at any step are its first few, and the others' states just stay as they are.
"""

from functools import partial
from itertools import accumulate

from gatework.cpu import gradients, products
from gatework.cpu.arguments import UNPACKED, Arguments
from gatework.cpu.ir import Function, Int, Matrix, Pointer, Value, Variable, round_up, share
from gatework.cpu.layout import TABLE_COLUMNS, Layout
from gatework.cpu.packing import multiply_unpacked, multiply_unpacked_transposed
from gatework.cpu.rows import Row, Rows, copy, emit_loop, emit_move, fill
from gatework.cpu.team import Team
from gatework.graph.node import Block
from gatework.graph.stages import AFTER, BEFORE, DURING, Loop, Products


def run_team(
    code: Function,
    layout: Layout,
    words: Pointer,
    direction: Value,
    index: Value,
    member: Value,
    members: Value,
    counter: Pointer,
    workspace: Pointer,
) -> None:
    """The work of team `index` of `direction`."""
    arguments = Arguments(layout, words)
    arguments.select(direction)
    team = Team(member, members, counter, arguments.call.relax)
    is_first = Variable(code, (index > 0).choose(1, 1 - arguments.call.accumulate))  # until gradients are written
    with code.loop(index, arguments.header.groups, arguments.header.teams) as group:
        _Group(code, arguments, team, index, workspace, group).run(is_first)
    if layout.overwritten:
        with code.when(is_first.value.equals(1)):  # there was no step to take
            for name in layout.gradient_sizes:
                if name in layout.overwritten:
                    code.invoke(
                        gradients.clear,
                        (),
                        *share(layout.gradient_sizes[name], member, members),
                        arguments.gradient(index, name),
                    )


def block_start(layout: Layout, parameter: Pointer, block: Block) -> Matrix:
    stride = layout.program.parameters[block.parameter][1]
    return Matrix(parameter + (block.row * stride + block.column), stride)


class _Group:
    def __init__(
        self, code: Function, arguments: Arguments, team: Team, index: Value, workspace: Pointer, group: Value
    ) -> None:
        self.code, self.arguments, self.team, self.team_index = code, arguments, team, index
        self.header, self.layout, self.program = arguments.header, arguments.layout, arguments.layout.program
        header = self.header
        sizes = self.layout.team_sizes(header.group_rows, header.chunk_rows, header.members, arguments.lags)
        tables, self.chunk, self.step, *self.states = (workspace + start for start in accumulate(sizes[:-1], initial=0))
        self.table = (tables + team.member * self.layout.table_size(header.chunk_rows)).to("i64")
        larger = header.batch % header.groups  # this many groups have one row more
        self.first = group * (header.batch // header.groups) + group.at_most(larger)
        self.rows = header.batch // header.groups + (group < larger).choose(1, 0)

    def run(self, is_first: Variable) -> None:
        code, is_backward = self.code, self.program.is_backward
        self.load_states()
        steps = self.length(0)
        tape_row = Variable(code, self.steps_before(self.rows if is_backward else 0))
        alive, done = Variable(code, 0), Variable(code, 0)
        with code.repeat_while(lambda: done.value < steps):
            used = Variable(code, 0)
            first_step = done.value
            with code.repeat_while(lambda: (done.value < steps) & (used.value + self.rows <= self.header.chunk_rows)):
                time = self.time(done.value, steps)
                self.count_alive(alive, time)
                start = tape_row.value - alive.value if is_backward else tape_row.value
                self.list_rows(used.value, alive.value, time, start)
                tape_row.value = start if is_backward else start + alive.value
                used.value += alive.value
                done.value += 1

            chunk = Rows(self.arguments, used.value, self.table, self.chunk, self.step, {})
            self.run_phase(BEFORE, chunk)
            offset = Variable(code, 0)
            with code.loop(first_step, done.value) as step:
                rows = self.step_rows(offset.value, self.time(step, steps))
                self.run_phase(DURING, rows, backwards=step & 1)
                offset.value += rows.size
            self.run_phase(AFTER, chunk)
            self.add_gradients(chunk, is_first.value)
            is_first.value = 0
        self.store_states()
        self.pad_outputs()
        self.team.wait()

    # Rows and steps

    def look_up(self, table: Pointer, index: Value, default: Int) -> Value:
        result = Variable(self.code, default)
        with self.code.when(table.exists):
            result.value = table[index]
        return result.value

    def steps_before(self, row: Int) -> Value:
        return self.look_up(self.arguments.call.ends, self.first + row, (self.first + row) * self.header.steps)

    def length(self, row: Int) -> Value:
        return self.steps_before(row + 1) - self.steps_before(row)

    def place(self, row: Value) -> Value:
        return self.look_up(self.arguments.call.order, self.first + row, self.first + row)

    def time(self, step: Value, steps: Value) -> Value:
        return self.arguments.reverse.equals(int(self.program.is_backward)).choose(step, steps - 1 - step)

    def count_alive(self, alive: Variable, time: Value) -> None:
        with self.code.repeat_while(
            lambda: (alive.value < self.rows) & (self.length(alive.value.at_most(self.rows - 1)) > time)
        ):
            alive.value += 1
        with self.code.repeat_while(lambda: self.length(alive.value - 1) <= time):
            alive.value -= 1

    def list_rows(self, offset: Value, alive: Value, time: Value, tape_row: Value) -> None:
        position = self.look_up(self.arguments.positions, time, time)
        with self.code.loop(0, alive) as row:
            entry = self.table + (offset + row) * TABLE_COLUMNS
            entry[0], entry[1], entry[2], entry[3] = position, self.place(row), tape_row + row, alive

    def step_rows(self, offset: Value, time: Value) -> Rows:
        states = {}
        for state, start in zip(self.program.states, self.states, strict=True):
            if state.axis is not None:  # a ring: this step reads what was written a lag ago, and overwrites it
                slot = time % self.arguments.lags[state.axis]
                start += slot * self.header.group_rows * self.layout.state_strides[state.node]
            states[state.node] = start
        table = self.table + offset * TABLE_COLUMNS
        return Rows(self.arguments, table[3], table, self.chunk + offset * self.layout.chunk_stride, self.step, states)

    def mine(self, count: Int) -> tuple[Value, Value]:
        """This member's share. A team of one skips the divisions, which would show in a short step."""
        first, last = Variable(self.code, 0), Variable(self.code, count)
        with self.code.when(self.team.members > 1):
            first.value, last.value = share(count, self.team.member, self.team.members)
        return first.value, last.value

    # Before the first step and after the last

    def load_states(self) -> None:
        code = self.code
        for state, start, initial in zip(self.program.states, self.states, self.arguments.initial, strict=True):
            rows, width = Matrix(start, self.layout.state_strides[state.node]), state.node.width
            count = self.rows if state.axis is None else self.header.group_rows * self.arguments.lags[state.axis]
            with code.loop(*self.mine(count)) as row:
                fill(code, round_up(width, code.lanes), code.filled(state.initial), rows.at(row))
                if state.axis is None:
                    with code.when(initial.exists):
                        copy(code, width, Matrix(initial, width).at(self.place(row)), rows.at(row))
        self.team.wait()

    def store_states(self) -> None:
        for state, start, final in zip(self.program.states, self.states, self.arguments.final, strict=True):
            if state.axis is None:
                rows, width = Matrix(start, self.layout.state_strides[state.node]), state.node.width
                with self.code.when(final.exists), self.code.loop(*self.mine(self.rows)) as row:
                    copy(self.code, width, rows.at(row), Matrix(final, width).at(self.place(row)))

    def pad_outputs(self) -> None:
        code = self.code
        with code.when(self.arguments.call.pad.differs(0)), code.loop(*self.mine(self.rows)) as row:
            place = self.place(row)
            with code.loop(self.length(row), self.header.steps) as time:
                position = self.look_up(self.arguments.positions, time, time)
                for node, output in zip(self.program.outputs, self.arguments.outputs, strict=True):
                    fill(code, node.width, code.filled(0), output.at(position, place))

    # Stages

    def run_phase(self, phase: int, rows: Rows, backwards: Int = 0) -> None:
        for stage in self.layout.schedule.phases[phase]:
            for group in stage.products:
                self.multiply(group, rows, backwards, sequential=phase == DURING)
            if stage.products:
                self.team.wait()
            if stage.rows:
                first, last = self.mine(rows.size)
                for work in stage.rows:
                    with self.code.loop(first, last) as index:
                        if isinstance(work, Loop):
                            emit_loop(self.code, work, Row(rows, index))
                        else:
                            emit_move(self.code, work, Row(rows, index))
                self.team.wait()

    def multiply(self, group: Products, rows: Rows, backwards: Int, *, sequential: bool) -> None:
        code, layout, weights = self.code, self.layout, self.header.weights
        operands = [rows.matrix(node) for node in group.operands]
        result = rows.matrix(group.state or group.results[0])
        with code.when(weights.differs(UNPACKED)):
            packing, fetch, soon = layout.packings[group], 0, self.chunk
            if group == layout.longest_product:  # fetch this step's part of the tape, or going backwards, the next's
                fetch, tape_row = -(-layout.tape_stride // packing.panels), rows.table[2]
                soon = self.arguments.tape + (tape_row - rows.size * self.program.is_backward) * layout.tape_stride
            strides = tuple(operand.stride for operand in operands)
            shape = products.Shape(packing, strides, result.stride, group.accumulate, sequential, fetch)
            pointers = [soon, self.arguments.packed + layout.packed_starts[group], result.start]
            pointers += [operand.start for operand in operands]
            code.invoke(products.multiply, [shape], rows.size, *self.mine(packing.panels), backwards, *pointers)
        if not layout.can_skip_packing:
            return
        with code.when(weights.equals(UNPACKED)):
            for node in group.results:
                terms, pointers = [], [rows.matrix(group.state or node).start]
                for term, operand in zip(group.terms, operands, strict=True):
                    block = node.attribute[term]
                    matrix = block_start(layout, self.arguments.parameters[block.parameter], block)
                    terms.append((node.args[term].width, operand.stride, matrix.stride))
                    pointers += [operand.start, matrix.start]
                constants = node.width, tuple(terms), result.stride, group.accumulate
                body = multiply_unpacked_transposed if node.attribute[0].transposed else multiply_unpacked
                code.invoke(body, constants, rows.size, self.team.member, self.team.members, *pointers)

    def add_gradients(self, rows: Rows, is_first: Value) -> None:
        code, layout, team = self.code, self.layout, self.team
        gradient = partial(self.arguments.gradient, self.team_index)
        started: set[str] = set()
        for block, left, right in self.program.outers:
            if layout.overlaps(block.parameter) and block.parameter in started:
                team.wait()
            started.add(block.parameter)
            matrix = block_start(layout, gradient(block.parameter), block)
            constants = (left.width, right.width), (matrix.stride, layout.chunk_stride)
            pointers = matrix.start, rows.matrix(left).start, rows.matrix(right).start
            overwrite = is_first if block.parameter in layout.overwritten else 0
            code.invoke(gradients.add_outer, constants, rows.size, overwrite, team.member, team.members, *pointers)
        for span, value in self.program.totals:
            with code.when(
                team.member.equals(code.integer(list(self.program.parameters).index(span.parameter)) % team.members)
            ):
                ends = gradient(span.parameter) + span.start, rows.matrix(value).start
                code.invoke(gradients.add_total, (value.width, layout.chunk_stride), rows.size, *ends)
        if layout.gradient_sizes:
            team.wait()
