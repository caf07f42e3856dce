"""What `Auto` works for, and how its answers rank."""

import math
from typing import NamedTuple

from masterflow._accuracy.scales import Figure
from masterflow._order_parameters import OrderParameters
from masterflow._problem import TOLERATED, Law, Propagator

# With these, the uncertainty does not measure what is wrong, and more members would not mend it.
DOUBTS = {"several_basins", "slow_mixing", "still_drifting", "censored", "poor_score"}


class Goal(NamedTuple):
    """Reach ``aim``, or stop after ``usual`` seconds; but go on to ``enough``, for ``longest``."""

    aim: float
    usual: float
    enough: float
    longest: float


class Stage(NamedTuple):
    """A simulation is to work towards a share, for some seconds; and the time until each stop."""

    share: float
    seconds: float
    usual: float
    longest: float


class Answer(NamedTuple):
    """A method's judged law."""

    name: str
    law: Law
    target: Figure  # the worst
    share: float  # that of the target, or of the probabilities from a sample
    lost: int  # targets that may be off by any amount; `target` is the worst of the others
    is_refuted: bool = False

    @property
    def warnings(self) -> list[str]:
        """Their codes."""
        return sorted({x.code for x in self.law.diagnostics if not x.is_quiet})

    @property
    def is_doubtful(self) -> bool:
        """Whether its share leaves out some of what may be wrong."""
        return self.is_refuted or self.lost > 0 or self.law.has(DOUBTS)

    @property
    def penalty(self) -> float:
        """What its warnings add to its share, when answers are ranked."""
        return 1.0 if self.is_doubtful else TOLERATED / 2 * bool(self.warnings)

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return self.is_refuted, min(self.share, 1e6) + self.penalty + self.lost / (self.lost + 1)

    def __str__(self) -> str:
        share = math.inf if self.lost else self.target.share
        remarks = [f"relative uncertainty {share:.2g}", *self.warnings]
        return f"{self.name}: {', '.join(remarks + ['dropped'] * self.is_refuted)}"


def named(method: Propagator) -> str:
    """With the settings that `Auto` chooses."""
    if isinstance(method, OrderParameters):
        return f"OrderParameters({named(method.method)})"
    shown = (f"{k}={x}" for k in ("members", "order") if (x := getattr(method, k, 0)))
    return f"{type(method).__name__}({', '.join(shown)})"


def too_slow(cost: float | None = None) -> str:
    """Why a method was not run; or, with no cost, not to its end."""
    cause = "It ran out of time" if cost is None else f"It would take about {cost:.2g} s"
    return f"{cause}; give Auto more `seconds`, or ask for it by name."
