"""Averages ``E f(s, x)`` of a random map over its sources x. See docs/averages.md.

`average` picks one of two routes, each of which knows its error. An `Expectation` has nodes that
serve every state s, which `adaptive` chooses. Where s moves a jump or a corner of f, the nodes must
move with it: those are `Outcomes`, from `iterated` integrals and `orthants`.
"""

from masterflow._averaging.derivatives import differences
from masterflow._averaging.even_nodes import EvenNodes, start_atoms
from masterflow._averaging.expectation import Expectation, state_degree
from masterflow._averaging.integrand import require_moments
from masterflow._averaging.jump_law import JumpLaw, continuous_causes, has_lattice, why_not_finite
from masterflow._averaging.jump_moments import (
    JumpMoments,
    coefficient_count,
    mean_of_copies,
    raw_moments,
    require_one_law,
)
from masterflow._averaging.markov import Driver, as_chain, shuffled
from masterflow._averaging.nodes import exact_nodes, sobol_nodes
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.rough import agree, few_nodes, rough_moments, weighted_samples
from masterflow._averaging.routes import average, average_cost
from masterflow._averaging.samples import Samples
