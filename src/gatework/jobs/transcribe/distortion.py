"""Random changes that leave a picture's text as it was, so that a few hundred examples go a long way."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

_STRETCH = 1.25  # the most, either way
_MARGIN = 4  # the most empty steps to add at each end


def distort(pictures: Tensor, lengths: Tensor, least: Tensor, medium: str) -> tuple[Tensor, Tensor]:
    """New pictures, [batch, steps, bands], and their lengths, none of which is below its `least`. All on the CPU."""
    batch, steps, bands = pictures.shape
    is_audio = medium == "audio"

    def spread(most: float) -> Tensor:
        return most * (2 * torch.rand(batch, 1, 1) - 1)

    before, after = torch.randint(_MARGIN + 1, (2, batch))
    inner = torch.maximum((lengths * spread(math.log(_STRETCH)).flatten().exp()).round().long(), least)
    new_lengths = before + inner + after
    step = torch.arange(int(new_lengths.max()))[None, :, None] + 0.5
    band = ((torch.arange(bands) + 0.5) * 2 / bands - 1)[None, None]  # from -1 to 1, as grid_sample counts

    time = (step - before[:, None, None]) * (lengths / inner)[:, None, None]
    if is_audio:  # a longer or shorter vocal tract
        place = ((band + 1) * (1 + spread(0.06)) - 1).clamp(band.min(), band.max())
    else:  # slant, size and height on the line
        time = time + spread(0.25) * band * bands / 2
        place = band * (1 + spread(0.12)) + spread(0.12)
    grid = torch.stack(torch.broadcast_tensors(place, time * 2 / steps - 1), -1)
    x = grid_sample(pictures[:, None], grid, align_corners=False)[:, 0]

    if is_audio:  # another microphone, and then a band and a moment lost (SpecAugment, Park et al. 2019)
        x = (x + (x > 0) * (spread(0.08) + spread(0.08) * band)).clamp(min=0)
        level = x.sum(2, keepdim=True) / bands
        x = torch.where((band - spread(1)).abs() < spread(0.15).abs(), level, x)
        middle = new_lengths[:, None, None] * torch.rand(batch, 1, 1)
        x = x * ((step - middle).abs() >= spread(1).abs() * (0.06 * inner[:, None, None]).clamp(max=5))
    else:  # thinner or bolder strokes
        x = x ** spread(0.5).exp()
    return x * (step < new_lengths[:, None, None]), new_lengths
