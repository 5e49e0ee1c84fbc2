"""The built-in cells. They are written in the same language as yours, with nothing that you lack."""

from gatework.cells.classic import lstm1997, lstm2000, lstm2002
from gatework.cells.gated import gru, highway, minimal_gated_unit
from gatework.cells.grids import mdlstm
from gatework.cells.modern import lstm, slstm
from gatework.cells.plain import indrnn, rnn

__all__ = [
    "gru",
    "highway",
    "indrnn",
    "lstm",
    "lstm1997",
    "lstm2000",
    "lstm2002",
    "mdlstm",
    "minimal_gated_unit",
    "rnn",
    "slstm",
]
