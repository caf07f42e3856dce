"""A law as a Dataset of schema 1."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import xarray as xr

from masterflow._model.trees import wholes
from masterflow._model.values import brief, settings_of
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic, Law, Problem, Propagator, Request, Uncertainty
from masterflow._results.naming import ALONG, FIGURES, STATISTICS, Naming, labels_along, variable
from masterflow._results.record import RunEntry, record
from masterflow._simulation.delay import delay_of_state
from masterflow._storing import storable

Entry = tuple[tuple[str, ...], Any, dict[str, str]]
_CROSSED = ["component", "other_component"]


def entry(dims: Iterable[str], values: Any, long_name: str) -> Entry:
    """A variable of a Dataset."""
    return tuple(dims), np.array(values), {"long_name": long_name}


def run_entry(model: object, propagator: Propagator) -> RunEntry:
    """What was asked, for the record."""
    return {
        "model": repr(model),
        "propagator": type(propagator).__name__,
        "settings": {name: _plain(x) for name, x in settings_of(propagator).items()},
    }


def _plain(value: Any) -> Any:
    """A setting as JSON can hold it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else brief(value)


def attributes_of(kind: str, diagnostics: Iterable[Diagnostic], run: RunEntry) -> dict[str, Any]:
    """Those of a single run, which names the method that answered. It warns, as `record` does."""
    method = str(run.get("chosen", run["propagator"])).partition("(")[0]
    return record(kind, diagnostics, **run) | {"method": method}


def to_dataset(
    law: Law, problem: Problem, request: Request, naming: Naming, run: RunEntry
) -> xr.Dataset:
    """``run`` says how the law was made."""
    coords: dict[str, Any] = {"propagator": run["propagator"], **naming.coords}
    coords |= {dim: entry([dim], x, dim) for dim, x in labels_along(request).items()}
    if law.paths is not None:
        coords["member"] = np.arange(law.paths.shape[1])
    if law.covariance is not None:
        coords |= dict.fromkeys(_CROSSED, request.reported.labels[: request.crossed])
    for axis in request.axes:
        name = axis.name
        lower = axis.edges[:-1]
        upper = axis.edges[1:]
        with np.errstate(invalid="ignore"):  # both may be infinite
            coords[name] = entry([name], lower / 2 + upper / 2, name)
        coords[f"{name}_lower"] = entry([name], lower, f"lower edge of {name}")
        coords[f"{name}_upper"] = entry([name], upper, f"upper edge of {name}")
    if request.steps is not None:
        coords["step"] = entry(["step"], request.steps, "step")
        coords["ode_time"] = entry(["step"], problem.ode_time(request.steps), "summed gain")
    diagnostics = [*problem.check(), *law.diagnostics, *_check_observables(law, request)]
    if request.lags is not None:  # for `power_spectrum`, which has to guess at later lags
        graph = problem.increment_graph
        graphs = graph, attrs.evolve(graph, program=request.fields or graph.program)
        run = run | {name: max(getattr(x, name) for x in graphs) for name in ("delay", "epoch")}
        run["delay"] += delay_of_state(problem, request, int(request.lags[-1]))
    attributes = attributes_of(request.verb, diagnostics, run | law.details)
    return storable(xr.Dataset(_variables(law, request, naming), coords, attributes))


def _variables(law: Law, request: Request, naming: Naming) -> dict[str, Entry]:
    """Each figure that the law has, with its uncertainty."""
    variables = {}

    def add(name: str, dims: list[str], values: Any, error: Any = None, text: str = "") -> None:
        if values is None:
            return
        # A law's arrays have a row for each step, or a single row that is no dimension.
        rows = 0 if np.ndim(values) > len(dims) else ...
        text = text or FIGURES[name]
        variables[name] = entry(dims, np.asarray(values)[rows], text)
        if error is not None:
            error = np.where(np.isnan(values), np.nan, error)[rows]
            variables[f"{name}_uncertainty"] = entry(dims, error, f"uncertainty of the {text}")

    def add_chance(name: str, dims: list[str], chance: Any, error: Any) -> None:
        add(name, dims, chance, _error_of_a_chance(chance, error))

    errors = law.errors
    timed = [] if request.steps is None else ["step"]
    evolving = timed if request.verb == "evolve" else []
    layout = request.reported
    figures = {x: _of_wholes(request, law, law, x) for x in STATISTICS}
    doubts = {x: _of_wholes(request, law, errors, x) for x in STATISTICS if figures[x]}
    for name, shape in layout.whole_shapes.items():
        for statistic, doubt in doubts.items():
            along = [ALONG[statistic]] if statistic in ALONG else []
            dims = [*evolving, *along, *naming.dims_of(name, shape)]
            text = STATISTICS[statistic].format(name)
            add(variable(name, statistic), dims, figures[statistic][name], doubt.get(name), text)
    if law.covariance is not None:
        add("covariance", evolving + _CROSSED, law.covariance, law.covariance_errors())
    if request.axes:
        assert law.mass is not None
        dims = evolving + [axis.name for axis in request.axes]
        error = _error_of_a_chance(law.mass, errors.mass)
        cells = law.mass[:, :-1].reshape(-1, *request.cells)
        cell_error = error[:, :-1].reshape(cells.shape)
        add("probability", dims, cells, cell_error)
        add("density", dims, cells / request.volumes, cell_error / request.volumes)
        add("outside", evolving, law.mass[:, -1], error[:, -1])
    add_chance("diverged", timed, law.diverged, errors.diverged)
    add("leaked", timed, law.leaked)
    if passage := law.passage:
        add("passage_mean", [], passage.mean, errors.passage)
        add("passage_variance", [], passage.variance, errors.passage_variance)
        add_chance("passage_probability", [], passage.probability, errors.passage_probability)
        add("passage_mean_stderr", [], passage.mean_stderr)
        if passage.survival is not None:
            add_chance("survival", timed, passage.survival, errors.survival)
            add_chance("censored", [], passage.survival[-1], np.ravel(errors.survival)[-1])
    return variables


def _of_wholes(
    request: Request, law: Law, source: Law | Uncertainty, statistic: str
) -> dict[str, Any]:
    """A statistic of each quantity, or its uncertainty, if there is one.

    That of a complex quantity has the sum of its halves' variances, and errors that are distances.
    """
    layout = request.reported
    values = getattr(source, statistic, None)
    if values is None:
        return {}
    values = np.broadcast_to(values, getattr(law, statistic).shape)
    found = wholes(
        layout.split(values[:, request.is_asked] if statistic == "quantiles" else values)
    )
    for name in found.keys() - layout.shapes.keys():
        if statistic == "variance":
            found[name] = found[name].real + found[name].imag
        elif statistic == "mean_stderr" or isinstance(source, Uncertainty):
            found[name] = abs(found[name])
    return found


def _error_of_a_chance(chance: Any, error: Any) -> Floats:
    """The truth lies between 0 and 1, even where a series does not."""
    nearest = np.clip(chance, 0, 1)
    return np.asarray(np.clip(error, abs(chance - nearest), np.maximum(chance, 1 - chance)))


def _check_observables(law: Law, request: Request) -> Iterator[Diagnostic]:
    """Name an observable whose mean is not finite, unless a failure of the state explains it."""
    if law.has({"mean_square_unstable", "overflow"}):
        return
    is_finite = np.isfinite(law.mean)
    is_sound = np.asarray(is_finite[:, request.kept < request.state_size].all(axis=1))  # by row
    if request.columns is not None:  # the parts that would show a failure may be missing
        is_sound &= law.diverged[-len(is_sound) :] == 0
        is_sound &= not law.passage or law.passage.probability > 0
    is_broken = ~is_finite[is_sound].all(axis=0)
    if is_broken.any():
        yield Diagnostic(
            "not_finite",
            f"The observable {request.reported.label(int(is_broken.argmax()))} is inf or NaN for "
            "some finite states, and so are its moments.",
        )
