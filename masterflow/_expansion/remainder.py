"""How far an asymptotic series is from its sum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from masterflow._expansion.next_term import Correction
from masterflow._expansion.observables import observables
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.paths import between
from masterflow._problem import TOLERATED, Diagnostic, Law, Request, Uncertainty

NEGATIVE_MASS = 1e-2  # less than this is the usual ripple of a Hermite series
EXACT = 1_000  # as an order: that of moments which close
_NOTABLE = 5e-3  # a smaller term may grow by accident, and does no harm
_REMEDY = "Lower the order or the gain."


def _when(request: Request, rows: Any) -> str:
    if request.steps is None:
        return ""
    first, last = request.steps[rows][[0, -1]]
    return f" at step {first}" if first == last else f" at some steps from {first} to {last}"


def next_term(sizes: Floats) -> Floats:
    """From the relative sizes of a series' terms, as (row, term), that of the next.

    Each is smaller than the last by one power of the gain. Where they grow, it is the last.
    """
    if sizes.shape[1] < 2:
        return np.zeros(len(sizes))
    before, last = np.nan_to_num(sizes[:, -2:], nan=1e100, posinf=1e100).T
    return np.asarray(last * np.minimum(last / np.maximum(before, _NOTABLE), 1.0))


def check_density(request: Request, mass: Floats, sizes: Floats) -> Iterator[Diagnostic]:
    """``sizes`` holds each order's absolute mass over the cells, as (row, order)."""
    negative = -np.minimum(mass, 0).sum(axis=1)
    if (rows := negative > NEGATIVE_MASS).any():
        yield Diagnostic(
            "negative_mass",
            f"The density has negative mass, {negative.max():.2g}{_when(request, rows)}. {_REMEDY}",
        )
    if (rows := (following := next_term(in_pairs(sizes))) > TOLERATED).any():
        yield Diagnostic(
            "series_unsettled",
            f"The series for the density has not settled{_when(request, rows)}: its next term "
            f"would move about {following.max():.0%} of the mass. {_REMEDY}",
        )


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


@np.errstate(all="ignore")
def series_uncertainty(
    request: Request, correction: Correction, order: int, shape_order: int
) -> Floats:
    """That of one law, as (statistic, component).

    Its means and variances are right through ``order``, and its shape through ``shape_order``.
    Means gain a power of the gain at each odd order, and variances at each even one.
    """

    def falls(order: int) -> Floats:
        return np.power(min(2 * correction.parameter, 1.0), [[(order + 1) // 2], [order // 2]])

    errors = np.zeros((2, request.quantities.size))
    if request.graph.outputs:
        moments, shape = correction.of_observables(request)
        errors = moments * falls(order)[1] * (order < EXACT) + shape * falls(shape_order)[1]
        for observable in observables(request) if order == EXACT else ():
            is_carried = np.array([[1], [2]]) * observable.degree <= shape_order + 2
            errors[:, observable.here] *= ~is_carried
    errors[:, : request.state_size] = correction.of_state() * falls(order) * (order < EXACT)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


@np.errstate(all="ignore")
def along_steps(
    law: Law, steps: Integers, checked: Integers, errors: Floats, sizes: Floats
) -> Uncertainty:
    """At all steps, from the variances and the errors (step, statistic, component) at some."""
    known = np.stack([np.sqrt(abs(sizes)), abs(sizes)], axis=1)
    wanted = np.stack([np.sqrt(abs(law.variance)), abs(law.variance)], axis=1)
    shares = between(steps, checked, np.where(errors > 0, errors / known, 0.0))
    # Where the error is as large as the figure, it is no share of that.
    found = np.where(shares < 1, shares * wanted, between(steps, checked, errors))
    return Uncertainty(found[:, 0], found[:, 1])
