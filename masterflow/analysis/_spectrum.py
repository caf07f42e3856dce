"""Power spectra, from autocovariances."""

from typing import Any, NamedTuple

import numpy as np
import scipy
import xarray as xr

from masterflow._errors import ModelError
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._results.naming import require_distinct
from masterflow._results.record import runs_of
from masterflow._simulation.sample import coverage_factor
from masterflow._storing import storable

_FEWEST_FREQUENCIES = 256  # between 0 and 1/2, so that a curve looks smooth
_FEWEST_LAGS = 4  # past lag 0; fewer do not show how the rest decay
# These were found by trial.
_MOST_MODES = 32  # exponentials by which the lags are continued
_RESOLVED = 1e-6  # of a theory's strongest mode: one past this is real, whatever the errors
_ROUNDING = 1e-13  # of the variance
_MISFIT = 1e-3  # of the variance, by which those modes may miss a lag beyond its error
_CORRELATION_TIMES = 4  # after which a mode has 2% of its power left
_MARGIN = 2  # on the lags that are left out
_SAMPLING_MARGINS = (1.35, 1.1)  # far from the peak, whose error leaks there; and at it


class _Run(NamedTuple):
    """What is known of the lags beyond the last. Most is from the attribute ``runs``, or NaN."""

    stderr: float  # of the quantity's mean
    members: float
    averaged_steps: float
    correlation_time: float  # of the slowest component of the state
    delay: float  # of the data and of the state together
    epoch: float  # as `RandomGraph` has it


def power_spectrum(result: xr.Dataset, quantity: str) -> xr.Dataset:
    """The sum of ``C(k) exp(-2 pi i f k)`` over all lags k, where C is the autocovariance.

    The frequency f is in cycles a step. It runs from 0 to 1/2 for a real quantity, and from -1/2
    for a complex one. The variance is the integral of the power from -1/2 to 1/2.

    The sum stops at the result's last lag. The uncertainty allows for the later ones, so if it is
    large, ask for more lags. Beyond the decay of C they only add noise to a simulation.

    Parameters
    ----------
    result
        From `Ensemble.stationary` with a count of ``lags``, perhaps through `compare` or `sweep`.
    quantity
        The name of a part or an observable.

    Returns
    -------
    xarray.Dataset
        ``power`` and ``power_uncertainty``, with ``frequency`` in place of ``lag``.

    Raises
    ------
    ModelError
        If the quantity has no autocovariance, or the lags have gaps.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, 0.1, initial=0)
    >>> spectrum = mf.analysis.power_spectrum(model.stationary(lags=200), "w")
    >>> spectrum.power.sel(frequency=[0, 0.5]).values.round(5)  # 1 and 1/361
    array([1.     , 0.00277])
    """
    name = f"{quantity}_autocovariance"
    variables = [*map(str, result)] if isinstance(result, xr.Dataset) else []
    is_whole = {name, f"{name}_uncertainty"} <= {*variables}
    if not (is_whole and "lag" in result[name].dims and result[name].size):
        known = [
            x.removesuffix("_autocovariance") for x in variables if x.endswith("_autocovariance")
        ]
        raise ModelError(
            "This needs a whole result with the autocovariance of the quantity and its "
            f"uncertainty, as from model.stationary(lags=200); got {quantity!r}, and this "
            f"{type(result).__name__} has those of {known}."
        )
    lags = result.lag.values
    if not np.array_equal(lags, np.arange(len(lags))):
        raise ModelError(
            f"A spectrum needs every lag from 0 on; got {brief(lags)}. Give a count, as in "
            "lags=200."
        )
    require_distinct(
        [*{*map(str, result[name].coords), *map(str, result[name].dims)}, "frequency"],
        "its dimension or label first",
    )
    cells = _FEWEST_FREQUENCIES * 2 ** (len(lags) // _FEWEST_FREQUENCIES).bit_length()
    places = np.arange(-cells if np.iscomplexobj(result[name]) else 0, cells + 1)
    settings = _settings(result, _Run._fields[1:])
    power, error = xr.apply_ufunc(
        lambda c, u, *x: tuple(y[places] for y in _spectrum(c, u, _Run(*x), 2 * cells)),
        result[name],
        result[f"{name}_uncertainty"],
        result.get(f"{quantity}_mean_stderr", np.nan),
        *settings,
        input_core_dims=[["lag"]] * 2 + [[]] * len(_Run._fields),
        output_core_dims=[["frequency"]] * 2,
        vectorize=True,
        keep_attrs=False,
    )
    text = f"power of {quantity}"
    spectrum = xr.Dataset(
        {
            "power": power.assign_attrs(long_name=text),
            "power_uncertainty": error.assign_attrs(long_name=f"uncertainty of the {text}"),
        },
        {"frequency": ("frequency", places / (2 * cells), {"long_name": "cycles a step"})},
        result.attrs | {"kind": "power_spectrum"},
    )
    return storable(spectrum)


def _settings(result: xr.Dataset, names: tuple[str, ...]) -> list[xr.DataArray]:
    """Those of the run behind each slice of a result, or NaN."""
    found = [xr.DataArray(np.nan)] * len(names)
    for run in runs_of(result):
        is_other: Any = xr.DataArray(False)
        for dim, label in run.get("at", {}).items():
            if dim in result.coords:
                is_other = is_other | (result[dim] != label)
        pairs = zip(names, found, strict=True)
        found = [x.where(is_other, run[name]) if name in run else x for name, x in pairs]
    return found


def _summed(values: Array, size: int) -> Floats:
    """Over the lags of both signs, at the frequencies k / size."""
    return np.asarray(2 * scipy.fft.fft(values, size).real - values[0].real)


@np.errstate(all="ignore")
def _spectrum(values: Array, errors: Floats, run: _Run, size: int) -> tuple[Floats, Floats]:
    """The power and its uncertainty, from one autocovariance."""
    if np.isfinite(values[0]):  # in a sweep, a run with fewer lags is padded
        count = np.flatnonzero(~np.isnan(values))[-1] + 1
        values = values[:count]
        errors = errors[:count]
    power = _summed(values, size)
    if not np.isfinite(values + errors).all():
        return power, np.where(np.isnan(power), np.nan, np.inf)
    turns = np.exp(-2j * np.pi * np.arange(size) / size)
    # Later lags that fall steadily from C add at most C times this.
    leverage = 2 / abs(1 - turns)
    left_out = _left_out(values, errors, turns, run)
    # Each epoch has the same sum, so its slowest waves are missing.
    if len(values) <= 2 * run.epoch:
        left_out += np.fmin(1, leverage / run.epoch) * abs(power[0])
    error = _summed(errors, size)[0]  # if they have one sign at all lags, as a theory's may
    if not run.members > 1:
        return power, error + left_out
    sampling = np.minimum(_sampling_error(power, errors, np.isrealobj(values)), error)
    # A slow mode may hide in the noise of single lags. The scatter of the members' own averages
    # shows it, since that is the power at frequency 0 with all lags.
    at_zero = run.stderr**2 * run.members * run.averaged_steps
    noise = coverage_factor(int(run.members)) * np.sqrt(2 / run.members) * at_zero
    gap = abs(at_zero - power[0])
    is_cut_short = len(values) < _CORRELATION_TIMES * run.correlation_time
    if is_cut_short or gap > np.hypot(noise, sampling[0]):
        level = abs(values[-1]) + errors[-1]
        left_out = np.maximum(left_out, np.fmin(gap + noise, level * leverage))
    return power, sampling + left_out


def _sampling_error(power: Floats, errors: Floats, is_real: bool) -> Floats:
    """From the errors of the lags, which are correlated as Bartlett (1946) found.

    The variance of the power goes as the squared power, blurred by the squared transform of the
    window of lags. By Parseval's theorem its mean is the sum of the variances of the lags.
    """
    size = len(power)
    window = _summed(np.ones(len(errors)), size)
    shape = abs(scipy.fft.ifft(scipy.fft.fft(power**2) * scipy.fft.fft(window**2)))
    if is_real:  # the errors at f and -f are one, and near 0 and 1/2 they add up
        shape *= 1 + (window[2 * np.arange(size) % size] / window[0]).clip(0)
    total = _summed(errors**2, size)[0]
    margin = np.interp(shape, [0, shape.max()], _SAMPLING_MARGINS)
    return np.asarray(margin * np.sqrt(total * np.nan_to_num(shape / shape.mean())))


def _left_out(values: Array, errors: Floats, turns: Array, run: _Run) -> Floats:
    """What later lags may add. The known ones are continued as a sum of exponentials ``b z**k``.

    The factors z come from the shift of a Hankel matrix by one lag (Hua and Sarkar, 1990).
    """
    # White noise adds to lag 0, and its echoes to the lags up to the delay.
    first = 1 + int(np.nan_to_num(run.delay))
    later = values[first:]
    errors = errors[first:]
    if len(later) < _FEWEST_LAGS:
        return np.full(len(turns), np.inf if values[0] else 0.0)
    width = len(later) // 2
    shifts = np.unique(np.linspace(0, width - 1, _MOST_MODES).round().astype(int))
    places = np.arange(len(later) - width + 1)[:, None] + shifts
    modes, strengths, _ = np.linalg.svd(later[places], full_matrices=False)
    noise = np.linalg.norm(errors[places])
    if not run.members > 1:
        noise = min(noise, _RESOLVED * strengths[0])
    modes = modes[:, strengths > noise + _ROUNDING * abs(values[0]) * places.size**0.5]
    z = np.linalg.eigvals(np.linalg.lstsq(modes[:-1], modes[1:])[0])
    z = z / np.maximum(abs(z), 1)
    waves = z ** np.arange(len(later))[:, None]
    amplitudes = np.linalg.lstsq(waves, later)[0]
    misfit = abs(waves @ amplitudes - later) - _MISFIT * abs(values[0])
    if np.mean(misfit[width:] > _MARGIN * errors[width:]) > 1 / 2:  # as for many sharp lines
        return np.full(len(turns), np.inf)
    tails = abs(amplitudes * z ** len(later)) / abs(1 - z * turns[:, None])
    return np.asarray(2 * _MARGIN * np.nan_to_num(tails, posinf=np.inf).sum(axis=1))
