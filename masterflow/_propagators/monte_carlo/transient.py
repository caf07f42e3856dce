"""`evolve` by simulation."""

import functools
import operator

import numpy as np

from masterflow._numerics.arrays import Integers
from masterflow._numerics.moments import Moments
from masterflow._problem.law import Law
from masterflow._propagators.monte_carlo.simulator import Simulator
from masterflow._propagators.monte_carlo.tails import Extremes, warn_of_tails
from masterflow._propagators.monte_carlo.tally import Tally, warn_of_divergence
from masterflow._propagators.monte_carlo.workers import Workers, blocks_of


def evolve(simulator: Simulator, workers: Workers, members: int, paths: int) -> Law:
    """The law of the members at each requested step."""
    request = simulator.request
    steps = request.steps
    assert steps is not None
    # Tails are looked at in a few rows only, early ones and late ones.
    spaced = np.concatenate([np.geomspace(1, len(steps), 5), np.linspace(1, len(steps), 4)])
    checked = np.unique(spaced.round().astype(int)) - 1
    workers.expect(members * int(steps[-1]))
    work = functools.partial(_tally, simulator, workers, members, paths, checked)
    with np.errstate(all="ignore"):
        tally = functools.reduce(operator.add, workers.map(work, blocks_of(members)))
        unknown = np.where(tally.diverged > 0, np.nan, 0.0)[:, None]
        law = Law(
            mean=tally.moments.mean + unknown,
            variance=tally.moments.variance + unknown,
            diverged=tally.diverged / members,
            covariance=tally.moments.covariance + unknown[..., None]
            if request.covariance
            else None,
            mass=tally.counts / members,
            mean_stderr=tally.moments.stderr + unknown,
            paths=tally.paths.mT if paths else None,
        )
    if tally.failure:
        warn_of_divergence(tally.failure, law.diverged[-1])
    else:
        warn_of_tails(request, tally.extremes, law.mean[checked], law.variance[checked], members)
    return law


def _tally(
    simulator: Simulator, workers: Workers, members: int, paths: int, checked: Integers, own: slice
) -> Tally:
    request, block = simulator.request, simulator.start(own)
    assert request.steps is not None
    rows, size, count = len(request.steps), request.quantities.size, len(block.members)
    crossed = simulator.problem.size * request.covariance
    mean, squares = np.empty((2, rows, size))
    products, sampled = np.empty((rows, crossed, crossed)), np.empty((len(checked), size, count))
    counts, diverged = np.empty((rows, request.slots), np.int64), np.zeros(rows, np.int64)
    followed = np.empty((rows, size, np.count_nonzero(block.members < paths)))
    for here, states in simulator.visit(block, request.steps, workers.tick):
        values = request.measure(states)
        moments = Moments.of(values, crossed)
        mean[here], squares[here], products[here] = moments.mean, moments.squares, moments.products
        counts[here], followed[here] = request.histogram(values), values[..., : followed.shape[-1]]
        if block.failure:
            diverged[here] = (~np.isfinite(states).all(axis=1)).sum(axis=1)
        is_here = (checked >= here.start) & (checked < here.stop)
        sampled[is_here] = values[checked[is_here] - here.start]
    return Tally(
        moments=Moments(count, mean, squares, products),
        counts=counts,
        diverged=diverged,
        extremes=Extremes.of(sampled, sampled, members),
        paths=followed,
        failure=block.failure,
    )
