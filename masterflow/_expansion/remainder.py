"""The signs that an asymptotic series has stopped describing the model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Request

NEGATIVE_MASS = 1e-2  # less than this is the usual ripple of a Hermite series
NEXT_TERM = 0.1  # of a variance, of a standard deviation for a mean, or of the mass for a density
_NOTABLE = 5e-3  # a smaller term may grow by accident, and does no harm
_REMEDY = "Lower the order or the gain, or use MonteCarlo."


def _when(request: Request, rows: Any) -> str:
    if request.steps is None:
        return ""
    first, last = request.steps[rows][[0, -1]]
    return f" at step {first}" if first == last else f" at some steps from {first} to {last}"


def check_terms(request: Request, sizes: Floats, subject: str) -> Iterator[Diagnostic]:
    """Whether a series, as (row, term), is growing or far from its sum.

    The terms are relative sizes, and each is smaller than the last by one power of the gain.
    """
    if sizes.shape[1] < 2:
        return
    before, last = sizes[:, -2:].T
    if (grows := ~(last <= np.maximum(before, _NOTABLE))).any():
        yield Diagnostic(
            "series_grows",
            f"The terms of the series for {subject} grow{_when(request, grows)}: the last is "
            f"{last[grows][0]:.2g} after {before[grows][0]:.2g}. It is only asymptotic. {_REMEDY}",
        )
    if (is_slow := ~grows & (last > _NOTABLE) & (last**2 > NEXT_TERM * before)).any():
        yield Diagnostic(
            "series_unsettled",
            f"The series for {subject} has not settled{_when(request, is_slow)}: its next term "
            f"would be about {(last[is_slow] ** 2 / before[is_slow]).max():.0%}. {_REMEDY}",
        )


def check_density(request: Request, mass: Floats, sizes: Floats) -> Iterator[Diagnostic]:
    """``sizes`` holds each order's absolute mass over the cells, as (row, order)."""
    negative = -np.minimum(mass, 0).sum(axis=1)
    if (rows := negative > NEGATIVE_MASS).any():
        yield Diagnostic(
            "negative_mass",
            f"The density has negative mass, {negative.max():.2g}{_when(request, rows)}. {_REMEDY}",
        )
    yield from check_terms(request, in_pairs(sizes), "the density")


def in_pairs(sizes: Floats) -> Floats:
    """The last two whole powers of the gain, from sizes by order: odd orders often vanish."""
    if sizes.shape[1] == 1:
        return sizes
    padded = np.column_stack(
        [np.ones((len(sizes), 2)), np.zeros((len(sizes), int(sizes.shape[1] == 2))), sizes[:, 1:]]
    )
    return np.asarray(np.maximum(padded[:, [-4, -2]], padded[:, [-3, -1]]))


def check_variances(request: Request, variances: Floats) -> Iterator[Diagnostic]:
    """A truncated series need not be a law."""
    if (negative := variances < 0).any():
        name = request.quantities.labels[negative.any(axis=0).argmax()]
        yield Diagnostic(
            "negative_variance",
            f"The variance of {name} is negative{_when(request, negative.any(axis=1))}. {_REMEDY}",
        )
