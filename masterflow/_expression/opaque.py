"""The plain route: a user's function called sample by sample."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.ma import MaskedArray

from masterflow._cost import PYTHON_CALL, spend
from masterflow._errors import ModelError
from masterflow._expression.dtypes import narrowed_each, seen
from masterflow._expression.integers import Direct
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


@attrs.frozen(eq=False)
class Opaque:
    """The payload of a ``call`` node, whose operands are the arguments.

    Its value is the results, flat, and then 0 if the call failed, or 1.
    """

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

    @functools.cached_property
    def _direct(self) -> Direct:
        return Direct(self.function)

    def on_rows(self, rows: Floats) -> Floats:
        """From arguments to results, as (sample, scalar). A member that has diverged gives NaN."""
        finite = np.isfinite(rows[:, self.from_state]).all(axis=1)
        table = np.full((len(rows), sum(map(math.prod, self.results.values())) + 1), np.nan)
        spend(PYTHON_CALL * finite.sum())
        if finite.any():
            returned = self._call_each(rows[finite])
            table[finite, :-1] = self._stack(returned)
            table[finite, -1] = [x is not None for x in returned]
        return table

    def _call_each(self, samples: Floats) -> list[Results | None]:
        """None for a call that fails where NumPy would give inf or NaN."""
        columns = {}
        extremes: set[int] = set()  # the samples with the least and the greatest integers
        start = 0
        for name, (shape, dtype) in self.arguments.items():
            own = samples[:, start : start + math.prod(shape)]
            start += math.prod(shape)
            columns[name] = narrowed_each(own.reshape(len(own), *shape), dtype)
            if seen(dtype).kind == "i" and own.size:
                extremes |= {int(own.max(axis=1).argmax()), int(own.min(axis=1).argmin())}
        direct = self._direct

        def sample(k: int) -> dict[str, Any]:
            return {name: column[k] for name, column in columns.items()}

        def call(k: int) -> Results | None:
            try:
                exact = is_guarded and direct.overflowing(sample(k))
                result = exact or direct.function(**sample(k))
            except Exception as error:  # math.exp overflows where np.exp would give inf
                if not isinstance(error, ArithmeticError) and np.isfinite(samples[k]).all():
                    raise
                return None
            # A copy, since a function may fill the same buffer on every call.
            return {key: np.array(x, float) for key, x in as_results(result).items()}

        # The guard is slow, so it is first tried on a few samples.
        is_guarded = any(direct.overflowing(sample(k)) for k in extremes or {0})
        return [call(k) for k in range(len(samples))]

    def _stack(self, returned: list[Results | None]) -> Array:
        failed = {key: np.full(shape, np.nan) for key, shape in self.results.items()}
        filled = [failed if x is None else x for x in returned]
        for results in filled:
            if (shapes := {key: x.shape for key, x in results.items()}) != self.results:
                now, before = ([*x.values()] if None in x else x for x in (shapes, self.results))
                raise ModelError(
                    f"{self.label} returned shapes {now} for one sample and {before} for another. "
                    "Return the same shapes from every branch."
                )
        stacks = [np.array([results[key] for results in filled]) for key in self.results]
        return np.hstack([stack.reshape(len(filled), -1) for stack in stacks])
