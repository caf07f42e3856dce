"""Means and covariances with no assumption on the gain."""

import contextlib

import attrs
import numpy as np

from masterflow._cost import PRODUCT, in_numpy
from masterflow._errors import UnsupportedError
from masterflow._model.inputs import as_flag
from masterflow._moments.affine_rule import AffineRule, why_open
from masterflow._moments.atoms import Moves
from masterflow._problem import Diagnostic, Feature, Law, Problem, Propagator, Request, features
from masterflow._propagators.exact_moments.long_run import unknown_rest
from masterflow._propagators.exact_moments.matrices import by_matrices
from masterflow._propagators.exact_moments.monomials import by_monomials, with_fourth_moments
from masterflow._sources.sources import Finite

_REFUSED = (
    Feature.PROJECTION,
    Feature.CONTROLLED_DATA,
    Feature.RESHUFFLED_DATA,
    Feature.CLOCK,
    Feature.ADAPTIVE_STEP,
)
_RESOLUTION = 1e-5  # some variances are differences of raw moments
_LONG_RUN = 30_000  # steps, which take seconds one by one
_FEW_COMPONENTS, _FEW_MOMENTS = 24, 400  # for which such a run is composed of explicit matrices


@attrs.frozen(slots=False, repr=False, kw_only=True)
class ExactMoments(Propagator):
    """Exact means and covariances, at any gain, for a rule that is affine in the state.

    For ``Q = A(x) s + b(x)``, as in LMS, least-squares SGD and TD learning, the first two moments
    obey a closed linear recursion. It holds for independent data, tables, Markov chains and short
    delay lines, with minibatches, momentum, averaging, any schedule and a random start. For a
    Gaussian input, a risk costs time linear in the dimension if ``keep=()``.

    Observables may be of degree two in the state. Their variances need fourth moments, which are
    found for a few weights only, and are otherwise NaN. There are no ``bins``.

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
    features = frozenset(Feature).difference(_REFUSED, {Feature.JUMP, Feature.BRANCH})

    def __attrs_post_init__(self) -> None:
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        graph = problem.increment_graph
        seen = attrs.evolve(
            problem, increment_graph=attrs.evolve(graph, program=request.fields or graph.program)
        )
        present = features(problem, _REFUSED) | features(seen, _REFUSED)
        reasons = [f"ExactMoments cannot treat {x.value}." for x in Feature if x in present]
        reasons += ["ExactMoments has no first_passage."] * (request.verb not in self._verbs)
        reasons += ["ExactMoments gives moments, and no bins."] * request.is_binned
        return [*reasons, *why_open(problem, request)]

    def _cost(self, problem: Problem, request: Request) -> float:
        size, graph = problem.size, problem.summand_graph
        is_composed = size <= _FEW_COMPONENTS and problem.is_steady
        steps = min(request.last_step, _LONG_RUN if is_composed else np.inf) + 100
        rows = max((x.size for x in graph.needed.values() if isinstance(x, Finite)), default=0)
        entries = size * (size if request.covariance or rows else 1)
        # A long table is compressed first, to a few times size**3 rows.
        reading = in_numpy(25 * size, rows) + 8 * PRODUCT * size**4 * rows * (rows > 4 * size**3)
        stepping = (
            in_numpy(25, 0) + in_numpy(8, entries) + 3 * PRODUCT * entries * min(rows, 4 * size**3)
        )
        return float(0.03 + reading + steps * stepping)

    @np.errstate(all="ignore")
    def _solve(self, problem: Problem, request: Request) -> Law:
        if reasons := self._refusals(problem, request) if request.is_binned else []:
            raise UnsupportedError(reasons)
        rule = AffineRule.of(problem, request)
        moves, law = Moves.of(rule.chains), None
        if request.steps is None and not moves.is_long_run_known:
            raise unknown_rest()
        if rule.has_signals:
            law = by_monomials(rule, moves, request)
        elif (
            request.steps is not None
            and request.steps[-1] > _LONG_RUN
            and problem.size <= _FEW_COMPONENTS
        ):
            with contextlib.suppress(UnsupportedError):
                law = by_monomials(rule, moves, request, _FEW_MOMENTS)
        law = with_fourth_moments(law or by_matrices(rule, moves, request), rule, moves, request)
        if np.isfinite(law.mean).all() and not np.isinf(law.variance).any():
            # What grows without bound was not asked for.
            found = tuple(x for x in law.diagnostics if x.code != "mean_square_unstable")
            law = attrs.evolve(law, diagnostics=found)
        return attrs.evolve(law, resolution=max(law.resolution, _RESOLUTION)).noting(
            *_check_range(law, request)
        )


def _check_range(law: Law, request: Request) -> list[Diagnostic]:
    is_part, found = request.kept < request.state_size, []
    is_lost = ~np.isfinite(law.mean).all(axis=1) | ~np.isfinite(law.variance[:, is_part]).all(
        axis=1
    )
    if request.steps is not None and is_lost.any():
        message = (
            f"By step {request.steps[is_lost.argmax()]:,} the moments are too large for a "
            "floating-point number. Keep the gain below analysis.stability_limit."
        )
        found.append(Diagnostic("overflow", message))
    if (is_missing := np.isnan(law.variance[0]) & ~is_part).any():
        message = (
            f"The variance of {request.reported.label(int(is_missing.argmax()))} is NaN: it needs "
            "further moments, which are found for small models only. MonteCarlo gives it."
        )
        found.append(Diagnostic("variance_left_out", message, is_quiet=True))
    return found
