"""What all declared objects share: checked fields, printing and pickling."""

import dataclasses
import inspect
import io
import pickle
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs
import cloudpickle
import numpy as np

from masterflow._errors import ModelError
from masterflow._numerics.arrays import Array

_MOST_SHOWN = 12  # numbers of an array that are printed: about one line


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # scipy.stats.Normal picks its class in __new__, and would come back as N(0, 1). It is
        # converted on entry, but can still sit inside a mixture or a truncated variable.
        stats = sys.modules.get("scipy.stats")
        if stats and type(value) is stats.Normal:
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def packed(value: Any) -> bytes:
    """A pickle that carries lambdas, and keeps arrays read-only."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def checked(convert: Callable[..., Any], **options: Any) -> Any:
    """The attrs converter ``convert(value, name of the field, **options)``."""
    return attrs.Converter(lambda x, field: convert(x, field.name, **options), takes_field=True)


class Declared:
    """Base of the frozen attrs classes in the public API."""

    def __new__(cls, /, *arguments: Any, **named: Any) -> Self:
        if arguments and getattr(cls.__init__, "__module__", "").startswith("masterflow."):
            _require_keywords(cls, arguments, named)
        return super().__new__(cls)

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


class _PositionalError(ModelError, TypeError):
    """An option was given by position. Python itself raises a TypeError for that."""


def _require_keywords(kind: type, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
    """Python's own message counts the arguments, and does not name them."""
    signature = inspect.getfullargspec(inspect.unwrap(kind.__init__))  # type: ignore[misc]
    count = len(signature.args) - 1  # without self
    names = [x for x in signature.kwonlyargs if x not in named]
    if 0 < len(arguments) - count <= len(names):
        rest = dict(zip(names, arguments[count:], strict=False))
        call = ", ".join([*map(brief, arguments[:count]), keywords({**rest, **named})])
        raise _PositionalError(
            f"{kind.__name__} takes {', '.join(names)} by keyword only, as in "
            f"{kind.__name__}({call})."
        )


def settings_of(value: Any) -> dict[str, Any]:
    """The public attributes of an object of an attrs class, a dataclass or a plain class."""
    kind = type(value)
    if attrs.has(kind):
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
    if np.ma.is_masked(value):
        return "a masked value"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {brief(x)}" for key, x in value.items()) + "}"
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_SHOWN:
        return repr(value.tolist())
    if hasattr(value, "shape"):
        return f"<array of shape {value.shape}>"
    return getattr(value, "__name__", None) or reprlib.repr(value)


def invalid(name: str, requirement: str, value: Any, advice: str = "") -> ModelError:
    """The error "<name> must <requirement>; got <value>. <advice>"."""
    return ModelError(f"{name} must {requirement}; got {brief(value)}. {advice}".rstrip())


def roughly(numbers: Array) -> str:
    """The first few, to three digits. `reprlib` shows six, and an ellipsis for the seventh."""
    return reprlib.repr([float(f"{x:.3g}") for x in numbers[:7]])
