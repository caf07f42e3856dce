"""Tools that work on any model, or on any propagator's result."""

from masterflow.analysis._asymptotics import asymptotics
from masterflow.analysis._diagnostics import diagnostics
from masterflow.analysis._distance import distance
from masterflow.analysis._fixed_points import fixed_points
from masterflow.analysis._jumps import jump_moments, jump_probabilities
from masterflow.analysis._lyapunov import lyapunov_check
from masterflow.analysis._rates import convergence_rate
from masterflow.analysis._spectrum import power_spectrum
from masterflow.analysis._stability import stability_limit
from masterflow.analysis._tail_index import tail_index

__all__ = [
    "asymptotics",
    "convergence_rate",
    "diagnostics",
    "distance",
    "fixed_points",
    "jump_moments",
    "jump_probabilities",
    "lyapunov_check",
    "power_spectrum",
    "stability_limit",
    "tail_index",
]
