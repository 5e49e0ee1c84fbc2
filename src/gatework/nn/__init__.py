"""PyTorch layers on the compiled kernels."""

from gatework.nn.acceleration import accelerate
from gatework.nn.ctc import ctc_beam_search, ctc_greedy, ctc_loss
from gatework.nn.highway import Highway
from gatework.nn.recurrent import Recurrent
from gatework.nn.stock import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "Highway", "Recurrent", "accelerate", "ctc_beam_search", "ctc_greedy", "ctc_loss"]
