"""One step of a graph as ONNX operators, on tensors whose last axis is the units."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from gatework._lazy import lazy
from gatework.convert.to_onnx.writer import Writer
from gatework.graph.graph import block_shape
from gatework.graph.interpreter import Interpreter
from gatework.graph.node import COMPARISONS, ELEMENTWISE, IDENTITIES, Node, ordered
from gatework.runtime.chain import Array, Step

_OPERATORS = {
    **{op: op.capitalize() for op in ("abs", "add", "exp", "log", "relu", "sigmoid", "sqrt", "tanh", "less", "equal")},
    "divide": "Div",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "subtract": "Sub",
}


def write_step(write: Writer, step: Step, x: str, states: Sequence[str], rank: int) -> list[str]:
    """The new states, and then the output."""
    graph = step.graph
    roots = [*(state.update for state in graph.states), *graph.outputs]
    leaves = dict(zip([*graph.inputs, *(state.node for state in graph.states)], [x, *states], strict=True))
    translation = _Translation(write, step, leaves, rank)
    for node in ordered(roots, stop=translation.fixed.__contains__):
        translation.add(node)
    return list(map(translation.whole, roots))


def _fixed_values(step: Step, dtype: np.dtype[Any]) -> dict[Node, Array]:
    """The value of each node that depends on weights and numbers alone."""
    fixed: dict[Node, None] = {}
    for node in step.graph.nodes:
        if node.op not in ("input", "state") and all(arg in fixed for arg in node.args):
            fixed[node] = None
    if not fixed:
        return {}
    graph, x = replace(step.graph, states=(), outputs=tuple(fixed), recorded={}), np.zeros(step.input_size, dtype)
    with np.errstate(all="ignore"):
        return dict(zip(fixed, Interpreter(graph, step.weights, x).step([x], [])[0], strict=True))


class _Translation:
    """Fixed values and repeats stay small for as long as ONNX's broadcasting can stand in for them."""

    def __init__(self, write: Writer, step: Step, leaves: dict[Node, str], rank: int) -> None:
        self.fixed = _fixed_values(step, write.dtype)
        self._write, self._step, self._rank = write, step, rank
        self._tensors = dict(leaves)  # a comparison's is boolean, unless it is fixed
        self._narrow: set[Node] = set()  # those whose tensors have one unit for all

    def add(self, node: Node) -> None:
        if node in self._tensors:
            return
        self._tensors[node] = self._translated(node)
        is_spread = node.op == "repeat" and node.args[0].width == 1
        is_narrow = is_spread or (node.op in ELEMENTWISE and self._narrow.issuperset(node.args))
        if node.op == "constant" or (is_narrow and node not in self.fixed):
            self._narrow.add(node)

    def whole(self, node: Node) -> str:
        """At its full shape."""
        tensor = self._numbers(node)
        if node in self.fixed:
            return self._write("Expand", tensor, self._write("Concat", self._rows, [node.width], axis=0))
        return self._write("Expand", tensor, [node.width]) if node in self._narrow and node.width > 1 else tensor

    @lazy
    def _rows(self) -> str:
        return self._write("Shape", self._tensors[self._step.graph.inputs[0]], end=-1)

    def _is_boolean(self, node: Node) -> bool:
        return node.op in COMPARISONS and node not in self.fixed

    def _numbers(self, node: Node) -> str:
        tensor = self._tensors[node]
        return self._write("Cast", tensor, to=self._write.element) if self._is_boolean(node) else tensor

    def _translated(self, node: Node) -> str:
        write, args = self._write, node.args
        match node.op:
            case "constant":
                return write.tensor(node.attribute)
            case _ if node in self.fixed:
                return write.tensor(self.fixed[node])
            case op if op in _OPERATORS:
                return write(_OPERATORS[op], *map(self._numbers, args))
            case op if op in IDENTITIES:
                return self._numbers(args[0])
            case "product":
                return reduce(lambda a, b: write("Add", a, b), (self._term(node, index) for index in range(len(args))))
            case "not_equal":
                return write("Not", write("Equal", *map(self._numbers, args)))
            case "where":
                condition = self._tensors[args[0]]
                if not self._is_boolean(args[0]):
                    condition = write("Not", write("Equal", condition, 0.0))
                return write("Where", condition, *map(self._numbers, args[1:]))
            case "softplus":  # ONNX Runtime has the operator for float32 alone
                v = self._numbers(args[0])
                if write.dtype == np.float32:
                    return write("Softplus", v)
                return write(
                    "Add",
                    write("Relu", v),
                    write("Log", write("Add", write("Exp", write("Neg", write("Abs", v))), 1.0)),
                )
            case "sum" if node.width == 1:
                return write("ReduceSum", self.whole(args[0]), [-1])
            case "sum":
                shape = [0] * (self._rank - 1) + [node.width, args[0].width // node.width]
                return write("ReduceSum", write("Reshape", self.whole(args[0]), shape), [-1], keepdims=0)
            case "max":
                return write("ReduceMax", self.whole(args[0]), axes=[-1])
            case "repeat" if args[0].width == 1:
                return self._numbers(args[0])
            case "repeat":
                return write(
                    "Gather", self.whole(args[0]), np.arange(node.width) // (node.width // args[0].width), axis=-1
                )
            case "slice":
                return write.units(self.whole(args[0]), node.attribute, node.attribute + node.width)
            case "concat":
                return write.joined(list(map(self.whole, args)))
        raise NotImplementedError(node.op)

    def _term(self, node: Node, index: int) -> str:
        block, operand = node.attribute[index], node.args[index]
        rows, columns = block_shape(block, operand, node)
        matrix = self._step.weights[block.parameter][block.row :, block.column :][:rows, :columns]
        return self._write("MatMul", self.whole(operand), matrix if block.transposed else matrix.T)
