"""A user's function that cannot be traced, and so is called sample by sample."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._cost import PYTHON_CALL, spend
from masterflow._errors import ModelError
from masterflow._expression.complex_calls import keeping_imaginary_parts
from masterflow._expression.direct import DirectCall, Path, Results, as_results
from masterflow._expression.dtypes import COMPLEX, INTEGER, DType, joined, narrowed_each, seen
from masterflow._expression.graph import Shape
from masterflow._expression.numpy_reader import split_rows
from masterflow._numerics.arrays import Array, Floats


@attrs.frozen(eq=False)
class Opaque:
    """The payload of a ``call`` node, whose operands are the arguments.

    Its value is the results, flat, and then 0 if the call failed, or 1.
    """

    function: Callable[..., Any]
    label: str
    arguments: dict[str, DType]
    shapes: list[Shape]  # of the halves of the arguments
    results: dict[Path, Shape]
    complex_results: frozenset[Path]
    reason: str  # why it was not traced
    branches_on_state: bool
    from_state: Array  # which scalars of the arguments depend on the state

    @property
    def why_uncompiled(self) -> str:
        """In a sentence."""
        return f"{self.label} runs uncompiled because of {self.reason}."

    @property
    def halves(self) -> list[Shape]:
        """The shapes of the results; twice, for a complex one."""
        counts = (2 if key in self.complex_results else 1 for key in self.results)
        return [x for x, n in zip(self.results.values(), counts, strict=True) for _ in range(n)]

    @functools.cached_property
    def width(self) -> int:
        """The length of its value."""
        return sum(map(math.prod, self.halves)) + 1

    @functools.cached_property
    def _direct(self) -> DirectCall:
        return DirectCall(self.function)

    def on_rows(self, rows: Floats) -> Floats:
        """From arguments to results, as (sample, scalar). A member that has diverged gives NaN."""
        is_finite = np.isfinite(rows[:, self.from_state]).all(axis=1)
        table = np.full((len(rows), self.width), np.nan)
        spend(PYTHON_CALL * is_finite.sum())
        if is_finite.any():
            # The guard takes a lock, which a function of real numbers need not wait for.
            is_real = COMPLEX not in self.arguments.values() and not self.complex_results
            with contextlib.nullcontext() if is_real else keeping_imaginary_parts(self.label):
                table[is_finite] = self._call_each(rows[is_finite])
        return table

    def _call_each(self, rows: Floats) -> Floats:
        columns = {}
        extremes: set[int] = set()  # the samples with the least and the greatest integers
        values = joined(split_rows(rows, self.shapes), self.arguments.values())
        for (name, dtype), samples in zip(self.arguments.items(), values, strict=True):
            columns[name] = narrowed_each(samples, dtype)
            if seen(dtype) == INTEGER and samples.size:
                extremes |= {k // samples[0].size for k in (samples.argmin(), samples.argmax())}

        def sample(k: int) -> dict[str, Any]:
            return {name: column[k] for name, column in columns.items()}

        # Exact integers are slow, so a few samples first show whether they are needed.
        direct = self._direct
        may_overflow = any(direct.overflowing(sample(k)) for k in extremes or {0})
        table = np.full((len(rows), self.width), np.nan)
        table[:, -1] = 1
        halves = iter(split_rows(table, self.halves))
        targets = {
            key: (next(halves), next(halves) if key in self.complex_results else None)
            for key in self.results
        }
        for k in range(len(rows)):
            try:
                exact = may_overflow and direct.overflowing(sample(k))
                results = exact or as_results(direct.plain(**sample(k)))
            except Exception as error:  # math.exp overflows where np.exp would give inf
                if not isinstance(error, ArithmeticError) and np.isfinite(rows[k]).all():
                    raise
                table[k, -1] = 0
                continue
            results = {key: np.asarray(x) for key, x in results.items()}
            self._check_shapes(results)
            for key, x in results.items():
                real, imag = targets[key]
                if imag is not None:
                    imag[k] = x.imag
                elif x.dtype.kind == "c":
                    raise ModelError(
                        f"{self.label} returned real numbers for some samples, and {x} for "
                        "another. If they may be complex, always add 0j."
                    )
                real[k] = x.real
        return table

    def _check_shapes(self, results: Results) -> None:
        shapes = {key: x.shape for key, x in results.items()}
        if shapes != self.results:
            raise ModelError(
                f"{self.label} returned shapes {shapes.get((), shapes)} for one sample and "
                f"{self.results.get((), self.results)} for another. "
                "Return the same shapes from every branch."
            )
