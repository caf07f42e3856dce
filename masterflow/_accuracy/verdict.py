"""A judged answer, and how `Auto` ranks it."""

import math
from typing import NamedTuple

from masterflow._accuracy.methods import EXACT, is_sampling, named
from masterflow._accuracy.scales import Figure
from masterflow._problem import TOLERATED, Law, Propagator

UNBOUNDED = {"diverged", "mean_square_unstable", "overflow"}  # codes that say: there are no moments
# With these, the uncertainty does not measure what is wrong, and more members would not mend it.
_DOUBTS = {"several_basins", "slow_mixing", "still_drifting", "censored", "poor_score"}
_USELESS = 1e6  # a share; worse ones count as this, so that the penalties still tell them apart


class Verdict(NamedTuple):
    """A method's law of the kept components, with all that the checks have found."""

    method: Propagator
    law: Law
    target: Figure  # the worst of those that are not lost
    share: float  # that of `target`; or that of all that a sample's growth can improve
    lost: int  # the number of targets that may be off by any amount
    is_refuted: bool = False  # by the pilot

    @property
    def warnings(self) -> list[str]:
        """Their codes."""
        return sorted({x.code for x in self.law.diagnostics if not x.is_quiet})

    @property
    def is_doubtful(self) -> bool:
        """Whether its share leaves out some of what may be wrong."""
        return self.is_refuted or self.lost > 0 or self.law.has(_DOUBTS)

    @property
    def is_conclusive(self) -> bool:
        """A theory that warns leaves room for a better one, unless it has proved an instability."""
        if is_sampling(self.method):
            return not self.is_doubtful
        is_proof = isinstance(self.method, EXACT) and self.law.has(UNBOUNDED)
        return (is_proof or not self.warnings) and not (self.is_refuted or self.lost)

    @property
    def penalty(self) -> float:
        """What a doubt, or any other warning, adds to its share when answers are ranked."""
        if self.is_doubtful:
            return 1.0
        return TOLERATED / 2 if self.warnings else 0.0

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        score = min(self.share, _USELESS) + self.penalty + self.lost / (self.lost + 1)
        return self.is_refuted, score

    def __str__(self) -> str:
        share = math.inf if self.lost else self.target.share
        remarks = [f"{named(self.method)}: relative uncertainty {share:.2g}", *self.warnings]
        return ", ".join(remarks) + (", dropped" if self.is_refuted else "")
