"""The base of all propagators."""

import math
from collections.abc import Set
from typing import ClassVar

import attrs

from masterflow._errors import UnsupportedError
from masterflow._model.values import Declared
from masterflow._problem.features import Feature, features
from masterflow._problem.law import Law
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request, Verb, require_room


class Propagator(Declared):
    """A method of finding the law of an `Ensemble`. It carries settings, never a model.

    A subclass writes one or both of these methods, which take a `masterflow.extend.Recursion`:

    - ``evolve(self, recursion, steps)`` yields one `masterflow.extend.Points` for each of the
      increasing ``steps``;
    - ``stationary(self, recursion)`` returns one.

    It may raise `UnsupportedError` or `ConvergenceError`, and should give an `AccuracyWarning`
    where it has doubts.

    With an attribute ``cross_check = True`` its answers are checked by a small simulation, which
    gives them uncertainties.

    Attributes
    ----------
    features
        The members of `masterflow.extend.Feature` that it can treat; by default none. A model
        with any other is refused for it.

    Examples
    --------
    >>> isinstance(mf.FluidLimit(), mf.Propagator)
    True
    """

    features: ClassVar[Set[Feature]] = frozenset()
    _verbs: ClassVar[frozenset[Verb]] = frozenset()  # of a built-in one, which writes `_solve`
    _most_components: ClassVar[float] = math.inf
    _gives: ClassVar[Set[str]] = frozenset({"quantiles"})  # of those and "lags"

    def _require_size(self, components: int) -> None:
        """Refuse a large model at once. Its other refusals may take long to find."""
        if components > self._most_components:
            raise UnsupportedError(
                f"{components:,} components are past the limit of {self._most_components} for "
                f"{type(self).__name__}.",
                "MonteCarlo takes any size.",
            )

    def _reported(self, problem: Problem) -> list[str]:
        """The parts that are kept by default."""
        return list(problem.state)

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        """Every reason why it cannot answer, as far as that is known before any work."""
        require_room(attrs.evolve(request, columns=None).numbers)  # theory finds all components
        name = type(self).__name__
        unsupported = features(problem, set(Feature) - self.features)
        reasons = [f"{name} cannot treat {x.value}." for x in Feature if x in unsupported]
        is_written = request.verb != "first_passage" and hasattr(self, request.verb)
        if request.verb not in self._verbs and not is_written:
            reasons.append(f"{name} has no {request.verb}.")
        if request.fields:
            reasons.append(f"{self!r} cannot treat an observable that reads the data.")
        return reasons + self._not_given(request)

    def _not_given(self, request: Request) -> list[str]:
        """The reasons against the `quantiles` and `lags` of a request."""
        asked = {"quantiles": bool(request.quantiles), "lags": request.lags is not None}
        lacking = [x for x, is_asked in asked.items() if is_asked and x not in self._gives]
        return [f"{type(self).__name__} takes no `{x}`." for x in lacking]

    def _cost(self, problem: Problem, request: Request) -> float:
        """Roughly the seconds that `_solve` takes, or inf. It is quick, even where it refuses."""
        return math.inf

    def _solve(self, problem: Problem, request: Request) -> Law:
        """The answer to a request that it has no reason to refuse."""
        raise NotImplementedError
