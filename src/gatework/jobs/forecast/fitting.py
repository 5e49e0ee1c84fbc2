"""The stages of fitting a forecaster: train on the older rows, backtest on the newest, and train again on all."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gatework.data.columns import Integers
from gatework.data.panel import Panel
from gatework.jobs.forecast.backtest import Backtest, Sample, allowance, needed_widening, rolling_origins
from gatework.jobs.forecast.network import ForecastNetwork, quantile_loss
from gatework.jobs.forecast.plan import plan_training, split
from gatework.jobs.forecast.recipe import Recipe, choose_recipe
from gatework.jobs.forecast.windows import Windows
from gatework.jobs.session import Session
from gatework.jobs.training import Outcome, Rows, Schedule, train

# What the recurrent layer learnt from the past often holds only in part later. Held-out rows say how much to keep.
_SHARES, _USUAL_SHARE = (0.25, 0.5, 0.75, 1.0), 0.5


class Trained(NamedTuple):
    network: ForecastNetwork
    recipe: Recipe
    trust: float  # as it was in training
    planned_steps: int
    outcome: Outcome
    seconds_to_prepare: float
    origins: Integers  # some of those that it trained on
    ends: Integers

    def keep(self, share: float) -> None:
        self.network.trust.fill_(share * self.trust)

    def own_widening(self, windows: Windows, level: float) -> float:
        """What its intervals need on its own training rows, which depends on where its training stopped."""
        return needed_widening(Backtest.run(self.network, windows, self.origins, self.ends), level)[0]


class Settled(NamedTuple):
    share: float
    allowance: float  # for rows that are new to a network; it carries over to the refit
    widening: float  # all that this network's intervals need


class Tested(NamedTuple):
    scores: dict[str, float]
    samples: dict[str, Sample]
    settled: Settled


@dataclass
class Fitting:
    session: Session
    panel: Panel
    horizon: int
    level: float
    steps: int | None
    learning_rate: float | None
    make_network: Callable[[Recipe], ForecastNetwork]

    def backtest(self) -> tuple[Trained, Tested]:
        lengths = self.panel.lengths
        validation_start, backtest_start = split(lengths, self.horizon, self.panel.frequency.seasons)
        if (held := (lengths - backtest_start).max()) < self.horizon:
            self.session.say(f"The data is short, so the backtest covers only {held} of {self.horizon} steps ahead.")
        trained, windows = self._train(validation_start, backtest_start, None)

        # All is settled before the backtest's rows are seen, so that its error and its coverage are a fair test.
        settled = self._settle(trained, windows, validation_start, backtest_start)
        scores, samples = {}, {}
        if len(origins := rolling_origins(windows, backtest_start, lengths)):
            test = Backtest.run(trained.network, windows, origins, lengths)
            scores, samples = test.scores(settled.widening), test.sample(self.panel, settled.widening)
        return trained, Tested(scores, samples, self._settle(trained, windows, validation_start, lengths))

    def refit(self, first: Trained, settled: Settled) -> tuple[Trained, float]:
        """A network that has learnt from all rows or, if that one cannot be finished, the first; and its widening."""
        (late,) = self.session.total([self.session.seconds_left() < 1.5 * first.seconds_to_prepare])
        if first.outcome.stopped != "interrupted" and not late:
            second, windows = self._train(self.panel.lengths, self.panel.lengths, first)
            enough = min(second.planned_steps, first.outcome.best_step) / 2
            if second.outcome.stopped != "interrupted" and second.outcome.steps >= enough:
                second.keep(settled.share)
                return second, settled.allowance * second.own_widening(windows, self.level)
        self.session.say("Keeping the backtested model, which reads the newest rows but has not trained on them.")
        return first, settled.widening

    def _settle(self, trained: Trained, windows: Windows, starts: Integers, ends: Integers) -> Settled:
        """Set the network's share, and size its intervals, by the held-out steps from `starts` to `ends`."""

        def run(share: float) -> Backtest:
            trained.keep(share)
            return Backtest.run(trained.network, windows, origins, ends)

        origins, share, held_out = _some_origins(windows, starts, ends), _USUAL_SHARE, None
        if len(origins):
            share, held_out = min(((each, run(each)) for each in _SHARES), key=lambda pair: pair[1].error())
        trained.keep(share)
        own = trained.own_widening(windows, self.level)
        more = allowance(held_out, self.level, own)
        return Settled(share, more, own * more)

    def _train(self, ends: Integers, checked: Integers, first: Trained | None) -> tuple[Trained, Windows]:
        """Train a new network on the steps before `ends`, validating on any from there to `checked`."""
        session, started = self.session, time.monotonic()
        recipe = choose_recipe(self.panel, ends, self.horizon)
        if first is None or str(recipe) != str(first.recipe):
            session.say(f"Using {recipe}{' for the refit' if first else ''}.")
        windows = Windows(self.panel, recipe, ends)
        plan = plan_training(windows, ends)
        network = self.make_network(recipe).to(session.device)
        network.trust.fill_(plan.trust)
        origins = _some_origins(windows, ends, checked)
        seconds_to_prepare = time.monotonic() - started

        def loss(rows: Rows) -> tuple[torch.Tensor, float]:
            outputs = network(windows.cut(rows, session.device))
            summed, terms = quantile_loss(outputs, windows.answers(rows, ends, session.device), self.level)
            return summed + terms * plan.caution * network.departure(), terms

        steps = self.steps or (plan.most_steps if len(origins) else plan.safe_steps)
        if first and first.outcome.best_score is not None:
            steps = min(max(first.outcome.best_step, plan.safe_steps // 2), self.steps or plan.most_steps)
        outcome = train(
            session,
            network,
            plan.epoch,
            loss,
            Schedule(steps, self.learning_rate or 5e-3, weight_decay=0.1, average=0.2),
            validate=(lambda: Backtest.run(network, windows, origins, checked).error()) if len(origins) else None,
            stage="Refitting on all rows" if first else "Training",
            share=0.9 if first else 0.42,
        )
        seen = np.random.default_rng(0).permutation(plan.origins)[: _few(recipe)].copy()
        return Trained(network, recipe, plan.trust, steps, outcome, seconds_to_prepare, seen, ends), windows


def _few(recipe: Recipe) -> int:
    """A number of origins that is small enough to forecast from many times over."""
    return max(2**16 // (recipe.window + recipe.horizon), 32)


def _some_origins(windows: Windows, starts: Integers, ends: Integers) -> Integers:
    return rolling_origins(windows, starts, ends, _few(windows.recipe))
