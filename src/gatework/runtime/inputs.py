"""What users pass to a network, checked and in the form that kernels take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gatework.cpu.extent import check_lengths
from gatework.runtime.chain import Array, Chain


def numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, not of {array.dtype}")
    return array


def shaped(chain: Chain, x: Any, *forms: tuple[str, ...]) -> Array:
    """`x`, if it has the axes of one of `forms`, followed by the features unless it is tokens."""
    array, features = numbers("the input", x), (chain.widths[0],) if chain.tokens is None else ()
    if not any(array.ndim == len(axes) + len(features) and array.shape[len(axes) :] == features for axes in forms):
        shapes = " or ".join(f"[{', '.join(map(str, axes + features))}]" for axes in forms)
        wanted = f"an input of shape {shapes}" if features else f"tokens of shape {shapes}"
        raise ValueError(f"expected {wanted if any(forms) or features else 'one token'}, got shape {list(array.shape)}")
    return array


def converted(chain: Chain, x: Array, lengths: Array | None = None) -> Array:
    """Contiguous, in the chain's type or as 32-bit tokens. Padding may hold anything."""
    if chain.tokens is None:
        return np.require(x, chain.dtype, ["C", "A"])
    if lengths is not None:
        x = np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0)
    is_token = (x >= 0) & (x < chain.tokens) & (x == np.floor(x) if x.dtype.kind == "f" else True)
    if not is_token.all():
        raise ValueError(
            f"{x[~is_token][0]} is not a token: this model's are whole numbers from 0 to {chain.tokens - 1}"
        )
    return np.require(x, np.int32, ["C", "A"])


def row_lengths(lengths: Any, batch: int, steps: int) -> Array:
    array = np.atleast_1d(numbers("lengths", lengths))
    if array.shape != (batch,) or (batch and array.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold a whole number for each of the {batch} sequences, not {array.dtype} {list(array.shape)}"
        )
    check_lengths(array, steps)
    return array.astype(np.int64)


def states(chain: Chain, state: Any, batch: int | None = None) -> list[Array]:
    """In the order of `chain.state_names`. Each is [width], or if there is a batch, perhaps [batch, width]."""
    names = chain.state_names
    if not isinstance(state, Mapping) or set(state) != set(names):
        found = f"one of {list(state)!s:.200}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(
            f"a state of this model is a dict of {list(names)!s:.200}, not {found}. "
            "Take one from stream.state, or from run(..., return_state=True)"
        )
    arrays = [numbers(f"state {name!r}", state[name]) for name in names]
    for (name, width), array in zip(names.items(), arrays, strict=True):
        if array.shape not in ((width,), (1, width), (batch, width)):
            shapes = f"[{width}]" if batch is None else f"[{batch}, {width}] or [{width}]"
            raise ValueError(f"state {name!r} must have shape {shapes}, not {list(array.shape)}")
    return arrays
