"""The jump moments ``E Q^a``, with their Taylor coefficients in the state.

They are held by the power k = |a|, each as (point, a, b): the coefficient of ``v^b`` in
``E Q(point + v)^a / a!``. The index a runs over the monomials of degree k, and b over all degrees
in turn.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from masterflow._averaging.expectation import state_degree
from masterflow._averaging.routes import average
from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.series import fitting
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.polynomials import Polynomial
from masterflow._problem import Diagnostic, Feature, Problem, features, require_room
from masterflow._sources.random_map import RandomMap

_NUMBERS_AT_ONCE = 2**21
_FEWEST_AT_ONCE = 32  # samples, however wide each is
_MOST_ORDER = 30  # each order is an axis of the result


def coefficient_count(d: int, derivatives: Sequence[int]) -> int:
    """The numbers that `JumpMoments` holds for one point."""
    return sum(poly.count(d - 1, k) * poly.count(d, n) for k, n in enumerate(derivatives, 1))


class JumpMoments:
    """The moments of the mean of ``batch`` copies of a map, with ``derivatives[k - 1]`` each.

    With ``linearised``, the map is first cut off after its linear term.
    """

    def __init__(
        self,
        function: RandomMap,
        derivatives: Sequence[int],
        near: Floats,
        *,
        batch: int = 1,
        linearised: bool = False,
    ) -> None:
        self.function = function
        self.batch = batch
        self.degree = int(min(state_degree(function), 1 if linearised else max(derivatives)))
        self.derivatives = [min(n, k * self.degree) for k, n in enumerate(derivatives, 1)]
        self.average = average(function, len(derivatives), near, self.derivatives)

    @np.errstate(all="ignore")
    def at(self, points: Floats, centre: Floats | None = None) -> list[Floats]:
        """The moments of Q, or of ``Q - centre``, where that is given as (point, output)."""
        outputs = len(self.function.program.outputs)
        if centre is None:
            centre = np.zeros((len(points), outputs))
        if self.degree and not self.average.has_series:
            moments = self._fitted(points, centre)
        else:
            moments = self._summed(points, centre, self.derivatives)
        moments = [x / poly.factorials(outputs, k)[:, None] for k, x in enumerate(moments, 1)]
        return mean_of_copies(moments, self.batch, self.function.variables)

    def coarsened(self, count: int) -> "JumpMoments":
        """The same moments from this many Sobol points."""
        other = copy.copy(self)
        other.average = self.average.coarsened(count)
        return other

    def _shapes(self, derivatives: Sequence[int]) -> list[tuple[int, int]]:
        """For each power, the numbers of its indices a and b."""
        outputs = len(self.function.program.outputs)
        d = self.function.variables
        return [
            (poly.count(outputs - 1, k), poly.count(d, n)) for k, n in enumerate(derivatives, 1)
        ]

    def _series(
        self, points: Floats, degree: int, widths: list[int]
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        """Slices of the points, with series as (output, term, point, node) and weights, in pieces.

        ``widths`` are the numbers that will be held for each power of a sample.
        """
        if not degree:
            for rows, values, weights in self.average.samples(points, sum(widths)):
                yield rows, values[:, None], weights
            return
        widest = max([*widths, poly.count(2 * self.function.variables, degree)])
        at_once = max(_NUMBERS_AT_ONCE // widest, _FEWEST_AT_ONCE)
        for rows, nodes, weights in self.average.blocks(len(points), at_once):
            yield rows, self.function.series(points[rows], nodes, degree), weights

    def _summed(self, points: Floats, centre: Floats, derivatives: Sequence[int]) -> list[Floats]:
        """Average the powers of the Taylor series of single samples."""
        d = self.function.variables
        degree = self.degree if any(derivatives) else 0
        shapes = self._shapes(derivatives)
        moments = [np.zeros((len(points), *shape)) for shape in shapes]
        for rows, flat, weights in self._series(points, degree, [a * b for a, b in shapes[:-1]]):
            flat = flat.transpose(2, 0, 3, 1)
            flat[..., 0] -= centre[rows, :, None]
            series = {n: flat[..., poly.span(d, n)] for n in range(degree + 1)}
            _add_powers([x[rows] for x in moments], series, weights, d, derivatives)
        return moments

    def _fitted(self, points: Floats, centre: Floats) -> list[Floats]:
        """Differentiate the averages themselves, where single samples have no derivative."""
        d = self.function.variables
        order = max(self.derivatives)
        if poly.count(d, fitting.fitted_degree(d, order)) > fitting.MOST_TERMS:
            raise UnsupportedError(
                f"The derivatives of this rule must be fitted, and order {order} in {d} components "
                f"is past the limit of {fitting.MOST_TERMS:,} terms.",
                "Lower the order.",
            )

        def moments(rows: Floats) -> Floats:
            near, centres = np.hsplit(rows, [points.shape[1]])
            return np.hstack(self._summed(near, centres, [0] * len(self.derivatives)))[..., 0]

        fitted = fitting.fit_taylor(moments, np.hstack([points, centre]), list(range(d)), order)
        powers, terms = zip(*self._shapes(self.derivatives), strict=True)
        parts = np.hsplit(fitted, np.cumsum(powers[:-1], dtype=int))
        return [part[..., :count] for part, count in zip(parts, terms, strict=True)]


def mean_of_copies(moments: list[Array], n: int, d: int) -> list[Array]:
    """The moments of a mean of n copies, from those of one, for d variables of the state.

    The moments are the terms g_k of the generating function G, and the mean has ``G(s / n)^n``. The
    terms of ``G^n`` obey J. C. P. Miller's recurrence (Knuth, 1997, section 4.7),

        h_k = sum over i from 1 to k of ((n + 1) i - k) g_i h_(k - i) / k.
    """
    if n == 1:
        return moments
    outputs = moments[0].shape[1]
    result = [n * x for x in moments]  # the terms with i = k
    for k, total in enumerate(result, 1):
        for i in range(1, k):
            left = {m: form[:, :, None] for m, form in _by_degree(moments[i - 1], d).items()}
            right = {m: form[:, None] for m, form in _by_degree(result[k - i - 1], d).items()}
            for m, form in poly.multiply(left, right, d, max(_by_degree(total, d))).items():
                product = poly.collect(np.moveaxis(form, -1, 1), outputs, i, k - i).mT
                total[..., poly.span(d, m)] += product * ((n + 1) * i - k) / k
    return [x / n**k for k, x in enumerate(result, 1)]


def _by_degree(flat: Floats, d: int) -> Polynomial:
    """From coefficients whose last axis runs over all degrees in turn."""
    degrees = itertools.takewhile(lambda n: poly.count(d, n) <= flat.shape[-1], itertools.count())
    return {n: flat[..., poly.span(d, n)] for n in degrees}


def _add_powers(
    moments: list[Floats], series: Polynomial, weights: Floats, d: int, derivatives: Sequence[int]
) -> None:
    """Add the weighted sums of all products of series, given as (point, output, node, term).

    The last factor of each product and the sum over the nodes are one matrix product.
    """
    points, outputs, nodes, _ = series[0].shape
    terms = sum(form.shape[-1] for form in series.values())
    spend(in_numpy(1, points * nodes * terms * sum(x[0].size for x in moments) / 10))
    columns = {n: form.swapaxes(1, 2).reshape(points, nodes, -1) for n, form in series.items()}
    # The weight times the product of k - 1 outputs, as (point, product, node, term).
    power = {0: np.broadcast_to(weights, (points, nodes))[:, None, :, None]}
    for k, highest in enumerate(derivatives, 1):
        parent, last = poly.parents(outputs, k)
        for a, form in power.items():
            rows = form.mT.reshape(points, -1, nodes)
            for b in range(min(len(columns), highest - a + 1)):
                sums = (rows @ columns[b]).reshape(points, *form.shape[1::2], outputs, -1)
                own = poly.collect(sums.swapaxes(2, 3)[:, parent, last], d, a, b)
                moments[k - 1][..., poly.span(d, a + b)] += own
        later = max(derivatives[k:], default=-1)  # the highest degree that a higher power needs
        left = {a: form[:, parent] for a, form in power.items() if a <= later}
        right = {b: form[:, last] for b, form in series.items() if b <= later}
        power = poly.multiply(left, right, d, later)


def require_one_law(problem: Problem) -> None:
    """Refuse data that have several stationary laws."""
    if Feature.SPLITTING_DATA in features(problem):
        raise UnsupportedError(
            f"There is no single law of a step with {Feature.SPLITTING_DATA.value}.",
            "Start the chain in one class.",
        )


def raw_moments(
    problem: Problem, states: Floats, order: int
) -> tuple[list[Floats], float, list[Diagnostic]]:
    """``E Q``, ``E Q Q'``, ... as whole tensors at each state; their error, and caveats."""
    if order > _MOST_ORDER:
        raise UnsupportedError(f"Order {order} is past the limit of {_MOST_ORDER}.")
    d = problem.size
    require_room(len(states) * d**order, "Ask for fewer points, or a lower order.")
    require_one_law(problem)
    jumps = JumpMoments(problem.summand, [0] * order, states[:1], batch=problem.batch)
    jumps.average.refine(states)
    tensors = []
    for k, scaled in enumerate(jumps.at(states), 1):
        moments = scaled[..., 0] * poly.factorials(d, k)
        tensors.append(moments[:, poly.rank(d, np.moveaxis(np.indices([d] * k), 0, -1))])
    found = [*jumps.average.check("the powers of Q")]
    broken = ~np.isfinite(moments).all(axis=1)
    if broken.any():
        message = f"Q is inf or NaN for some datum at the state {brief(states[broken][0])}."
        found.append(Diagnostic("not_finite", message))
    return tensors, jumps.average.error, found
