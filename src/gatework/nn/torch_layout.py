"""Torch's way of storing a cell: gates stacked in `weight_ih` and `weight_hh`, and two biases that are added."""

from collections.abc import Sequence

from gatework.graph.graph import Graph
from gatework.graph.initial import Initials
from gatework.graph.node import Block, Span
from gatework.graph.trace import Traced
from gatework.graph.transforms import rebound

GATES = "ifgorznh"  # in torch's order, for whichever of them a cell has


def gates_of(graph: Graph) -> list[str]:
    return [gate for gate in GATES if f"{gate}.weight" in graph.parameters]


def in_torch_layout(traced: Traced, hidden_size: int, *, bias: bool) -> Traced:
    """The built-in LSTM, GRU or RNN on torch's parameters. Any others, such as `peep_f` and `f_gain`, follow them."""
    graph = traced.training
    rows = {gate: index * hidden_size for index, gate in enumerate(gates_of(graph))}
    height, is_split = len(rows) * hidden_size, "hn.weight" in graph.parameters
    shapes: dict[str, tuple[int, ...]] = {
        "weight_ih": (height, graph.inputs[0].width),
        "weight_hh": (height, graph.states[0].node.width),
    }
    if bias:
        shapes |= {"bias_ih": (height,), "bias_hh": (height,)}
    if "projection.weight" in graph.parameters:
        shapes["weight_hr"] = graph.parameters["projection.weight"]
    if is_split:  # the GRU's candidate has one product on each side of the reset gate
        rows["hn"] = rows["n"]

    def block(old: Block) -> Block:
        gate = old.parameter.removesuffix(".weight")
        if gate == "projection":
            return Block("weight_hr")
        return Block("weight_hh" if old.column or gate == "hn" else "weight_ih", rows[gate])

    def spans(old: Span) -> Sequence[Span]:
        gate = old.parameter.removesuffix(".bias")
        if gate not in rows:
            return [Span(old.parameter.replace(".", "_"))]
        sides = ["hh"] if gate == "hn" else ["ih"] if gate == "n" and is_split else ["ih", "hh"]
        return [Span(f"bias_{side}", rows[gate]) for side in sides if bias]

    others = [
        name for name, shape in graph.parameters.items() if len(shape) == 1 and name.removesuffix(".bias") not in rows
    ]
    shapes |= {name.replace(".", "_"): graph.parameters[name] for name in others}
    initials = Initials({name.replace(".", "_"): traced.initials[name] for name in others})
    return Traced(rebound(graph, shapes, block, spans), rebound(traced.evaluation, shapes, block, spans), initials)
