"""Reverse derivatives, as more nodes. At kinks the rules are torch's, so the reference back end agrees there too."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from gatework.graph.node import COMPARISONS, Block, Node, Span, apply, constant, ordered

# No gradient passes through these.
BARRIERS = COMPARISONS | {"mask", "stop_gradient"}


def _where_less(a: Node, b: Node, g: Node) -> Node:
    """All of `g` where a < b, and half at a tie."""
    return apply("where", apply("less", b, a), 0, apply("where", apply("equal", a, b), g * 0.5, g))


def _slice(y: Node, g: Node, v: Node) -> list[Node]:
    before, after = y.attribute, v.width - y.attribute - y.width
    parts = [constant(0, before)] if before else []
    return [Node("concat", v.width, [*parts, g, *([constant(0, after)] if after else [])])]


def _concat(y: Node, g: Node, *parts: Node) -> list[Node]:
    starts = accumulate((part.width for part in parts), initial=0)
    return [Node("slice", part.width, [g], start) for part, start in zip(parts, starts, strict=False)]


def _max(y: Node, g: Node, v: Node) -> list[Node]:
    ties = apply("equal", v, y)
    return [ties * (g / Node("sum", 1, [ties]))]


# op: (the node, the gradient at it, its arguments) → the gradient at each argument. Every rule is linear in the
# gradient, and an element-wise one is its own transpose.
RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda y, g, a, b: [g, g],
    "subtract": lambda y, g, a, b: [g, -g],
    "multiply": lambda y, g, a, b: [g * b, g * a],
    "divide": lambda y, g, a, b: [g / b, -(g / b * y)],
    "negative": lambda y, g, v: [-g],
    "sigmoid": lambda y, g, v: [g * ((1 - y) * y)],
    "tanh": lambda y, g, v: [g * (1 - y * y)],
    "relu": lambda y, g, v: [apply("where", apply("less_equal", y, 0), 0, g)],
    "softplus": lambda y, g, v: [g * apply("sigmoid", v)],
    "exp": lambda y, g, v: [g * y],
    "log": lambda y, g, v: [g / v],
    "sqrt": lambda y, g, v: [g / (y * 2)],
    "abs": lambda y, g, v: [g * (apply("less", 0, v) - apply("less", v, 0))],
    "minimum": lambda y, g, a, b: [_where_less(a, b, g), _where_less(b, a, g)],
    "maximum": lambda y, g, a, b: [_where_less(b, a, g), _where_less(a, b, g)],
    "where": lambda y, g, c, a, b: [None, apply("where", c, g, 0), apply("where", c, 0, g)],
    "copy": lambda y, g, v: [g],
    "truncate": lambda y, g, v: [g],
    "sum": lambda y, g, v: [Node("repeat", v.width, [g])],
    "repeat": lambda y, g, v: [Node("sum", v.width, [g])],
    "max": _max,
    "slice": _slice,
    "concat": _concat,
}


class Outer(NamedTuple):
    """A block's gradient: `left` times `right` transposed, summed over all rows and steps."""

    block: Block
    left: Node
    right: Node


class Total(NamedTuple):
    """A vector's gradient: `value` summed over all rows and steps."""

    span: Span
    value: Node


class Gradients(NamedTuple):
    leaves: dict[Node, Node]
    outers: list[Outer]
    totals: list[Total]


def reverse(seeds: Sequence[tuple[Node, Node]], leaves: Collection[Node], *, parameters: bool) -> Gradients:
    """Carry `seeds`, pairs of a node and the gradient at it, back to `leaves` and, if asked, to the parameters."""
    nodes = ordered(node for node, _ in seeds)
    wanted = set(leaves)
    for node in nodes:
        is_weighted = parameters and node.op in ("vector", "product")
        if is_weighted or (node.op not in BARRIERS and not wanted.isdisjoint(node.args)):
            wanted.add(node)

    parts: dict[Node, list[Node]] = defaultdict(list)
    terms: dict[Node, list[tuple[Node, Block]]] = defaultdict(list)  # these become one product, not several
    for node, seed in seeds:
        parts[node].append(seed)

    result = Gradients({leaf: constant(0, leaf.width) for leaf in leaves}, [], [])
    for node in reversed(nodes):
        if node in terms:
            operands, blocks = zip(*reversed(terms[node]), strict=True)
            parts[node].append(Node("product", node.width, operands, blocks))
        if node not in wanted or node not in parts:
            continue
        gradient = reduce(Node.__add__, parts[node])
        if node in result.leaves:
            result.leaves[node] = gradient
        elif node.op == "vector":
            result.totals.append(Total(node.attribute, gradient))
        elif node.op == "product":
            for block, operand in zip(node.attribute, node.args, strict=True):
                terms[operand].append((gradient, block._replace(transposed=not block.transposed)))
                if parameters:
                    result.outers.append(
                        Outer(block, *((operand, gradient) if block.transposed else (gradient, operand)))
                    )
        else:
            for arg, part in zip(node.args, RULES[node.op](node, gradient, *node.args), strict=True):
                if part is not None:
                    parts[arg].append(part)
    return result
