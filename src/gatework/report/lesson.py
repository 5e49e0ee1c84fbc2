"""A page that explains the LSTM in three figures. Whatever it calls measured or trained is, as it is made."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from gatework import cells, nn
from gatework.graph.node import Node
from gatework.graph.trace import trace
from gatework.report import agreement
from gatework.report.analysis import analyse
from gatework.report.measures import Array
from gatework.report.page import render

LAGS, UNITS, INPUTS = 100, 16, 4
_FORGET_GATES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
_FACTORS = (0.3, 0.5, 0.7, 0.8, 0.9, 1.0, 1.1, 1.3, 1.6, 2.0)
_BOUND_FACTORS = (0.2, 0.4, 0.6, 0.8, 0.95)  # n·w_max/4, which the bound needs below 1


def lesson_page(seed: int = 0, steps: int = agreement.STEPS) -> str:
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}")
    data = {"step": _step(), "survival": survival(seed), "agreement": agreement.experiment(seed, steps)}
    return render(
        "lesson",
        "How an LSTM remembers",
        data,
        units=UNITS,
        models=agreement.MODELS,
        model_units=agreement.UNITS,
        steps=f"{steps:,}",
        most_trained=agreement.MOST_TRAINED,
        most_tested=agreement.MOST_TESTED,
        seed=seed,
    )


def _step() -> dict[str, Any]:
    """The library's own LSTM, as expressions of its gates and old cell state for the page to evaluate."""
    graph = trace(cells.lstm, 1, 1).evaluation
    h, c = graph.states
    names = {node: name for name, node in graph.recorded.items()} | {c.node: "old"}
    (kept, written), (_, squashed) = c.update.args, h.update.args
    parts = {"kept": kept, "written": written, "cell": c.update, "squashed": squashed, "shown": h.update}
    return {name: _expression(node, names) for name, node in parts.items()}


def _expression(node: Node, names: Mapping[Node, str]) -> Any:
    return names.get(node) or [node.op, *(_expression(arg, names) for arg in node.args)]


def survival(seed: int) -> dict[str, list[dict[str, Any]]]:
    """For each slider's position, gradients measured in untrained layers that are set up to match it."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        x = torch.randn(LAGS + 1, 16, INPUTS)
        lstm, gru, rnn = nn.LSTM(INPUTS, UNITS), nn.GRU(INPUTS, UNITS), nn.RNN(INPUTS, UNITS)
        logistic = nn.Recurrent(cells.rnn.with_options(activation="sigmoid"), INPUTS, UNITS)
        rotation, signs = torch.nn.init.orthogonal_(torch.empty(UNITS, UNITS)), torch.randn(UNITS, UNITS).sign()

        def measured(layer: torch.nn.Module) -> Array:
            found = analyse(layer, x).layers[0]
            return found.gradients[found.memory_state]

        gated, plain, bounded = [], [], []
        for gate in _FORGET_GATES:
            for layer in (lstm, gru):  # the gate that keeps comes second in both
                layer.get_parameter("bias_ih_l0")[UNITS : 2 * UNITS] = math.log(gate / (1 - gate))
                layer.get_parameter("bias_hh_l0")[UNITS : 2 * UNITS] = 0
            gated.append({"factor": gate, "LSTM": measured(lstm), "GRU": measured(gru)})
        for factor in _FACTORS:
            rnn.get_parameter("weight_hh_l0").copy_(factor * rotation)
            plain.append({"factor": factor, "RNN": measured(rnn)})
        for factor in _BOUND_FACTORS:
            largest = 4 * factor / UNITS
            logistic.get_parameter("layers.0.h.weight")[:, INPUTS:] = largest * signs
            bound = [UNITS * factor**lag for lag in range(LAGS + 1)]
            bounded.append({"largest": largest, "bound": bound, "logistic": measured(logistic)})
    return {"gated": gated, "plain": plain, "bounded": bounded}
