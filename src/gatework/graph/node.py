"""The one node type. Nodes are immutable and interned, so equal expressions are the same object.

A node stands for `width` numbers in each row of a batch, at one step.

    op                      args                attribute
    input, state            -                   its name
    saved                   -                   its place among the values that the forward pass saved
    constant                -                   the number
    vector                  -                   Span: a run of a one-axis parameter
    product                 any                 one Block an argument; the result is the sum of block · argument
    mask                    the row's key       Draw
    sum, max                one                 -   (over runs of adjacent units; `max` only over all of them)
    repeat                  one                 -   (each unit in turn)
    slice                   one                 its first unit
    concat                  any                 -
    all others              see ELEMENTWISE     -   (arguments have the node's own width)
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

MAX_WIDTH = 1 << 20

LEAVES = frozenset({"input", "state", "saved", "constant", "vector"})
COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
IDENTITIES = frozenset({"copy", "stop_gradient", "truncate"})
ELEMENTWISE = {  # op: number of arguments
    **dict.fromkeys(["negative", "abs", "relu", "sigmoid", "tanh", "softplus", "exp", "log", "sqrt", "mask"], 1),
    **dict.fromkeys(IDENTITIES, 1),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "minimum", "maximum", *COMPARISONS], 2),
    "where": 3,
}


class Span(NamedTuple):
    """Where a `vector` node's numbers start in a parameter."""

    parameter: str
    start: int = 0


class Block(NamedTuple):
    """The top left corner of a rectangle in a weight matrix. The widths around it give its size."""

    parameter: str
    row: int = 0
    column: int = 0
    transposed: bool = False


class Draw(NamedTuple):
    """A mask is 1 with probability `keep`. Masks on one key are independent when their `stream`s differ."""

    stream: int
    keep: float


class Node:
    __slots__ = ("__weakref__", "args", "attribute", "op", "width")

    op: str
    width: int
    args: tuple["Node", ...]
    attribute: Any

    def __new__(cls, op: str, width: int, args: Iterable["Node"] = (), attribute: Any = None) -> "Node":
        args = tuple(args)
        key = (op, width, args, repr(attribute))  # repr tells -0.0 from 0.0, and makes NaN equal itself
        with _interning:
            node = _interned.get(key)
            if node is None:
                _check(op, width, [arg.width for arg in args], attribute)
                node = _interned[key] = super().__new__(cls)
                for name, value in (("op", op), ("width", width), ("args", args), ("attribute", attribute)):
                    object.__setattr__(node, name, value)
        return node

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("nodes are immutable")

    def __repr__(self) -> str:
        return f"<{self.op}[{self.width}]{'' if self.attribute is None else f' {self.attribute}'}>"

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return Node(self.op, self.width, args, self.attribute)

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)


Operand = Node | float

_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Node]" = weakref.WeakValueDictionary()
_interning = threading.RLock()


def _check(op: str, width: int, widths: list[int], attribute: Any) -> None:
    """Kernels trust these relations when they compute addresses, so no node exists without them."""
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"a width must be from 1 to {MAX_WIDTH:,}, not {width:,}")
    if op in LEAVES:
        fits = not widths
    elif op in ELEMENTWISE:
        fits = widths == [width] * ELEMENTWISE[op]
    elif op == "product":
        fits = len(widths) == len(attribute) > 0
    elif op == "concat":
        fits = sum(widths) == width
    elif op == "sum":
        fits = len(widths) == 1 and widths[0] % width == 0
    elif op == "max":
        fits = len(widths) == 1 and width == 1
    elif op == "repeat":
        fits = len(widths) == 1 and width % widths[0] == 0
    elif op == "slice":
        fits = len(widths) == 1 and 0 <= attribute <= widths[0] - width
    else:
        raise ValueError(f"there is no operation {op[:40]!r}")
    if not fits:
        raise ValueError(f"{op} cannot give width {width} from arguments of widths {widths}")


def constant(value: float, width: int) -> Node:
    return Node("constant", width, (), float(value))


def broadcast(operand: Operand, width: int) -> Node:
    """`operand` at `width`, from a number, from width 1 or from that width."""
    if not isinstance(operand, Node):
        return constant(operand, width)
    if operand.op == "constant":
        return constant(operand.attribute, width)
    return operand if operand.width == width else Node("repeat", width, [operand])


def apply(op: str, *operands: Operand) -> Node:
    """An element-wise operation. Numbers and values of width 1 are broadcast."""
    widths = [operand.width for operand in operands if isinstance(operand, Node)]
    width = max(widths, default=1)
    if any(other not in (1, width) for other in widths):
        raise ValueError(
            f"cannot {op if op in ('add', 'subtract', 'multiply', 'divide') else 'combine'} values of widths "
            f"{' and '.join(map(str, widths))}: only width 1 broadcasts. Give them the same size=, or use gw.repeat"
        )
    return Node(op, width, [broadcast(operand, width) for operand in operands])


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that `roots` depend on, each after its arguments. The arguments of nodes that `stop` are left out."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if node in done:
            continue
        if expanded or stop(node):
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def rewrite(roots: Iterable[Node], rule: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """Map each node, from the leaves up, to `rule(node, the node on its rewritten arguments)`."""
    result: dict[Node, Node] = {}
    for node in ordered(roots):
        result[node] = rule(node, node.with_args(result[arg] for arg in node.args))
    return result


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return rewrite([root], lambda old, new: replacements.get(old, new))[root]
