"""The base of all propagators."""

import abc
import warnings
from typing import ClassVar

import numpy as np

from masterflow._model.values import Declared
from masterflow._numerics.arrays import Floats
from masterflow._problem.features import Feature, features
from masterflow._problem.law import Law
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

    def _span(self, problem: Problem, request: Request) -> tuple[Floats, Floats]:
        """For each component, a range that holds nearly all the mass at all recorded steps."""
        with warnings.catch_warnings(action="ignore"):  # the real run repeats them
            law = self._solve(problem, request)
        reach = 4.5 * np.sqrt(law.variance)
        return np.fmin.reduce(law.mean - reach), np.fmax.reduce(law.mean + reach)
