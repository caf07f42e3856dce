"""Pictures of results and models. Each function returns the Matplotlib axes that it drew on."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from masterflow._ensemble import Ensemble
from masterflow._errors import ConvergenceError, ModelError, UnsupportedError
from masterflow._grids.bounds import as_bounds, limits
from masterflow._model.types import Bounds
from masterflow._model.values import brief
from masterflow._numerics.cubature.splines import mesh
from masterflow._problem import Feature
from masterflow._results.joining import binned_names
from masterflow.analysis._field import declared, relative_gains
from masterflow.analysis._fixed_points import fixed_points
from masterflow.analysis._jumps import jump_moments

__all__ = ["densities", "learning_curve", "phase_portrait"]

_MOST_CURVES, _MOST_STEPS, _MOST_PATHS = 40, 6, 20
# Laws that agree would hide one another.
_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)))


class _Curve(NamedTuple):
    label: str
    method: str  # the two halves of the label
    others: str
    values: xr.Dataset


def _curves(result: xr.Dataset, name: str, along: Sequence[Hashable]) -> Iterator[_Curve]:
    """Each slice of a variable across its other dimensions, labelled, unless it is all NaN."""
    dims = [dim for dim in result[name].dims if dim not in along]
    if (count := np.prod([result.sizes[dim] for dim in dims])) > _MOST_CURVES:
        raise ModelError(
            f"That would be {count} curves, along {dims}; at most {_MOST_CURVES} are drawn. Choose "
            "some with result.sel or result.isel."
        )
    for index in itertools.product(*(range(result.sizes[dim]) for dim in dims)):
        own = result.isel(dict(zip(dims, index, strict=True)))
        values = {dim: result[dim].values[k] for dim, k in zip(dims, index, strict=True)}
        words = {k: x if isinstance(x, str) else f"{k} = {brief(x)}" for k, x in values.items()}
        if own[name].notnull().any():
            alone = own.propagator.values if "propagator" in own.coords else name
            label, method = ", ".join(words.values()) or alone, words.pop("propagator", "")
            yield _Curve(
                _literal(label), _literal(method), _literal(", ".join(words.values())), own
            )


def _literal(text: object) -> str:
    """Text that Matplotlib will not read as a formula."""
    return str(text).replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _in_decibels(values: Any) -> Any:
    return 10 * np.log10(values.where(values > 0))


def _legend(ax: Axes, palette: Mapping[str, Any], methods: list[str]) -> None:
    """With both colours and line styles, it explains each once."""
    keys = ax.get_legend_handles_labels()[0]
    if palette and len(methods) > 1:
        keys = [Line2D([], [], color=x, label=name) for name, x in palette.items()]
        keys += [Line2D([], [], c="0.3", linestyle=_dashes(x, methods), label=x) for x in methods]
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
    ax.legend(handles=keys, ncols=1 + len(keys) // 21, **(beside if len(keys) > 7 else {}))


def _dashes(key: str, keys: list[str]) -> Any:
    return _DASHES[keys.index(key) % len(_DASHES)]


def learning_curve(
    result: xr.Dataset,
    quantity: str,
    *,
    decibels: bool = False,
    log_steps: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean of a quantity against the step, with its uncertainty as a band.

    Each component and swept value has one colour, and each propagator one line style. Sample paths
    are drawn faintly, where the result has them. The scale is logarithmic if the means are positive
    and span more than a decade.

    Parameters
    ----------
    result
        From `Ensemble.evolve`, perhaps through `compare` or `sweep`.
    quantity
        The name of a part or an observable.
    decibels
        Whether to draw ``10 log10`` of it, as for a squared error.
    log_steps
        Whether the steps are on a logarithmic axis, which leaves out step 0.
    ax
        By default, the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ModelError
        If the quantity has no curve, or more than 40; or, for decibels, a negative mean.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(mean=1))
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> run = mf.compare(model.evolve, [mf.MonteCarlo(seed=0), mf.FluidLimit()], steps=50)
    >>> mf.plot.learning_curve(run, "w").get_ylabel()
    'mean of w'
    """
    name = f"{quantity}_mean"
    curves = [x[:-5] for x in map(str, result) if x.endswith("_mean") and "step" in result[x].dims]
    if quantity not in curves:
        raise ModelError(
            f"quantity must have a mean at each step, as in a result of evolve; got {quantity!r}, "
            f"and this result has {curves}."
        )
    if decibels and (least := float(result[name].min())) < 0:
        raise ModelError(
            f"Decibels need a quantity that is not negative; the mean of {quantity} reaches "
            f"{least:.3g}. Observe its square."
        )
    result = result.isel(step=result.step.values > 0) if log_steps else result
    slices, ax = list(_curves(result, name, ["step"])), _axes(ax)
    shown = _in_decibels if decibels else lambda x: x
    methods = list(dict.fromkeys(x.method for x in slices))
    colours = list(dict.fromkeys(x.others for x in slices))
    shades = plt.get_cmap("viridis")(np.linspace(0, 0.9, len(colours)))
    palette = dict(zip(colours, shades, strict=True)) if len(colours) > 10 else {}
    for label, method, others, own in slices:
        key = others if len(colours) > 1 else method
        style = {"linestyle": _dashes(method, methods), "color": palette.get(key)}
        (line,) = ax.plot(own.step, shown(own[name]), label=label, **style)
        colour = palette[key] = line.get_color()
        # A result that was stored without uncertainties may have standard errors.
        band = own.get(f"{name}_uncertainty", 2 * own.get(f"{name}_stderr", np.nan))
        if np.isfinite(band).any():
            low = np.maximum(own[name] - band, own[name] / 10) if decibels else own[name] - band
            ends = shown(low), shown(own[name] + band)
            ax.fill_between(own.step, *ends, color=colour, alpha=0.25, linewidth=0)
        if (paths := own.get(f"{quantity}_paths")) is not None and paths.notnull().any():
            paths = shown(paths.isel(member=slice(_MOST_PATHS)).transpose("step", "member"))
            ax.plot(own.step, paths, color=colour, alpha=0.3, linewidth=0.5, zorder=1)
    if not decibels and 0 < 10 * result[name].min() < result[name].max():
        ax.set_yscale("log")
        ax.set_ylim(bottom=float(result[name].min()) / 2)  # a band may reach down to 0
    ax.set(xlabel="step", ylabel=_literal(f"mean of {quantity}" + ", dB" * decibels))
    if log_steps:
        ax.set_xscale("log")
    if slices:
        _legend(ax, palette if len(colours) > 1 else {}, methods)
    return ax


def densities(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Draw binned densities: curves for one binned name, and contours for two.

    There is one for each propagator and swept value, and for up to six of the recorded steps. The
    shading shows the uncertainty.

    Parameters
    ----------
    result
        A result with bins.
    ax
        By default, the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> mf.plot.densities(model.stationary(mf.PerturbativeOU(), bins={"w": 40})).get_xlabel()
    'w'
    """
    binned = binned_names(result)
    if len(binned) > 2:
        raise ModelError(f"densities draws one or two binned names; got {binned}. Bin fewer.")
    if (steps := result.sizes.get("step", 0)) > _MOST_STEPS:  # the first is often a spike
        rows = np.linspace(0, steps - 1, _MOST_STEPS + 1)[1:]
        result = result.isel(step=rows.round().astype(int))
    slices, ax = list(_curves(result, "density", binned)), _axes(ax)
    bands = []
    for number, (dashes, (label, *_, own)) in enumerate(zip(itertools.cycle(_DASHES), slices)):
        if len(binned) == 1:
            (line,) = ax.plot(own[binned[0]], own.density, linestyle=dashes, label=label)
            if np.isfinite(band := own.get("density_uncertainty", np.nan)).any():
                bands.append((own[binned[0]], own.density, band, line.get_color()))
            continue
        levels = np.array([0.05, 0.25, 0.5, 0.75]) * (float(slices[0].values.density.max()) or 1.0)
        heights, color = own.density.transpose(*binned[::-1]), f"C{number}"
        ax.contour(*(own[x] for x in binned), heights, levels, colors=color, linestyles=[dashes])
        ax.add_line(Line2D([], [], color=color, linestyle=dashes, label=label))
        if np.isfinite(own.get("density_uncertainty", np.nan)).any():
            # A contour may lie wherever its level is within the uncertainty of the density.
            gaps = abs(heights.values[..., None] - levels).min(axis=-1)
            slack = own.density_uncertainty.transpose(*binned[::-1]).values - gaps
            if np.nanmax(slack) > 0:
                ax.contourf(*(own[x] for x in binned), slack, [0, np.inf], colors=color, alpha=0.15)
    for cells, density, band, shade in bands:
        top = 1.5 * float(result.density.max())  # a wide band must not flatten the curves
        ends = np.maximum(density - band, np.minimum(density, 0)), np.minimum(density + band, top)
        ax.fill_between(cells, *ends, color=shade, alpha=0.25, linewidth=0)
    ax.set(xlabel=_literal(binned[0]), ylabel=_literal([*binned, "probability density"][1]))
    if slices:
        ax.legend()
    return ax


def phase_portrait(model: Ensemble, *, bounds: Bounds, ax: Axes | None = None) -> Axes:
    """Draw the mean flow, with stable fixed points filled and the others open.

    One component gives the drift as a curve, and two give stream lines.

    Parameters
    ----------
    model
        With one or two components.
    bounds
        For each component, ``(low, high)``.
    ax
        By default, the axes of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> wells = mf.rule(lambda w, x: w - w**3 + x)
    >>> model = mf.Ensemble(wells, mf.Independent(x=mf.Normal()), mf.Constant(0.1), initial=0)
    >>> mf.plot.phase_portrait(model, bounds={"w": (-2, 2)}).get_xlabel()
    'w'
    """
    problem = declared(model, "phase_portrait", (Feature.CLOCK,))
    layout = problem.layout
    ends = limits(as_bounds(bounds, "bounds"), problem.layout)
    model = model._unaveraged()
    if layout.size > 2 or not np.isfinite(ends).all():
        raise ModelError(
            "phase_portrait needs finite bounds for each of one or two components; got "
            f"{brief(bounds)} for {brief(layout.labels)}."
        )
    axes = np.linspace(ends[0], ends[1], 400 if layout.size == 1 else 40).T
    drift = jump_moments(model, points=layout.split(mesh(list(axes)).T), order=1).drift.values
    drift, ax = drift * relative_gains(problem), _axes(ax)
    if layout.size == 1:
        ax.axhline(0, color="0.7", linewidth=0.8)
        ax.plot(axes[0], drift[:, 0])
    else:
        across, upwards = drift.reshape(40, 40, 2).T
        ax.streamplot(axes[0], axes[1], across, upwards, color="0.55", linewidth=0.8)
        ax.set_ylim(*ends[:, 1])
    guesses = mesh(list(np.linspace(ends[0], ends[1], 41 if layout.size == 1 else 7).T)).T
    with contextlib.suppress(ConvergenceError, UnsupportedError):  # none, or a drift that jumps
        points = fixed_points(model, guesses=layout.split(guesses))
        for kind in np.unique(points.kind):
            own = points.isel(point=points.kind == kind)
            x, y = np.pad(own.location.values, ((0, 0), (0, 2 - layout.size))).T
            ax.plot(x, y, "o", fillstyle="full" if own.stable.all() else "none", label=str(kind))
        ax.legend()
    names = [*map(_literal, layout.labels), "mean of Q"]
    ax.set(xlim=tuple(ends[:, 0]), xlabel=names[0], ylabel=names[1])
    return ax
