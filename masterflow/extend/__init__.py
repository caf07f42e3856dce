"""What you need to write your own `Propagator`, `DataMeasure` or `Schedule`."""

from masterflow._model.measures import DataMeasure
from masterflow._model.schedules import Schedule
from masterflow._problem import Feature, Propagator
from masterflow.extend._points import Points
from masterflow.extend._recursion import Recursion

__all__ = ["DataMeasure", "Feature", "Points", "Propagator", "Recursion", "Schedule"]
