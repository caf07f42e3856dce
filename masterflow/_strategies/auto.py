"""The cheapest method that is accurate enough."""

import math
from typing import NamedTuple

import attrs
import numpy as np
import scipy

from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._model.inputs import as_real, as_seed
from masterflow._numerics.work import OutOfWork, allowance
from masterflow._problem import Diagnostic, Feature, Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.fluid_limit import FluidLimit
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._strategies.cross_check import cross_checked
from masterflow._strategies.order_parameters import OrderParameters
from masterflow._strategies.other_wells import check_other_wells
from masterflow._strategies.scales import Figure, worst_figure
from masterflow._strategies.splitting import Splitting

_BUDGET = 60.0  # seconds of one core, as `costs` counts them; a simulation has two or more
_PILOT = 1.0  # for the first run of a sampler, which shows how many members it needs
_LONGEST = 600.0  # for the only method that can answer
_FEWEST, _TELLING, _MOST = 32, 500, 10**8  # members
_FACTS = {"diverged", "mean_square_unstable", "overflow"}  # from a true law, these are the answer


class _Answer(NamedTuple):
    method: Propagator
    law: Law
    worst: Figure

    @property
    def warnings(self) -> set[str]:
        return {x.code for x in self.law.diagnostics if not x.is_quiet}


def _inner(method: Propagator) -> Propagator:
    return method.method if isinstance(method, OrderParameters) else method


def _members(method: Propagator) -> int:
    return int(getattr(_inner(method), "members", 0))


def _resized(method: Propagator, members: float) -> Propagator:
    if isinstance(method, OrderParameters):
        return OrderParameters(_resized(method.method, members))
    assert isinstance(method, MonteCarlo | Splitting)
    return attrs.evolve(method, members=int(np.clip(members, _FEWEST, _MOST)))


def _name(method: Propagator) -> str:
    if isinstance(method, OrderParameters):
        return f"OrderParameters({_name(method.method)})"
    shown = (f"{k}={x}" for k in ("members", "order") if (x := getattr(method, k, 0)))
    return f"{type(method).__name__}({', '.join(shown)})"


@attrs.define(eq=False)
class _Search:
    """Tries the methods in the order of their prices."""

    problem: Problem
    request: Request
    rtol: float
    queue: list[tuple[float, Propagator]] = attrs.Factory(list)
    answers: list[_Answer] = attrs.Factory(list)
    tried: list[str] = attrs.Factory(list)
    reasons: list[str] = attrs.Factory(list)
    spent: float = 0.0
    has_failed: bool = False

    @property
    def precision(self) -> float:
        """The standard error at which even the worst of the figures is most likely within rtol."""
        figures = 2 * min(self.request.rows, 8) * min(len(self.request.kept), 30) + 1
        return self.rtol / float(-scipy.special.ndtri(0.01 / figures))

    def offer(self, method: Propagator) -> None:
        try:
            method._require_size(self.problem.size)
            reasons = method._refusals(self.problem, self.request)
        except UnsupportedError as refusal:
            reasons = list(refusal.reasons)
        if reasons:
            self._refused(method, reasons)
            return
        if method._samples:
            method = _resized(method, 2 / self.precision**2 / method._yield(self.request))
        self.queue.append((method._cost(self.problem, self.request), method))

    def _refused(self, method: Propagator, reasons: list[str]) -> None:
        name = type(method).__name__
        self.reasons += [x if name in x else f"{name}: {x}" for x in reasons]

    def _next(self) -> tuple[float, Propagator] | None:
        """A method that ignores the noise comes last, since it can give no variance."""
        self.queue.sort(key=lambda x: (x[1]._ignores_noise, x[0]))
        while self.queue:
            (cost, method), left = self.queue.pop(0), max(_BUDGET - self.spent, 0.0)
            earlier = [_members(x.method) for x in self.answers if _is_kin(x.method, method)]
            if method._samples:
                wanted, price = _members(method), cost / _members(method)
                pilot = max(_PILOT / price, min(_TELLING, left / 4 / price))
                smaller = _resized(method, min(wanted, left / price if earlier else pilot))
                cost, method = cost * _members(smaller) / _members(method), smaller
                if _members(method) < 1.3 * max(earlier, default=0):
                    continue
            if cost <= 1.01 * left or (not self.answers and cost <= _LONGEST):
                return cost, method
            self._refused(method, [f"It would take about {cost:.2g} s; ask for it by name."])
        return None

    def _patience(self, cost: float, method: Propagator) -> float:
        """A price may be far too low. Theory is then given up for any next method."""
        others = [x for x, own in self.queue if x <= _LONGEST and not own._ignores_noise]
        if method._samples or not (others or self.answers):
            return math.inf
        return max(2 * cost, min([_BUDGET / 4, *others]), 1.0)

    def _attempt(self, cost: float, method: Propagator) -> _Answer | None:
        with allowance(patience := self._patience(cost, method)) as left:
            try:
                law = method._solve(self.problem, self.request)
                law = law.binned(self.request) if law.histogram and self.request.axes else law
            except (UnsupportedError, ConvergenceError, OutOfWork) as error:
                self.has_failed |= isinstance(error, ConvergenceError)
                self._refused(method, [why := str(error) or "It took too long."])
                self.tried.append(f"{_name(method)}: {why}")
                self.spent += min(patience if left[0] < 0 else cost, _BUDGET / 4)
                return None
        cost = cost if patience == math.inf else max(patience - left[0], cost / 4)
        if self.request.wants_extent:
            return _Answer(method, attrs.evolve(law, diagnostics=()), Figure(0.0, "", 0.0, 0.0))
        if getattr(method, "cross_check", False):
            law = cross_checked(self.problem, self.request, law)
        is_local = isinstance(method, MonteCarlo | PerturbativeOU | FluidLimit)
        if is_local and self.request.verb == "stationary":
            law = law.noting(*check_other_wells(self.problem, self.request, law))
        answer = _Answer(method, law, worst_figure(self.problem, self.request, law, is_strict=True))
        self.spent += (cost := law.work or cost)
        if method._samples:
            self._offer_more_members(answer, cost)
        self.answers.append(answer)
        codes = "".join(f", {x}" for x in sorted(answer.warnings))
        self.tried.append(f"{_name(method)}: relative uncertainty {answer.worst.share:.2g}{codes}")
        return answer

    def _offer_more_members(self, answer: _Answer, cost: float) -> None:
        """If it needs them, and they would help. With a heavy tail they do not."""
        method, members, share = answer.method, _members(answer.method), answer.worst.share
        is_stalled = any(
            4 * _members(x.method) < members and 0.8 * x.worst.share < share
            for x in self.answers
            if _is_kin(x.method, method)
        )
        is_heavy = share > 0.5 and "heavy_tail" in answer.warnings and members >= _TELLING
        if is_stalled or is_heavy or share >= 1e9 or (share > 1.5 and members > 10**4):
            return
        if (growth := (share / 2 / self.precision) ** 2) > 1:
            # A small run gives a noisy guess, so a long one is reached in stages.
            larger = _resized(method, min(1.3 * growth, 40) * members)
            self.queue.append((cost * _members(larger) / members, larger))

    def _is_enough(self, answer: _Answer) -> bool:
        inner = _inner(answer.method)
        if answer.warnings & _FACTS and not hasattr(inner, "cross_check"):
            return answer.worst.share <= self.rtol or inner._samples
        goal = 2.2 * self.precision if inner._samples else self.rtol
        return not answer.warnings and answer.worst.share <= goal

    def best(self) -> _Answer:
        while following := self._next():
            if (answer := self._attempt(*following)) and self._is_enough(answer):
                return answer
        if not self.answers:
            reasons = list(dict.fromkeys(self.reasons))
            if self.has_failed:
                raise ConvergenceError(" ".join(["No method found an answer.", *reasons]))
            raise UnsupportedError(reasons, "So no method can answer.")
        return min(
            self.answers,
            key=lambda x: (x.worst.share + self.rtol * len(x.warnings), not x.method._samples),
        )


def _is_kin(one: Propagator, other: Propagator) -> bool:
    return type(one) is type(other) and type(_inner(one)) is type(_inner(other))


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Auto(Propagator):
    """The cheapest method whose uncertainties are within ``rtol``. It is the default of each verb.

    It tries exact methods, series and simulations in the order of their estimated costs, and sizes
    an ensemble from a first small run. The choice depends on the model and the request, never on
    the clock. The result's attribute ``runs`` has it under ``chosen``, and all attempts under
    ``tried``.

    Parameters
    ----------
    rtol
        The aim for each uncertainty, as a share of its scale: a variance or a passage time itself,
        the standard deviation for the mean of a part, and for that of an observable the larger of
        its size and its standard deviation.
    seed
        For any simulation.

    Raises
    ------
    UnsupportedError, ConvergenceError
        From a verb, if no method can answer. The message has the reason of each.

    Warns
    -----
    AccuracyWarning
        If about half a minute's work does not reach ``rtol``. The result is then the best so far.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, 0.1, initial=0)
    >>> round(19 * model.stationary().w_variance.item(), 9)
    1.0
    """

    rtol: float = 0.01
    seed: int | np.random.Generator | None = 0

    _samples = _narrows = True  # it judges its own answers
    _verbs = frozenset({"evolve", "stationary", "first_passage"})
    features = frozenset(Feature)

    def __attrs_post_init__(self) -> None:
        self._convert(as_real, "rtol", positive=True)
        self._convert(as_seed, "seed")

    def _methods(self, request: Request) -> list[Propagator]:
        samplers = [MonteCarlo(seed=self.seed), Splitting(seed=self.seed)]
        # Bins have no uncertainty of their own, and a Gaussian's are worse than its moments.
        gaussian = [] if request.is_binned else [PerturbativeOU()]
        return [
            *(ExactMoments(), ExactPiecewise(), MasterEquation()),
            *(*gaussian, PerturbativeOU(order=2), KramersMoyal(diffusion="central"), FluidLimit()),
            *samplers,
            *map(OrderParameters, [*gaussian, *samplers, FluidLimit()]),
        ]

    def _solve(self, problem: Problem, request: Request) -> Law:
        search = _Search(problem, request, 0.1 if request.wants_extent else self.rtol)
        for method in self._methods(request):
            search.offer(method)
        if request.wants_extent:  # a range for the bins needs no accuracy
            return attrs.evolve(search.best().law, histogram=None)
        method, law, worst = search.best()
        if worst.share > self.rtol and not _FACTS & {x.code for x in law.diagnostics}:
            means = law.uncertainty and attrs.evolve(
                law.uncertainty, variance=np.zeros(law.variance.shape)
            )
            mean = worst_figure(problem, request, attrs.evolve(law, uncertainty=means))
            short = dict.fromkeys(str(x) for x in (mean, worst) if x.share > self.rtol)
            message = (
                f"{' '.join(short)} That is short of rtol={self.rtol:g}, and the best that Auto "
                f"found, by {_name(method)}. Raise rtol, or run that method with more."
            )
            law = law.noting(Diagnostic("uncertain", message))
        return law.narrowed(request).noting(chosen=_name(method), tried=search.tried)
