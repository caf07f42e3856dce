"""`first_passage` by simulation."""

import functools

import numpy as np

from masterflow._backend.moments import Moments
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Passage, Uncertainty
from masterflow._propagators.monte_carlo.simulator import Simulator
from masterflow._propagators.monte_carlo.tails import Extremes, check_tails, watched
from masterflow._propagators.monte_carlo.tally import divergence
from masterflow._propagators.monte_carlo.workers import Tick, Workers


def first_passage(simulator: Simulator, workers: Workers, members: int, paths: int) -> Law:
    """The law of the step at which members leave, and of their state then."""
    request = simulator.request
    steps = request.steps
    assert steps is not None
    times, broken = np.empty(members), np.empty(members, bool)
    followed = np.empty((len(request.kept), paths))
    at_exit, extremes = None, None
    work, blocks = functools.partial(follow, simulator), simulator.blocks(members)
    results = workers.map(work, blocks, members * int(steps[-1]))
    with np.errstate(all="ignore"):
        for own, (own_times, values) in zip(blocks, results, strict=True):
            times[own], has_left = own_times, np.isfinite(own_times)
            broken[own] = has_left & ~np.isfinite(values[: simulator.problem.size]).all(axis=0)
            values = request.narrowed(values)
            followed[:, own] = values[:, : followed[:, own].shape[1]]
            if has_left.any():
                gone = values[None, :, has_left]
                moments, gone = simulator.moments(gone), gone[:, watched(request)]
                ends = Extremes.of(gone, gone, members)
                at_exit = at_exit + moments if at_exit else moments
                extremes = extremes + ends if extremes else ends
        if at_exit is None or broken.any():
            at_exit = Moments.of(np.full((1, len(request.kept), 1), np.nan))
        censored = np.isinf(times).mean()
        time = Moments.of(np.where(censored or broken.any(), np.nan, times)[None])
        errors = Uncertainty(at_exit.stderr, at_exit.variance_stderr, time.stderr.item())
    found = []
    if broken.any():
        first = np.flatnonzero(broken)[times[broken].argmin()]
        found.append(divergence((int(times[first]), int(first)), broken.mean()))
    if extremes:
        found += check_tails(request, extremes, at_exit.mean, at_exit.variance, at_exit.count)
    if censored:
        message = (
            f"{100 * censored:.3g}% of the members are still inside after {steps[-1]:,} steps. So "
            "passage_mean and passage_variance are NaN, and the other results describe only those "
            "that left by then. Ask for more steps."
        )
        found.append(Diagnostic("censored", message))

    def share_by_step(events: Floats) -> Floats:
        return np.searchsorted(np.sort(events), steps, side="right") / members

    return Law(
        mean=at_exit.mean,
        variance=at_exit.variance,
        mean_stderr=at_exit.stderr,
        uncertainty=2 * errors,
        diverged=share_by_step(times[broken]),
        paths=followed.T[None] if paths else None,
        passage=Passage(
            mean=time.mean.item(),
            variance=time.variance.item(),
            mean_stderr=time.stderr.item(),
            probability=np.nan if broken.any() else 1 - censored,
            survival=np.where(share_by_step(times[broken]), np.nan, 1 - share_by_step(times)),
        ),
    ).noting(*found)


def follow(simulator: Simulator, own: slice, tick: Tick) -> tuple[Floats, Floats]:
    """Each member's passage time (inf if it stays), and its quantities then (or NaN)."""
    request, block = simulator.request, simulator.start(own)
    assert request.steps is not None
    last, size = int(request.steps[-1]), len(simulator.seen(block))
    times, states = np.full(len(block.members), np.inf), np.full((size, len(block.members)), np.nan)
    while True:
        *_, inside, clock = block.rows
        gone = block.members[inside == 0] - own.start
        times[gone], states[:, gone] = clock[inside == 0], block.rows[:size, inside == 0]
        tick(len(gone) * (last - block.step))
        if not inside.any() or block.step == last:
            return times, request.measure(states)
        block = block.select(np.flatnonzero(inside))  # those that left cost nothing more
        patience = block.step // 2 + (256 if simulator.is_compiled else 1)
        count = min(last - block.step, simulator.steps_at_once(block), patience)
        simulator.advance(block, count)
        tick(count * len(block.members))
