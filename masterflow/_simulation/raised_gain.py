"""A model at a higher gain, where what is rare at its own gain happens sooner."""

import attrs
import numpy as np

from masterflow._model.schedules import Constant
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem


def slow_parts(problem: Problem) -> Array:
    """For each part: whether it is neither fast nor an average."""
    return np.append(np.logical_not(problem.fast), np.zeros(len(problem.averages), bool))


def raised_gains(problem: Problem, factor: float) -> Floats:
    """Those of the first step, with the slow parts' multiplied."""
    return np.asarray(problem.gains(np.zeros(1, int))[0] * np.where(slow_parts(problem), factor, 1))


def with_raised_gain(problem: Problem, factor: float) -> Problem:
    """Its first gains are held, and those of the slow parts multiplied."""
    return attrs.evolve(problem, schedules=tuple(map(Constant, raised_gains(problem, factor))))
