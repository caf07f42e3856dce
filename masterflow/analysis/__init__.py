"""Tools that work on any model, or on any propagator's result."""

from masterflow.analysis._distance import distance
from masterflow.analysis._jumps import jump_moments, jump_probabilities

__all__ = ["distance", "jump_moments", "jump_probabilities"]
