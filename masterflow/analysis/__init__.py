"""Tools that work on any propagator's result."""

from masterflow.analysis._distance import distance

__all__ = ["distance"]
