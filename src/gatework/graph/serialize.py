"""A graph as JSON. Reading takes any text: all that comes back is a well-formed graph or a ValueError."""

import copyreg
import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

from gatework.graph.graph import MAX_NODES, Graph, State
from gatework.graph.node import MAX_WIDTH, Block, Draw, Node, Span

MAX_TEXT = 1 << 20
MAX_AXES = 8

T = TypeVar("T")


def to_json(graph: Graph) -> str:
    index = {node: position for position, node in enumerate(graph.nodes)}

    def attribute(node: Node) -> Any:
        return repr(node.attribute) if node.op == "constant" else node.attribute  # JSON has no infinity

    data = {
        "name": graph.name,
        "parameters": [[name, shape] for name, shape in graph.parameters.items()],
        "nodes": [[node.op, node.width, [index[arg] for arg in node.args], attribute(node)] for node in graph.nodes],
        "inputs": [index[node] for node in graph.inputs],
        "states": [[index[state.node], index[state.update], repr(state.initial), state.axis] for state in graph.states],
        "outputs": [index[node] for node in graph.outputs],
        "recorded": [[name, index[node]] for name, node in graph.recorded.items()],
    }
    return json.dumps(data, separators=(",", ":"))


@lru_cache(maxsize=512)
def from_json(text: str) -> Graph:
    if len(text) > MAX_TEXT:
        raise ValueError(f"a cell's graph may take {MAX_TEXT:,} characters, and this one takes {len(text):,}")
    try:
        return _read(json.loads(text))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"not a valid cell graph: {cause}") from None


copyreg.pickle(Graph, lambda graph: (from_json, (to_json(graph),)))  # nodes must be interned again as they load


def _read(data: Any) -> Graph:
    nodes: list[Node] = []

    def node(position: Any) -> Node:
        return nodes[_whole(position, len(nodes) - 1)]

    if len(data["nodes"]) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} operations")
    for op, width, args, attribute in data["nodes"]:
        read = _ATTRIBUTES.get(_exactly(str, op), partial(_exactly, type(None)))
        nodes.append(Node(op, _whole(width), [node(arg) for arg in args], read(attribute)))
    return Graph(
        name=_exactly(str, data["name"]),
        inputs=tuple(map(node, data["inputs"])),
        states=tuple(
            State(node(old), node(new), _number(initial), None if axis is None else _whole(axis, MAX_AXES - 1))
            for old, new, initial, axis in data["states"]
        ),
        outputs=tuple(map(node, data["outputs"])),
        parameters={_exactly(str, name): tuple(map(_whole, shape)) for name, shape in data["parameters"]},
        recorded={_exactly(str, name): node(position) for name, position in data["recorded"]},
    )


def _exactly(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
    return value


def _whole(value: Any, most: int = 64 * MAX_WIDTH) -> int:
    if not 0 <= _exactly(int, value) <= most:
        raise ValueError(f"expected a number from 0 to {most:,}, found {value!r:.40}")
    return int(value)


def _number(value: Any) -> float:
    return float(_exactly(str, value))


def _span(value: Any) -> Span:
    name, start = value
    return Span(_exactly(str, name), _whole(start))


def _blocks(value: Any) -> tuple[Block, ...]:
    return tuple(
        Block(_exactly(str, name), _whole(row), _whole(column), _exactly(bool, transposed))
        for name, row, column, transposed in value
    )


def _draw(value: Any) -> Draw:
    stream, keep = value
    if not 0 <= _exactly(float, keep) <= 1:
        raise ValueError(f"a mask's probability must be from 0 to 1, not {keep}")
    return Draw(_whole(stream, MAX_NODES), keep)


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "input": lambda value: _exactly(str, value),
    "state": lambda value: _exactly(str, value),
    "constant": _number,
    "vector": _span,
    "product": _blocks,
    "mask": _draw,
    "slice": _whole,
}
