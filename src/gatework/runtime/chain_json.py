"""A chain as JSON values that name its tensors."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from gatework.graph import serialize
from gatework.graph.graph import Graph
from gatework.runtime.chain import (
    MAX_LAYERS,
    MAX_OPERATIONS,
    Array,
    Chain,
    Direction,
    Embedding,
    Flip,
    Last,
    Layer,
    Recurrence,
    Step,
)

T = TypeVar("T")


def describe(chain: Chain, tensors: dict[str, Array]) -> list[dict[str, Any]]:
    """Arrays that are not yet among `tensors` are added."""
    names = {id(array): name for name, array in reversed(tensors.items())}

    def stored(array: Array, name: str) -> str:
        if id(array) not in names:
            while name in tensors:
                name += "_"
            names[id(array)], tensors[name] = name, array
        return names[id(array)]

    def step(step: Step, prefix: str) -> dict[str, Any]:
        weights = {name: stored(array, f"{prefix}.{name}") for name, array in step.weights.items()}
        data: dict[str, Any] = {"graph": graph_data(step.graph), "weights": weights}
        if isinstance(step, Direction):
            data["reverse"] = bool(step.reverse)
            data["initial"] = [stored(array, f"{prefix}.initial.{n}") for n, array in enumerate(step.initial)]
        return data

    def layer(layer: Layer, prefix: str) -> dict[str, Any]:
        match layer:
            case Step():
                return {"kind": "step", **step(layer, prefix)}
            case Recurrence(directions):
                return {
                    "kind": "recurrence",
                    "directions": [step(d, f"{prefix}.{n}") for n, d in enumerate(directions)],
                }
            case Embedding(table):
                return {"kind": "embedding", "table": stored(table, f"{prefix}.table")}
            case Last(reverse_units):
                return {"kind": "last", "reverse_units": reverse_units}
            case Flip():
                return {"kind": "flip"}

    return [layer(each, str(index)) for index, each in enumerate(chain.layers)]


def build(data: Any, tensors: Mapping[str, Array]) -> Chain:
    operations = 0

    def tensor(name: Any) -> Array:
        if exactly(str, name) not in tensors:
            raise ValueError(f"the tensor {name!r:.80} is missing")
        return tensors[name]

    def step(data: Any) -> tuple[Graph, dict[str, Array]]:
        nonlocal operations
        operations += len(data["graph"]["nodes"])
        if operations > MAX_OPERATIONS:
            raise ValueError(f"it has more than {MAX_OPERATIONS:,} operations")
        return graph_of(data["graph"]), {name: tensor(key) for name, key in data["weights"].items()}

    def direction(data: Any) -> Direction:
        return Direction(
            *step(data), exactly(bool, data["reverse"]), tuple(map(tensor, exactly(list, data["initial"])))
        )

    def layer(data: Any) -> Layer:
        match data["kind"]:
            case "step":
                return Step(*step(data))
            case "recurrence":
                return Recurrence(tuple(map(direction, data["directions"][:3])))  # three are enough to be refused
            case "embedding":
                return Embedding(tensor(data["table"]))
            case "last":
                return Last(exactly(int, data["reverse_units"]))
            case "flip":
                return Flip()
        raise ValueError(f"there is no layer of kind {data['kind']!r:.40}")

    if len(exactly(list, data)) > MAX_LAYERS:
        raise ValueError(f"it has more than {MAX_LAYERS} layers")
    return Chain(tuple(map(layer, data)))


def graph_data(graph: Graph) -> Any:
    return json.loads(serialize.to_json(graph))


def graph_of(data: Any) -> Graph:
    return serialize.from_json(json.dumps(data, separators=(",", ":")))


def exactly(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
    return value
