"""A model at a higher gain, where what is rare at its own gain happens sooner."""

import attrs
import numpy as np

from masterflow._model.schedules import Constant, as_schedule
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem

RAISED = 1.2  # times the gain; on a cubic rule, blow-ups then come some hundred times as often


def slow_parts(problem: Problem) -> Array:
    """For each part: whether it is neither fast nor an average."""
    return np.append(np.logical_not(problem.fast), np.zeros(len(problem.averages), bool))


def raised_gains(problem: Problem, factor: float) -> Floats:
    """Those of the first step, with the slow parts' multiplied."""
    return np.asarray(problem.gains(np.zeros(1, int))[0] * np.where(slow_parts(problem), factor, 1))


def with_raised_gain(problem: Problem, factor: float) -> Problem:
    """Its first gains are held, and those of the slow parts multiplied."""
    return attrs.evolve(problem, schedules=tuple(map(Constant, raised_gains(problem, factor))))


def with_raised_schedule(problem: Problem, factor: float, steps: int) -> Problem:
    """The slow parts' gains are multiplied at each of so many steps."""
    if problem.is_steady or not steps:
        return with_raised_gain(problem, factor)
    schedules = [
        as_schedule(factor * x._gains(np.arange(steps)), "schedule") if is_slow else x
        for x, is_slow in zip(problem.schedules, slow_parts(problem), strict=True)
    ]
    return attrs.evolve(problem, schedules=tuple(schedules))
