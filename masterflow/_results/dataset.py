"""A law as a Dataset of schema 1."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import warn
from masterflow._numerics.arrays import Floats
from masterflow._problem.law import Law, Passage
from masterflow._problem.problem import Problem
from masterflow._problem.request import Request
from masterflow._results.naming import Naming
from masterflow._version import __version__

SCHEMA = 1
Entry = tuple[tuple[str, ...], Any, dict[str, str]]


def _entry(dims: Iterable[str], values: Any, long_name: str) -> Entry:
    return tuple(dims), np.array(values), {"long_name": long_name}


def to_dataset(
    law: Law, problem: Problem, request: Request, naming: Naming, label: str, run: dict[str, Any]
) -> xr.Dataset:
    """``run`` says how the law was made, and ``label`` by which propagator."""
    _warn_of_observables(law, problem, request)
    variables: dict[str, Entry] = {}
    coords: dict[str, Any] = {"propagator": label, **naming.coords}

    def add(name: str, dims: Iterable[str], rows: Floats, long_name: str) -> None:
        has_steps = request.verb == "evolve"
        variables[name] = _entry(
            ["step"] * has_steps + [*dims], rows if has_steps else rows[0], long_name
        )

    statistics = {
        "mean": (law.mean, "mean of {}"),
        "variance": (law.variance, "variance of {}"),
        "mean_stderr": (law.mean_stderr, "standard error of the mean of {}"),
        "paths": (law.paths, "{}"),
    }
    for name, shape in request.quantities.shapes.items():
        for statistic, (values, long_name) in statistics.items():
            if values is not None:
                dims = ("member",) * (statistic == "paths") + naming.dims_of(name, shape)
                own = values[..., request.quantities.slices[name]].reshape(
                    values.shape[:-1] + shape
                )
                add(f"{name}_{statistic}", dims, own, long_name.format(name))
    if law.paths is not None:
        coords["member"] = np.arange(law.paths.shape[1])
    if law.covariance is not None:
        add("covariance", ("component", "other_component"), law.covariance, "covariance")
        coords |= dict.fromkeys(("component", "other_component"), problem.layout.labels)
    if request.axes:
        assert law.mass is not None
        binned, cells = (
            [axis.name for axis in request.axes],
            law.mass[:, :-1].reshape(-1, *request.cells),
        )
        volume = functools.reduce(np.multiply.outer, (np.diff(axis.edges) for axis in request.axes))
        add("probability", binned, cells, "probability of the cell")
        add("density", binned, cells / volume, "probability density")
        add("outside", (), law.mass[:, -1], "probability of no cell")
    for axis in request.axes:
        lower, upper = axis.edges[:-1], axis.edges[1:]
        with np.errstate(invalid="ignore"):
            coords[axis.name] = _entry([axis.name], lower / 2 + upper / 2, axis.name)
        coords[f"{axis.name}_lower"] = _entry([axis.name], lower, f"lower edge of {axis.name}")
        coords[f"{axis.name}_upper"] = _entry([axis.name], upper, f"upper edge of {axis.name}")
    if request.steps is not None:
        coords["step"] = _entry(["step"], request.steps, "step")
        coords["ode_time"] = _entry(["step"], problem.ode_time(request.steps), "summed gain")
    along = ["step"] * (request.steps is not None)
    share = law.diverged if along else law.diverged[0]
    variables["diverged"] = _entry(along, share, "share of members that are not finite")
    if law.leaked is not None:
        held = law.leaked if along else law.leaked[0]
        variables["leaked"] = _entry(along, held, "mass held at the edge of the window in a step")
    if law.passage:
        variables |= _passage_variables(law.passage)
    return xr.Dataset(variables, coords, origin(request.verb, run | law.details))


def origin(kind: str, run: dict[str, Any]) -> dict[str, Any]:
    """The attributes that say what a result is, and how it was made."""
    return {
        "masterflow_schema": SCHEMA,
        "masterflow_version": __version__,
        "kind": kind,
        "runs": json.dumps([run]),
    }


def _passage_variables(passage: Passage) -> dict[str, Entry]:
    variables = {
        "passage_mean": _entry((), passage.mean, "mean passage time"),
        "passage_variance": _entry((), passage.variance, "variance of the passage time"),
        "passage_probability": _entry((), passage.probability, "probability of leaving"),
    }
    if passage.mean_stderr is not None:
        long_name = "standard error of the mean passage time"
        variables["passage_mean_stderr"] = _entry((), passage.mean_stderr, long_name)
    if passage.survival is not None:
        variables["survival"] = _entry(
            ["step"], passage.survival, "probability of being inside still"
        )
        variables["censored"] = _entry(
            (), passage.survival[-1], "share still inside at the last step"
        )
    return variables


def _warn_of_observables(law: Law, problem: Problem, request: Request) -> None:
    is_finite = np.isfinite(law.mean)
    if (broken := ~is_finite[is_finite[:, : problem.size].all(axis=1)].all(axis=0)).any():
        warn(
            f"The observable {request.quantities.labels[broken.argmax()]} is inf or NaN for some "
            "finite states, and so are its moments."
        )
