"""The `p` that a cell receives, through which it declares its parameters, states and masks."""

import numbers
from itertools import accumulate

from gatework.graph import masks
from gatework.graph.graph import MAX_NODES
from gatework.graph.initial import Initial, Initials, Uniform
from gatework.graph.language import Scalar, Value, node_of, positive
from gatework.graph.node import Block, Node, Span


class Scope:
    """A cell's first argument. Every `size` defaults to the hidden size."""

    def __init__(self, input_size: int, hidden_size: int, training: bool) -> None:
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.training = training
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._initials = Initials()
        self._starts: dict[str, float] = {}
        self._masks: list[str] = []
        self._recorded: dict[str, Node] = {}

    def linear(
        self,
        name: str,
        *inputs: Value,
        size: int | None = None,
        bias: bool = True,
        bias_init: Initial | None = None,
        init: Initial | None = None,
        tied: bool = False,
    ) -> Value:
        """W·[inputs] + b, with parameters `name.weight` and `name.bias`. With `tied`, a name may come again."""
        _check_name(name)
        if not inputs:
            raise ValueError(f"p.linear({name!r}) needs at least one input. For a bias alone, use p.vector")
        if bias_init is not None and not bias:
            raise ValueError(f"p.linear({name!r}) has a bias_init but no bias. Drop one of the two arguments")
        size, operands = self._size(size), [node_of(value) for value in inputs]
        *columns, total = accumulate((operand.width for operand in operands), initial=0)
        default = Uniform(-(self.hidden_size**-0.5), self.hidden_size**-0.5)
        self._declare(f"{name}.weight", (size, total), default if init is None else init, tied)
        result = Node("product", size, operands, tuple(Block(f"{name}.weight", 0, column) for column in columns))
        if bias:
            self._declare(f"{name}.bias", (size,), default if bias_init is None else bias_init, tied)
            result += Node("vector", size, (), Span(f"{name}.bias"))
        return Value(result)

    def vector(self, name: str, size: int | None = None, init: Initial = 0.0) -> Value:
        """One weight a unit."""
        _check_name(name)
        self._declare(name, (self._size(size),), init, tied=False)
        return Value(Node("vector", self._size(size), (), Span(name)))

    def state(self, state: Value, size: int | None = None, init: float = 0.0) -> Value:
        """Set the width or the starting value of one of the cell's state arguments, before it is used."""
        if not isinstance(state, Value) or state._node.op != "state":
            raise ValueError("p.state takes one of the cell's own state arguments, as in p.state(h, size=16)")
        name = state._node.attribute
        if state._used or name in self._starts:
            raise ValueError(f"p.state({name}) must come once, before {name} is used. Move it to the top of the cell")
        if not isinstance(init, numbers.Real):
            raise ValueError(f"a state starts from one number, not {init!r:.40}. To start from an array, pass it as hx")
        state._node = Node("state", self._size(size), (), name)
        self._starts[name] = float(init)
        return state

    def mask(self, name: str, rate: float, per: str = "sequence", *, size: int | None = None) -> Value:
        """0 with probability `rate` and otherwise 1, drawn per "sequence" or "step". Outside training, 1 - rate."""
        if name in self._masks:
            raise ValueError(f"there is already a mask named {name!r}. Use its value again, or choose another name")
        if per not in ("sequence", "step"):
            raise ValueError(f'a mask is drawn per "sequence" or per "step", not per {per!r}')
        self._masks.append(name)
        rate = probability(f"the rate of mask {name!r}", rate)
        return Value(
            masks.mask(len(self._masks), rate, self._size(size), per_step=per == "step", training=self.training)
        )

    def record(self, **values: Scalar) -> None:
        """Make values visible to `layer.record`. They cost nothing until they are asked for."""
        for name, value in values.items():
            if name in self._recorded:
                raise ValueError(f"{name!r} is recorded twice. Choose another name")
            self._recorded[name] = node_of(value)

    def _size(self, size: int | None) -> int:
        return self.hidden_size if size is None else positive("size", size)

    def _declare(self, name: str, shape: tuple[int, ...], initial: Initial, tied: bool) -> None:
        if name in self._shapes and not tied:
            raise ValueError(
                f"there is already a parameter named {name!r}. Choose another name, or share a p.linear with tied=True"
            )
        if self._shapes.setdefault(name, shape) != shape:
            raise ValueError(f"tied parameter {name!r} has shape {self._shapes[name]}, and this use needs {shape}")
        if len(self._shapes) > MAX_NODES:
            raise ValueError(f"a cell may have {MAX_NODES:,} operations, and this one has more parameters than that")
        for other in self._shapes:
            if other.startswith(f"{name}.") or name.startswith(f"{other}."):
                raise ValueError(f"the parameter names {other!r} and {name!r} clash. Choose another name")
        self._initials.setdefault(name, initial)


def probability(what: str, rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{what} must be a number from 0 to 1, not {rate!r}")
    return float(rate)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not all(name.split(".")):
        raise ValueError(f'the first argument must be a name, as in p.linear("f", x, h), not {name!r}')
