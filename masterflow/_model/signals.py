"""Signals: a field that is filtered, or delayed, along time."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.dtypes import is_complex
from masterflow._expression.graph import inputs_of
from masterflow._expression.traced import Traced, by_halves, paired
from masterflow._expression.tracing import Probe, probe
from masterflow._model.draws import Draws, Fields, lagged
from masterflow._model.functions import LargeIntegers
from masterflow._model.inputs import as_inexact
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array
from masterflow._numerics.filters import lattice_of
from masterflow._sources import DelayLine, Filter, is_stationary
from masterflow._sources.sampler import FORGOTTEN

MAX_MEMORY = 10**7  # data that a signal remembers; each member runs through them before step 0
_MOST_AMPLIFIED = 1e10  # times the rounding, in the direct form; that leaves six digits
_ON_THE_CIRCLE = 1e-12  # a pole at 1 is found only to rounding


def as_coefficients(given: ArrayLike, name: str) -> Array:
    """Those of a polynomial; one number will do."""
    values = np.atleast_1d(as_inexact(given, name))
    if values.ndim > 1 or not values.size:
        raise ModelError(f"{name} must be a sequence of coefficients; got shape {values.shape}.")
    return values


def stable_filter(b: Array, a: Array) -> Filter:
    """The filter ``B(z) / A(z)`` of a stationary scalar. Its poles must lie in the unit circle."""
    if not a[0]:
        raise ModelError(f"a[0] multiplies y(n), and must not be 0; got a={brief(a)}.")
    is_real = not is_complex([b, a])
    lattice = lattice_of(b, a) if is_real else None
    poles = np.linalg.eigvals(lattice.rotation[:-1, :-1]) if lattice else np.roots(a)
    radii = abs(poles)
    radius = radii.max(initial=0.0)
    if radius >= 1 - _ON_THE_CIRCLE:
        raise ModelError(
            f"The filter with a={brief(a)} is unstable: it has a pole of size {radius:.6g}, and "
            "all must be below 1. For y(n) = 0.9 y(n - 1) + u(n), give a=[1, -0.9]."
        )
    if not is_real:
        # |A| on the unit circle is least beside a pole.
        least = abs(np.polyval(a, np.exp(1j * np.angle(poles)))).min(initial=np.inf)
        if abs(a).sum() > _MOST_AMPLIFIED * least:
            raise UnsupportedError(
                f"The complex filter with a={brief(a)} is so sharp that it would lose its digits.",
                "Apply it in sections, with one call of filtered for each pole or two.",
            )
    return Filter((), True, b / a[0], a / a[0], lattice, radii.astype(float))


def signal_field(
    draw: Callable[[Draws], Fields], field: str, kind: DelayLine | Filter, call: str
) -> Callable[[Fields, Draws], Traced]:
    """How a signal is read that follows one field of a measure. ``call`` names it in messages."""
    memory = kind.memory(FORGOTTEN)
    if memory > MAX_MEMORY:
        raise UnsupportedError(
            f"{call} remembers {memory:,} data, past the limit of {MAX_MEMORY:,}.",
            "Write so slow a signal as a part of the state.",
        )
    if isinstance(draw(Draws())[field], LargeIntegers):
        raise ModelError(f"The integers in {field!r} pass 2**53. Derive floats from them first.")

    def read(fields: Fields, draws: Draws) -> Traced:
        u = fields[field]
        if isinstance(kind, Filter) and kind.is_complex:
            return paired(*_signal(draws, np.stack([u.real, u.imag]), kind))
        return by_halves(lambda half: _signal(draws, half, kind), u)

    return read


def _signal(draws: Draws, feed: Any, kind: DelayLine | Filter) -> Traced:
    """One more signal of that kind. It has the shape of its feed, and is stationary if that is."""
    read = set(inputs_of([feed.node]))
    earlier = (x for x, node in zip(draws.sources, draws.nodes, strict=True) if node in read)
    source = attrs.evolve(kind, shape=feed.shape, is_stationary=all(map(is_stationary, earlier)))
    samples = Probe(lambda: probe([feed.node])[0])
    if isinstance(source, DelayLine):
        samples = lagged(samples, source.taps)
        signal = Traced(draws.add(source, samples, (source.taps, *feed.shape)), feed.dtype)
    else:
        signal = Traced(draws.add(source, samples, feed.shape))
    draws.feeds[signal.node] = [feed.node]
    return signal
