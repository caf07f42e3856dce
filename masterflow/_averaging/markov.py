"""Data from a Markov chain: the rule, given a transition."""

import attrs
import numpy as np
import scipy

from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._numerics.arrays import Floats, Integers
from masterflow._sources import Chain, Cycle, Finite
from masterflow._sources.random_map import RandomMap


def as_chain(source: Chain | Cycle) -> Chain:
    """A trajectory is a chain that goes round its rows."""
    if isinstance(source, Chain):
        return source
    rows = np.arange(source.size)
    shift = scipy.sparse.csr_array((np.ones(source.size), (rows, np.roll(rows, -1))))
    initial = source.probabilities if source.start is None else 1.0 * (rows == source.start)
    return Chain(source.size, transition=shift, initial=initial)


def shuffled(function: RandomMap) -> RandomMap:
    """For a rough average: all transitions count alike if a chain has no single long-run law."""
    is_split = {x for x in function.sources if isinstance(x, Chain) and len(x.classes) > 1}
    sources = (Finite(x.size) if x in is_split else x for x in function.sources)
    return attrs.evolve(function, sources=tuple(sources))


@attrs.frozen(eq=False, slots=False)
class Driver:
    """A rule with its chain made explicit. Independent data are a chain with one state."""

    function: RandomMap  # state, transition, the other sources -> Q
    chain: Chain

    @classmethod
    def of(cls, function: RandomMap) -> "Driver":
        """For a map that uses at most one chain."""
        chains = {
            k: as_chain(x) for k, x in function.finite.items() if isinstance(x, Chain | Cycle)
        }
        inputs = new_inputs(function.program.inputs)
        transition = Node("input")
        given = [transition if k in chains else node for k, node in enumerate(inputs)]
        inputs.insert(function.given, transition)
        program = Program.of(inputs, function.program.inline(given))
        lone = Chain(1, transition=scipy.sparse.csr_array([[1.0]]), initial=None)
        return cls(RandomMap(program, function.sources, fixed=1), next(iter(chains.values()), lone))

    @property
    def states(self) -> int:
        """The number of states of the chain."""
        return int(self.chain.transition.shape[0])

    @property
    def targets(self) -> Integers:
        """The state to which each transition leads."""
        return np.asarray(self.chain.transition.indices, np.int64)

    @property
    def initial(self) -> Floats:
        """The law of the chain's state at step 0."""
        return self.chain.stationary if self.chain.initial is None else self.chain.initial

    def paired(self, points: Floats, most: int | None = None) -> Floats:
        """Each point with each transition in turn, or with ``most`` of them."""
        count = min(self.chain.size, most or self.chain.size)
        transitions = np.linspace(0, self.chain.size - 1, count).round()
        repeated = np.repeat(points, count, axis=0)
        return np.column_stack([repeated, np.tile(transitions, len(points))])
