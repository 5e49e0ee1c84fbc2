"""From pictures to CTC's logits. A picture is [steps, bands]: a spectrogram, or the columns of a line image."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gatework.graph.trace import Cell, SavedCell
from gatework.jobs.base import output_size
from gatework.nn import Recurrent, Recurrent2D
from gatework.nn.padding import valid_steps

STRIDES = (4, 2, 1)  # steps of the picture to one frame of the output

_CHANNELS = 16, 32
_FEATURES = 96


class Reader(nn.Module):
    """Takes [batch, steps, bands] and the steps of each; gives logits and the frames of each."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, bands: int, stride: int) -> None:
        super().__init__()
        if stride not in STRIDES:
            raise ValueError(f"the stride must be one of {STRIDES}, not {stride!r}")
        self.strides = min(stride, 2), max(stride // 2, 1)
        self.register_buffer("mean", torch.zeros(bands))
        self.register_buffer("deviation", torch.ones(()))

    def calibrate(self, steps: Tensor) -> None:
        """Standardise inputs by these, [steps, bands]. Without that, CTC writes only blanks for far longer."""
        self.mean.copy_(steps.mean(0))
        self.deviation.copy_((steps - steps.mean(0)).square().mean().sqrt().clamp(min=1e-3))

    def _standardised(self, pictures: Tensor, lengths: Tensor) -> Tensor:
        """[batch, steps, bands, 1]"""
        return _unpadded(((pictures - self.mean) / self.deviation)[..., None], lengths)


class LineReader(Reader):
    """Two small convolutions that shorten the picture, then two bidirectional layers along it."""

    def __init__(
        self, recurrent: Callable[..., Recurrent], bands: int, stride: int, hidden_size: int, classes: int
    ) -> None:
        super().__init__(bands, stride)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(before, after, size, (step, 2), size // 2)
            for before, after, size, step in zip((1, *_CHANNELS), _CHANNELS, (5, 3), self.strides, strict=False)
        )
        self.features = nn.Sequential(nn.Linear(_CHANNELS[-1] * bands // 4, _FEATURES), nn.LayerNorm(_FEATURES))
        self.lower = recurrent(_FEATURES, hidden_size, bidirectional=True)
        self.upper = recurrent(output_size(self.lower), hidden_size, bidirectional=True)
        self.norms = nn.ModuleList(nn.LayerNorm(output_size(layer)) for layer in (self.lower, self.upper))
        self.output = nn.Linear(output_size(self.upper), classes)
        self.dropout = nn.Dropout(0.1)

    def forward(self, pictures: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self._standardised(pictures, lengths)
        for convolution, stride in zip(self.convolutions, self.strides, strict=True):
            lengths = -(-lengths // stride)
            x = _unpadded(convolution(x.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1), lengths)
        x = self.features(x.flatten(2))
        for layer, norm in zip((self.lower, self.upper), self.norms, strict=True):
            x = norm(layer(self.dropout(x), lengths=lengths)[0])
        return self.output(self.dropout(x)), lengths


class GridReader(Reader):
    """Graves & Schmidhuber's (2008) hierarchy: blocks of points are scanned from four corners, twice over.

    Each level gathers a block of the one below into a point. The top level is summed over each column.
    """

    def __init__(self, cell: Cell | SavedCell, bands: int, stride: int, hidden_size: int, classes: int) -> None:
        super().__init__(bands, stride)
        device = "meta" if isinstance(cell, SavedCell) else None  # a saved cell has no initial values
        self.lower = Recurrent2D(cell, 4 * self.strides[0], max(hidden_size // 2, 1), device=device)
        self.gather = nn.Sequential(nn.Linear(2 * self.strides[1] * _width(self.lower), 32), nn.LayerNorm(32))
        self.upper = Recurrent2D(cell, 32, hidden_size, device=device)
        self.output = nn.Sequential(nn.LayerNorm(_width(self.upper)), nn.Linear(_width(self.upper), classes))

    def forward(self, pictures: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self._standardised(pictures, lengths)
        levels = (self.lower, nn.Identity(), 4), (self.upper, self.gather, 2)
        for (layer, before, height), stride in zip(levels, self.strides, strict=True):
            x, lengths = before(_blocks(x, stride, height)), -(-lengths // stride)
            sizes = torch.stack([lengths, torch.full_like(lengths, x.shape[2])], 1)
            x = layer(x.permute(0, 3, 1, 2), sizes=sizes).permute(0, 2, 3, 1)
        return self.output(x.sum(2)), lengths


def _unpadded(x: Tensor, lengths: Tensor) -> Tensor:
    return x * valid_steps("lengths", lengths, len(x), x.shape[1], x.device)[..., None, None]


def _width(layer: Recurrent2D) -> int:
    return 4 * layer._traced.training.outputs[0].width


def _blocks(x: Tensor, steps: int, bands: int) -> Tensor:
    """From [batch, steps, bands, channels] to the same with each block's points side by side as channels."""
    x = pad(x, (0, 0, 0, 0, 0, -x.shape[1] % steps))
    batch, length, height, _ = x.shape
    return x.reshape(batch, length // steps, steps, height // bands, -1).transpose(2, 3).flatten(3)
