"""Element-wise operations on vectors, with no call to a maths library. NaN stays NaN, and large arguments saturate."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gatework.cpu.ir import Value


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    exponent_bias: int
    exponential: Sequence[float]  # e^r - 1 = Σ c[k] r^(k+1), for |r| ≤ ln(2)/2
    logarithm_terms: int


_FORMATS = {
    # A minimax fit of the relative error of e^r - 1.
    "float": _Format("i32", 23, 127, (1.0, 0.49999997, 0.16666543, 0.041667201, 0.0083665801, 0.001388251), 7),
    "double": _Format("i64", 52, 1023, [1 / math.factorial(k) for k in range(1, 14)], 17),
}
_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # so few bits that its product with any exponent is exact
_LN2_LOW = -2.1219444005469058e-4


def _polynomial(v: Value, coefficients: Sequence[float]) -> Value:
    result = v.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(v, coefficient)
    return result


def _exponential(v: Value, rate: float, shift: int = 0) -> tuple[Value, Value, Value]:
    """(s, r, q) with exp(rate * v) = s * 2^shift * (1 + r*q). The caller keeps s, a power of two, in range."""
    form = _FORMATS[v.element]
    rounder = 1.5 * 2**form.fraction_bits + form.exponent_bias - shift  # adding it leaves s's exponent in the low bits
    shifted = v.fma(rate / _LN2, rounder)
    n = shifted - rounder
    if v.element == "float" and v.code.module.target.has_fma:
        r = n.fma(-_LN2 / rate, v)
    else:
        r = n.fma(-_LN2_LOW / rate, n.fma(-_LN2_HIGH / rate, v))
    s = (shifted.cast("bitcast", form.integer) << form.fraction_bits).cast("bitcast", v.element)
    return s, r, _polynomial(r, [c * rate ** (k + 1) for k, c in enumerate(form.exponential)])


def exp(v: Value) -> Value:
    bias = _FORMATS[v.element].exponent_bias
    s, r, q = _exponential(v.at_least((1 - bias) * _LN2).at_most((bias + 1.25) * _LN2), 1, shift=1)
    return r.fma(q, 1) * 2 * s


def sigmoid(v: Value) -> Value:
    bias = _FORMATS[v.element].exponent_bias
    s, r, q = _exponential(v.at_least(-bias * _LN2).at_most(40), -1)
    return 1 / s.fma(r.fma(q, 1), 1)


def tanh(v: Value) -> Value:
    s, r, q = _exponential(v.at_least(-20).at_most(20), 2)
    grown = (s * r).fma(q, s - 1)  # e^2v - 1, which keeps its relative accuracy near 0
    return grown / (grown + 2)


def _log_ratio(s: Value) -> Value:
    """log((1 + s) / (1 - s)), for |s| ≤ 1/3."""
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(_FORMATS[s.element].logarithm_terms)])


def log(v: Value) -> Value:
    form = _FORMATS[v.element]
    bits = v.cast("bitcast", form.integer)
    exponent = (bits - v.like(0.5**0.5).cast("bitcast", form.integer)).signed_shift(form.fraction_bits)
    fraction = (bits - (exponent << form.fraction_bits)).cast("bitcast", v.element)
    result = exponent.cast("sitofp", v.element).fma(_LN2, _log_ratio((fraction - 1) / (fraction + 1)))
    return (v > 0).choose((v < math.inf).choose(result, v), v.equals(0).choose(v.like(-math.inf), math.nan))


def softplus(v: Value) -> Value:
    small = exp(-v.intrinsic("fabs"))
    return v.at_least(0) + _log_ratio(small / (small + 2))


TESTS: dict[str, Callable[[Value, Value], Value]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
}

OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "copy": lambda v: v,
    "abs": lambda v: v.intrinsic("fabs"),
    "sqrt": lambda v: v.intrinsic("sqrt"),
    "relu": lambda v: v.at_least(0),
    "minimum": lambda a, b: b.differs(b).choose(b, a.at_most(b)),
    "maximum": lambda a, b: b.differs(b).choose(b, a.at_least(b)),
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "tanh": tanh,
}
