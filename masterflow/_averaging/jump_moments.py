"""The jump moments ``E Q^a``, with their Taylor coefficients in the state.

They are held by the power k = |a|, each as (point, a, b): the coefficient of ``v^b`` in
``E Q(point + v)^a / a!``. The index a runs over the monomials of degree k, and b over all degrees
in turn.
"""

import copy
import itertools
from collections.abc import Sequence

import numpy as np

from masterflow._averaging.expectation import state_degree
from masterflow._averaging.routes import average
from masterflow._cost import in_numpy, spend
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats, pieces
from masterflow._numerics.series import fitting
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.polynomials import Polynomial
from masterflow._problem import Diagnostic, Feature, Problem, features, require_room
from masterflow._sources.random_map import RandomMap

_NUMBERS_AT_ONCE = 2**21
_MOST_DIMENSIONS = 30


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
        self.function, self.batch = function, batch
        self.degree = int(min(state_degree(function), 1 if linearised else max(derivatives)))
        self.derivatives = [min(n, k * self.degree) for k, n in enumerate(derivatives, 1)]
        self.average = average(function, len(derivatives), near, self.derivatives)

    def at(self, points: Floats, centre: Floats | None = None) -> list[Floats]:
        """The moments of Q, or of ``Q - centre``, where that is given as (point, output)."""
        outputs = len(self.function.program.outputs)
        centre = np.zeros((len(points), outputs)) if centre is None else centre
        with np.errstate(all="ignore"):
            if not self.degree:
                moments = self._sampled(points, centre)
            elif self.average.has_series:
                moments = self._expanded(points, centre)
            else:
                moments = self._fitted(points, centre)
            moments = [x / poly.factorials(outputs, k)[:, None] for k, x in enumerate(moments, 1)]
            return mean_of_copies(moments, self.batch, self.function.variables)

    def coarsened(self, count: int) -> "JumpMoments":
        """The same moments from this many Sobol points."""
        other = copy.copy(self)
        other.average = self.average.coarsened(count)
        return other

    def _empty(self, points: int, derivatives: Sequence[int]) -> list[Floats]:
        outputs, d = len(self.function.program.outputs), self.function.variables
        terms = [(poly.count(outputs - 1, k), n) for k, n in enumerate(derivatives, 1)]
        return [np.zeros((points, powers, poly.count(d, n))) for powers, n in terms]

    def _sampled(self, points: Floats, centre: Floats) -> list[Floats]:
        """The moments without their derivatives."""
        none = [0] * len(self.derivatives)
        moments = self._empty(len(points), none)
        width = sum(x.shape[1] for x in moments[:-1])
        for rows, values, weights in self.average.samples(points, width):
            series = {0: (values.swapaxes(0, 1) - centre[rows, :, None])[..., None]}
            _add_powers([x[rows] for x in moments], series, weights, 1, none)
        return moments

    def _expanded(self, points: Floats, centre: Floats) -> list[Floats]:
        d, (nodes, weights) = self.function.variables, self.average.choice.quadrature
        moments = self._empty(len(points), self.derivatives)
        widest = max([x[0].size for x in moments[:-1]] + [poly.count(2 * d, self.degree)])
        samples = max(_NUMBERS_AT_ONCE // widest, 32)
        for rows, piece in itertools.product(
            pieces(len(points), samples // len(weights)), pieces(len(weights), samples)
        ):
            flat = self.function.series(points[rows], nodes[:, piece], self.degree)
            flat = flat.transpose(2, 0, 3, 1)
            flat[..., 0] -= centre[rows, :, None]
            series = {n: flat[..., poly.span(d, n)] for n in range(self.degree + 1)}
            _add_powers([x[rows] for x in moments], series, weights[piece], d, self.derivatives)
        return moments

    def _fitted(self, points: Floats, centre: Floats) -> list[Floats]:
        """Differentiate the averages themselves, where single samples have no derivative."""
        d, order = self.function.variables, max(self.derivatives)
        if poly.count(d, fitting.fitted_degree(d, order)) > fitting.MOST_TERMS:
            raise UnsupportedError(
                f"The derivatives of this rule must be fitted, and order {order} in {d} components "
                f"is past the limit of {fitting.MOST_TERMS:,} terms.",
                "Lower the order.",
            )

        def flat(rows: Floats) -> Floats:
            return np.hstack(self._sampled(*np.split(rows, [points.shape[1]], axis=1)))[..., 0]

        fitted = fitting.fit_taylor(flat, np.hstack([points, centre]), list(range(d)), order)
        shapes = [x.shape for x in self._empty(0, self.derivatives)]
        split = np.split(fitted, np.cumsum([shape[1] for shape in shapes]), axis=1)
        return [x[..., : shape[2]] for x, shape in zip(split, shapes, strict=False)]


def mean_of_copies(moments: list[Array], n: int, d: int) -> list[Array]:
    """The generating function of a mean of n copies is ``G(s / n)^n``: Miller's recurrence."""
    if n == 1:
        return moments
    outputs, result = moments[0].shape[1], [n * x for x in moments]
    for k, total in enumerate(result, 1):
        for i in range(1, k):
            left = {m: form[:, :, None] for m, form in _by_degree(moments[i - 1], d).items()}
            right = {m: form[:, None] for m, form in _by_degree(result[k - i - 1], d).items()}
            for m, form in poly.multiply(left, right, d, max(_by_degree(total, d))).items():
                product = poly.collect(np.moveaxis(form, -1, 1), outputs, i, k - i).mT
                total[..., poly.span(d, m)] += product * ((n + 1) * i - k) / k
    return [x / n**k for k, x in enumerate(result, 1)]


def _by_degree(flat: Floats, d: int) -> Polynomial:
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
    power = {0: np.broadcast_to(weights, (points, nodes))[:, None, :, None]}
    for k, highest in enumerate(derivatives, 1):
        parent, last = poly.parents(outputs, k)
        for a, form in power.items():
            rows = form.mT.reshape(points, -1, nodes)
            for b in (b for b in columns if a + b <= highest):
                sums = (rows @ columns[b]).reshape(points, *form.shape[1::2], outputs, -1)
                own = poly.collect(sums.swapaxes(2, 3)[:, parent, last], d, a, b)
                moments[k - 1][..., poly.span(d, a + b)] += own
        later = max(derivatives[k:], default=-1)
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
    if order > _MOST_DIMENSIONS:
        raise UnsupportedError(f"Order {order} is past the limit of {_MOST_DIMENSIONS}.")
    d, tensors = problem.size, []
    require_room(len(states) * d**order, "Ask for fewer points, or a lower order.")
    require_one_law(problem)
    jumps = JumpMoments(problem.summand, [0] * order, states[:1], batch=problem.batch)
    jumps.average.refine(states)
    for k, scaled in enumerate(jumps.at(states), 1):
        moments = scaled[..., 0] * poly.factorials(d, k)
        tensors.append(moments[:, poly.rank(d, np.moveaxis(np.indices([d] * k), 0, -1))])
    found = [*jumps.average.check("the powers of Q")]
    if (broken := ~np.isfinite(moments).all(axis=1)).any():
        message = f"Q is inf or NaN for some datum at the state {brief(states[broken][0])}."
        found.append(Diagnostic("not_finite", message))
    return tensors, jumps.average.error, found
