"""Forward derivatives, as more nodes. An element-wise rule is its own transpose, so the reverse table serves."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gatework.graph.derivative import BARRIERS, RULES
from gatework.graph.node import ELEMENTWISE, Node, constant, ordered


class Band(NamedTuple):
    """One line of entries in a Jacobian: unit u of the result against unit `start + u // run` of the source."""

    start: int = 0
    run: int = 1


def total(parts: Sequence[Node | None]) -> Node | None:
    """The sum, where None stands for zero."""
    present = [part for part in parts if part is not None]
    return reduce(Node.__add__, present) if present else None


def tangents(roots: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """How each root changes when each key of `seeds` changes by its value. None where it does not."""
    found: dict[Node, Node | None] = {}
    for node in ordered(roots):
        found[node] = total([seeds.get(node), _push(node, [found[arg] for arg in node.args])])
    return [found[root] for root in roots]


def bands(root: Node, source: Node) -> dict[Band, Node] | None:
    """The Jacobian of `root` by `source` as a sum of bands, each with its entries. None if units mix in another way."""
    found: dict[Node, dict[Band | None, Node]] = {}
    for node in ordered([root]):
        entries = found[node] = {Band(): constant(1, node.width)} if node is source else {}
        for band in dict.fromkeys(band for arg in node.args for band in found[arg]):
            pushed = _push(node, [found[arg].get(band) for arg in node.args])
            if pushed is not None:
                entries[band and _moved(node, band)] = pushed
    whole = {band: value for band, value in found[root].items() if band and root.width % band.run == 0}
    return whole if len(whole) == len(found[root]) else None


def _push(node: Node, given: Sequence[Node | None]) -> Node | None:
    changes = [(index, change) for index, change in enumerate(given) if change is not None]
    if not changes or node.op in BARRIERS:
        return None
    if node.op in ELEMENTWISE:
        return total([RULES[node.op](node, change, *node.args)[index] for index, change in changes])
    if node.op == "product":
        return Node("product", node.width, [c for _, c in changes], tuple(node.attribute[i] for i, _ in changes))
    if node.op == "max":
        (shares,) = RULES["max"](node, constant(1, 1), *node.args)
        assert shares is not None
        return Node("sum", 1, [shares * changes[0][1]])
    return node.with_args(change or constant(0, arg.width) for change, arg in zip(given, node.args, strict=True))


def _moved(node: Node, band: Band) -> Band | None:
    start, run = band
    width = node.args[0].width
    if node.op in ELEMENTWISE:
        return band
    if node.op == "repeat":
        return Band(start, run * (node.width // width))
    if node.op == "sum" and run % (width // node.width) == 0:
        return Band(start, run // (width // node.width))
    if node.op == "slice" and node.attribute % run == 0:
        return Band(start + node.attribute // run, run)
    return None
