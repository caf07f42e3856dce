"""Means and covariances with no assumption on the gain."""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np

from masterflow._cost import PRODUCT, in_numpy
from masterflow._errors import UnsupportedError
from masterflow._model.inputs import as_flag
from masterflow._moments.affine_rule import AffineRule, why_open
from masterflow._moments.atoms import Moves
from masterflow._moments.hierarchy import MAX_MOMENTS, MOST_DOUBLED
from masterflow._problem import Diagnostic, Feature, Law, Problem, Propagator, Request, features
from masterflow._propagators.exact_moments.lagged import with_lags
from masterflow._propagators.exact_moments.long_run import unknown_rest
from masterflow._propagators.exact_moments.matrices import by_matrices
from masterflow._propagators.exact_moments.modes import by_modes
from masterflow._propagators.exact_moments.monomials import (
    by_monomials,
    centred,
    with_fourth_moments,
)
from masterflow._sources import Finite

_REFUSED = (
    Feature.PROJECTION,
    Feature.PERIODIC,
    Feature.CONTROLLED_DATA,
    Feature.RESHUFFLED_DATA,
    Feature.CLOCK,
    Feature.ADAPTIVE_STEP,
)
_NO_BINS = "ExactMoments gives moments, and no bins."
_RESOLUTION = 1e-5  # some variances are differences of raw moments
_LONG_RUN = 30_000  # steps, which take seconds one by one
_FEW_COMPONENTS = 24  # their means and covariances are fewer than `MOST_DOUBLED`


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ExactMoments(Propagator):
    """Exact means and covariances, at any gain, for a rule that is affine in the state.

    For ``Q = A(x) s + b(x)``, as in LMS, least-squares SGD and TD learning, the first two moments
    obey a closed linear recursion. It holds for independent data, tables, Markov chains and short
    delay lines, with minibatches, momentum, averaging, any schedule and a random start. For a
    Gaussian input, a risk costs time linear in the dimension if ``keep=()``.

    Observables may be of degree two in the state. Their variances need fourth moments, which are
    found for a few weights only, and are otherwise NaN. Their autocovariances need those too.
    There are no ``bins`` or ``quantiles``.

    Parameters
    ----------
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty.

    Warns
    -----
    AccuracyWarning
        If a second moment grows without bound. `Ensemble.stationary` then gives inf.

    References
    ----------
    Douglas and Pan (1995) for delay lines; Hu and Syed (2019) for Markov data.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=np.ones(30)), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, 0.02, initial=np.zeros(30))
    >>> law = model.stationary(mf.ExactMoments(), observe={"error": lambda w: w @ w})
    >>> round(law.error_mean.item(), 6)  # 30 a / (2 - 32 a)
    0.441176
    """

    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary"})
    _gives = frozenset({"lags"})
    features = frozenset(Feature).difference(_REFUSED, {Feature.JUMP, Feature.BRANCH})

    def __attrs_post_init__(self) -> None:
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        present = features(problem, _REFUSED)
        if request.fields:  # the data that only observables read count too
            graph = attrs.evolve(problem.increment_graph, program=request.fields)
            present |= features(attrs.evolve(problem, increment_graph=graph), _REFUSED)
        reasons = [f"ExactMoments cannot treat {x.value}." for x in Feature if x in present]
        if request.verb not in self._verbs:
            reasons.append("ExactMoments has no first_passage.")
        if request.is_binned:
            reasons.append(_NO_BINS)
        return [*reasons, *self._not_given(request), *why_open(problem, request)]

    def _cost(self, problem: Problem, request: Request) -> float:
        size = problem.size
        is_doubled = size <= _FEW_COMPONENTS and problem.is_steady
        steps = min(request.last_step, _LONG_RUN if is_doubled else np.inf) + 100
        sources = problem.summand_graph.needed.values()
        rows = max((x.size for x in sources if isinstance(x, Finite)), default=0)
        entries = size**2 if request.covariance or rows else size
        reading = in_numpy(25 * size, rows)
        if rows > 4 * size**3:  # such a table is compressed first
            reading += 8 * PRODUCT * size**4 * rows
            rows = 4 * size**3
        stepping = in_numpy(25, 0) + in_numpy(8, entries) + 3 * PRODUCT * entries * rows
        if request.lags is not None:
            reading += len(request.lags) * (in_numpy(12, 0) + PRODUCT * size**2 * len(request.kept))
        return float(0.03 + reading + steps * stepping)

    @np.errstate(all="ignore")
    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.is_binned:  # a number of bins is asked for only after the refusals
            raise UnsupportedError(_NO_BINS)
        rule = AffineRule.of(problem, request)
        moves = Moves.of(rule.chains)
        if request.steps is None and not moves.is_long_run_known:
            raise unknown_rest()
        law = with_fourth_moments(_two_moments(rule, moves, request), rule, moves, request)
        if request.lags is not None and law.autocovariance is None:
            law = with_lags(law, centred(rule, moves, request, MAX_MOMENTS), request)
        found = law.diagnostics
        if np.isfinite(law.mean).all() and not np.isinf(law.variance).any():
            # What grows without bound was not asked for.
            found = tuple(x for x in found if x.code != "mean_square_unstable")
        law = attrs.evolve(law, diagnostics=found, resolution=max(law.resolution, _RESOLUTION))
        return law.noting(*_check_range(law, request))


def _two_moments(rule: AffineRule, moves: Moves, request: Request) -> Law:
    if rule.signals:
        return by_monomials(rule, moves, request)
    if request.last_step > _LONG_RUN and rule.problem.size <= _FEW_COMPONENTS:
        with contextlib.suppress(UnsupportedError):
            return by_monomials(rule, moves, request, MOST_DOUBLED)
    return by_modes(rule, request) or by_matrices(rule, moves, request)


def _check_range(law: Law, request: Request) -> Iterator[Diagnostic]:
    is_part = request.kept < request.state_size
    is_finite = np.isfinite(law.mean).all(axis=1) & np.isfinite(law.variance[:, is_part]).all(
        axis=1
    )
    if request.steps is not None and not is_finite.all():
        message = (
            f"By step {request.steps[is_finite.argmin()]:,} the moments are too large for a "
            "floating-point number. Keep the gain below analysis.stability_limit."
        )
        yield Diagnostic("overflow", message)
    is_missing = np.isnan(law.variance[0]) & ~is_part
    if is_missing.any():
        message = (
            f"The variance of {request.reported.label(int(is_missing.argmax()))} is NaN: it needs "
            "further moments, which are found for small models only. MonteCarlo gives it."
        )
        yield Diagnostic("variance_left_out", message, is_quiet=True)
