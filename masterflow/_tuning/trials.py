"""The objective at points of the space, with a record of all that were tried."""

import functools
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, NamedTuple

import attrs
import numpy as np

from masterflow._accuracy.methods import named, solve
from masterflow._accuracy.verdict import UNBOUNDED
from masterflow._ensemble import Ensemble
from masterflow._errors import AccuracyWarning, ConvergenceError, ModelError
from masterflow._model.inputs import as_count
from masterflow._model.values import brief, invalid, keywords
from masterflow._numerics.arrays import Floats
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._results.arguments import require_support
from masterflow._simulation.windows import Diverged
from masterflow._tasks import in_turn
from masterflow._tuning.space import Point, Space


class Question:
    """The mean of one observable, as a function of the parameters. It checks their names."""

    def __init__(self, build: Any, objective: Any, steps: Any, names: list[str]) -> None:
        self._build = build
        self._objective = objective
        self._steps = steps
        self.is_stationary = steps is None
        self._for_build = _taken(build, "build", names)
        self._for_steps = _taken(steps, "steps", names) if callable(steps) else []
        if unknown := [x for x in names if x not in self._for_build + self._for_steps]:
            raise ModelError(
                f"build takes no argument {unknown[0]!r}. Its arguments are "
                f"{list(inspect.signature(build).parameters)}; name the parameters after those."
            )

    def posed(
        self, method: Propagator, values: dict[str, Any]
    ) -> tuple[Ensemble, Problem, Request]:
        """Built and traced afresh. It raises if the method refuses."""
        model = self._build(**{name: values[name] for name in self._for_build})
        if not isinstance(model, Ensemble):
            raise ModelError(f"build must return an Ensemble; got {brief(model)}.")
        steps = self._steps
        if callable(steps):
            steps = steps(**{name: values[name] for name in self._for_steps})
        observe = {"objective": self._objective}
        if self.is_stationary:
            problem, request = model._posed(method, "stationary", observe, ())
        else:
            last = [as_count(steps, "steps")]
            problem, request = model._posed(method, "evolve", observe, (), steps=last)
        if "objective" not in request.quantities.shapes:
            raise ModelError(
                "The objective must be real; got a complex one. Take abs(z)**2 or z.real."
            )
        if shape := request.quantities.shapes["objective"]:
            raise ModelError(
                f"The objective must give one number; got an array of shape {shape}. Take its "
                "sum, its mean or one entry."
            )
        require_support(method, problem, request)
        return model, problem, request


def _taken(function: Any, label: str, names: list[str]) -> list[str]:
    """Those of the names that a function takes. It must need no others."""
    if not callable(function):
        raise invalid(label, "be a function of the parameters, such as lambda rate: ...", function)
    signature = inspect.signature(function)
    takes_all = any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())
    taken = [name for name in names if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise ModelError(
            f"{label}{signature} cannot be called with the parameters {names}, by name: {error}."
        ) from None
    return taken


class Trial(NamedTuple):
    """What a method found at one point, unchecked."""

    value: float  # inf if it diverges
    error: float = math.nan
    work: float = 0.0  # counted seconds
    failure: str = ""  # why the method has no answer, unless it saw the divergence
    is_marginal: bool = False  # only some members of a sample diverged

    @property
    def is_sound(self) -> bool:
        """Whether the objective is finite, and cannot be off by any amount."""
        return math.isfinite(self.value) and not math.isinf(self.error)

    @classmethod
    def of(cls, law: Law) -> "Trial":
        """From a law with the objective as its last component."""
        value = law.mean[-1, -1]
        if not np.isfinite(value) or law.diverged.any() or law.has(UNBOUNDED):
            is_marginal = law.mean_stderr is not None and 0 < law.diverged[-1] < 1 / 2
            return cls(math.inf, work=law.work, is_marginal=is_marginal)
        return cls(float(value), float(law.errors.mean[-1, -1]), law.work)


@one_blas_thread()
def _trial(question: Question, method: Propagator, values: dict[str, Any]) -> Trial:
    try:
        _, problem, request = question.posed(method, values)
        return Trial.of(solve(method, problem, attrs.evolve(request, is_trial=True)))
    except Diverged:  # in a burn-in, which ends with the first member that does
        return Trial(math.inf, is_marginal=True)
    except ConvergenceError as error:
        return Trial(math.inf, failure=str(error))
    except Exception as error:
        error.add_note(f"This was in tune, at {keywords(values)}.")
        raise


def _hushed(method: Propagator) -> AbstractContextManager[Any]:
    """A user's own propagator warns as it goes. Filters are global, so one thread sets any."""
    if method._verbs or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    return warnings.catch_warnings(action="ignore", category=AccuracyWarning)


@attrs.define(eq=False)
class Trials:
    """Each point is computed once by each method. They are `done` under its name."""

    question: Question
    space: Space
    executor: Executor | None
    tick: Callable[[], object]
    done: dict[str, dict[Point, Trial]] = attrs.Factory(dict)

    @property
    def rows(self) -> list[tuple[str, Point, Trial]]:
        """All that are done, each with the name of its method."""
        return [(name, *x) for name, own in self.done.items() for x in own.items()]

    def describe(self, point: Point) -> str:
        """For a message."""
        return keywords(self.space.values(point))

    def values(self, method: Propagator, points: Iterable[Point]) -> Floats:
        """The objective at each. Several new points go to the executor together."""
        points = list(points)
        known = self.done.setdefault(named(method), {})
        new = [x for x in dict.fromkeys(points) if x not in known]
        work = functools.partial(_trial, self.question, method)
        values = [*map(self.space.values, new)]
        calls = in_turn(self.executor if len(new) > 1 else None, work, values)
        found = {}
        try:
            with closing(calls), _hushed(method):
                for k, call in calls:
                    found[k] = call()
                    self.tick()
        finally:  # in their own order, whichever ended first
            known |= {new[k]: found[k] for k in sorted(found)}
        return np.array([known[x].value for x in points])
