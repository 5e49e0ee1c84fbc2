"""`Learner`: a cell, an output layer, a loss and an update, in one compiled loop."""

import math
import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gatework.graph.initial import Initials, Uniform, initial_value
from gatework.graph.language import positive
from gatework.graph.serialize import to_json
from gatework.graph.trace import Cell, trace
from gatework.online import arrays, growth
from gatework.online.engine import Engine, compiled_for, passage_table
from gatework.online.loop import FLAGS, SURVIVED, Flag
from gatework.online.names import Names
from gatework.online.net import READOUT_BIAS, READOUT_WEIGHT, Options, chain_of
from gatework.runtime import chain_json, model_file
from gatework.runtime.chain import Array
from gatework.runtime.network import Network

_WORK_PER_CALL = 10**9  # multiply-adds, after which Python gets to see a Ctrl-C
_RATES = {"adam": 0.002, "sgd": 0.05, "momentum": 0.005}
_LEARN, _TEACH = int(Flag.LEARN), int(Flag.LEARN | Flag.TARGETS)


class Diverged(ValueError):
    def __str__(self) -> str:
        return (
            f"the learner has diverged: its prediction{self.args[0]} is not finite. Standardise the data or lower the "
            "learning rate, and start again from a new or a saved learner"
        )


class Learner:
    """A recurrent net that predicts each step and then learns from it, and keeps no history.

    `rule` is "truncated", the rule of the first LSTM, at O(weights) a step, or "rtrl", the exact gradient. The output
    layer reads the cell's output, and with `shortcut` the input too; without `output_layer`, the cell's output goes
    straight to the activation. `update` is "step", or "sequence" to sum the gradients until the next reset. Each update
    multiplies the learning rate by `decay`, and a reset restores it. The three sizes can be read as attributes.
    """

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        output_size: int,
        rule: str = "truncated",
        *,
        loss: str = "squared",
        output_activation: str = "identity",
        output_layer: bool = True,
        output_bias: bool = True,
        shortcut: bool = False,
        optimizer: str = "adam",
        learning_rate: float | None = None,
        momentum: float | None = None,
        decay: float = 1.0,
        update: str = "step",
        dtype: DTypeLike = "float32",
        seed: int = 0,
    ) -> None:
        input_size, hidden_size = positive("input_size", input_size), positive("hidden_size", hidden_size)
        output_size = positive("output_size", output_size)
        kind = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        options = Options(
            output_size, rule, loss, output_activation, output_layer, output_bias, shortcut, optimizer, update, kind
        )
        if momentum is not None and optimizer != "momentum":
            raise ValueError(f'momentum belongs to optimizer="momentum", not to {optimizer!r}. Set that, or drop it')
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"seed must be a whole number of at least 0, not {seed!r:.40}")
        self._cell: Cell | None = cell
        self._seed, self._names = int(seed), Names()
        self._adopt(self._initialised(input_size, hidden_size, options), hidden_size)
        taught = {use.parameter for use in self._engine.compiled.program.uses if use.gradient or use.dense_gradient}
        if rule == "truncated" and (idle := [name for name in self.weights if name not in taught]):
            warnings.warn(f'no gradient reaches {", ".join(idle)} under the truncated rule. Try "rtrl"', stacklevel=2)
        self.learning_rate = _RATES[optimizer] if learning_rate is None else learning_rate
        self._engine.arrays["momentum"][0] = arrays.number("momentum", 0.9 if momentum is None else momentum, 1)
        self._engine.arrays["decay"][0] = arrays.number("decay", decay, 1)

    def _initialised(self, input_size: int, hidden_size: int, options: Options) -> Engine:
        if self._cell is None:
            raise ValueError("a saved learner holds its cell at one size. To grow it, use Learner.load(path, cell=...)")
        traced = trace(self._cell, input_size, hidden_size)
        engine = Engine(compiled_for(to_json(traced.evaluation), options))
        bound = traced.evaluation.outputs[0].width ** -0.5
        initials = Initials(traced.initials | dict.fromkeys([READOUT_WEIGHT, READOUT_BIAS], Uniform(-bound, bound)))
        rng = np.random.default_rng([self._seed, hidden_size])
        for name, weight in engine.slot("weight").items():
            weight[:] = initial_value(name, initials, weight.shape, rng)
        return engine

    def _adopt(self, engine: Engine, hidden_size: int) -> None:
        self._engine, self._options = engine, engine.compiled.options
        self.input_size, self.hidden_size = engine.graph.inputs[0].width, int(hidden_size)
        self.output_size = engine.graph.outputs[0].width
        self._x, self._y, self._out = (np.zeros(n, engine.dtype) for n in (self.input_size, *[self.output_size] * 2))
        self._calls: dict[tuple[int, int], Callable[[], None]] = {}

    @property
    def weights(self) -> Mapping[str, Array]:
        """By the cell's names, and "readout.weight" and "readout.bias". Writing into an array changes the learner."""
        return MappingProxyType(self._engine.slot("weight"))

    @property
    def gradients(self) -> dict[str, Array]:
        """With update="sequence", the gradient of the losses since the last reset."""
        if self._options.update != "sequence":
            raise ValueError('this learner applies each gradient at once. To sum them, set update="sequence"')
        return {name: array.copy() for name, array in self._engine.slot("gradient").items()}

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the cell's states."""
        return {state.name: self._engine.arrays[f"state.{state.name}"].copy() for state in self._engine.graph.states}

    @property
    def learning_rate(self) -> float:
        """The rate before any `decay`. It may be set at any time."""
        return float(self._engine.arrays["learning_rate"][0])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._engine.arrays["learning_rate"][0] = arrays.number("learning_rate", rate)

    def step(self, x: ArrayLike, target: ArrayLike | None = None) -> Array:
        """Predict from `x`, then learn from `target` if there is one. An output whose target is NaN has none."""
        self._take(x)
        if target is None:
            return self._predict(_LEARN)
        arrays.fill("target", self._y, target)
        if math.inf in map(abs, self._y.tolist()):
            raise ValueError(f"the target is infinite as a {self._engine.dtype}. Use None or NaN for no target")
        return self._predict(_TEACH)

    def peek(self, x: ArrayLike) -> Array:
        """What `step(x)` would predict. The learner stays as it is."""
        self._take(x)
        before = self._engine.states.copy()
        try:
            return self._predict(0)
        finally:
            self._engine.states[:] = before

    def reset(self) -> None:
        """End the sequence: apply a summed gradient, and start the states, the traces and the decay again."""
        self._call(0, Flag.RESET)

    def run(
        self, x: ArrayLike, y: ArrayLike | None = None, *, resets: ArrayLike | None = None, learn: bool = True
    ) -> Array:
        """`step` for each row of `x`, [time, inputs], and `y`, [time, outputs]; `reset` first where `resets` is true.

        Whole numbers of shape [time] stand for one-hot rows. Without `learn`, only the states change, which is faster.
        """
        inputs = arrays.inputs(x, self.input_size, self._engine.dtype)
        is_start = np.zeros(len(inputs), bool) if resets is None else np.asarray(resets)
        if is_start.shape != (len(inputs),) or is_start.dtype != bool:
            raise ValueError(f"resets must be {len(inputs):,} booleans, not {is_start.dtype} of shape {is_start.shape}")
        breaks = np.arange(0, len(inputs), max(1, _WORK_PER_CALL // self._engine.compiled.work))
        starts = np.union1d(np.flatnonzero(is_start), breaks)
        table = passage_table(starts, np.diff(starts, append=len(inputs)), starts, is_start[starts] * Flag.RESET)
        return self._run(inputs, y, len(inputs), table, learn)

    def run_sequences(
        self, x: ArrayLike, lengths: ArrayLike, y: ArrayLike | None = None, *, learn: bool = True
    ) -> Array:
        """Take sequences that lie end to end in `x`, with a reset around each and a target only at its last step.

        `y` and the result are [sequences, outputs].
        """
        inputs = arrays.inputs(x, self.input_size, self._engine.dtype)
        counts = arrays.lengths(lengths, len(inputs))
        table = passage_table(counts.cumsum() - counts, counts, np.arange(len(counts)), Flag.RESET | Flag.LAST_ONLY)
        predictions = self._run(inputs, y, len(counts), table, learn)
        self._run(inputs[:0], None, 0, passage_table(0, 0, 0, Flag.RESET), learn)
        return predictions

    def predict_one(self, x: Mapping[Hashable, float]) -> Any:
        """River's interface: `peek` at named features. One output comes as a number, and several as a dict."""
        names = self._names.joined_by(x, None, self.input_size, self.output_size)
        return names.prediction(self.peek(names.features(x, self.input_size)))

    def learn_one(self, x: Mapping[Hashable, float], y: float | Mapping[Hashable, float] | None) -> None:
        """River's interface: `step` on named features. One that is absent counts as 0."""
        names = self._names.joined_by(x, y, self.input_size, self.output_size)
        self.step(names.features(x, self.input_size), names.targets(y, self.output_size))
        self._names = names

    def grow(self, units: int = 1) -> None:
        """Add units, such as one memory block. Predictions stay as they were, and the traces start again."""
        units = positive("units", units)
        engine = self._initialised(self.input_size, self.hidden_size + units, self._options)
        growth.transfer(self._engine, engine)
        self._adopt(engine, self.hidden_size + units)

    def network(self) -> Network:
        """The net as it is now, to run, save or convert. Later learning does not change it."""
        weights = {name: array.copy() for name, array in self.weights.items()}
        return Network(chain_of(self._engine.compiled.cell, self._options, weights))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to go on exactly from here. `gw.load` opens the file as a network."""
        model_file.write(path, self._contents())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, cell: Cell | None = None) -> "Learner":
        """The learner that `save` wrote. It needs its `cell` only to `grow`."""
        learner = cls._restored(model_file.read(path), path)
        if cell is not None:
            if to_json(trace(cell, learner.input_size, learner.hidden_size).evaluation) != learner._cell_text:
                raise ValueError(f"{path} was not saved from {cell}. Pass the same cell, with the same options")
            learner._cell = cell
        return learner

    @property
    def _cell_text(self) -> str:
        return to_json(self._engine.compiled.cell)

    def _contents(self) -> model_file.Contents:
        tensors = {name: np.array(array.T, order="C") for name, array in self._engine.arrays.items()}
        weights = {name: tensors[f"weight.{name}"] for name in self._engine.graph.parameters}
        job = {
            "class": "Learner",
            "cell": chain_json.graph_data(self._engine.compiled.cell),
            "hidden_size": self.hidden_size,
            "options": asdict(self._options),
            "seed": self._seed,
            "names": asdict(self._names),
        }
        return model_file.Contents(chain_of(self._engine.compiled.cell, self._options, weights), tensors, job=job)

    @classmethod
    def _restored(cls, contents: model_file.Contents, path: str | os.PathLike[str]) -> "Learner":
        job = contents.job or {}
        if job.get("class") != "Learner":
            raise ValueError(f"{path} holds a model, but not a learner's traces and optimiser. Open it with gw.load")
        learner = cls.__new__(cls)
        with model_file.understanding(path):
            engine = Engine(compiled_for(to_json(chain_json.graph_of(job["cell"])), Options(**job["options"])))
            for name, array in engine.arrays.items():
                if contents.tensors[name].T.shape != array.shape:
                    raise ValueError(f"{name!r} has the wrong shape")
                array[:] = contents.tensors[name].T
            learner._cell, learner._seed, learner._names = None, int(job["seed"]), Names(**job["names"])
            learner._adopt(engine, job["hidden_size"])
        return learner

    def __reduce__(self) -> tuple[Any, ...]:
        return self._restored, (self._contents()._replace(chain=None), "the pickle")

    def __deepcopy__(self, memo: object) -> "Learner":
        twin = self._restored(self._contents(), "the copy")
        twin._cell = self._cell
        return twin

    def __repr__(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}, {self.output_size}"
        return f"Learner({self._engine.graph.name}, {sizes}, rule={self._options.rule!r})"

    def _take(self, x: ArrayLike) -> None:
        arrays.fill("x", self._x, x)
        if not all(map(math.isfinite, self._x.tolist())):
            raise ValueError(f"x is not a finite {self._engine.dtype} number. Fill the gap: only a target may be NaN")

    def _call(self, steps: int, flags: int) -> None:
        if (steps, flags) not in self._calls:
            table = passage_table(0, steps, 0, flags)
            self._calls[steps, flags] = self._engine.prepare(self._x[None], self._y[None], self._out[None], table)
        self._calls[steps, flags]()

    def _predict(self, flags: int) -> Array:
        self._call(1, flags)
        if not all(map(math.isfinite, self._out.tolist())):
            raise Diverged("")
        return self._out.copy()

    def _run(self, inputs: Array, y: ArrayLike | None, rows: int, table: Array, learn: bool) -> Array:
        engine = self._engine
        targets = None if y is None else arrays.targets(y, self.output_size, engine.dtype)
        if targets is not None and len(targets) != rows:
            raise ValueError(
                f"y must have {rows:,} rows to go with x, not {len(targets):,}. NaN marks a missing target"
            )
        table[:, FLAGS] |= (Flag.LEARN if learn else 0) | (0 if targets is None else Flag.TARGETS)
        predictions = np.empty((rows, self.output_size), engine.dtype)
        budget = max(1, _WORK_PER_CALL // engine.compiled.work)
        while len(table):
            engine.prepare(inputs, targets, predictions, table, budget=budget)()
            table = table[table[:, SURVIVED] < 0]
        if len(inputs) and not learn:
            engine.traces[:] = 0  # they did not follow the states
        if not np.isfinite(predictions).all():
            raise Diverged(f" in row {np.isfinite(predictions).all(1).argmin():,}")
        return predictions
