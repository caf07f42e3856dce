"""Sources: the inputs from which all randomness is built.

Distributions and measures express their values as graph nodes of sources. A simulation then
samples the sources, and theory sums or integrates over them. Those that remember the past share
the interface `Dependent`.
"""

from masterflow._sources.dependent import Dependent, is_dependent, is_stationary
from masterflow._sources.graph import RandomGraph
from masterflow._sources.independent import Continuous, Finite, Flat, Gaussian, Minibatch, Source
from masterflow._sources.markov import Chain, Controlled
from masterflow._sources.orders import Cycle, Record, Shuffle
from masterflow._sources.signals import DelayLine, Filter, Signal, StepCount
