"""The rate at which a curve falls."""

from typing import Any

import numpy as np
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.inputs import as_interval
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Diagnostic
from masterflow._results.record import record
from masterflow._storing import storable

# These were found by trial.
_FEWEST = 4  # points in a default window
_UNSETTLED = 0.1  # the change of the slope across the window, as a share of it
_LEAST_FALL = 0.2  # of the logarithm across the window; a flatter slope counts as this

_UNDERFLOW = 1e-290  # near the least float, below which digits are lost
_CONSTANT = 1e-28  # the variance of a logarithm that differs only by rounding


def _line(x: Floats, y: Floats) -> tuple[float, float, float]:
    """Slope, intercept and R^2. Each point counts by the stretch of x around it."""
    weights = np.gradient(x) / np.gradient(x).sum()
    dx = x - weights @ x
    dy = y - weights @ y
    slope = weights @ (dx * dy) / (weights @ dx**2)
    variance = weights @ dy**2
    explained = 1 - weights @ (dy - slope * dx) ** 2 / variance if variance > _CONSTANT else 1.0
    return slope, weights @ (y - slope * x), explained


def _fit(curve: Floats, x: Floats, window: Floats | None, is_power: bool) -> Floats:
    """Decay, prefactor, R^2, the window's ends in n, and how far the slope is from settled.

    x is n or, for a power, its logarithm. The window is in x.
    """
    failed = np.full(6, np.nan)
    if window is None:
        alive = x[np.isfinite(x) & (abs(curve) > _UNDERFLOW)]
        if len(alive) < _FEWEST:
            return failed
        begin = alive[-1] - np.log(10) if is_power else (alive[0] + alive[-1]) / 2
        window = np.array([min(begin - 1e-9, alive[-_FEWEST]), alive[-1]])  # despite rounding
    inside = _is_inside(x, window) & ~np.isnan(curve)
    x = x[inside]
    curve = curve[inside]
    y = np.log(curve * np.sign(curve[:1]))  # not finite if it vanishes, diverges or changes sign
    if len(x) < 2 or not np.isfinite(y).all():
        return failed
    slope, intercept, explained = _line(x, y)
    change = 0.0
    if len(x) > 2:
        middle = np.clip(np.searchsorted(x, (x[0] + x[-1]) / 2), 1, len(x) - 2)
        change = _line(x[middle:], y[middle:])[0] - _line(x[: middle + 1], y[: middle + 1])[0]
    unsettled = abs(change) / max(abs(slope), _LEAST_FALL / np.ptp(x))
    ends = np.exp(x[[0, -1]]) if is_power else x[[0, -1]]
    return np.array([-slope, np.sign(curve[0]) * np.exp(intercept), explained, *ends, unsettled])


def _is_inside(x: Floats, window: Floats) -> Array:
    return np.asarray(np.isfinite(x) & (x >= window[0]) & (x <= window[1]))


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
    if np.iscomplexobj(values):
        raise ModelError("values must be real; got complex ones. Take abs(values), or values.real.")
    is_power = law == "power"
    values = values.sortby(dim).transpose(..., *values[dim].dims)
    abscissa: Any = (lambda n: np.log(np.maximum(n, 0))) if is_power else np.asarray
    x = abscissa(values[dim].values.astype(float))
    finite = np.isfinite(x)
    ends = None if window is None else abscissa(as_interval(window, "window"))
    usable = finite if ends is None else _is_inside(x, ends)
    fewest = _FEWEST if ends is None else 2
    if len(np.unique(x[usable])) < fewest:
        raise ModelError(
            f"A fit needs {fewest} values of {dim} in its window; got {usable.sum()}. "
            "Record more steps."
        )

    curves = values.values.astype(float)
    *fits, unsettled = np.unstack(np.apply_along_axis(_fit, -1, curves, x, ends, is_power), axis=-1)
    found = []
    if (np.isnan(fits[0]) & ~np.isnan(curves).all(axis=-1)).any():
        message = "Some curves vanish, diverge or change sign in the window. Their fits are NaN."
        found.append(Diagnostic("no_fit", message))
    worst = np.fmax.reduce(unsettled, axis=None)
    if worst > _UNSETTLED:
        message = (
            f"The slope has not settled: it changes by {worst:.0%} across the window. See "
            "local_decay; run longer, subtract a floor, or choose the window."
        )
        found.append(Diagnostic("slope_unsettled", message))

    local = np.full(curves.shape, np.nan)
    local[..., finite] = -np.gradient(np.log(abs(curves[..., finite])), x[finite], axis=-1)
    names = "decay", "prefactor", "r_squared", "window_start", "window_end", "local_decay"
    variables = {
        name: (values.dims[: np.ndim(fit)], fit, {"long_name": name.replace("_", " ")})
        for name, fit in zip(names, [*fits, local], strict=True)
    }
    notes = record("convergence_rate", found) | {"law": law}
    return storable(xr.Dataset(variables, values.coords, notes))
