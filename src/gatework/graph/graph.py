"""One step of a cell: what it reads, what it carries to the next step, and what it gives out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gatework._lazy import lazy
from gatework.graph.node import Block, Node, ordered, rewrite

MAX_NODES = 2000

# The inputs that may follow a cell's own, each of width 1.
RESET = Node("input", 1, (), "reset")  # 1 where the states start again
SEQUENCE_KEY = Node("input", 1, (), "sequence key")  # what masks are drawn from: a whole number below 2²⁴
STEP_KEY = Node("input", 1, (), "step key")


class State(NamedTuple):
    node: Node
    update: Node
    initial: float = 0.0
    axis: int | None = None  # in a grid, the axis along which it comes from the point before

    @property
    def name(self) -> str:
        return str(self.node.attribute)


@dataclass(frozen=True, eq=False)
class Graph:
    """A well-formed step: building one checks that every leaf is declared and lies inside its parameter."""

    name: str
    inputs: tuple[Node, ...]  # the cell's own input comes first
    states: tuple[State, ...]
    outputs: tuple[Node, ...]  # the cell's own output comes first
    parameters: Mapping[str, tuple[int, ...]]  # name: shape
    recorded: Mapping[str, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        leaves = [*self.inputs, *(state.node for state in self.states)]
        kinds = ["input"] * len(self.inputs) + ["state"] * len(self.states)
        if not (self.inputs and self.outputs) or [leaf.op for leaf in leaves] != kinds:
            raise ValueError("a graph needs an input and an output, and its inputs and states must be leaves")
        if len({(leaf.op, leaf.attribute) for leaf in leaves}) < len(leaves):
            raise ValueError("two of a graph's inputs or states have the same name")
        for state in self.states:
            if state.update.width != state.node.width:
                raise ValueError(
                    f"state {state.name!r} has width {state.node.width}, but its new value has width "
                    f"{state.update.width}. Declare the width with p.state({state.name}, size={state.update.width})"
                )
        if len(self.nodes) > MAX_NODES:
            raise ValueError(f"a cell may have {MAX_NODES:,} operations, and this one has {len(self.nodes):,}")
        for node in self.nodes:
            if node.op in ("input", "state", "saved") and node not in leaves:
                raise ValueError(f"the graph reads {node}, which it does not declare")
            for name, starts, sizes in _parameter_reads(node):
                shape = self.parameters.get(name, ())
                if len(shape) != len(starts) or not all(
                    0 <= start <= whole - size for start, size, whole in zip(starts, sizes, shape, strict=True)
                ):
                    raise ValueError(f"the graph reads {sizes} at {starts} of parameter {name!r}, of shape {shape}")

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *(state.update for state in self.states), *self.recorded.values()]

    @lazy
    def nodes(self) -> list[Node]:
        return ordered([*self.inputs, *(state.node for state in self.states), *self.roots])

    def rewritten(self, rule: Callable[[Node, Node], Node], **changes: Any) -> "Graph":
        """The graph after `node.rewrite`, with `changes` to its other fields."""
        new = rewrite(self.roots, rule)
        return replace(
            self,
            states=tuple(state._replace(update=new[state.update]) for state in self.states),
            outputs=tuple(new[output] for output in self.outputs),
            recorded={name: new[node] for name, node in self.recorded.items()},
            **changes,
        )

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        lines = [f"cell {self.name}"]
        lines += [
            f"  {names[node]} = {' '.join([repr(node)[1:-1], *map(names.__getitem__, node.args)])}" for node in names
        ]
        lines += [f"  next {state.name} = {names[state.update]}" for state in self.states]
        return "\n".join([*lines, f"  output {' '.join(names[output] for output in self.outputs)}"])


def block_shape(block: Block, operand: Node, result: Node) -> tuple[int, int]:
    """The rows and columns of the rectangle that takes `operand` to `result`."""
    return (operand.width, result.width) if block.transposed else (result.width, operand.width)


def _parameter_reads(node: Node) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    if node.op == "vector":
        yield node.attribute.parameter, (node.attribute.start,), (node.width,)
    elif node.op == "product":
        for block, operand in zip(node.attribute, node.args, strict=True):
            yield block.parameter, (block.row, block.column), block_shape(block, operand, node)
