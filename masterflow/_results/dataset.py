"""A law as a Dataset of schema 1."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Passage, Problem, Request, Uncertainty
from masterflow._results.naming import Naming
from masterflow._results.record import Run, record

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

    def add(name: str, dims: Iterable[str], rows: Floats, long_name: str) -> None:
        has_steps = request.verb == "evolve"
        variables[name] = entry(
            ["step"] * has_steps + [*dims], rows if has_steps else rows[0], long_name
        )

    errors = law.uncertainty or Uncertainty(np.nan * law.mean, np.nan * law.mean, np.nan)
    statistics = {
        "mean": (law.mean, "mean of {}"),
        "variance": (law.variance, "variance of {}"),
        "mean_uncertainty": (_beside(law.mean, errors.mean), "uncertainty of the mean of {}"),
        "variance_uncertainty": (
            _beside(law.variance, errors.variance),
            "uncertainty of the variance of {}",
        ),
        "mean_stderr": (law.mean_stderr, "standard error of the mean of {}"),
        "paths": (law.paths, "{}"),
    }
    for name, shape in request.reported.shapes.items():
        for statistic, (values, long_name) in statistics.items():
            if values is not None:
                dims = ("member",) * (statistic == "paths") + naming.dims_of(name, shape)
                own = request.reported.split(values)[name]
                add(f"{name}_{statistic}", dims, own, long_name.format(name))
    if law.paths is not None:
        coords["member"] = np.arange(law.paths.shape[1])
    if law.covariance is not None:
        add("covariance", ("component", "other_component"), law.covariance, "covariance")
        coords |= dict.fromkeys(
            ("component", "other_component"), request.reported.labels[: request.crossed]
        )
    if request.axes:
        assert law.mass is not None
        binned = [axis.name for axis in request.axes]
        cells = law.mass[:, :-1].reshape(-1, *request.cells)

        add("probability", binned, cells, "probability of the cell")
        add("density", binned, cells / request.volumes, "probability density")
        add("outside", (), law.mass[:, -1], "probability of no cell")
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
    share = law.diverged if along else law.diverged[0]
    variables["diverged"] = entry(along, share, "share of members that are not finite")
    if law.leaked is not None:
        held = law.leaked if along else law.leaked[0]
        variables["leaked"] = entry(along, held, "mass held at the edge of the window in a step")
    if law.passage:
        variables |= _passage_variables(law.passage, errors.passage)
    found = [*problem.check(), *law.diagnostics, *_check_observables(law, request)]
    method = str(law.details.get("chosen", run["propagator"])).partition("(")[0]
    attributes = record(request.verb, found, **run | law.details) | {"method": method}
    return xr.Dataset(variables, coords, attributes)


def _beside(figure: Floats | float, uncertainty: Floats | float) -> Floats:
    """A figure that is NaN has no uncertainty."""
    return np.where(np.isnan(figure), np.nan, uncertainty)


def _passage_variables(passage: Passage, uncertainty: float) -> dict[str, Entry]:
    variables = {
        "passage_mean": entry((), passage.mean, "mean passage time"),
        "passage_mean_uncertainty": entry(
            (), _beside(passage.mean, uncertainty), "uncertainty of the mean passage time"
        ),
        "passage_variance": entry((), passage.variance, "variance of the passage time"),
        "passage_probability": entry((), passage.probability, "probability of leaving"),
    }
    if passage.mean_stderr is not None:
        long_name = "standard error of the mean passage time"
        variables["passage_mean_stderr"] = entry((), passage.mean_stderr, long_name)
    if passage.survival is not None:
        inside = passage.survival
        variables["survival"] = entry(["step"], inside, "probability of being inside still")
        variables["censored"] = entry((), inside[-1], "share still inside at the last step")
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
