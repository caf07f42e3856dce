"""A law as a Dataset of schema 1."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Passage, Problem, Request, Uncertainty
from masterflow._results.naming import Naming
from masterflow._results.record import Run, record
from masterflow._storing import storable

Entry = tuple[tuple[str, ...], Any, dict[str, str]]


def entry(dims: Iterable[str], values: Any, long_name: str) -> Entry:
    """A variable of a Dataset."""
    return tuple(dims), np.array(values), {"long_name": long_name}


def to_dataset(
    law: Law, problem: Problem, request: Request, naming: Naming, run: Run
) -> xr.Dataset:
    """``run`` says how the law was made."""
    variables: dict[str, Entry] = {}
    coords: dict[str, Any] = {"propagator": run["propagator"], **naming.coords}

    def add(name: str, dims: Iterable[str], rows: Any, long_name: str, error: Any = None) -> None:
        """A figure with a row for each step of `evolve`."""
        if request.verb == "evolve":
            variables.update(_figure(name, ["step", *dims], rows, long_name, error))
        else:
            error = error[0] if np.ndim(error) else error
            variables.update(_figure(name, dims, rows[0], long_name, error))

    errors = law.uncertainty or Uncertainty.everywhere(law, np.nan)
    statistics = {
        "mean": (law.mean, "mean of {}", errors.mean),
        "variance": (law.variance, "variance of {}", errors.variance),
        "mean_stderr": (law.mean_stderr, "standard error of the mean of {}", None),
        "paths": (law.paths, "{}", None),
    }
    split = request.reported.split
    for name, shape in request.reported.shapes.items():
        for statistic, (values, long_name, error) in statistics.items():
            if values is not None:
                dims = ("member",) * (statistic == "paths") + naming.dims_of(name, shape)
                own = None if error is None else split(error)[name]
                add(f"{name}_{statistic}", dims, split(values)[name], long_name.format(name), own)
    if law.paths is not None:
        coords["member"] = np.arange(law.paths.shape[1])
    if law.covariance is not None:
        dims = "component", "other_component"
        add("covariance", dims, law.covariance, "covariance", law.covariance_errors())
        coords |= dict.fromkeys(dims, request.reported.labels[: request.crossed])
    if request.axes:
        assert law.mass is not None
        binned = [axis.name for axis in request.axes]
        cells = law.mass[:, :-1].reshape(-1, *request.cells)
        doubt = _of_a_chance(law.mass, errors.mass)
        within, volumes = doubt[:, :-1].reshape(cells.shape), request.volumes
        add("probability", binned, cells, "probability of the cell", within)
        add("density", binned, cells / volumes, "probability density", within / volumes)
        add("outside", (), law.mass[:, -1], "probability of no cell", doubt[:, -1])
    for axis in request.axes:
        lower, upper = axis.edges[:-1], axis.edges[1:]
        with np.errstate(invalid="ignore"):
            coords[axis.name] = entry([axis.name], lower / 2 + upper / 2, axis.name)
        coords[f"{axis.name}_lower"] = entry([axis.name], lower, f"lower edge of {axis.name}")
        coords[f"{axis.name}_upper"] = entry([axis.name], upper, f"upper edge of {axis.name}")
    if request.steps is not None:
        coords["step"] = entry(["step"], request.steps, "step")
        coords["ode_time"] = entry(["step"], problem.ode_time(request.steps), "summed gain")
    along = ["step"] * (request.steps is not None)
    rows: Any = slice(None) if along else 0
    doubt = _of_a_chance(law.diverged, errors.diverged)[rows]
    long_name = "share of members that are not finite"
    variables |= _figure("diverged", along, law.diverged[rows], long_name, doubt)
    if law.leaked is not None:
        held = law.leaked if along else law.leaked[0]
        variables["leaked"] = entry(along, held, "mass held at the edge of the window in a step")
    if law.passage:
        variables |= _passage_variables(law.passage, errors)
    found = [*problem.check(), *law.diagnostics, *_check_observables(law, request)]
    method = str(law.details.get("chosen", run["propagator"])).partition("(")[0]
    attributes = record(request.verb, found, **run | law.details) | {"method": method}
    return storable(xr.Dataset(variables, coords, attributes))


def _figure(
    name: str, dims: Iterable[str], values: Any, long_name: str, error: Any
) -> dict[str, Entry]:
    """With any uncertainty. A figure that is NaN has none."""
    variables = {name: entry(dims, values, long_name)}
    if error is not None:
        error = np.where(np.isnan(values), np.nan, error)
        variables[f"{name}_uncertainty"] = entry(dims, error, f"uncertainty of the {long_name}")
    return variables


def _of_a_chance(chance: Floats | float, error: Floats | float) -> Floats:
    """The truth lies between 0 and 1, even where a series does not."""
    nearest = np.clip(chance, 0, 1)
    return np.asarray(np.clip(error, abs(chance - nearest), np.maximum(chance, 1 - chance)))


def _passage_variables(passage: Passage, errors: Uncertainty) -> dict[str, Entry]:
    variables = _figure("passage_mean", (), passage.mean, "mean passage time", errors.passage)
    long_name = "variance of the passage time"
    variables |= _figure(
        "passage_variance", (), passage.variance, long_name, errors.passage_variance
    )
    doubt = _of_a_chance(passage.probability, errors.passage_probability)
    long_name = "probability of leaving"
    variables |= _figure("passage_probability", (), passage.probability, long_name, doubt)
    if passage.mean_stderr is not None:
        long_name = "standard error of the mean passage time"
        variables["passage_mean_stderr"] = entry((), passage.mean_stderr, long_name)
    if (inside := passage.survival) is not None:
        doubt = _of_a_chance(inside, errors.survival)
        long_name = "probability of being inside still"
        variables |= _figure("survival", ["step"], inside, long_name, doubt)
        long_name = "share still inside at the last step"
        variables |= _figure("censored", (), inside[-1], long_name, doubt[-1])
    return variables


def _check_observables(law: Law, request: Request) -> Iterator[Diagnostic]:
    if {"mean_square_unstable", "overflow"} & {x.code for x in law.diagnostics}:
        return
    is_finite = np.isfinite(law.mean)
    is_sound = np.asarray(is_finite[:, request.kept < request.state_size].all(axis=1))
    if request.columns is not None:  # the parts that would show a failure may be missing
        is_sound &= law.diverged[-len(is_sound) :] == 0
        is_sound &= not law.passage or law.passage.probability > 0
    if (broken := ~is_finite[is_sound].all(axis=0)).any():
        yield Diagnostic(
            "not_finite",
            f"The observable {request.reported.label(int(broken.argmax()))} is inf or NaN for some "
            "finite states, and so are its moments.",
        )
