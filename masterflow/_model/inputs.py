"""Users' numbers and arrays as ours. Every constructor and tool reads them through here."""

import decimal
import functools
import math
import numbers
import sys
from typing import Any

import numpy as np
import pandas as pd
import scipy

from masterflow._errors import ModelError, UnsupportedError, within_memory
from masterflow._expression.dtypes import WIDE, is_complex
from masterflow._expression.symbols import symbols_in
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Array, Floats, read_only

MAX_INPUT = 400_000_000  # numbers in one array; it is copied a few times on the way in
EXACT_INTEGERS = 2**53  # a float holds every integer below this
_PROBABILITY_TOLERANCE = 1e-9  # thirds typed to twelve digits pass; 0.5 + 0.49999 does not
_LEAST_ROUNDINGS = 4  # units in the last place that even a short sum may be off by; a choice
_MOST_ROUNDING = 1e-2  # of a sum of probabilities, in any precision; a choice


def has_gaps(value: Any) -> bool:
    """Whether anything is masked, in an array or in arrays nested in lists."""
    if isinstance(value, list | tuple):
        return any(has_gaps(x) for x in value if isinstance(x, list | tuple | np.ndarray))
    return np.ma.is_masked(value)


def _from_objects(array: Array) -> Array:
    """From pandas' nullable types, fractions, decimals, None and integers of any size."""
    cells = np.where(pd.isna(array), np.nan, array)
    if not all(isinstance(x, numbers.Complex | decimal.Decimal | np.bool_) for x in cells.flat):
        return array
    plain = np.array(cells.tolist())
    if plain.dtype != object:
        return plain
    if any(isinstance(x, int) and float(x) != x for x in cells.flat):
        raise OverflowError
    return plain.astype(complex if is_complex(plain) else float)


def as_array(value: Any, name: str) -> Array:
    """A plain array of any type, with NaN for what is masked or missing."""
    shape = getattr(value, "shape", None) or ()
    size = math.prod(shape)
    if size > MAX_INPUT:
        raise UnsupportedError(
            f"{name} has the shape {shape}: {size:,} numbers, past the limit of {MAX_INPUT:,}.",
            "A transition or adjacency matrix may be a scipy.sparse array of any size.",
        )
    try:
        if isinstance(value, list | tuple) and has_gaps(value):
            return np.array([as_array(x, name) for x in value])
        is_sparse = bool(scipy.sparse.issparse(value))
        array = np.asarray(value.toarray() if is_sparse else value)
        if array.dtype == object:
            array = _from_objects(array)
    except OverflowError:
        raise ModelError(
            f"{name} holds an integer of more than 64 bits, which would be rounded. Convert it to "
            "a float if that does no harm."
        ) from None
    except ValueError:  # It is ragged. The caller refuses it, as it does any other object.
        return np.asarray(None)
    if np.ma.is_masked(value) and array.dtype.kind in WIDE:
        return np.where(value.mask, np.nan, array)
    return array


def tolerance_of(value: Any, terms: int) -> float:
    """How far a sum of probabilities may be from 1, given the precision in which they came.

    The rounding errors of the terms add up as a random walk, to ``eps * sqrt(terms)``.
    """
    if isinstance(value, list | tuple) and value:
        return tolerance_of(value[0], terms)
    given = value.dtypes if isinstance(value, pd.DataFrame) else [getattr(value, "dtype", None)]
    dtypes = {getattr(x, "numpy_dtype", x) for x in given}  # pandas' nullable types name theirs
    eps = max((np.finfo(x).eps for x in dtypes if x in (np.float16, np.float32)), default=0)
    rounding = eps * max(_LEAST_ROUNDINGS, math.sqrt(terms))
    return float(np.clip(rounding, _PROBABILITY_TOLERANCE, _MOST_ROUNDING))


@within_memory
def as_numbers(
    value: Any, name: str, *, infinite: bool = False, nan: bool = False, real: bool = True
) -> Array:
    """A read-only array of one of the `WIDE` types. Only ``nan`` allows gaps."""
    array = as_array(value, name)
    if array.dtype.kind not in WIDE or (real and is_complex(array)):
        kinds = "real" if real else "complex or real"
        raise invalid(name, f"be a {kinds} number or an array of them", value)
    bad = np.isnan(array) if infinite else ~np.isfinite(array)
    if not nan and bad.any():
        where = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
        found = "a masked value" if has_gaps(value) else array[bad][0]
        allowed = "a number" if infinite else "finite"
        raise ModelError(f"{name} must be {allowed}; got {found}{where}.")
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        return read_only(array.astype(float) if fits_floats(array) else array)
    return read_only(array.astype(WIDE[array.dtype.kind], copy=False))


def fits_floats(array: Array) -> bool:
    """Whether floats hold all these numbers exactly."""
    if array.dtype.kind not in "iu":
        return True
    large = array[abs(array.astype(float)) >= EXACT_INTEGERS]
    return all(float(x) == x for x in map(int, large))


@within_memory
def as_reals(value: Any, name: str, *, infinite: bool = False) -> Floats:
    """A read-only array of float64, with no NaN."""
    return read_only(as_numbers(value, name, infinite=infinite).astype(float))


@within_memory
def as_inexact(value: Any, name: str) -> Array:
    """As `as_reals`; but complex numbers stay complex."""
    array = as_numbers(value, name, real=False)
    return read_only(array.astype(np.result_type(array, float)))


def as_formulas(value: Any, name: str) -> Array:
    """As `as_reals`; but if there is a SymPy symbol in it, a read-only array of expressions."""
    if not symbols_in(value):
        is_sympy = type(value).__module__.startswith("sympy")  # such as sqrt(2)
        return as_reals(np.array(value, float) if is_sympy else value, name)
    sympy = sys.modules["sympy"]
    sympify = functools.partial(sympy.sympify, strict=True)
    formulas = np.vectorize(sympify, [object])(np.array(value, object))
    if any(x.has(sympy.I) for x in formulas.flat):
        advice = "Give its real and its imaginary part apart, and join them in the rule."
        raise invalid(name, "be real if it holds a symbol", value, advice)
    return read_only(formulas)


def _scalar(value: Any) -> Any:
    """A NumPy scalar as Python's; None if it is masked."""
    if np.ma.is_masked(value):
        return None
    return value.item() if getattr(value, "shape", None) == () else value


def as_real(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is not negative."""
    number = _scalar(value)
    is_real = isinstance(number, numbers.Real) and math.isfinite(number)
    if not is_real or number < 0 or (positive and number == 0):
        bound = "above 0" if positive else "at least 0"
        raise invalid(name, f"be a finite number, {bound}", value)
    return float(number)


def as_decay(value: Any, name: str) -> float:
    """The share of an average that is kept at each step."""
    number = _scalar(value)
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < 1):
        raise invalid(name, "be a number, at least 0 and below 1", value)
    return float(number)


def as_interval(value: Any, name: str) -> tuple[float, float]:
    """A pair (low, high)."""
    ends = as_reals(value, name, infinite=True)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise invalid(name, "be (low, high) with low < high, where either may be infinite", value)
    return float(ends[0]), float(ends[1])


def as_count(value: Any, name: str, *, least: int = 0) -> int:
    """A whole number; ``1e6`` will do."""
    number = _scalar(value)
    is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
    if not is_whole or isinstance(number, bool) or number < least:
        raise invalid(name, f"be a whole number, at least {least}", value)
    return int(number)


def as_flag(value: Any, name: str) -> bool:
    """True or False, and nothing else: text such as "no" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, "be True or False", value)
    return bool(value)


def as_seed(value: Any, name: str) -> int | None:
    """A whole number or None. A NumPy Generator gives one."""
    if isinstance(value, np.random.Generator):
        return int(value.integers(EXACT_INTEGERS))
    return as_optional_count(value, name)


def as_optional_count(value: Any, name: str, *, least: int = 0) -> int | None:
    """As `as_count`, but None will do."""
    return None if value is None else as_count(value, name, least=least)


def as_weights(value: Any, name: str, count: int, *, normalised: bool) -> Floats:
    """``count`` probabilities that sum to 1; if ``normalised``, they must do so as given."""
    weights = as_reals(value, name)
    if weights.shape != (count,):
        raise ModelError(f"{name} must be {count} numbers, one each; got shape {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise invalid(name, "be at least 0, and not all 0", weights)
    total = weights.sum()
    if normalised and abs(total - 1) > tolerance_of(value, count):
        raise ModelError(
            f"{name} must sum to 1; got {brief(weights)}, whose sum is {total:.12g}. "
            "Divide them by their sum."
        )
    return read_only(weights / total)


def common_shape(**arrays: Array) -> tuple[int, ...]:
    """The shape to which the arrays broadcast."""
    try:
        return np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        given = " and ".join(f"{name} of shape {x.shape}" for name, x in arrays.items())
        raise ModelError(f"Got {given}; give them one shape, or make one a number.") from None
