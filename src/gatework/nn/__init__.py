"""PyTorch layers on the compiled kernels."""

from gatework.nn.acceleration import accelerate
from gatework.nn.ctc import ctc_beam_search, ctc_greedy, ctc_loss
from gatework.nn.grid_lstm import GridLSTM
from gatework.nn.highway import Highway
from gatework.nn.multidimensional import MDLSTM, Recurrent2D
from gatework.nn.recurrent import Recurrent
from gatework.nn.stock import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "MDLSTM",
    "RNN",
    "GridLSTM",
    "Highway",
    "Recurrent",
    "Recurrent2D",
    "accelerate",
    "ctc_beam_search",
    "ctc_greedy",
    "ctc_loss",
]
