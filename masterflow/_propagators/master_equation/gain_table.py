"""The gains at which a step is worked out. Under a schedule, the others are interpolated."""

import math

import numpy as np

from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem

# The table holds the powers of this ratio, and a quintic goes through the six nearest; by trial.
_RATIO = 1.4
KNOTS = 6
_FEW = 12  # gains more than the table would need, up to which each is worked out itself
_LEAST = 1e-9  # share of the largest gain; a smaller one counts as 0 in the size of the table


class GainTable:
    """For the gains of so many steps."""

    def __init__(self, problem: Problem, steps: int) -> None:
        count = max(steps, 1) if None in problem.rates else 1
        self.gains = problem.gains(np.arange(count))[:, problem.layout.owners]  # (step, component)
        least = self.gains.max() * _LEAST + 1e-300
        spans = np.ptp(np.log(np.maximum(np.unique(self.gains, axis=1), least)), axis=0)
        size = KNOTS ** np.count_nonzero(spans) * (1 + spans.sum() / np.log(_RATIO) / KNOTS)
        distinct = len(np.unique(self.gains, axis=0))
        self.size = int(min(distinct, size))  # about the number of gains that are worked out
        self.is_interpolated = (np.ptp(self.gains, axis=0) > 0) & (distinct > size + _FEW)

    def blend(self, step: int) -> list[tuple[Floats, float]]:
        """Gains from the table, with Lagrange's weights for those of this step."""
        gains = self.gains[min(step, len(self.gains) - 1)]
        terms = [(gains, 1.0)]
        for gain in set(gains[self.is_interpolated].tolist()) - {0.0}:
            first = math.floor(math.log(gain, _RATIO)) + 1 - KNOTS // 2
            knots = [_RATIO**k for k in range(first, first + KNOTS)]
            terms = [
                (
                    np.where(gains == gain, x, others),
                    weight * math.prod((gain - y) / (x - y) for y in knots if y != x),
                )
                for others, weight in terms
                for x in knots
            ]
        return terms
