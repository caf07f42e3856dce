"""The plain route: a user's function called sample by sample."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.ma import MaskedArray

from masterflow._cost import PYTHON_CALL, spend
from masterflow._errors import ModelError
from masterflow._expression.integers import overflowing
from masterflow._numerics.arrays import Array, Floats

Results = dict[str | None, Any]  # a function that returns no mapping has the one key None


def _unmasked(x: Any) -> Any:
    is_masked = isinstance(x, MaskedArray) and x.mask.any()
    return np.where(x.mask, np.nan, x.data) if is_masked else x


def as_results(returned: Any) -> Results:
    """What a user's function returned, as a mapping. What is masked becomes NaN."""
    if isinstance(returned, Mapping):
        return {key: _unmasked(x) for key, x in returned.items()}
    return {None: _unmasked(returned)}


def identical(first: Results, second: Results) -> bool:
    """Whether two calls gave the same."""
    return first.keys() == second.keys() and all(
        np.array_equal(x, second[key]) or np.array_equal(x, second[key], equal_nan=True)  # slower
        for key, x in first.items()
    )


def narrowed(values: Floats, dtype: np.dtype[Any]) -> Array:
    """A copy as integers or bools, if ``dtype`` asks for that and nothing is lost.

    An untraced function may return 0 for all samples that were tried, and 0.5 for the next.
    """
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype)
    return converted if dtype.kind == "f" or np.array_equal(converted, values) else values.copy()


@attrs.frozen(eq=False)
class Opaque:
    """The payload of a ``call`` node, whose operands are the arguments, and whose value is flat."""

    function: Callable[..., Any]
    label: str
    arguments: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # shape and dtype
    results: dict[str | None, tuple[int, ...]]  # shape
    reason: str  # why it was not traced
    branches_on_state: bool
    from_state: Array  # which scalars of the arguments depend on the state

    @property
    def why_uncompiled(self) -> str:
        """In a sentence."""
        return f"{self.label} runs uncompiled because of {self.reason}."

    def on_rows(self, rows: Floats) -> Floats:
        """From arguments to results, as (sample, scalar). A member that has diverged gives NaN."""
        finite = np.isfinite(rows[:, self.from_state]).all(axis=1)
        table = np.full((len(rows), sum(map(math.prod, self.results.values()))), np.nan)
        spend(PYTHON_CALL * finite.sum())
        if finite.any():
            table[finite] = self._stack(self._call_each(rows[finite]))
        return table

    def _call_each(self, samples: Floats) -> list[Any]:
        columns, start = [], 0
        for shape, dtype in self.arguments.values():
            stop = start + math.prod(shape)
            columns.append(narrowed(samples[:, start:stop].reshape(-1, *shape), dtype))
            start = stop

        function, named = self.function, list(zip(self.arguments, columns, strict=True))

        def sample(k: int) -> dict[str, Any]:
            return {name: column[k] for name, column in named}

        def call(k: int) -> Results:
            try:
                result = (is_guarded and overflowing(function, sample(k))) or function(**sample(k))
            except Exception as error:  # math.exp overflows where np.exp would give inf
                if not isinstance(error, ArithmeticError) and np.isfinite(samples[k]).all():
                    raise
                result = {key: np.full(shape, np.nan) for key, shape in self.results.items()}
            # A copy, since a function may fill the same buffer on every call.
            return {key: np.array(x, float) for key, x in as_results(result).items()}

        # The guard is slow, so it first tries the samples with the most extreme integers.
        sizes = [x.reshape(len(x), -1) for x in columns if x.dtype.kind in "iu" and x.size]
        extremes = {int(k) for x in sizes for k in (x.max(axis=1).argmax(), x.min(axis=1).argmin())}
        is_guarded = any(overflowing(self.function, sample(k)) for k in extremes)
        return [call(k) for k in range(len(samples))]

    def _stack(self, returned: list[Results]) -> Array:
        for results in returned:
            if (shapes := {key: x.shape for key, x in results.items()}) != self.results:
                now, before = ([*x.values()] if None in x else x for x in (shapes, self.results))
                raise ModelError(
                    f"{self.label} returned shapes {now} for one sample and {before} for another. "
                    "Return the same shapes from every branch."
                )
        stacks = [np.array([results[key] for results in returned]) for key in self.results]
        return np.hstack([stack.reshape(len(returned), -1) for stack in stacks])
