"""What each operation means, on NumPy or torch arrays of shape [..., width]. Every back end is held to this."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gatework.graph import masks
from gatework.graph.graph import Graph, block_shape
from gatework.graph.node import COMPARISONS, Node, ordered

Array = Any


@dataclass(frozen=True)
class Library:
    """An array module, with the few operations that NumPy and torch spell differently."""

    module: Any
    sigmoid: Callable[[Array], Array]
    detach: Callable[[Array], Array]
    cast: Callable[[Array, Any], Array]


NUMPY = Library(np, lambda v: np.exp(-np.logaddexp(0, -v)), lambda v: v, lambda v, dtype: v.astype(dtype))

_OPERATORS: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "copy": lambda v: v,
    "truncate": lambda v: v,
}


class Interpreter:
    """Runs the steps of a graph on fixed parameters, in the dtype and on the device of `like`."""

    def __init__(self, graph: Graph, parameters: Mapping[str, Array], like: Array, library: Library = NUMPY) -> None:
        self._graph, self._library = graph, library
        self._dtype, self._device = like.dtype, like.device
        self._nodes = ordered([*graph.outputs, *(state.update for state in graph.states)])
        self._fixed: dict[Node, Any] = {}  # what no step changes: constants, vectors and products' matrices
        for node in self._nodes:
            if node.op == "constant":
                self._fixed[node] = self.filled(node.attribute, node.width)
            elif node.op == "vector":
                name, start = node.attribute
                self._fixed[node] = parameters[name][start : start + node.width]
            elif node.op == "product":
                self._fixed[node] = []
                for block, operand in zip(node.attribute, node.args, strict=True):
                    rows, columns = block_shape(block, operand, node)
                    matrix = parameters[block.parameter][block.row : block.row + rows]
                    matrix = matrix[:, block.column : block.column + columns]
                    self._fixed[node].append(matrix if block.transposed else matrix.T)

    def filled(self, value: float, *shape: int) -> Array:
        return self._library.module.ones(shape, dtype=self._dtype, device=self._device) * value

    def step(
        self, inputs: Sequence[Array], states: Sequence[Array], live: Array | None = None
    ) -> tuple[list[Array], list[Array]]:
        """The outputs and the new states.

        Rows where the boolean column `live` is false give arbitrary values, and pass no gradient, not even a NaN.
        """
        xp, graph = self._library.module, self._graph
        rows = tuple(inputs[0].shape[:-1])
        leaves = [*graph.inputs, *(state.node for state in graph.states)]
        values = dict(zip(leaves, [*inputs, *states], strict=True))

        def shielded(value: Array) -> Array:
            return value if live is None else xp.where(live, value, 0)

        for node in self._nodes:
            args = [values[arg] for arg in node.args]
            if node in leaves:
                values[node] = shielded(values[node])
            elif node.op in ("constant", "vector"):
                values[node] = shielded(xp.broadcast_to(self._fixed[node], (*rows, node.width)))
            elif node.op == "product":
                terms = (shielded(arg) @ matrix for arg, matrix in zip(args, self._fixed[node], strict=True))
                values[node] = shielded(reduce(operator.add, terms))
            else:
                values[node] = self._evaluate(node, args, rows)
        return [values[node] for node in graph.outputs], [values[state.update] for state in graph.states]

    def _evaluate(self, node: Node, args: list[Array], rows: tuple[int, ...]) -> Array:
        library, xp, v = self._library, self._library.module, args[0]
        match node.op:
            case op if op in COMPARISONS:
                return library.cast(_OPERATORS[op](*args), self._dtype)
            case op if op in _OPERATORS:
                return _OPERATORS[op](*args)
            case "abs" | "tanh" | "exp" | "log" | "sqrt" | "minimum" | "maximum":
                return getattr(xp, node.op)(*args)
            case "sigmoid":
                return library.sigmoid(v)
            case "relu":
                return xp.where(v <= 0, 0, v)
            case "softplus":
                return xp.where(v > 0, v, 0) + xp.log1p(xp.exp(xp.where(v > 0, -v, v)))
            case "where":
                return xp.where(v != 0, args[1], args[2])
            case "stop_gradient":
                return library.detach(v)
            case "mask":
                units = xp.arange(node.width, dtype=xp.int64, device=self._device)
                return library.cast(masks.is_kept(node.attribute, library.cast(v, xp.int64), units), self._dtype)
            case "sum":
                return v.reshape(*rows, node.width, v.shape[-1] // node.width).sum(-1)
            case "max":
                return xp.amax(v, -1)[..., None]
            case "repeat":
                return xp.broadcast_to(v[..., None], (*v.shape, node.width // v.shape[-1])).reshape(*rows, node.width)
            case "slice":
                return v[..., node.attribute : node.attribute + node.width]
            case "concat":
                return xp.concatenate(args, -1)
        raise NotImplementedError(node.op)
