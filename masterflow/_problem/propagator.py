"""The base of all propagators."""

import abc
from typing import ClassVar

import attrs
import numpy as np

from masterflow._errors import silenced
from masterflow._model.values import Declared
from masterflow._problem.features import Feature, features
from masterflow._problem.law import Extent, Law
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request, Verb


class Propagator(Declared, abc.ABC):
    """A method of finding the law of an `Ensemble`. It carries settings, never a model.

    Examples
    --------
    >>> isinstance(mf.FluidLimit(), mf.Propagator)
    True
    """

    _verbs: ClassVar[frozenset[Verb]]
    _features: ClassVar[frozenset[Feature]]  # it refuses all others

    def _objections(self, problem: Problem, request: Request) -> list[str]:
        """Every reason why it cannot answer, as far as that is known before any work."""
        name, unsupported = type(self).__name__, features(problem) - self._features
        reasons = [f"{name} cannot treat {x.value}." for x in Feature if x in unsupported]
        if request.verb not in self._verbs:
            reasons.append(f"{name} has no {request.verb}.")
        return reasons

    @abc.abstractmethod
    def _solve(self, problem: Problem, request: Request) -> Law:
        """The answer to a request against which it has no objection."""

    def _extent(self, problem: Problem, request: Request) -> Extent:
        """Where automatic bins should lie."""
        with silenced():  # the real run repeats them
            law = self._solve(problem, attrs.evolve(request, wants_extent=True))
        reach = 4.5 * np.sqrt(law.variance)
        return law.extent or Extent(
            np.fmin.reduce(law.mean - reach), np.fmax.reduce(law.mean + reach)
        )
