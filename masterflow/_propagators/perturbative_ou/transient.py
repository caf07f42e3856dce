"""The mean path in discrete time, and the covariance that is carried along it."""

import numpy as np

from masterflow._errors import warn
from masterflow._numerics.arrays import Floats, Integers, pieces
from masterflow._problem.problem import Problem
from masterflow._propagators.perturbative_ou.linearisation import (
    Linearisation,
    start_moments,
    warn_of_misfit,
)


def transient(problem: Problem, steps: Integers) -> tuple[Floats, Floats, float]:
    """The mean and covariance at each of the steps, and the relative error of the averages."""
    mean, covariance = start_moments(problem)
    model, last = Linearisation(problem, mean), int(steps[-1])
    spaced = np.concatenate([np.geomspace(1, last or 1, 8), np.linspace(0, last, 6)])
    checked = np.unique(np.minimum(spaced.round().astype(int), last))[1:]
    known = np.union1d(steps, checked)
    means, covariances, elapsed = _carry(model, mean, covariance, known)
    if model.refine(means):
        means, covariances, elapsed = _carry(model, mean, covariance, known)
    is_finite = np.isfinite(means).all(axis=1) & np.isfinite(covariances).all(axis=(1, 2))
    if not is_finite.all():
        warn(
            f"The mean path or its covariance is inf or NaN by step {known[is_finite.argmin()]}. "
            "From there on `diverged` is 1 and the moments are NaN."
        )
        means[~is_finite] = np.nan
    elif last:
        gains = problem.gains(checked - 1)[:, problem.layout.owners]
        for step, row, gain in zip(checked, np.searchsorted(known, checked), gains, strict=True):
            if model.misfit(means[row], covariances[row], gain, elapsed[row]) > 1:
                warn_of_misfit(f"at step {step}")
                break
        else:
            model.warn_if_unstable_in_mean_square(means[-1], gains[-1], f"of step {last}")
    rows = np.searchsorted(known, steps)
    return means[rows], covariances[rows], model.report()


def _carry(
    model: Linearisation, mean: Floats, covariance: Floats, steps: Integers
) -> tuple[Floats, Floats, Floats]:
    """The mean, the covariance and each component's summed gain at the steps."""
    problem, size = model.problem, len(mean)
    means, covariances = (
        np.full((len(steps), size), np.nan),
        np.full((len(steps), size, size), np.nan),
    )
    times, time, rows = (
        np.zeros_like(means),
        np.zeros(size),
        {n: k for k, n in enumerate(steps.tolist())},
    )
    if 0 in rows:
        means[0], covariances[0] = mean, covariance
    with np.errstate(all="ignore"):
        for piece in pieces(int(steps[-1]), min(2**20 // size**2, 4096)):
            gains = problem.gains(np.arange(piece.start, piece.stop))[:, problem.layout.owners]
            path = [mean]
            for gain in gains:
                path.append(path[-1] + gain * model.first.mean(path[-1][None])[0])
            # Only the path is sequential: J and D are found for all its points at once.
            points, mean = np.array(path[:-1]), path[-1]
            maps = np.eye(size) + gains[:, :, None] * model.jacobian(points)
            noises = gains[:, :, None] * model.diffusion(points) * gains[:, None, :]
            for k, n in enumerate(range(piece.start + 1, piece.stop + 1)):
                covariance, time = maps[k] @ covariance @ maps[k].T + noises[k], time + gains[k]
                if n in rows:
                    means[rows[n]], covariances[rows[n]], times[rows[n]] = (
                        path[k + 1],
                        covariance,
                        time,
                    )
            if not np.isfinite(mean).all():
                break
    return means, covariances, times
