"""Learning curves for many Gaussian inputs of any covariance, from the moments of each mode."""

import attrs
import numpy as np

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.inputs import as_flag
from masterflow._modes.readout import Readout
from masterflow._modes.recursion import recursion_of
from masterflow._modes.run import cost_of_run
from masterflow._numerics.arrays import Floats
from masterflow._problem import (
    Diagnostic,
    Feature,
    Law,
    Problem,
    Propagator,
    Request,
    Uncertainty,
    features,
)
from masterflow._problem.features import SMOOTH_AND_INDEPENDENT

_NAME = "DeterministicEquivalent"
_NO_BINS = f"{_NAME} gives moments, and no bins."
_HORIZON = 2**40  # steps, by which a stationary law is reached; later, rounding would add up
_MOVING = 0.01  # of a figure's scale: the most that it changes in the last half of that time
_RESOLUTION = 1e-6  # B holds the square of a spread, beside that of the teacher


@attrs.frozen(slots=False, repr=False, kw_only=True)
class DeterministicEquivalent(Propagator):
    """Learning curves of a rule that reads many Gaussian inputs through a few inner products.

    The inputs may have any covariance. In its eigenbasis each mode carries the mean and variance
    of its weights, and the modes meet only in the covariance of the inner products, which is taken
    to be the same in all members. No gain need be small. For least squares that is exact.

    It treats biases and second layers, label noise, class means, minibatches, weight decay,
    momentum, averaging, any schedule, a random start and a `Clock`; and on a diagonal covariance,
    ``signed``, ``rmsprop`` and ``adam``. It gives the means and variances of the parts, and the
    means of observables that are functions of inner products, such as the loss or
    ``spectrum @ w**2``. Their variances are NaN, as are the covariances of different weights.
    There are no ``bins``.

    Parameters
    ----------
    cross_check
        Whether a small simulation checks the answer. It can only widen the uncertainty, which has
        the closure's own error in either case.

    Raises
    ------
    UnsupportedError
        From a verb, if the rule or an observable has another form. The message quotes the term.

    References
    ----------
    E. Collins-Woodfin, C. Paquette, E. Paquette and I. Seroussi, Hitting the high-dimensional
    notes: an ODE for SGD learning dynamics on GLMs and multi-index models, arXiv:2308.08977 (2023).

    Examples
    --------
    >>> spectrum = np.arange(1, 1001) ** -0.5 / 62
    >>> data = mf.Independent(x=mf.Normal(std=spectrum**0.5)).derive(y=lambda x: np.tanh(x.sum()))
    >>> rule = mf.gradient_descent(lambda w, x, y: (y - np.tanh(w @ x)) ** 2 / 2)
    >>> model = mf.Ensemble(rule.adam(), data, 0.003, initial=np.zeros(1000))
    >>> error = {"error": lambda w: spectrum @ (w - 1) ** 2}
    >>> run = model.evolve(mf.DeterministicEquivalent(), steps=[10_000], observe=error, keep=())
    >>> round(run.error_mean.item(), 2)
    0.13
    """

    cross_check: bool = True

    _verbs = frozenset({"evolve", "stationary"})
    _gives = frozenset()
    features = SMOOTH_AND_INDEPENDENT | {
        Feature.FAST_PART,
        Feature.JUMP,
        Feature.CLOCK,
        Feature.ADAPTIVE_STEP,
    }

    def __attrs_post_init__(self) -> None:
        self._convert(as_flag, "cross_check")

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        present = features(problem, set(Feature) - self.features)
        reasons = [f"{_NAME} cannot treat {x.value}." for x in Feature if x in present]
        if request.verb not in self._verbs:
            reasons.append(f"{_NAME} has no {request.verb}.")
        if request.is_binned:
            reasons.append(_NO_BINS)
        reasons += self._not_given(request)
        if request.covariance and request.verb == "evolve":  # `stationary` asks by default
            reasons.append(f"{_NAME} gives variances, and no covariance.")
        try:
            if not reasons:
                recursion_of(problem, request)
        except UnsupportedError as refusal:
            reasons += refusal.reasons
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        return cost_of_run(recursion_of(problem, request), request.last_step or _HORIZON)

    def _solve(self, problem: Problem, request: Request) -> Law:
        if request.is_binned:  # a number of bins is asked for only after the refusals
            raise UnsupportedError(_NO_BINS)
        recursion = recursion_of(problem, request)
        readout = Readout(recursion, request, may_leap=True)
        if request.steps is None:
            law = _at_rest(readout.law(np.array([0, _HORIZON // 2, _HORIZON]), _NAME))
            if request.covariance:
                law = attrs.evolve(law, covariance=_diagonal(law.variance[0, : request.crossed]))
        else:
            law = readout.law(request.steps, _NAME)
        is_finite = np.isfinite(law.mean).all(axis=1)
        if request.steps is not None and not is_finite.all():
            message = (
                f"At step {request.steps[is_finite.argmin()]:,} a mean is inf or NaN. Lower the "
                "gain if it has overflowed; else an observable is undefined there."
            )
            law = law.noting(Diagnostic("overflow", message))
        law = law.noting(*recursion.averages.nodes.diagnostics, fields=recursion.averages.count)
        states = np.broadcast_to(readout.last_state(), (len(law.mean), 1, problem.size))
        return attrs.evolve(law, states=states, resolution=_RESOLUTION)


def _diagonal(variances: Floats) -> Floats:
    """A covariance of which no more is known."""
    return np.where(np.eye(len(variances), dtype=bool), variances, np.nan)[None]


@np.errstate(all="ignore")
def _at_rest(path: Law) -> Law:
    """From the laws at the start, at half the horizon and at the horizon."""
    start, half, law = (path.rows(slice(k, k + 1)) for k in range(3))
    change = Uncertainty.between(half, law)
    size = np.fmax(abs(law.mean), _RESOLUTION * np.nanmax(abs(path.mean), initial=0.0))
    variance = np.fmax(law.variance, (_RESOLUTION * size) ** 2)
    is_moving = change.mean > _MOVING * (size + np.sqrt(variance))
    is_moving |= change.variance > _MOVING * (
        variance + np.nan_to_num(start.variance) * _RESOLUTION
    )
    if is_moving.any() or not np.isfinite(law.mean).all():
        raise ConvergenceError(
            f"The moments still move after {_HORIZON:.0e} steps, or have overflowed: the gain is "
            "too large, or some direction has nothing to restore it. Use evolve."
        )
    return attrs.evolve(law.uncertain_by(change), sees_one_well=True)
