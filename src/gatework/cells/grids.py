"""Cells for grids, where a point has a neighbour before it on each axis."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from gatework.graph import language as gw
from gatework.graph.language import Value
from gatework.graph.scope import Scope
from gatework.graph.trace import Cell, cell


@cell
def mdlstm(
    p: Scope, x: Value, h_up: Value, h_left: Value, c_up: Value, c_left: Value, *, stable: bool = False
) -> tuple[Value, Value]:
    """The multidimensional LSTM (Graves, Fernández & Schmidhuber 2007), for `gw.nn.Recurrent2D`.

        i, o, f_d = σ(W·[x; h_1; h_2] + b)        one forget gate an axis
        c'        = Σ f_d*c_d + i * tanh(W_g·[x; h_1; h_2] + b_g)
        h'        = o * tanh(c')

    The forget gates can add up to more than 1, and c then grows exponentially. The `stable` cell (Leifert et al. 2016)
    averages first and forgets once: f * (l*c_1 + (1 - l)*c_2), with one more gate l.
    """
    return _multidimensional(p, x, [h_up, h_left], [c_up, c_left], stable)


def mdlstm_on(axes: int, *, stable: bool) -> Cell:
    """`mdlstm` on any number of axes. Past two, the stable cell's average is Σ l_d*c_d / Σ l_d."""

    def mdlstm(p: Scope, x: Value, *states: Value) -> tuple[Value, Value]:
        return _multidimensional(p, x, states[:axes], states[axes:], stable)

    return Cell(mdlstm, [f"{name}_{axis}" for name in "hc" for axis in range(axes)], {})


def _multidimensional(
    p: Scope, x: Value, hs: Sequence[Value], cs: Sequence[Value], stable: bool
) -> tuple[Value, Value]:
    def gate(name: str) -> Value:
        return gw.sigmoid(p.linear(name, x, *hs))

    i = gate("i")
    if not stable:
        kept = reduce(add, (gate(f"f{axis}") * c for axis, c in enumerate(cs)))
    elif len(cs) == 2:
        kept = gate("f") * (cs[1] + gate("l") * (cs[0] - cs[1]))
    else:
        shares = [gate(f"l{axis}") for axis in range(len(cs))]
        kept = gate("f") * reduce(add, (share * c for share, c in zip(shares, cs, strict=True))) / reduce(add, shares)
    g = gw.tanh(p.linear("g", x, *hs))
    o = gate("o")
    c = kept + i * g
    p.record(input=i, candidate=g, output=o)
    return o * gw.tanh(c), c
