"""`@gw.cell`: from a Python function to its graph."""

import inspect
import pkgutil
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gatework.graph.graph import SEQUENCE_KEY, STEP_KEY, Graph, State
from gatework.graph.initial import Initials
from gatework.graph.language import Value, node_of, positive
from gatework.graph.node import Node, ordered
from gatework.graph.scope import Scope


class Traced(NamedTuple):
    """A cell at given sizes. The two graphs have the same parameters and states."""

    training: Graph
    evaluation: Graph
    initials: Initials


class SavedCell(dict[tuple[int, int], Traced]):
    """Stands in for a cell whose source is not at hand: its traces, by input size and hidden size."""


class Cell:
    """A recurrent cell's equations, not yet bound to any sizes. `@gw.cell` makes one."""

    def __init__(self, function: Callable[..., Any], states: Sequence[str], options: Mapping[str, Any]) -> None:
        self._function, self._states, self._options = function, tuple(states), dict(options)
        self.__name__: str = getattr(function, "__name__", "cell")
        self.__doc__ = function.__doc__

    def with_options(self, **options: Any) -> "Cell":
        """The same cell with its keyword-only arguments set."""
        arguments = inspect.signature(self._function).parameters.values()
        known = [argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY]
        for name in options:
            if name not in known:
                raise ValueError(f"cell {self.__name__} has no option {name!r}. It has: {', '.join(known) or 'none'}")
        return Cell(self._function, self._states, self._options | options)

    def __call__(self, p: Scope, x: Value, *states: Value) -> Any:
        """Take one step inside another cell."""
        return self._function(p, x, *states, **self._options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"<cell {self.__name__}{options and ' with '}{options}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a function by its name, and after `@gw.cell` that name is the cell's."""
        with suppress(ImportError, AttributeError, ValueError):
            name = f"{self._function.__module__}:{self._function.__qualname__}"
            if pkgutil.resolve_name(name)._function is self._function:
                return _named, (name, self._options)
        return Cell, (self._function, self._states, self._options)


def _named(name: str, options: Mapping[str, Any]) -> Cell:
    found: Cell = pkgutil.resolve_name(name)
    return Cell(found._function, found._states, options)


def cell(function: Callable[..., Any]) -> Cell:
    """Make a cell from `function(p, x, *states)`, which returns the new states in order; the first is the output.

    A cell with one state returns it bare, and a cell with none returns its output. Keyword-only arguments are options.
    """
    arguments = inspect.signature(function).parameters.values()
    names = [argument.name for argument in arguments if argument.kind <= argument.POSITIONAL_OR_KEYWORD]
    if len(names) < 2 or any(argument.kind is argument.VAR_POSITIONAL for argument in arguments):
        raise ValueError(f"{_definition(function)}: a cell takes p, x and then each state by name, as in (p, x, h, c)")
    for argument in arguments:
        if argument.name in names and argument.default is not argument.empty:
            raise ValueError(
                f"{_definition(function)}: {argument.name!r} would be a state. To make it an option, put `*` before it"
            )
    return Cell(function, names[2:], {})


def trace(cell: Cell | SavedCell, input_size: int, hidden_size: int, axes: int | None = None) -> Traced:
    """Trace `cell`. In a grid of `axes` axes, it takes each state once per axis and returns it once."""
    if isinstance(cell, SavedCell):
        if (input_size, hidden_size) not in cell:
            raise ValueError(f"the cell was not saved with input size {input_size} and hidden size {hidden_size}")
        return cell[input_size, hidden_size]
    if not isinstance(cell, Cell):
        raise ValueError(f"expected a cell, got {cell!r:.60}. Put @gw.cell above the function, or use one of gw.cells")
    sizes = positive("input_size", input_size), positive("hidden_size", hidden_size)
    scope = Scope(*sizes, training=True)
    training, evaluation = _run(cell, scope, axes), _run(cell, Scope(*sizes, training=False), axes)

    def interface(graph: Graph) -> object:
        return list(graph.parameters.items()), [state.node for state in graph.states], graph.outputs[0].width

    if interface(training) != interface(evaluation):
        raise ValueError(f"{_definition(cell._function)}: parameters and widths must not depend on p.training")
    return Traced(training, evaluation, scope._initials)


def _run(cell: Cell, scope: Scope, axes: int | None) -> Graph:
    x = Node("input", scope.input_size, (), "x")
    states = [Value(Node("state", scope.hidden_size, (), name)) for name in cell._states]
    try:
        results = _results(cell, cell(scope, Value(x), *states), axes or 1)
        updates = [node_of(results[index // (axes or 1)], state.size) for index, state in enumerate(states)]
        output = updates[0] if updates else node_of(results[0])
        read = ordered([output, *updates, *scope._recorded.values()])
        for name, node in scope._recorded.items():
            if name in cell._states and node is not updates[cell._states.index(name)]:
                raise ValueError(f"the state {name!r} is recorded already. Choose another name in p.record")
        return Graph(
            name=cell.__name__,
            inputs=(x, *(key for key in (SEQUENCE_KEY, STEP_KEY) if key in read)),
            states=tuple(
                State(state._node, update, scope._starts.get(name, 0.0), None if axes is None else index % axes)
                for index, (name, state, update) in enumerate(zip(cell._states, states, updates, strict=True))
            ),
            outputs=(output,),
            parameters=scope._shapes,
            recorded=scope._recorded,
        )
    except ValueError as error:
        message = f"in cell {cell.__name__}, {_user_line(error) or _definition(cell._function)}\n{error}"
        raise ValueError(message).with_traceback(error.__traceback__) from None


def _results(cell: Cell, returned: Any, axes: int) -> list[Any]:
    results = list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]
    if len(cell._states) % axes:
        raise ValueError(f"in a grid of {axes} axes a cell takes each state {axes} times, as in (p, x, h_up, h_left)")
    expected = len(cell._states) // axes
    if len(results) != max(expected, 1):
        wanted = f"its {expected} new states ({', '.join(cell._states[::axes])})" if expected > 1 else "one value"
        raise ValueError(f"the cell must return {wanted}, but it returned {len(results)}")
    return results


def _user_line(error: Exception) -> str | None:
    """The innermost line on the error's way that is neither the tracer's nor an array library's."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("gatework.graph.") and module.partition(".")[0] not in ("torch", "numpy"):
            summary = traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
            return f"{summary.filename}, line {line}:\n    {summary.line}"
    return None


def _definition(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(function)
