"""A model as a user's propagator sees it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from masterflow._averaging import raw_moments
from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.numpy_reader import evaluate
from masterflow._model.inputs import as_count
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Floats
from masterflow._problem import BEYOND_A_CHAIN, Diagnostic, Problem, features
from masterflow._sources import is_dependent
from masterflow._sources.random_map import RandomMap

_ABOVE_0 = 2.0**-53  # the spacing of uniform floats; the quantile at 0 may be infinite


class Recursion:
    """``s(n + 1) = project(s(n) + gains(n) * Q(s(n), x(n)))``, with all parts in one flat state.

    The library makes it, and passes it to a `Propagator`. States are arrays of shape
    (point, component), with the components in the order of a result's ``component``.

    Examples
    --------
    >>> class Mean(mf.Propagator):
    ...     def evolve(self, recursion, steps):
    ...         s = recursion.sample_start(1, np.random.default_rng(0))
    ...         for n in range(steps[-1] + 1):
    ...             if n in steps:
    ...                 yield mf.extend.Points(s)
    ...             s = s + recursion.gains(n) * recursion.moments(s, 1)[0]
    >>> data = mf.Independent(x=mf.Normal(mean=1))
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.5), initial=0)
    >>> model.evolve(Mean(), steps=2).w_mean.values
    array([0.  , 0.5 , 0.75])
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._diagnostics: dict[str, Diagnostic] = {}  # the first of each code

    @property
    def size(self) -> int:
        """The number of components."""
        return self._problem.size

    def gains(self, step: int) -> Floats:
        """The gain of each component, from ``step`` to ``step + 1``."""
        return self._problem.gains_at(as_count(step, "step"))

    def project(self, states: ArrayLike) -> Floats:
        """The states, clipped to the model's `Box`, or wrapped by `Periodic`."""
        return self._problem.project(as_flat_states(states, self.size))

    def sample_start(self, count: int, rng: np.random.Generator) -> Floats:
        """Independent states at step 0."""
        return _sample(self._problem.start, np.empty((as_count(count, "count"), 0)), rng)

    def sample_jumps(self, states: ArrayLike, rng: np.random.Generator) -> Floats:
        """Q at each state, for a fresh datum each. It refuses data that depend on earlier data."""
        if any(map(is_dependent, self._problem.increment_graph.needed.values())):
            raise UnsupportedError(
                "sample_jumps draws each datum afresh, but these data depend on earlier data."
            )
        return _sample(self._problem.increment, as_flat_states(states, self.size), rng)

    def moments(self, states: ArrayLike, order: int) -> list[Floats]:
        """The raw moments ``[E Q, E Q Q', ...]`` up to ``order``, each as (point, component, ...).

        A chain or a trajectory is averaged over its stationary law. A doubtful average is reported.
        """
        order = as_count(order, "order", least=1)
        present = features(self._problem)
        if reasons := [f"moments cannot treat {x.value}." for x in BEYOND_A_CHAIN if x in present]:
            raise UnsupportedError(reasons)
        moments, _, found = raw_moments(self._problem, as_flat_states(states, self.size), order)
        self._diagnostics = {x.code: x for x in found} | self._diagnostics
        return moments


def as_flat_states(given: Any, size: int) -> Floats:
    """An array of shape (point, component)."""
    try:
        states = np.asarray(given).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise invalid("States", "be an array of real numbers", given) from None
    if states.ndim != 2 or states.shape[1] != size or not len(states):
        raise ModelError(f"States must have the shape (points, {size}); got {states.shape}.")
    return states


def _sample(function: RandomMap, given: Floats, rng: np.random.Generator) -> Floats:
    """A function at each row of ``given``, with its sources drawn by their quantiles."""
    if not isinstance(rng, np.random.Generator):
        raise invalid("rng", "come from np.random.default_rng(seed)", rng)
    count = len(given)
    draws = [
        source.quantile(rng.uniform(_ABOVE_0, 1, count)) if k in function.used else np.zeros(count)
        for k, source in enumerate(function.sources, function.given)
    ]
    return evaluate(function.program, [*given.T, *draws], (count,)).T
