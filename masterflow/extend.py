"""What you need to write your own `Propagator`, `DataMeasure` or `Schedule`."""

from masterflow._model.measures import DataMeasure
from masterflow._model.schedules import Schedule
from masterflow._problem.features import Feature
from masterflow._problem.propagator import Propagator
from masterflow._problem.recursion import Recursion
from masterflow._problem.weighted_points import Points

__all__ = ["DataMeasure", "Feature", "Points", "Propagator", "Recursion", "Schedule"]
