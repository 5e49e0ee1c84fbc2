"""The forecasting network.

    forecast(h) = level + h · slope + seasonal profile(h) + correction

Level, slope and profile are each a weighted mean of several estimates, from quick to steady. A recurrent layer reads
the window and runs on through the horizon, where at each step it shifts those weights and adds the correction. It
starts silent, so an untrained network weighs exponential smoothers by their track records, and a short series stays
near that.

Shapes: B windows, W steps up to the origin, H steps after it, P profiles, K outputs at each step.
"""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad, softplus

from gatework.jobs.base import output_size
from gatework.jobs.forecast.recipe import Recipe
from gatework.jobs.forecast.smoothers import HEED, LEVEL_DECAYS, damped
from gatework.jobs.forecast.windows import Batch
from gatework.nn import Recurrent

# Starting values, rounded from fits to some hundreds of short series of the M1, M3 and Tourism competitions.
_LEVEL_LOGITS, _MEAN_LOGIT = (1.0, 0.5, 0.5, 1.0), -1.0
_SLOPE_LOGITS = (0.0, 0.7, 0.4, 0.5, -0.8)  # no slope, the running ones, the newest
_SLOPE_TILTS = (-0.4, 0.4, 0.0, 0.0, 0.3)  # added at the first step ahead, and taken away at the last

_PRIOR_PACE = 12.0  # the few weights that all windows share learn this much faster than the rest
_UNIT_DROPOUT = 0.2
_LAYER_DROPOUT = 0.3  # so the blend learns to stand alone, and the layer only to improve on it


class ForecastNetwork(nn.Module):
    trust: Tensor
    ages: Tensor
    steps: Tensor
    damped_steps: Tensor
    curves: Tensor
    start: Tensor
    span_ages: Tensor
    level_weights: Tensor

    def __init__(self, recipe: Recipe, recurrent: Callable[[int, int], Recurrent], hidden_size: int) -> None:
        super().__init__()
        groups = list(Counter(profile.group for profile in recipe.profiles).values())
        start = [
            *([0.0] * (size + 1) for size in groups),  # no profile, or each of the group's
            [*_LEVEL_LOGITS, *[_MEAN_LOGIT] * len(recipe.spans)],
            [*_SLOPE_LOGITS],
            [0.0] * len(HEED),
            [0.0],  # the correction
            [0.0, 0.0],  # the interval's two sides
        ]
        self.sizes = list(map(len, start))
        self.covariates = len(recipe.centres)
        self.recurrent = recurrent(4 + sum(groups) + 2 * self.covariates + 2 * len(recipe.calendar), hidden_size)
        self.head = nn.Parameter(torch.zeros(sum(self.sizes), output_size(self.recurrent)))
        self.prior = nn.Parameter(torch.zeros(sum(self.sizes), 3))

        # How far the recurrent layer may move a forecast, from 0 to 1. Training sets it by the amount of data.
        self.register_buffer("trust", torch.ones(()))
        steps, ages = torch.arange(1.0, recipe.horizon + 1), torch.arange(recipe.window - 1.0, -1, -1)
        near = 1 - steps.log() / math.log(recipe.horizon + 1)
        logits = torch.tensor([logit for part in start for logit in part])[:, None].repeat(1, recipe.horizon)
        logits.split(self.sizes)[-4].add_(torch.tensor(_SLOPE_TILTS)[:, None] * (2 * near - 1))
        constants = {
            "steps": steps,
            "damped_steps": torch.tensor([damped(step + 1) for step in range(recipe.horizon)]),
            "ages": ages,
            "curves": torch.stack([torch.ones_like(near), 2 * near - 1, near**3]),  # of a weight over the horizon
            "start": logits,
            "span_ages": torch.tensor(recipe.span_ages)[:, None],
            "level_weights": torch.tensor(LEVEL_DECAYS)[:, None] ** ages,
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def departure(self) -> Tensor:
        """How far the shared weights of the blend have moved from their start, as a sum of squares."""
        return (_PRIOR_PACE * self.prior[:-2]).square().sum()

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The median, and the interval's reach below and above it: each [B, H]."""
        # Upside-down windows are more examples of how level and season behave. The layer is told, for when it matters.
        sign = torch.ones_like(batch.history[:, :1])
        if self.training:
            sign = sign.bernoulli(0.5) * 2 - 1
        known, history, profiles = ~batch.history.isnan(), batch.history.nan_to_num(), batch.profiles.nan_to_num()
        window = len(self.ages)

        weights = self.level_weights * known[:, None]
        weights = weights / weights.sum(2, keepdim=True)  # [B, levels, W]
        levels, ages = weights @ history[..., None], weights @ self.ages[:, None]  # [B, levels, 1]
        profile_levels = weights @ profiles[:, :window]  # [B, levels, P]

        own = self._read(batch, (history - levels[:, -1]) * known, batch.profiles - profile_levels[:, -1:], sign)
        outputs = self.start + _PRIOR_PACE * self.prior @ self.curves + own  # [B, K, H]
        *logits, heed, _, sides = outputs.split(self.sizes, 1)
        heed = softplus(heed) / math.log(2)
        kinds = [0] * (len(logits) - 2) + [1, 2]
        *season_mixes, level_mix, slope_mix = (
            (own_logits - heed[:, kind, None] * (HEED[kind] * record[..., None])).softmax(1)
            for own_logits, record, kind in zip(logits, batch.records.split(self.sizes[:-3], 1), kinds, strict=True)
        )
        mix = torch.cat([outputs[:, :0], *(each[:, 1:] for each in season_mixes)], 1)  # [B, P, H]

        levels = levels - profile_levels @ mix  # without the season: [B, levels, H]
        # The newest slope fades into the running ones, so however well it does, the trend goes on.
        lasting = slope_mix[:, 1:-1] / slope_mix[:, :-1].sum(1, keepdim=True).clamp(min=1e-6)
        slope = batch.slopes[:, None] @ lasting  # [B, 1, H]
        newest = (levels[:, 0] - levels[:, 1]) / ages[:, 1].clamp(min=0.5)
        trend = slope[:, 0] * self.steps + slope_mix[:, -1] * (newest - slope[:, 0]) * self.damped_steps
        # A mean of past steps describes the series as it was at their mean age, so the slope brings it up to date.
        levels = torch.cat([levels + slope * ages, batch.means[..., None] + slope * self.span_ages], 1)
        season = (mix * profiles[:, window:].mT).sum(1)
        below, above = (softplus(sides) * batch.miss[..., None]).unbind(1)
        return (level_mix * levels).sum(1) + trend + season + sign * own[:, -3], below, above

    def _read(self, batch: Batch, history: Tensor, profiles: Tensor, sign: Tensor) -> Tensor:
        """The recurrent layer's share of the outputs, [B, K, H], from a history and profiles that are centred."""
        window, horizon = len(self.ages), len(self.steps)
        series = pad(history, (0, horizon))
        signed = torch.cat([series[..., None], profiles, batch.context], 2).nan_to_num() * sign[..., None]
        squashed = (signed * (1 + signed.abs()).rsqrt()).clamp(-6, 6)  # one spike must not saturate the gates
        flags = [
            pad(~batch.history.isnan(), (0, horizon)),
            pad(self.steps / horizon, (window, 0)).expand_as(series),
            sign.expand_as(series),
        ]
        inputs = torch.cat([squashed, torch.stack(flags, 2), batch.context[..., : self.covariates].isnan()], 2)
        hidden = self.recurrent(inputs)[0][:, window:]
        kept = dropout(torch.ones_like(hidden[:, :1]), _UNIT_DROPOUT, self.training)  # one mask a window
        kept = kept * dropout(torch.ones_like(sign[..., None]), _LAYER_DROPOUT, self.training)
        outputs: Tensor = (self.trust * self.head * kept) @ hidden.mT
        return outputs


def quantile_loss(outputs: tuple[Tensor, Tensor, Tensor], answers: Tensor, level: float) -> tuple[Tensor, float]:
    """Pinball loss of the median and of both bounds, summed over the answers that are known, and their number."""
    median, below, above = outputs
    known = ~answers.isnan()
    error = answers.nan_to_num() - median
    # The bounds follow the median without pulling on it.
    outside = (-error.detach() - below).relu() + (error.detach() - above).relu()
    losses = error.abs() + 0.5 * (outside + (1 - level) / 2 * (below + above))
    return (losses * known).sum(), known.sum().item()
