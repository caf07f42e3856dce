"""Rare crossings of the seam of a phase, where its value jumps by a whole turn.

Let a quantity have the values f and g on the two sides. If a share p of the members is beyond the
seam, its mean moves by p |f - g|, and its variance by p |f - g| |f + g - 2 mean|.
"""

import numpy as np
import scipy

from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law, Problem, Request
from masterflow._simulation.unmet import WIDER


def _sides(problem: Problem, request: Request, states: Floats, chances: Floats) -> Floats:
    """F and g of each kept component, in the one of these states where they differ most.

    The first state has all phases that may cross on the seam. The others have a random half of
    them there, since their jumps may cancel.
    """
    is_moved = np.random.default_rng(0).random(states.shape) < 0.5
    is_moved[0] = True
    is_moved &= chances.max(axis=0) > np.finfo(float).eps
    ends = np.array([problem.low, problem.high])[:, None]
    rows = np.where(is_moved, ends, states)
    if request.fields:
        fields = evaluate_rows(request.fields, problem.probed)[0]
        rows = np.concatenate([rows, np.tile(fields, (2, len(states), 1))], axis=-1)
    values = np.nan_to_num(request.narrowed(request.measure(rows.mT)))
    widest = abs(values[0] - values[1]).argmax(axis=-1)
    return values[:, np.arange(len(widest)), widest]


def with_unmet_crossings(
    law: Law, problem: Problem, request: Request, moments: Floats, states: Floats, most: float
) -> Law:
    """For a sample whose parts have these means and variances, as (statistic, row, component).

    ``states`` are a few of its members. It would have shown a share above ``most``.
    """
    mean, variance = moments.copy()
    for x in request.leaves:  # a phase that leaves lies within a step of a bound
        k = x.component
        if (
            k < problem.size
            and problem.is_phase[k]
            and (arc := x.arc(problem.low[k], problem.high[k]))
        ):
            mean[:, k] = arc[int(problem.high[k] - arc[1] < arc[0] - problem.low[k])]
            variance[:, k] = problem.typical_step[k] ** 2
    room = np.minimum(mean - problem.low, problem.high - mean)
    tails = scipy.special.ndtr(-room / (WIDER * np.sqrt(variance)))
    chances = np.where(problem.is_phase, np.nan_to_num(tails), 0.0)
    of_any = np.repeat(chances.sum(axis=1)[:, None], request.quantities.size - problem.size, axis=1)
    p = np.minimum(np.hstack([chances, of_any])[:, request.kept], most)
    f, g = _sides(problem, request, states, chances)
    shift = p * abs(f - g)
    errors = law.errors
    return law.at_least(
        mean=np.hypot(errors.mean, shift),
        variance=np.hypot(errors.variance, shift * abs(f + g - 2 * law.mean)),
    )
