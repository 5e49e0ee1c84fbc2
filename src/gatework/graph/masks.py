"""Random masks as a pure function of a row's key and the unit.

Nothing is stored or drawn per unit, the backward pass makes the same mask again, and every back end agrees on it.
"""

from typing import Any, TypeVar

from gatework.graph.graph import SEQUENCE_KEY, STEP_KEY
from gatework.graph.node import MAX_WIDTH, Draw, Node, broadcast, constant

KEYS = 1 << 24  # every key is exact in float32

Bits = TypeVar("Bits", bound=Any)


def mask(stream: int, rate: float, width: int, *, per_step: bool, training: bool) -> Node:
    """0 with probability `rate` and otherwise 1; outside training, its mean."""
    if not training or rate in (0, 1):
        return constant(1 - rate, width)
    return Node("mask", width, [broadcast(STEP_KEY if per_step else SEQUENCE_KEY, width)], Draw(stream, 1.0 - rate))


def is_kept(draw: Draw, key: Bits, unit: Bits) -> Any:
    """The mask, on any integers of at least 32 bits that wrap or do not overflow 63, and shift in zeros."""
    low = 0xFFFFFFFF
    bits = (key * 0x61C88647 + (unit + draw.stream * MAX_WIDTH) * 0x27D4EB2F) & low
    bits = ((bits ^ (bits >> 16)) * 0x45D9F3B5) & low
    bits = ((bits ^ (bits >> 15)) * 0x2C1B3C6D) & low
    return (bits >> 8) < round(draw.keep * KEYS)
