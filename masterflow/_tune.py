"""The settings at which an objective is least."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr

from masterflow._accuracy import Auto
from masterflow._accuracy.methods import named
from masterflow._ensemble import Ensemble
from masterflow._model.projection import Box
from masterflow._problem import Diagnostic, Propagator
from masterflow._results.dataset import Entry, attributes_of, entry, run_entry
from masterflow._results.joining import labels_of
from masterflow._results.naming import Naming, require_distinct
from masterflow._results.record import RunEntry
from masterflow._storing import storable
from masterflow._tasks import as_executor, progress_bar, watched
from masterflow._tuning.method import Tuning
from masterflow._tuning.safety import Winner
from masterflow._tuning.space import Point, Space
from masterflow._tuning.trials import Question, Trials

_AUTO = Auto()
_RESERVED = (
    "trial",
    "propagator",
    "objective_mean",
    "objective_mean_uncertainty",
    "trial_objective",
    "trial_objective_uncertainty",
    "trial_propagator",
)


@watched
def tune(
    build: Callable[..., Ensemble],
    parameters: Mapping[str, Box | Iterable[object]],
    *,
    objective: Callable[..., Any],
    steps: int | Callable[..., int] | None = None,
    propagator: Propagator = _AUTO,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Find the parameters at which the mean of an observable is least.

    It scans the ranges, and descends from the lowest points. One that diverges counts as inf. A
    simulation gives all points the same random numbers, and more members to those near the best.

    Parameters
    ----------
    build
        Takes the parameters by name, and returns an `Ensemble`.
    parameters
        ``{name: range or choices}``. A `Box` is a range, searched in the logarithm if it is
        positive. With arrays for bounds it is a vector, such as the knots of a schedule. A list,
        an array or a ``range`` gives choices.
    objective
        A scalar observable, as for `Ensemble.evolve`.
    steps
        The step at which it is taken: a number, or a function of parameters by name. By default it
        is taken in the stationary law.
    propagator
        The method. `Auto` chooses one at the start. If that is a theory which fails its check at
        the winner, it searches again by simulation.
    executor, progress
        As for `sweep`.

    Returns
    -------
    xarray.Dataset
        Each best value under its name, and ``objective_mean`` with its uncertainty there, from a
        fresh seed. Along ``trial`` is every point tried, as ``trial_<name>`` and
        ``trial_objective``.

    Raises
    ------
    ModelError
        Before any work, if a `Box` is unbounded, a name is not taken, or the objective is an array.
    ConvergenceError
        If every point diverges, or a simulation cannot answer beside the best. This and any other
        error of the search, Ctrl-C too, has the trials so far in its attribute ``finished``, and as
        (point, objective) in ``returned``.

    Warns
    -----
    AccuracyWarning
        If a scalar ends on a bound, or the answer at the winner has a caveat.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=np.ones(10)), y=mf.Normal())
    >>> def build(rate):
    ...     return mf.Ensemble(mf.rules.lms, data, rate, initial=np.ones(10))
    >>> rates = {"rate": mf.Box(low=1e-3, high=1)}
    >>> best = mf.tune(build, rates, objective=lambda w: w @ w, steps=100)
    >>> round(best.rate.item(), 3), round(best.objective_mean.item(), 3)
    (0.031, 0.246)
    """
    space = Space(parameters)
    question = Question(build, objective, steps, space.names)
    as_executor(executor, "executor")
    centre = space.at_shares(space.branches[0], 0.5)
    _require_distinct_names(space, centre)
    question.posed(propagator, space.values(centre))
    with progress_bar("tune", "points", progress) as bar:
        trials = Trials(question, space, executor, bar.update)
        tuning = Tuning(trials, propagator)
        try:
            winner = tuning.run()
        except BaseException as error:  # Ctrl-C too
            _attach(error, trials)
            raise
    run = run_entry(winner.model, propagator) | {"tried": tuning.tried, "trial_seed": tuning.seed}
    return _result(winner, trials, run)


def _variables(space: Space, points: list[Point], prefix: str) -> dict[str, Entry]:
    """The parameters along ``trial``. Choices that are no numbers are labelled as in a sweep."""
    values = [*map(space.values, points)]
    variables = {}
    for name in space.names:
        own = [x[name] for x in values]
        if name in space.choices:
            labels = _labels(space.choices[name])
            own = [labels[x.branch[list(space.choices).index(name)]] for x in points]
        dims = Naming({}, {}).dims_of(name, np.shape(own)[1:])
        variables[prefix + name] = entry(["trial", *dims], own, name)
    return variables


def _labels(choices: list[Any]) -> list[Any]:
    """Rows of numbers stay as they are."""
    with contextlib.suppress(ValueError, TypeError):  # they make no array
        rows = np.array(choices)
        if rows.ndim > 1 and rows.dtype.kind in "biuf":
            return list(rows)
    return labels_of(choices)


def _require_distinct_names(space: Space, point: Point) -> None:
    dims = [dim for own, *_ in _variables(space, [point], "").values() for dim in own[1:]]
    names = [*_RESERVED, *dims, *space.names, *(f"trial_{x}" for x in space.names)]
    require_distinct(names, "the parameter")


def _tried(trials: Trials) -> xr.Dataset:
    rows = trials.rows
    variables = _variables(trials.space, [point for _, point, _ in rows], "trial_")
    along = functools.partial(entry, ["trial"])
    variables["trial_objective"] = along([x.value for *_, x in rows], "objective")
    variables["trial_objective_uncertainty"] = along(
        [x.error for *_, x in rows], "uncertainty of the objective, unchecked"
    )
    variables["trial_propagator"] = along([k for k, *_ in rows], "method")
    return xr.Dataset(variables, {"trial": np.arange(len(rows))})


def _attach(error: Any, trials: Trials) -> None:
    """Let an error carry the work that was done."""
    done = trials.rows
    error.returned = [(trials.space.values(point), x.value) for _, point, x in done]
    error.finished = None
    if done:
        error.finished = storable(_tried(trials))
        error.add_note(
            f"This error's attribute `finished` holds the trials so far, {len(done)} in all."
        )


def _on_bounds(space: Space, point: Point, objective: float) -> Iterator[Diagnostic]:
    for name, value in space.values(point).items():
        if name in space.choices or np.ndim(value):
            continue
        own = space.ranges[name]
        if own.low < own.high and value in (own.low, own.high):
            yield Diagnostic(
                "on_a_bound",
                f"The best {name} is {value:g}, a bound of its range, where the objective is "
                f"{objective:.4g}. A wider Box may hold a better one.",
            )


def _result(winner: Winner, trials: Trials, run: RunEntry) -> xr.Dataset:
    law = winner.verdict.law
    mean = np.nan_to_num(law.mean[-1, -1], nan=np.inf, posinf=np.inf)
    error = law.errors.mean[-1, -1] if np.isfinite(mean) else np.nan
    best = xr.Dataset(_variables(trials.space, [winner.point], "")).squeeze("trial")
    best["objective_mean"] = entry([], mean, "mean of the objective")
    best["objective_mean_uncertainty"] = entry(
        [], error, "uncertainty of the mean of the objective"
    )
    result = best.merge(_tried(trials)).assign_coords(propagator=run["propagator"])
    found = [
        *winner.problem.check(),
        *law.diagnostics,
        *_on_bounds(trials.space, winner.point, mean),
    ]
    chosen = {"chosen": named(winner.verdict.method)}
    result.attrs = attributes_of("tune", found, run | law.details | chosen)
    return storable(result)
