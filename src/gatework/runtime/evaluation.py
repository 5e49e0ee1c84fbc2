"""What a chain computes on a batch. Only the passage of one graph over time is left to a back end."""

from collections.abc import Callable

import numpy as np

from gatework.graph.interpreter import Interpreter
from gatework.runtime.chain import Array, Chain, Direction, Embedding, Flip, Last, Step, steps_of

States = list[list[Array]]  # for each direction in the chain and each of its states: [batch, width]

# (step, x, lengths, states, y): fill y, with zeros past the lengths, and bring the list of states up to date.
Backend = Callable[[Step, Array, Array | None, list[Array], Array], None]


def interpret(step: Step, x: Array, lengths: Array | None, states: list[Array], y: Array) -> None:
    """The back end that compiles nothing, and that the others are held to."""
    interpreter, steps = Interpreter(step.graph, step.weights, x), x.shape[1]
    with np.errstate(all="ignore"):
        for time in range(steps)[:: -1 if isinstance(step, Direction) and step.reverse else 1]:
            live = True if lengths is None else (time < lengths)[:, None]
            (output,), updates = interpreter.step([x[:, time]], [state.copy() for state in states])
            y[:, time] = np.where(live, output, 0)
            for state, update in zip(states, updates, strict=True):
                np.copyto(state, update, where=live)


def evaluate(
    chain: Chain, x: Array, lengths: Array | None = None, states: States | None = None, backend: Backend = interpret
) -> tuple[Array, States]:
    """The output and the final states. `x` is [batch, time, features] in the chain's dtype, or [batch, time] tokens."""
    batch = len(x)
    given = states or [direction.start(chain.dtype) for direction in chain.directions]
    finals = [
        [np.array(np.broadcast_to(s, (batch, s.shape[-1])), chain.dtype, order="C") for s in own] for own in given
    ]
    waiting = iter(finals)
    for layer, width in zip(chain.layers, chain.widths[1:], strict=True):
        if isinstance(layer, Embedding):
            x = layer.table[_unpadded(x, lengths)]
        elif isinstance(layer, Flip):
            x = x[np.arange(batch)[:, None], np.maximum(_ends(x, lengths)[:, None] - 1 - np.arange(x.shape[1]), 0)]
        elif isinstance(layer, Last):
            x, lengths = _last(x, _ends(x, lengths), width - layer.reverse_units)[:, None], None
        else:
            y, start = np.empty((batch, x.shape[1], width), chain.dtype), 0
            for step in steps_of(layer):
                own = next(waiting) if isinstance(step, Direction) else []
                backend(step, x, lengths, own, y[..., start : start + step.output_size])
                start += step.output_size
            x = y
    if isinstance(chain.layers[-1], Embedding | Flip):
        x = _unpadded(x, lengths)
    return (x if chain.keeps_time else x[:, 0]), finals


def _ends(x: Array, lengths: Array | None) -> Array:
    return np.full(len(x), x.shape[1]) if lengths is None else lengths


def _unpadded(x: Array, lengths: Array | None) -> Array:
    if lengths is not None:
        x = x.copy()
        x[np.arange(x.shape[1]) >= lengths[:, None]] = 0
    return x


def _last(x: Array, ends: Array, forward_units: int) -> Array:
    y, rows = np.zeros((len(x), x.shape[2]), x.dtype), np.flatnonzero(ends)
    if rows.size:
        y[rows, :forward_units] = x[rows, ends[rows] - 1, :forward_units]
        y[rows, forward_units:] = x[rows, 0, forward_units:]
    return y
