"""The base of all propagators."""

import math
from collections.abc import Set
from typing import ClassVar

from masterflow._errors import UnsupportedError
from masterflow._model.values import Declared
from masterflow._problem.features import Feature, features
from masterflow._problem.law import Law
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request, Verb


class Propagator(Declared):
    """A method of finding the law of an `Ensemble`. It carries settings, never a model.

    A subclass writes one or both of these methods, which take a `masterflow.extend.Recursion`:

    - ``evolve(self, recursion, steps)`` yields one `masterflow.extend.Points` for each of the
      increasing ``steps``;
    - ``stationary(self, recursion)`` returns one.

    It may raise `UnsupportedError` or `ConvergenceError`, and should give an `AccuracyWarning`
    where it has doubts.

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
    _samples: ClassVar[bool] = False  # then its uncertainty is noise, which is no cause to warn
    _narrows: ClassVar[bool] = False  # its laws hold only the components that are kept
    _reduces: ClassVar[bool] = False  # it may leave parts out, as `_reported` says
    _ignores_noise: ClassVar[bool] = False  # by design, so that only its path is judged

    def _require_size(self, components: int) -> None:
        """Refuse a large model before it is traced."""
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
        """As `_reasons_to_refuse`, for a request whose observables may read the data."""
        reasons = self._reasons_to_refuse(problem, request.without_data)
        if request.fields and not self._observes_data:
            reasons.append(f"{self!r} cannot treat an observable that reads the data.")
        return reasons

    @property
    def _observes_data(self) -> bool:
        return self._samples

    def _reasons_to_refuse(self, problem: Problem, request: Request) -> list[str]:
        """Every reason why it cannot answer, as far as that is known before any work."""
        name, unsupported = type(self).__name__, features(problem, set(Feature) - self.features)
        reasons = [f"{name} cannot treat {x.value}." for x in Feature if x in unsupported]
        is_written = request.verb != "first_passage" and hasattr(self, request.verb)
        if request.verb not in self._verbs and not is_written:
            reasons.append(f"{name} has no {request.verb}.")
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        """Roughly the seconds that `_solve` takes on one core."""
        return math.inf

    def _yield(self, request: Request) -> float:
        """Of a sampler: roughly the independent samples that each of its members is worth."""
        return 1.0

    def _solve(self, problem: Problem, request: Request) -> Law:
        """The answer to a request that it has no reason to refuse."""
        raise NotImplementedError
