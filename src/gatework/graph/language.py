"""The values that a cell computes with, and the functions on them."""

import builtins
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from gatework.graph.node import Node, Operand, apply, broadcast

_FUNCTIONS = "gw.sigmoid, gw.tanh, gw.relu, gw.softplus, gw.exp, gw.log, gw.sqrt, gw.abs, gw.where, gw.sum and p.linear"


def _operator(op: str, *, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda self, other: _apply(op, other, self) if reflected else _apply(op, self, other)


class Value:
    """Stands for a row of numbers while a cell is traced."""

    __array_priority__ = 1000  # so that a NumPy scalar on the left defers to us

    def __init__(self, node: Node) -> None:
        self._node = node
        self._used = False

    @property
    def size(self) -> int:
        """The number of units."""
        return self._node.width

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return _apply("negative", self)

    def __abs__(self) -> "Value":
        return _apply("abs", self)

    def __pow__(self, power: int) -> "Value":
        if not isinstance(power, int) or not 1 <= power <= 8:
            raise ValueError(
                "a power must be a whole number from 1 to 8. Use gw.sqrt(v), 1 / v or gw.exp(n * gw.log(v))"
            )
        return self if power == 1 else self * self ** (power - 1)

    def __getitem__(self, units: slice) -> "Value":
        chosen = range(self.size)[units] if isinstance(units, slice) else range(0)
        if not chosen or chosen.step != 1:
            raise ValueError(f"take adjacent units of this value, which has {self.size}, with v[start:stop]")
        return Value(Node("slice", len(chosen), [node_of(self)], chosen.start))

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "a traced value has no truth value, so `if`, `and`, `or`, `min` and `max` cannot see it. "
            "Write gw.where(condition, a, b), gw.minimum or gw.maximum"
        )

    def __matmul__(self, other: object) -> NoReturn:
        raise ValueError("a cell's matrices are its own parameters. Write p.linear(name, value) in place of `@`")

    __rmatmul__ = __matmul__

    def __float__(self) -> NoReturn:
        raise ValueError(f"a traced value is not a Python number, so `math` cannot take it. Use {_FUNCTIONS}")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(f"NumPy cannot run inside a cell. Use {_FUNCTIONS}")

    @classmethod
    def __torch_function__(cls, function: Any, *args: object, **kwargs: object) -> NoReturn:
        name = function.__name__
        advice = f"Write gw.{name}" if name in _NAMES else f"Use {_FUNCTIONS}"
        raise ValueError(f"torch's {name} cannot run inside a cell. {advice}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        advice = f"Write gw.{name}(v)" if name in _NAMES else f"It has a size; use {_FUNCTIONS}"
        raise ValueError(f"a traced value is not a tensor and has no {name!r}. {advice}")

    def __repr__(self) -> str:
        return f"<traced value of width {self.size}>"


Scalar = Value | float


def operand_of(value: object) -> Operand:
    if isinstance(value, Value):
        value._used = True
        return value._node
    if isinstance(value, numbers.Real):
        return float(value)
    raise ValueError(
        f"expected a traced value or a number, got {type(value).__module__}.{type(value).__name__}. "
        "Declare an array of weights with p.vector(name, init=array) or p.linear"
    )


def node_of(value: object, width: int = 1) -> Node:
    """The value's node; a number is given `width`."""
    operand = operand_of(value)
    return operand if isinstance(operand, Node) else broadcast(operand, width)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _apply(op: str, *values: object) -> Value:
    return Value(apply(op, *map(operand_of, values)))


def sigmoid(v: Scalar) -> Value:
    """1 / (1 + exp(-v))"""
    return _apply("sigmoid", v)


def tanh(v: Scalar) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", v)


def relu(v: Scalar) -> Value:
    """max(v, 0), with a gradient of 0 at 0."""
    return _apply("relu", v)


def softplus(v: Scalar) -> Value:
    """log(1 + exp(v)), without overflow. The logarithm of a sigmoid is -softplus(-v)."""
    return _apply("softplus", v)


def exp(v: Scalar) -> Value:
    """e to the power v."""
    return _apply("exp", v)


def log(v: Scalar) -> Value:
    """The natural logarithm."""
    return _apply("log", v)


def sqrt(v: Scalar) -> Value:
    """The square root."""
    return _apply("sqrt", v)


def abs(v: Scalar) -> Value:
    """|v|, with a gradient of 0 at 0."""
    return _apply("abs", v)


def minimum(a: Scalar, b: Scalar) -> Value:
    """The smaller, unit by unit. At a tie each takes half of the gradient."""
    return _apply("minimum", a, b)


def maximum(a: Scalar, b: Scalar) -> Value:
    """The larger, unit by unit. At a tie each takes half of the gradient."""
    return _apply("maximum", a, b)


def where(condition: Scalar, a: Scalar, b: Scalar) -> Value:
    """`a` where `condition` is not 0, and `b` elsewhere. A comparison gives 0 or 1."""
    return _apply("where", condition, a, b)


def clip(v: Scalar, low: Scalar, high: Scalar) -> Value:
    """`v` held within the bounds. At a bound the gradient still passes."""
    return where(_apply("less", high, v), high, where(_apply("less", v, low), low, v))


def sum(v: Value, group: int | None = None) -> Value:
    """The sum over all units, of width 1; or over each run of `group` adjacent units."""
    node = node_of(v)
    group = node.width if group is None else positive("group", group)
    if node.width % group:
        raise ValueError(f"cannot sum {node.width} units in groups of {group}: the group must divide the width")
    return Value(node if group == 1 else Node("sum", node.width // group, [node]))


def mean(v: Value) -> Value:
    """The mean over all units, of width 1."""
    return sum(v) * (1 / node_of(v).width)


def repeat(v: Scalar, n: int) -> Value:
    """Each unit `n` times in a row, so that (a, b) becomes (a, a, b, b): the counterpart of `sum(v, group=n)`."""
    node = node_of(v)
    return Value(broadcast(node, node.width * positive("n", n)))


def concat(*values: Scalar) -> Value:
    """The values' units side by side. `v[start:stop]` takes them apart."""
    nodes = [node_of(value) for value in values]
    return Value(Node("concat", builtins.sum(node.width for node in nodes), nodes))


def stop_gradient(v: Scalar) -> Value:
    """`v`, with no gradient through it."""
    return _apply("stop_gradient", v)


def truncate(v: Scalar) -> Value:
    """`v`, with no gradient through it under the truncated learning rule. Backpropagation is unaffected."""
    return _apply("truncate", v)


_NAMES = {
    function.__name__
    for function in (
        sigmoid,
        tanh,
        relu,
        softplus,
        exp,
        log,
        sqrt,
        abs,
        minimum,
        maximum,
        where,
        clip,
        sum,
        mean,
        concat,
    )
}
