"""Averages of a random map over its sources. This front picks the route; each knows its error."""

from masterflow._averaging.adaptive import agree, require_moments, sobol_nodes
from masterflow._averaging.even_nodes import EvenNodes, start_atoms
from masterflow._averaging.expectation import Expectation, differences, state_degree
from masterflow._averaging.iterated import Samples
from masterflow._averaging.jump_law import JumpLaw, continuous_causes, has_lattice, why_not_finite
from masterflow._averaging.jump_moments import (
    JumpMoments,
    coefficient_count,
    mean_of_copies,
    raw_moments,
    require_one_law,
)
from masterflow._averaging.markov import Driver, as_chain, shuffled
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.routes import (
    average,
    average_cost,
    exact_nodes,
    few_nodes,
    rough_moments,
    weighted_samples,
)
