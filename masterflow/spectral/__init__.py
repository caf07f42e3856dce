"""Leading eigenvectors by Oja's algorithm, with a gain and a run length that need no tuning."""

from masterflow.spectral._components import principal_components
from masterflow.spectral._markov import markov_spectrum
from masterflow.spectral._partition import graph_partition
from masterflow.spectral._risk import risk_sensitive_cost

__all__ = ["graph_partition", "markov_spectrum", "principal_components", "risk_sensitive_cost"]
