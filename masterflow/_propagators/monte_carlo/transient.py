"""`evolve` by simulation."""

import functools
import operator

import numpy as np

from masterflow._backend.moments import Moments
from masterflow._numerics.arrays import Integers
from masterflow._problem import Law
from masterflow._problem.costs import last_step, slowest_gain
from masterflow._propagators.monte_carlo.rare_data import check_atoms
from masterflow._propagators.monte_carlo.simulator import Simulator
from masterflow._propagators.monte_carlo.tails import Extremes, check_tails, watched
from masterflow._propagators.monte_carlo.tally import Tally, divergence
from masterflow._propagators.monte_carlo.workers import Tick, Workers


def evolve(simulator: Simulator, workers: Workers, members: int, paths: int) -> Law:
    """The law of the members at each requested step."""
    request = simulator.request
    steps = request.steps
    assert steps is not None
    # Tails are looked at in a few rows only, early ones and late ones.
    spaced = np.concatenate([np.geomspace(1, len(steps), 5), np.linspace(1, len(steps), 4)])
    checked = np.unique(spaced.round().astype(int)) - 1
    work = functools.partial(_tally, simulator, members, paths, checked)
    with np.errstate(all="ignore"):
        tallies = workers.map(work, simulator.blocks(members), members * int(steps[-1]))
        tally = functools.reduce(operator.add, tallies)

        law = tally.law(request, members)
    if tally.failure:
        law = law.noting(divergence(tally.failure, law.diverged[-1]))
    moments = law.mean[checked], law.variance[checked]
    remembered = min(last_step(request), 1 / slowest_gain(simulator.problem))
    law = law.noting(*check_atoms(simulator.problem, members * remembered)) if remembered else law
    return law.noting(*check_tails(request, tally.extremes, *moments, members))


def _tally(
    simulator: Simulator, members: int, paths: int, checked: Integers, own: slice, tick: Tick
) -> Tally:
    request, block = simulator.request, simulator.start(own)
    assert request.steps is not None
    rows, size, count = len(request.steps), len(request.kept), len(block.members)
    crossed, looked_at = request.crossed, watched(request)
    mean, squares, cubes, fourths = np.empty((4, rows, size))
    products, sampled = (
        np.empty((rows, crossed, crossed)),
        np.empty((len(checked), len(looked_at), count)),
    )
    counts, diverged = np.empty((rows, request.slots), np.int64), np.zeros(rows, np.int64)
    followed = np.empty((rows, size, np.count_nonzero(block.members < paths)))

    def keep(here: slice, moments: Moments) -> None:
        assert moments.higher is not None
        mean[here], squares[here] = moments.mean, moments.squares
        cubes[here], fourths[here] = moments.higher

    done = 0
    for row in checked:  # the last row is among them
        if simulator.can_tally and row and not followed.size and not block.failure:
            for moments, cells in simulator.tally(block, request.steps[done : row + 1], tick):
                here = slice(done, done := done + len(cells))
                keep(here, moments)
                counts[here] = cells
        for states in simulator.visit(block, request.steps[done : row + 1], tick):
            here, values = slice(done, done := done + len(states)), request.measure(states)
            counts[here], values = request.histogram(values), request.narrowed(values)
            keep(here, simulator.moments(values))
            products[here] = Moments.of(values[:, :crossed], crossed).products
            followed[here] = values[..., : followed.shape[-1]]
            if block.failure:
                diverged[here] = (~np.isfinite(states[:, : request.state_size]).all(axis=1)).sum(
                    axis=1
                )
        values = request.measure(simulator.seen(block))
        sampled[checked == row] = values[request.kept[looked_at]]
    moments = Moments(count, mean, squares, products, np.array([cubes, fourths]))
    extremes = Extremes.of(sampled, sampled, members)
    return Tally(moments, counts, diverged, extremes, followed, block.failure)
