"""PyTorch layers on the compiled kernels."""

from gatework.nn.acceleration import accelerate
from gatework.nn.recurrent import Recurrent
from gatework.nn.stock import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "accelerate"]
