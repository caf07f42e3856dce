"""The scale against which each figure is judged, and the one warning about uncertainty."""

from typing import NamedTuple

import numpy as np

from masterflow._dynamics.mean_field import start_point
from masterflow._expression.array_batch import evaluate_rows
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import TOLERATED, Diagnostic, Law, Problem, Request, Uncertainty

_OVERSHOOTS = 30  # a diffusion does not resolve one step at an exit, and does not claim to


def _columns(request: Request, law: Law) -> Integers:
    """The components that a law holds: all, or just those that are kept."""
    return request.kept if law.mean.shape[1] == len(request.kept) else np.arange(law.mean.shape[1])


@np.errstate(all="ignore")
def least_spread(problem: Problem, request: Request, law: Law) -> Floats:
    """For each component, a floor under its standard deviation."""
    columns, start = _columns(request, law), start_point(problem)
    last, is_part = start.copy(), columns < problem.size
    last[columns[is_part]] = np.nan_to_num(law.mean[-1, is_part])
    near = np.array([start, last + problem.typical_step])
    if request.fields:
        data = np.hstack([x.values[:2].reshape(2, -1) for x in problem.probes])
        near = np.hstack([near, evaluate_rows(request.fields, data)])
    values = abs(np.vstack([request.measure(near.T)[columns].T, law.mean]))
    largest: Floats = values.max(axis=0, where=np.isfinite(values), initial=0.0)
    return law.resolution * largest + 1e-150


class Figure(NamedTuple):
    """One number of a result. ``share`` is its uncertainty over its scale."""

    share: float
    subject: str
    value: float
    error: float

    def __str__(self) -> str:
        amount = f"{self.error:.2g}" if np.isfinite(self.error) else "any amount"
        return f"{self.subject}, {self.value:.4g}, may be off by {amount}."


def check_uncertainty(
    problem: Problem, request: Request, law: Law, own: Uncertainty | None, ignores_noise: bool
) -> list[Diagnostic]:
    """Whether an uncertainty passes a tenth of its scale. ``own`` is the method's estimate."""
    worst = worst_figure(problem, request, law, own, ignores_noise)
    return [Diagnostic("uncertain", str(worst))] * bool(worst.share > TOLERATED)


@np.errstate(all="ignore")
def worst_figure(
    problem: Problem,
    request: Request,
    law: Law,
    own: Uncertainty | None = None,
    ignores_noise: bool = False,
    is_strict: bool = False,
) -> Figure:
    """If it is strict, a figure with no estimate counts as the worst, as a censored time does."""
    unknown = np.inf if is_strict else 0.0
    if not (errors := law.uncertainty):
        return Figure(unknown, "The answer", np.nan, np.nan)
    columns = _columns(request, law)
    size = int(np.searchsorted(columns, problem.size))
    variance = abs(errors.variance if ignores_noise else law.variance)
    variance = np.maximum(
        np.nan_to_num(variance, posinf=0), least_spread(problem, request, law) ** 2
    )
    if law.passage and own:
        variance = np.maximum(variance, np.nan_to_num(_OVERSHOOTS * own.variance, posinf=0))
        variance = np.maximum(variance, np.nan_to_num(_OVERSHOOTS * own.mean, posinf=0) ** 2)
    spread = np.sqrt(variance)
    spread[:, size:] = np.maximum(spread, abs(law.mean))[:, size:]
    figures = {
        "mean": (law.mean, errors.mean, spread),
        "variance": (law.variance, errors.variance, variance),
    }
    if ignores_noise:
        size = size if size == problem.size else len(columns)  # observables stand for the rest
        start = request.measure(start_point(problem)[:, None])[columns[:size], 0]
        path = np.vstack([start, law.mean[:, :size]])
        reach = np.maximum(spread[:, :size], np.fmax.reduce(path) - np.fmin.reduce(path))
        figures = {"mean": (law.mean[:, :size], errors.mean[:, :size], reach)}
    candidates = [Figure(0.0, "", 0.0, 0.0)]
    for name, (values, error, scale) in figures.items() if law.mean.size else ():
        is_shown = np.isfinite(values) & np.isin(columns[: values.shape[1]], request.kept)
        shares = np.where(is_shown, np.nan_to_num(error / scale, nan=unknown), 0.0)
        row, k = np.unravel_index(shares.argmax(), shares.shape)
        when = (
            f" at step {request.steps[row]}"
            if request.verb == "evolve" and request.steps is not None
            else ""
        )
        subject = f"The {name} of {request.quantities.label(int(columns[k]))}{when}"
        candidates.append(Figure(shares[row, k], subject, values[row, k], error[row, k]))
    if law.passage and not np.isinf(time := law.passage.mean):
        share = np.nan_to_num(errors.passage / np.maximum(time, 1.0), nan=unknown)
        candidates.append(Figure(share, "The mean passage time", time, errors.passage))
    return max(candidates)
