"""The rate at which a curve falls."""

from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.inputs import as_interval
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic
from masterflow._results.record import record
from masterflow._storing import storable

_FEWEST, _UNSETTLED = 4, 0.1


def _line(x: Floats, y: Floats) -> Floats:
    """Slope, intercept and R^2. Each point counts by the stretch of x around it."""
    weights = np.gradient(x) / np.gradient(x).sum()
    dx, dy = x - weights @ x, y - weights @ y
    slope, spread = weights @ (dx * dy) / (weights @ dx**2), weights @ dy**2
    explained = 1 - weights @ (dy - slope * dx) ** 2 / spread if spread > 1e-28 else 1.0
    return np.array([slope, weights @ y - slope * weights @ x, explained])


def _fit(x: Floats, values: Floats, window: Floats | None, is_power: bool) -> Floats:
    """Decay, prefactor, R^2, the window's ends in x, and how far the slope is from settled."""
    if window is None:
        alive = x[np.isfinite(x) & (abs(values) > 1e-290)]  # not what has underflowed or is missing
        if len(alive) < _FEWEST:
            return np.full(6, np.nan)
        begin = alive[-1] - np.log(10) if is_power else (alive[0] + alive[-1]) / 2
        window = np.array([min(begin - 1e-9, alive[-_FEWEST]), alive[-1]])
    inside = (x >= window[0]) & (x <= window[1]) & np.isfinite(x) & ~np.isnan(values)
    x, values = x[inside], values[inside]
    if len(x) < 2 or not np.all((values * np.sign(values[0]) > 0) & np.isfinite(values)):
        return np.full(6, np.nan)
    y, middle = np.log(abs(values)), np.clip(np.searchsorted(x, (x[0] + x[-1]) / 2), 1, len(x) - 2)
    slope, intercept, explained = _line(x, y)
    halves = slice(middle + 1), slice(middle, None)
    early, late = (_line(x[half], y[half])[0] if len(x) > 2 else slope for half in halves)
    unsettled = abs(late - early) / max(abs(slope), 0.2 / np.ptp(x))
    prefactor = np.sign(values[0]) * np.exp(intercept)
    return np.array([-slope, prefactor, explained, x[0], x[-1], unsettled])


@np.errstate(all="ignore")
def convergence_rate(
    values: xr.DataArray,
    *,
    law: str = "power",
    dim: str = "step",
    window: tuple[float, float] | None = None,
) -> xr.Dataset:
    """Fit ``prefactor * n**-decay``, or ``prefactor * exp(-decay * n)``, to a curve.

    It warns if the slopes in the two halves of the window differ by more than a tenth.

    Parameters
    ----------
    values
        Such as ``result.error_mean``, for an error that goes to 0. Other dimensions are kept.
    law
        ``"power"`` or ``"exponential"``.
    dim
        The coordinate n: a dimension, or one like ``ode_time`` that runs along a dimension.
    window
        ``(low, high)`` in n. By default the last decade, or for an exponential the last half.

    Returns
    -------
    xarray.Dataset
        ``decay``, ``prefactor``, ``r_squared``, ``window_start`` and ``window_end``; and
        ``local_decay``, the slope at each n.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.PowerLaw(1), initial=0)
    >>> variance = model.evolve(mf.PerturbativeOU(), steps=1000).w_variance
    >>> round(mf.analysis.convergence_rate(variance).decay.item(), 6)
    1.0
    """
    if law not in ("power", "exponential"):
        raise ModelError(f"law must be 'power' or 'exponential'; got {law!r}.")
    if not isinstance(values, xr.DataArray) or dim not in values.coords or values[dim].ndim != 1:
        raise ModelError(
            f"values must be a DataArray with the coordinate {dim!r}, such as result.w_variance; "
            f"got {type(values).__name__} with {brief([*getattr(values, 'coords', ())])}."
        )
    (along,), is_power = values[dim].dims, law == "power"
    values = values.sortby(dim).transpose(..., along)
    scale: Any = (lambda n: np.log(np.maximum(n, 0))) if is_power else np.asarray
    x = scale(values[dim].values.astype(float))
    ends = None if window is None else scale(as_interval(window, "window"))
    usable = np.isfinite(x) if ends is None else np.isfinite(x) & (x >= ends[0]) & (x <= ends[1])
    if len(np.unique(x[usable])) < (fewest := _FEWEST if ends is None else 2):
        raise ModelError(
            f"A fit needs {fewest} values of {dim} in its window; got {usable.sum()}. "
            "Record more steps."
        )
    curves = values.values.reshape(-1, len(x)).astype(float)
    fits = np.array([_fit(x, curve, ends, is_power) for curve in curves])
    found = []
    if (np.isnan(fits[:, 0]) & ~np.isnan(curves).all(axis=1)).any():
        message = "Some curves vanish, diverge or change sign in the window. Their fits are NaN."
        found.append(Diagnostic("no_fit", message))
    if (worst := np.fmax.reduce(fits[:, 5])) > _UNSETTLED:
        message = (
            f"The slope has not settled: it changes by {worst:.0%} across the window. See "
            "local_decay; run longer, subtract a floor, or choose the window."
        )
        found.append(Diagnostic("slope_unsettled", message))
    fits[:, 3:5] = np.exp(fits[:, 3:5]) if is_power else fits[:, 3:5]
    local, finite = np.full(curves.shape, np.nan), np.isfinite(x)
    local[:, finite] = -np.gradient(np.log(abs(curves[:, finite])), x[finite], axis=1)
    one = values.isel({along: 0}, drop=True)
    names = ("decay", "prefactor", "r_squared", "window_start", "window_end")
    columns = zip(names, fits.T, strict=False)
    fitted = {name: one.copy(data=fit.reshape(one.shape)) for name, fit in columns}
    fitted["local_decay"] = values.copy(data=local.reshape(values.shape))
    for name, x in fitted.items():
        x.attrs = {"long_name": name.replace("_", " ")}
    return storable(xr.Dataset(fitted, attrs=record("convergence_rate", found) | {"law": law}))
