"""Pictures of results and models. Each function returns the Matplotlib axes that it drew on."""

import contextlib
import itertools
import math
from collections.abc import Hashable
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

# What the eye can still tell apart.
_MOST_CURVES = 40
_MOST_STEPS = 6  # of a density
_MOST_PATHS = 20  # beside each curve
_CYCLE_COLOURS = 10  # in Matplotlib's default cycle; more curves get shades of a colour map
_FARTHEST_MEAN = 1000  # times the quantiles; one that blows up would flatten them
_LEGEND_INSIDE = 7  # entries; a longer legend stands beside the axes
_LEGEND_ROWS = 21

# Laws that agree would hide one another, if all were drawn alike.
_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 4)))
_CONTOURS = np.array([0.05, 0.25, 0.5, 0.75])  # shares of the peak
# By the number of components: the points along each axis for the flow, and for guesses.
_PORTRAIT_POINTS = {1: (400, 41), 2: (40, 7)}
_BAND: dict[str, Any] = {"alpha": 0.25, "linewidth": 0}


class _Curve(NamedTuple):
    """One slice of a result."""

    label: str
    method: str  # the label's word for the propagator
    case: str  # the rest of it: components, steps and swept values
    values: xr.Dataset


def _curves(result: xr.Dataset, name: str, along: list[str]) -> list[_Curve]:
    """The slices across a variable's other dimensions, but for those that are all NaN."""
    sizes = {dim: size for dim, size in result[name].sizes.items() if dim not in along}
    count = math.prod(sizes.values())
    if count > _MOST_CURVES:
        raise ModelError(
            f"That would be {count} curves, along {list(sizes)}; at most {_MOST_CURVES} are drawn. "
            "Choose some with result.sel or result.isel."
        )
    curves = []
    for index in np.ndindex(*sizes.values()):
        place = dict(zip(sizes, index, strict=True))
        curve = result.isel(place)
        if curve[name].notnull().any():
            words = {dim: _word(dim, result[dim].values[k]) for dim, k in place.items()}
            label = ", ".join(words.values()) or _literal(np.asarray(curve.get("propagator", name)))
            method = words.pop("propagator", "")
            curves.append(_Curve(label, method, ", ".join(words.values()), curve))
    return curves


def _in_halves(result: xr.Dataset, names: list[str]) -> xr.Dataset:
    """With the real and the imaginary parts of some variables along a new dimension."""
    sides = xr.DataArray(["real", "imag"], dims=" side")  # no quantity's dimension has this name
    own = {x: xr.concat([result[x].real, result[x].imag], sides) for x in names if x in result}
    return result.assign(own)


def _word(dim: Hashable, label: Any) -> str:
    return _literal(label if isinstance(label, str) else f"{dim} = {brief(label)}")


def _literal(text: object) -> str:
    """Text that Matplotlib will not read as a formula."""
    return str(text).replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _in_decibels(values: Any) -> Any:
    return 10 * np.log10(values.where(values > 0))


def _legend(ax: Axes, colours: dict[str, Any], dashes: dict[str, Any]) -> None:
    """With both colours and line styles, it explains each once."""
    keys = ax.get_legend_handles_labels()[0]
    if len(colours) > 1 and len(dashes) > 1:
        keys = [Line2D([], [], color=x, label=name) for name, x in colours.items()]
        keys += [Line2D([], [], color="0.3", linestyle=x, label=name) for name, x in dashes.items()]
    if len(keys) > _LEGEND_INSIDE:
        columns = 1 + len(keys) // _LEGEND_ROWS
        ax.legend(
            handles=keys, ncols=columns, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small"
        )
    elif keys:
        ax.legend(handles=keys)


def _bands(curve: xr.Dataset, quantity: str, decibels: bool) -> list[tuple[Any, Any]]:
    """Between pairs of quantiles, of which a lone one pairs with itself; or about the mean."""
    if f"{quantity}_quantile" in curve:
        ranked = curve[f"{quantity}_quantile"].sortby("quantile").transpose("quantile", ...)
        others = [x for x in ranked if x["quantile"] != 0.5]
        return [*zip(others[: (len(others) + 1) // 2], others[::-1], strict=False)]
    name = f"{quantity}_mean"
    mean = curve[name]
    # A result that was stored without uncertainties may have standard errors.
    band = curve.get(f"{name}_uncertainty", 2 * curve.get(f"{name}_stderr", np.nan))
    return [(np.maximum(mean - band, mean / 10) if decibels else mean - band, mean + band)]


def learning_curve(
    result: xr.Dataset,
    quantity: str,
    *,
    decibels: bool = False,
    log_steps: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean of a quantity against the step, with its uncertainty as a band.

    If the result has quantiles, the bands lie between them instead: the outermost two, the next
    two, and so on. The median is then the curve, if it is among them, and the mean a thin line.

    Each component and swept value has one colour, and each propagator one line style. Sample paths
    are drawn faintly, where the result has them. The scale is logarithmic if the curves are
    positive and span more than a decade. A complex quantity gives a curve for its real part, and
    one for its imaginary part.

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
    if name not in result or "step" not in result[name].dims:
        means = [x for x in map(str, result) if x.endswith("_mean") and "step" in result[x].dims]
        raise ModelError(
            f"quantity must have a mean at each step, as in a result of evolve; got {quantity!r}, "
            f"and this result has {[x.removesuffix('_mean') for x in means]}."
        )
    if np.iscomplexobj(result[name]):
        result = _in_halves(result, [name, f"{quantity}_paths"])
    if log_steps:
        result = result.isel(step=result.step > 0)
    ranked = f"{quantity}_quantile"
    statistic = "mean"
    drawn = [result[name]]
    if "quantile" not in result.coords or not result["quantile"].size:  # none is left to name
        result = result.drop_vars(ranked, errors="ignore")
    if ranked in result:
        if "quantile" not in result[ranked].dims:  # one level was selected
            result = result.assign({ranked: result[ranked].expand_dims("quantile")})
        result = result.assign({ranked: result[ranked].where(np.isfinite)})
        drawn.append(result[ranked])
        if 0.5 in result["quantile"]:
            statistic = "median"
            result = result.assign(
                {f"{quantity}_median": result[ranked].sel(quantile=0.5, drop=True)}
            )
    values = np.concatenate([x.values.ravel() for x in drawn])
    least = np.fmin.reduce(values, initial=np.inf)
    most = np.fmax.reduce(values, initial=-np.inf)
    if decibels and (result[f"{quantity}_{statistic}"] < 0).any():
        raise ModelError(
            f"Decibels need a quantity that is not negative; the {statistic} of {quantity} reaches "
            f"{result[f'{quantity}_{statistic}'].min().item():.3g}. Observe its square."
        )
    curves = _curves(result, f"{quantity}_{statistic}", ["step"])
    dashes = dict(zip(dict.fromkeys(x.method for x in curves), itertools.cycle(_DASHES)))
    colours: dict[str, Any] = {x.case: None for x in curves}  # None is the next of the cycle
    if len(colours) > _CYCLE_COLOURS:
        shades = plt.get_cmap("viridis")(np.linspace(0, 0.9, len(colours)))
        colours = dict(zip(colours, shades, strict=True))
    shown = _in_decibels if decibels else lambda x: x
    ax = _axes(ax)
    for label, method, case, curve in curves:
        centre = shown(curve[f"{quantity}_{statistic}"])
        (line,) = ax.plot(curve.step, centre, label=label, ls=dashes[method], c=colours[case])
        colour = line.get_color()
        if len(colours) > 1:  # with a single case, each method has a colour too
            colours[case] = colour
        if statistic == "median":
            mean = curve[name].where(abs(curve[name]) <= _FARTHEST_MEAN * abs(curve[ranked]).max())
            ax.plot(curve.step, shown(mean), ls=dashes[method], c=colour, linewidth=0.5)
        for low, high in _bands(curve, quantity, decibels):
            if low is high:
                ax.plot(curve.step, shown(low), ls=":", c=colour)
            else:
                ax.fill_between(curve.step, shown(low), shown(high), color=colour, **_BAND)
        paths = curve.get(f"{quantity}_paths")
        if paths is not None and paths.notnull().any():
            paths = shown(paths.head(member=_MOST_PATHS).transpose("step", "member"))
            ax.plot(curve.step, paths, color=colour, alpha=0.3, linewidth=0.5, zorder=1)
    if not decibels and 0 < 10 * least < most:
        ax.set_yscale("log")
        ax.set_ylim(bottom=least / 2)  # a band may reach down to 0
    ax.set(xlabel="step", ylabel=_literal(f"{statistic} of {quantity}{', dB' if decibels else ''}"))
    if log_steps:
        ax.set_xscale("log")
    _legend(ax, colours, dashes)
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
    steps = result.sizes.get("step", 0)
    if steps > _MOST_STEPS:
        rows = np.linspace(0, steps - 1, _MOST_STEPS + 1)[1:]  # the first is often a spike
        result = result.isel(step=rows.round().astype(int))
    curves = _curves(result.transpose(..., *binned[::-1]), "density", binned)
    cells = [result[name] for name in binned]
    ax = _axes(ax)
    for (label, _, _, curve), dashes in zip(curves, itertools.cycle(_DASHES)):
        density = curve.density.values
        band = np.asarray(curve.get("density_uncertainty", np.nan))
        if len(binned) == 1:
            (line,) = ax.plot(*cells, density, linestyle=dashes, label=label)
            top = 1.5 * result.density.max().item()  # a wide band must not flatten the curves
            low = np.maximum(density - band, density.clip(max=0))
            high = np.minimum(density + band, top)
            ax.fill_between(cells[0], low, high, color=line.get_color(), **_BAND)
        else:
            (line,) = ax.plot([], [], linestyle=dashes, label=label)  # for the legend
            colours = [line.get_color()]
            levels = _CONTOURS * (curves[0].values.density.max().item() or 1.0)
            ax.contour(*cells, density, levels, colors=colours, linestyles=[dashes])
            # A contour may lie wherever its level is within the uncertainty of the density.
            slack = band - abs(density[..., None] - levels).min(axis=-1)
            if (slack > 0).any():
                ax.contourf(*cells, slack, [0, np.inf], colors=colours, alpha=0.15)
    names = [*map(_literal, binned), "probability density"]
    ax.set(xlabel=names[0], ylabel=names[1])
    if curves:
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
    low, high = limits(as_bounds(bounds, "bounds"), layout)
    if layout.size > 2 or not np.isfinite([low, high]).all():
        raise ModelError(
            "phase_portrait needs finite bounds for each of one or two components; got "
            f"{brief(bounds)} for {brief(layout.labels)}."
        )

    def grid(count: int) -> dict[str, Any]:
        return layout.split(mesh(list(np.linspace(low, high, count).T)).T)

    model = model._unaveraged()
    for_flow, for_guesses = _PORTRAIT_POINTS[layout.size]
    ticks = np.linspace(low, high, for_flow).T
    drift = jump_moments(model, points=grid(for_flow), order=1).drift.values
    flow = drift * relative_gains(problem)
    ax = _axes(ax)
    if layout.size == 1:
        ax.axhline(0, color="0.7", linewidth=0.8)
        ax.plot(*ticks, flow)
    else:
        across, upwards = flow.reshape(for_flow, for_flow, 2).T
        ax.streamplot(ticks[0], ticks[1], across, upwards, color="0.55", linewidth=0.8)
        ax.set_ylim(low[1], high[1])
    with contextlib.suppress(ConvergenceError, UnsupportedError):  # none, or a drift that jumps
        for kind, points in fixed_points(model, guesses=grid(for_guesses)).groupby("kind"):
            location = points.location.reindex(component=layout.labels, fill_value=0)  # a velocity
            x, y = np.pad(location, [(0, 0), (0, 2 - layout.size)]).T
            ax.plot(x, y, "o", fillstyle="full" if points.stable.all() else "none", label=kind)
        ax.legend()
    names = [*map(_literal, layout.labels), "mean of Q"]
    ax.set(xlim=(low[0], high[0]), xlabel=names[0], ylabel=names[1])
    return ax
