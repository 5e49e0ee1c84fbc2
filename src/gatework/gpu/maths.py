"""Each operation of a graph, on one row in registers.

Only Triton's built-in operations are used, and no device library, so that its interpreter runs the very text that is
compiled. NaN stays NaN, and large arguments saturate.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

from gatework.gpu.source import Code, Value, padded
from gatework.graph import masks
from gatework.graph.node import Node


def _tanh(v: Value) -> Value:
    """(1 - e) / (1 + e) with e = exp(-2|v|) cancels near 0, so there it gives way to Lambert's continued fraction."""
    size, square = v.call("abs"), v * v
    is_small, e = size < (0.5 if v.code.itemsize == 4 else 0.1), (size * -2.0).call("exp")
    above = is_small.choose(v * ((square + 105.0) * square + 945.0), (v < 0.0).choose(e - 1.0, 1.0 - e))
    return above / is_small.choose((square * 15.0 + 420.0) * square + 945.0, e + 1.0)


def _relu(v: Value) -> Value:
    return (v <= 0.0).choose(0.0, v)


def _softplus(v: Value) -> Value:
    small = (-v.call("abs")).call("exp")
    rounded = small + 1.0  # log(1 + small) is corrected for this rounding by the ratio below
    return _relu(v) + rounded.equals(1.0).choose(small, rounded.call("log") * small / (rounded - 1.0))


_TESTS: dict[str, Callable[[Value, Value], Value]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
}

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "copy": lambda v: v,
    "abs": lambda v: v.call("abs"),
    "exp": lambda v: v.call("exp"),
    "log": lambda v: v.call("log"),
    "sqrt": lambda v: v.call("sqrt_rn" if v.code.itemsize == 4 else "sqrt"),
    "minimum": lambda a, b: ((a < b) | a.differs(a)).choose(a, b),
    "maximum": lambda a, b: ((b < a) | a.differs(a)).choose(a, b),
    "where": lambda condition, a, b: condition.differs(0.0).choose(a, b),
    "sigmoid": lambda v: 1.0 / ((-v).call("exp") + 1.0),
    "relu": _relu,
    "softplus": _softplus,
    "tanh": _tanh,
}


def trimmed(v: Value, width: int, filler: float = 0.0) -> Value:
    """`v`, with `filler` in its lanes past `width`."""
    return v if width == padded(width) else v.code.inside(width).choose(v, filler)


def _gather(v: Value, width: int, units: Value, lanes: int) -> Value:
    if width == 1:
        return v.call("broadcast_to", [lanes])
    return v.call("gather", units.call("maximum", 0).call("minimum", width - 1), 0)


def _sum_groups(v: Value, groups: int, size: int) -> Value:
    lanes = padded(groups) * padded(size)
    units = v.code.units(lanes)
    member = units % padded(size)
    spread = (member < size).choose(_gather(v, groups * size, units // padded(size) * size + member, lanes), 0.0)
    return spread.call("reshape", [padded(groups), padded(size)]).call("reduce", 1, "plus")


def _concat(node: Node, parts: Sequence[Value]) -> Value:
    code = parts[0].code
    units, result = code.units(node.width), code.filled(0.0, node.width)
    for arg, part, start in zip(
        node.args, parts, accumulate((arg.width for arg in node.args), initial=0), strict=False
    ):
        result = (units < start).choose(result, _gather(part, arg.width, units - start, padded(node.width)))
    return result


def evaluate(code: Code, node: Node, args: Sequence[Value]) -> Value:
    """Any node but a product, or a leaf that lies in memory."""
    if node.op == "constant":
        return code.filled(node.attribute, node.width)
    v, width, lanes = args[0], node.args[0].width, padded(node.width)
    match node.op:
        case op if op in _ELEMENTWISE:
            return _ELEMENTWISE[op](*args)
        case op if op in _TESTS:
            return _TESTS[op](*args).to(code.dtype)
        case "mask":
            is_kept: Value = masks.is_kept(node.attribute, v.to("tl.int64"), code.units(width).to("tl.int64"))
            return is_kept.to(code.dtype)
        case "sum" if node.width == 1:
            return trimmed(v, width).call("reduce", 0, "plus", "keep_dims=True")
        case "sum":
            return _sum_groups(v, node.width, width // node.width)
        case "max":
            return trimmed(v, width, -math.inf).call("reduce", 0, "larger", "keep_dims=True")
        case "repeat" if width == 1:
            return v.call("broadcast_to", [lanes])
        case "repeat":
            return _gather(v, width, code.units(node.width) // (node.width // width), lanes)
        case "slice":
            return _gather(v, width, code.units(node.width) + node.attribute, lanes)
        case "concat":
            return _concat(node, args)
    raise NotImplementedError(node.op)
