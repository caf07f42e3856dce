"""The expansion about the mean path in powers of the gain."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from masterflow._averaging import average_cost
from masterflow._backend.kernel import work_of
from masterflow._cost import NUMPY_ENTRY, PRODUCT
from masterflow._dynamics.choices import has_choices
from masterflow._expansion.data_observables import with_data_observables
from masterflow._expansion.descent import LONGEST, valley_of
from masterflow._expansion.equilibrium import equilibrium
from masterflow._expansion.quantiles import POINTS
from masterflow._expansion.transient import transient
from masterflow._expansion.truncation import MAX_COMPONENTS, WITH_HISTORY, Truncation
from masterflow._expansion.valley import valley_law
from masterflow._expression.affine import exceeds
from masterflow._model.inputs import as_count, as_flag, as_inexact
from masterflow._model.labels import dimensions_of
from masterflow._model.types import States
from masterflow._problem import Feature, Law, Problem, Propagator, Request, features
from masterflow._problem.features import SMOOTH_AND_INDEPENDENT


def _as_point(value: Any, name: str) -> Any:
    """A private copy of a state, or of each part of one."""
    if isinstance(value, Mapping):
        return MappingProxyType({part: _as_point(x, name) for part, x in value.items()})
    numbers = None if value is None else as_inexact(value, name)
    return value.copy() if dimensions_of(value) else numbers  # labels wait for the model's


@attrs.frozen(slots=False, eq=False, repr=False, kw_only=True)
class PerturbativeOU(Propagator):
    """The expansion about the mean path in powers of the gain (Leen 1998, section 4).

    Order 0 is a Gaussian. With gain a, the Jacobian J of the mean of Q, and the covariance D of Q,
    `Ensemble.evolve` follows ``m <- m + a E Q(m)`` and ``S <- (I + aJ) S (I + aJ)' + a**2 D``, and
    `Ensemble.stationary` gives the covariance aS with ``J S + S J' + D = 0`` at a fixed point.
    Higher orders add a bias, further cumulants and a Hermite series in the density. The series is
    asymptotic, and describes one basin. For dependent data, D is summed over all lags.

    At order 0, `stationary` also takes a minimum that is flat in one direction, and `evolve`
    follows the slow drift along a valley of minima, at a cost that does not grow as the gain falls.

    Parameters
    ----------
    order
        The series is kept through ``gain**(order / 2)``, relative to the Gaussian: the first bias
        is order 1, and the first correction to a variance is order 2.
    about
        For `Ensemble.stationary`, a state (or ``{part: value}``) near the fixed point to expand
        about. By default it is the one that the mean flow reaches from the start. With
        ``about`` the law is that of its well, as with ``local=True``.
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    References
    ----------
    T. K. Leen, Exact and perturbation solutions for the ensemble dynamics (1998), section 4.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.05), initial=0)
    >>> round(model.stationary(mf.PerturbativeOU()).w_variance.item(), 9)
    0.025
    >>> round(model.stationary(mf.PerturbativeOU(order=4)).w_variance.item(), 9)  # near 1/39
    0.025640625
    """

    order: int = 0
    about: States | None = None
    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary"})
    _gives = frozenset({"quantiles", "lags"})
    _most_components = MAX_COMPONENTS
    features = SMOOTH_AND_INDEPENDENT | {
        Feature.FAST_PART,
        Feature.ADAPTIVE_STEP,
        Feature.MARKOV_DATA,
        Feature.JUMP,
        *WITH_HISTORY,
    }

    def __attrs_post_init__(self) -> None:
        self._convert(as_count, "order")
        self._convert(as_flag, "cross_check")
        self._convert(_as_point, "about")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        plain = request.without_data
        reasons = super()._refusals(problem, request if self.order else plain)
        is_local = request.verb == "stationary" and has_choices(problem)
        if not is_local and features(problem, [Feature.JUMP]):
            reasons.append(f"PerturbativeOU cannot treat {Feature.JUMP.value}.")
        if request.fields and (request.quantiles or request.lags is not None):
            reasons.append(
                "PerturbativeOU takes no `quantiles` or `lags` beside an observable that reads the "
                "data."
            )
        truncation = Truncation.of(self.order, plain)
        return reasons + truncation.reasons_to_refuse("PerturbativeOU", problem, plain)

    def _cost(self, problem: Problem, request: Request) -> float:
        """The seconds of the averages, the steps and the observables. The rates are by trial."""
        size = problem.size
        steps = request.last_step
        drifting = 0.0
        if steps > 5 * LONGEST and not self.order and (valley := valley_of(problem, steps)):
            asked = np.asarray(request.steps)
            early = asked.max(where=asked <= valley.settled, initial=0)
            steps = int(max(min(valley.descent, LONGEST), early))
            drifting = (valley.manifold.dimension + 3) * (0.05 + 150 * size * average_cost(problem))
        terms = math.comb(size + self.order + 2, size) ** 2 if self.order else size**3 / 20
        # A long path is interpolated, unless it has many components and must be exact.
        points = 30 + min(steps, 1000 if size <= 8 or problem.tolerance else steps)
        averages = average_cost(problem, 2 + self.order) * (size + math.sqrt(terms) * self.order)
        seconds = (
            0.2
            + drifting
            + self.order / 20
            + points * averages
            + (steps + 100) * (1e-6 + 3e-8 * terms)
        )
        if features(problem, WITH_HISTORY):
            seconds += 0.7
        if features(problem, [Feature.ADAPTIVE_STEP]):  # its averages converge slowly near a pole
            seconds += 10
        inputs = request.graph.new_inputs()
        if exceeds(4, request.graph.inline(inputs), inputs):  # such observables need quadrature
            samples = (request.rows + 30) * min(30.0 ** min(size, 4), 1e5)
            seconds += 1e-9 * samples * work_of(request.graph)
        if request.quantiles and request.graph.outputs:
            each = PRODUCT * size**2 + NUMPY_ENTRY * (
                20 + work_of(request.graph) + terms * self.order
            )
            seconds += request.rows * POINTS * each
        return seconds

    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.fields:
            return with_data_observables(self._solve, problem, request, is_spread=True)
        truncation = Truncation.of(self.order, request)
        if request.verb == "stationary":
            return equilibrium(problem, request, truncation, self.about)
        valley = None if self.order else valley_of(problem, request.last_step)
        law = valley and valley_law(problem, request, valley)
        return law or transient(problem, request, truncation)
