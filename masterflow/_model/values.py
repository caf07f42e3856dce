"""What all declared objects share: checked input, read-only arrays, printing and pickling."""

import dataclasses
import functools
import io
import math
import numbers
import pickle
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import cloudpickle
import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.symbols import symbols_in
from masterflow._numerics.arrays import Array, Floats

PROBABILITY_TOLERANCE = 1e-9  # thirds typed to twelve digits pass; 0.5 + 0.49999 does not


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # scipy.stats.Normal picks its class in __new__, and would come back as N(0, 1). It is
        # converted on entry, but can still sit inside a mixture or a truncated variable.
        if (stats := sys.modules.get("scipy.stats")) and type(value) is stats.Normal:
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def packed(value: Any) -> bytes:
    """A pickle that carries lambdas, and keeps arrays read-only."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class Declared:
    """Base of the frozen attrs classes in the public API."""

    def _convert(self, convert: Callable[..., Any], *names: str, **options: Any) -> None:
        """While it is being built, replace fields by ``convert(value, name, **options)``."""
        vars(self).update({name: convert(getattr(self, name), name, **options) for name in names})

    def __getstate__(self) -> bytes:
        return packed(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __repr__(self) -> str:
        shown = {name: x for name, x in settings_of(self).items() if x is not None}
        return f"{type(self).__name__}({keywords(shown)})"


def settings_of(value: Any) -> dict[str, Any]:
    """The public attributes of an object of an attrs class, a dataclass or a plain class."""
    if attrs.has(kind := type(value)):
        names = [field.name for field in attrs.fields(kind) if field.repr]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.repr]
    else:
        names = list(vars(value))
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


def keywords(values: Mapping[str, Any]) -> str:
    """Values as the keyword arguments of a call."""
    return ", ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: Any) -> str:
    """A value in a few words, for printing and for messages."""
    if isinstance(value, Declared):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {brief(x)}" for key, x in value.items()) + "}"
    if isinstance(value, np.ndarray | np.generic) and value.size <= 12:
        return repr(value.tolist())
    if hasattr(value, "shape"):
        return f"<array of shape {value.shape}>"
    return getattr(value, "__name__", None) or reprlib.repr(value)


def read_only(array: Any) -> Array:
    """A copy that cannot be written to."""
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy


def as_numbers(value: Any, name: str, *, infinite: bool = False) -> Array:
    """A read-only array of bools, int64 or float64, with no NaN."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)  # ragged
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{name} must be a real number or an array of them; got {brief(value)}.")
    bad = (np.isnan(array) if infinite else ~np.isfinite(array)) | np.ma.getmask(value)
    if bad.any():
        where = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
        allowed = "a number" if infinite else "finite"
        raise ModelError(f"{name} must be {allowed}; got {np.ma.asarray(value)[bad][0]}{where}.")
    return read_only(array.astype({"b": bool, "f": float}.get(array.dtype.kind, np.int64)))


def as_reals(value: Any, name: str, *, infinite: bool = False) -> Floats:
    """A read-only array of float64, with no NaN."""
    return read_only(as_numbers(value, name, infinite=infinite).astype(float))


def as_formulas(value: Any, name: str) -> Array:
    """As `as_reals`; but if there is a SymPy symbol in it, a read-only array of expressions."""
    if not symbols_in(value):
        is_sympy = type(value).__module__.startswith("sympy")  # such as sqrt(2)
        return as_reals(np.array(value, float) if is_sympy else value, name)
    sympify = functools.partial(sys.modules["sympy"].sympify, strict=True)
    return read_only(np.array(np.frompyfunc(sympify, 1, 1)(np.array(value, object)), object))


def as_real(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is not negative."""
    number = value.item() if getattr(value, "shape", None) == () else value
    is_real = isinstance(number, numbers.Real) and math.isfinite(number)
    if not is_real or number < 0 or (positive and number == 0):
        bound = "above 0" if positive else "at least 0"
        raise ModelError(f"{name} must be a finite number, {bound}; got {brief(value)}.")
    return float(number)


def as_count(value: Any, name: str, *, least: int = 0) -> int:
    """A whole number; ``1e6`` will do."""
    number = value.item() if getattr(value, "shape", None) == () else value
    is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
    if not is_whole or isinstance(number, bool) or number < least:
        raise ModelError(f"{name} must be a whole number, at least {least}; got {brief(value)}.")
    return int(number)


def as_optional_count(value: Any, name: str, *, least: int = 0) -> int | None:
    """As `as_count`, but None will do."""
    return None if value is None else as_count(value, name, least=least)


def as_weights(value: Any, name: str, count: int, *, normalised: bool) -> Floats:
    """``count`` probabilities that sum to 1; if ``normalised``, they must do so as given."""
    weights = as_reals(value, name)
    if weights.shape != (count,):
        raise ModelError(f"{name} must be {count} numbers, one each; got shape {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ModelError(f"{name} must be at least 0, and not all 0; got {brief(weights)}.")
    if normalised and abs(weights.sum() - 1) > PROBABILITY_TOLERANCE:
        raise ModelError(
            f"{name} must sum to 1; got {brief(weights)}, whose sum is {weights.sum():.12g}. "
            "Divide them by their sum."
        )
    return read_only(weights / weights.sum())


def common_shape(**arrays: Array) -> tuple[int, ...]:
    """The shape to which the arrays broadcast."""
    try:
        return np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        given = " and ".join(f"{name} of shape {x.shape}" for name, x in arrays.items())
        raise ModelError(f"Got {given}; give them one shape, or make one a number.") from None
