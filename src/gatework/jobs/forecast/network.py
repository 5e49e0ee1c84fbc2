"""The forecasting network.

    forecast(h) = level + h · slope + seasonal profile(h) + correction

Level, slope and profile are each a weighted mean of several estimates, from quick to steady. A recurrent layer reads
the window and runs on through the horizon, where at each step it shifts those weights and adds the correction. It
starts silent, so an untrained network is an even blend of exponential smoothers, and a short series stays near one.

Shapes: B windows, W steps up to the origin, H steps after it, P profiles.
"""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gatework.jobs.base import output_size
from gatework.jobs.forecast.recipe import Recipe
from gatework.jobs.forecast.windows import SLOPES, Batch
from gatework.nn import Recurrent

_LEVEL_DECAYS = (1e-3, 0.5, 0.8, 0.95)
_LEVEL_LOGITS = (1.0, 1.0, 0.5, 0.0)
_DAMPING = 0.8  # of the newest slope, per step
_PRIOR_PACE = 12.0  # the few weights that all windows share learn this much faster than the rest


class ForecastNetwork(nn.Module):
    trust: Tensor
    ages: Tensor
    steps: Tensor
    curves: Tensor
    start: Tensor
    span_ages: Tensor
    level_weights: Tensor

    def __init__(self, recipe: Recipe, recurrent: Callable[[int, int], Recurrent], hidden_size: int) -> None:
        super().__init__()
        groups = list(Counter(profile.group for profile in recipe.profiles).values())
        start = [
            *([0.0] * (size + 1) for size in groups),  # no profile, or each of the group's
            [*_LEVEL_LOGITS, *[-1.0] * len(recipe.spans)],
            [0.5, *[0.0] * (SLOPES + 1)],  # no slope, the running ones, or the newest
            [0.0, 0.0],  # the interval's two sides
            [0.0],  # the correction
        ]
        self.sizes = list(map(len, start))
        inputs = 4 + sum(groups) + 2 * len(recipe.centres) + 2 * len(recipe.calendar)
        self.covariates = len(recipe.centres)
        self.recurrent = recurrent(inputs, hidden_size)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Parameter(torch.zeros(sum(self.sizes), output_size(self.recurrent)))
        self.prior = nn.Parameter(torch.zeros(sum(self.sizes) - 1, 3))

        # How far the recurrent layer may move a forecast, from 0 to 1. Training sets it by the amount of data.
        self.register_buffer("trust", torch.ones(()))
        steps, ages = torch.arange(1.0, recipe.horizon + 1), torch.arange(recipe.window - 1.0, -1, -1)
        near = 1 - steps.log() / math.log(recipe.horizon + 1)
        constants = {
            "steps": steps,
            "ages": ages,
            "curves": torch.stack(
                [torch.ones_like(near), 2 * near - 1, near**3]
            ),  # shapes of a weight over the horizon
            "start": torch.tensor([logit for part in start for logit in part])[:, None],
            "span_ages": torch.tensor([*recipe.seasons, 0.0])[:, None] / 2,
            "level_weights": torch.tensor(_LEVEL_DECAYS)[:, None] ** ages,
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The median, and the interval's reach below and above it: each [B, H]."""
        # Upside-down windows are more examples of how level and season behave. The layer is told, for when it matters.
        sign = torch.ones_like(batch.history[:, :1])
        if self.training:
            sign = sign.bernoulli(0.5) * 2 - 1
        known, history, profiles = ~batch.history.isnan(), batch.history.nan_to_num(), batch.profiles.nan_to_num()
        window, horizon = len(self.ages), len(self.steps)

        weights = self.level_weights * known[:, None]
        weights = weights / weights.sum(2, keepdim=True)  # [B, levels, W]
        levels, ages = weights @ history[..., None], weights @ self.ages[:, None]  # [B, levels, 1]
        profile_levels = weights @ profiles[:, :window]  # [B, levels, P]

        series = nn.functional.pad((history - levels[:, -1]) * known, (0, horizon))
        centred = (batch.profiles - profile_levels[:, -1:]).nan_to_num()
        signed = torch.cat([series[..., None], centred, batch.context.nan_to_num()], 2) * sign[..., None]
        flags = [
            nn.functional.pad(known.float(), (0, horizon)),
            nn.functional.pad(self.steps / horizon, (window, 0)).expand_as(series),
            sign.expand_as(series),
        ]
        squashed = signed.sign() * signed.abs().log1p()  # one spike must not saturate the gates
        inputs = torch.cat([squashed, torch.stack(flags, 2), batch.context[..., : self.covariates].isnan()], 2)
        hidden = self.dropout(self.recurrent(inputs)[0][:, window:])

        shared = self.start + nn.functional.pad(_PRIOR_PACE * self.prior @ self.curves, (0, 0, 0, 1))
        outputs = shared + (self.trust * self.head) @ hidden.mT  # [B, sum(sizes), H]
        *season_logits, level_logits, slope_logits, sides, correction = outputs.split(self.sizes, 1)
        mix = torch.cat([outputs[:, :0], *(logits.softmax(1)[:, 1:] for logits in season_logits)], 1)  # [B, P, H]
        slope_mix = slope_logits.softmax(1)

        levels = levels - profile_levels @ mix  # without the season: [B, levels, H]
        slope = batch.slopes[:, None] @ slope_mix[:, 1:-1]  # [B, 1, H]
        newest = (levels[:, 0] - levels[:, 1]) / ages[:, 1].clamp(min=0.5)
        trend = slope[:, 0] * self.steps + slope_mix[:, -1] * newest * _DAMPING * (1 - _DAMPING**self.steps) / (
            1 - _DAMPING
        )
        # A mean of past steps describes the series as it was at their mean age, so the slope brings it up to date.
        levels = torch.cat([levels + slope * ages, batch.means[..., None] + slope * self.span_ages], 1)
        level = (level_logits.softmax(1) * levels).sum(1)
        season = (mix * profiles[:, window:].mT).sum(1)
        below, above = nn.functional.softplus(sides).unbind(1)
        return level + trend + season + sign * correction[:, 0], below, above


def quantile_loss(outputs: tuple[Tensor, Tensor, Tensor], answers: Tensor, level: float) -> tuple[Tensor, float]:
    """Pinball loss of the median and of both bounds, summed over the answers that are known, and their number."""
    median, below, above = outputs
    known = ~answers.isnan()
    error = answers.nan_to_num() - median
    # The bounds follow the median without pulling on it.
    outside = (-error.detach() - below).relu() + (error.detach() - above).relu()
    losses = error.abs() + 0.5 * (outside + (1 - level) / 2 * (below + above))
    return (losses * known).sum(), known.sum().item()
