"""What `Auto` works for. Shares are of a target's scale, and times are counted seconds."""

from typing import NamedTuple


class Goal(NamedTuple):
    """Reach ``aim``, or stop after ``usual`` seconds; but go on to ``enough``, for ``longest``."""

    aim: float
    usual: float
    enough: float
    longest: float


class Stage(NamedTuple):
    """A simulation is to work towards ``share`` for ``seconds``."""

    share: float
    seconds: float
    usual: float  # what is left of the goal's two times
    longest: float


def too_slow(cost: float | None = None) -> str:
    """Why a method was not run; or, with no cost, not to its end."""
    cause = "It ran out of time" if cost is None else f"It would take about {cost:.2g} s"
    return f"{cause}; give Auto more `seconds`, or ask for it by name."
