"""An ensemble that can grow. Member m has the same fate however many others are run."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._backend.moments import Moments
from masterflow._cost import counted
from masterflow._problem import TOLERATED, Law, Problem, Request, Uncertainty
from masterflow._simulation.simulator import Simulator
from masterflow._simulation.unseen import Seen, Unseen
from masterflow._simulation.workers import Workers

MAX_MEMBERS = 10**9
_MARGIN = 10  # a value that is expected 30 times is as good as never missed


def coverage_factor(members: int) -> float:
    """The standard errors that hold the truth 19 times in 20: two, or Student's if that is more."""
    return max(float(scipy.special.stdtrit(max(members - 1, 1), 0.975)), 2.0)


@np.errstate(all="ignore")
def sampling_error(moments: Moments) -> Uncertainty:
    """Of independent values.

    The mean of a skewed sample is skewed, which its standard error does not show. Johnson's (1978)
    term of order 1 / n is added for that. A variance is always skewed. For a few normal values,
    its term gives Student's interval of its logarithm.
    """
    count, factor = max(moments.count, 2), coverage_factor(moments.count)
    skew = np.expm1(factor * min(np.sqrt(2 / (count - 1)), 8 / count))
    assert moments.higher is not None
    cubes, fourths = np.nan_to_num(abs(moments.higher) / moments.squares) / count
    cubes *= count * cubes > 3 * np.sqrt(6 / count * moments.variance)  # a normal sample's is less
    johnson = (2 * factor**2 + 1) / 6
    variance = factor * moments.variance_stderr + johnson * fourths
    variance = np.hypot(variance, skew * moments.variance)
    return Uncertainty(factor * moments.stderr + johnson * cubes, variance)


class Sample(abc.ABC):
    """What is kept of the members so far, for one request. The first few keep their ``paths``."""

    def __init__(self, simulator: Simulator, request: Request, paths: int) -> None:
        self.simulator = simulator
        self.problem: Problem = simulator.problem
        self.request = request
        self.paths = paths
        self.members = 0
        self.unseen = Unseen(self.problem, request)
        self._correction = 1.0  # the counted cost of the last members over their stated cost

    @property
    @abc.abstractmethod
    def steps(self) -> float:
        """Those that a member takes."""

    @property
    def independent(self) -> float:
        """The number of independent values that the members are worth."""
        return self.members

    @property
    def is_random(self) -> bool:
        """Whether members can differ at all."""
        graphs = self.problem.increment_graph, self.problem.start_graph
        return bool(any(x.needed for x in graphs) or self.request.fields)

    @abc.abstractmethod
    def _seen(self, law: Law) -> Seen:
        """What the members show of the tails of their law."""

    def may_miss_data(self) -> bool:
        """Whether its law may be too narrow, for lack of any rare datum or start."""
        law = self.shown()
        missed = self.unseen.missed(law, self._seen(law), self.independent / _MARGIN)
        return bool((missed[1] > TOLERATED * law.variance).any())

    @abc.abstractmethod
    def _looking(self, members: int) -> float:
        """Roughly the seconds that go into observing one block of so many members."""

    @abc.abstractmethod
    def _run(self, blocks: Sequence[slice], workers: Workers) -> None:
        """Add these members, and count each block in `members` as soon as it is in."""

    @abc.abstractmethod
    def shown(self) -> Law:
        """The law of the members so far, with the errors that they show."""

    def law(self) -> Law:
        """The same, with an allowance for what they do not show."""
        law = self.shown()
        return self.unseen.covered(law, self._seen(law))

    def cost(self, count: int) -> float:
        """The seconds that so many more members would take."""
        size = self.simulator.block_size(count)
        stepping = self.simulator.start_cost + self.steps * self.simulator.cost
        return self._correction * count * (stepping + self._looking(size) / size)

    def affordable(self, seconds: float) -> int:
        """How many more members can be run in this time."""
        counts = np.unique(np.geomspace(1, MAX_MEMBERS - self.members + 1, 400).astype(int))
        costs: Any = [self.cost(x) for x in counts.tolist()]
        return int(counts[np.less_equal(costs, seconds)].max(initial=0))

    def grow(self, members: int, workers: Workers) -> None:
        """Run more members, up to so many in all."""
        count = members - self.members
        blocks = self.simulator.blocks(count, first=self.members)
        with np.errstate(all="ignore"), counted() as meter:
            self._run(blocks, workers)
        self._correction *= meter.spent / self.cost(count)
