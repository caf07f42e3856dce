"""Principal components, from rows that are drawn at random (Oja, 1982)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._expression.dtypes import is_complex
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._model.draws import Draws
from masterflow._model.inputs import as_reals
from masterflow._model.labels import oriented
from masterflow._model.layout import Layout
from masterflow._model.measures import DataMeasure
from masterflow._model.schedules import Schedule
from masterflow._model.tables import FEATURE_NAMES, ROW_NAMES, as_table
from masterflow._model.types import TableLike
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Floats, pieces
from masterflow._sources import Controlled, Finite, Signal
from masterflow._tasks import watched
from masterflow.spectral._oja import TINY, Modes, Operator, Run, leading_modes
from masterflow.spectral._report import recorded, spectrum

# Variances, as shares of the largest. Singular values are good to about 1e-16, so their squares to
# about 1e-32; the margins above that are rules of thumb.
_NEGLIGIBLE = 1e-24
_DOUBTFUL = 1e-20  # of a mode
_SMALL_FEATURE = 1e-16  # the square of a feature's range

# These are rules of thumb.
_BATCH = 256  # rows in one product
_FULL_GAIN = 64 * _BATCH  # rows, after which the gain starts to fall
_TOLERANCE = 0.01  # of an eigenvalue, relative to itself
_NEGLIGIBLE_ERROR = 100  # is allowed besides, in negligible variances
_SAMPLING_TOLERANCES = 4  # so many tolerances of sampling error are warned of

# A sample of continuous data. With the most rows, a Gaussian variance is good to 0.2%.
_FEWEST_ROWS = 1024
_MOST_ROWS = 2**19
_MOST_NUMBERS = 2**24  # 128 MB
_ROWS_AT_ONCE = 2**14


@watched
def principal_components(
    data: ArrayLike | TableLike | DataMeasure,
    *,
    modes: int,
    steps: int | None = None,
    schedule: Schedule | None = None,
    seed: int | None = None,
) -> xr.Dataset:
    """The leading eigenvectors of the covariance matrix, which is never formed.

    Parameters
    ----------
    data
        An array as (row, feature); a table as for `Empirical`; or a `DataMeasure`, whose fields
        are put side by side. The mean is taken off first, and nothing is rescaled.
    modes
        The number of components.
    steps
        The number of random rows. By default the run goes on until the residual is small.
    schedule, seed
        As for `graph_partition`.

    Returns
    -------
    xarray.Dataset
        ``eigenvalue(mode)``, the variance along ``eigenvector(feature, mode)``, and
        ``residual(mode)``. For n rows of an array or a table, variances divide by n - 1.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=[1, 3, 2]))
    >>> mf.spectral.principal_components(data, modes=2, seed=0).eigenvalue.values.round(1)
    array([9., 4.])
    """
    run = Run(modes, steps, schedule, seed)
    if isinstance(data, DataMeasure):
        rows, probabilities, features = _draw(data, run)
    else:
        rows, features = _read(data)
        probabilities = None
        run.check_size(len(features), "features")
    covariance = _Covariance(rows, probabilities)
    values, vectors, residuals, _ = leading_modes(covariance, run.modes, run, "the data")
    del covariance  # it is as large as the data
    is_doubtful = values < _DOUBTFUL * values[0]
    ranges = np.ptp(rows, axis=0)
    if is_doubtful.any() and any((ranges > 0) & (ranges**2 < _SMALL_FEATURE * values[0])):
        run.note(
            "rounding",
            "The features differ so much in scale that rounding hides the variance of mode "
            f"{is_doubtful.argmax()}. Rescale them.",
        )
    if isinstance(data, DataMeasure) and probabilities is None:
        residuals = _Covariance(_draw(data, run)[0], None).check(values, vectors, run)
    result = spectrum(values.clip(0), vectors, residuals, "feature", features)
    return recorded(result, "principal_components", run)


class _Covariance(Operator):
    """``sum_r share_r x_r x_r'`` for centred rows x. By default each share is ``1 / (n - 1)``."""

    def __init__(self, rows: Floats, shares: Floats | None) -> None:
        count, self.dimension = rows.shape
        self.shares = np.full(count, 1 / (count - 1)) if shares is None else shares
        self.rows = rows - np.average(rows, axis=0, weights=self.shares)
        self.weights = np.ones(self.dimension)
        self.work_of_a_step = 2 + self.dimension / 8  # in steps along an edge; a rule of thumb
        squares = np.einsum("ij,ij->i", self.rows, self.rows)
        trace = self.shares @ squares
        if not np.isfinite(trace):
            raise ModelError("The squares of the data overflow. Rescale the features.")
        # Long rows are drawn more often and count for less, so that no outlier jolts the block.
        frequency = 1 + squares / (trace or 1)
        self._cumulative = np.cumsum(self.shares * frequency)
        self._importance = self._cumulative[-1] / frequency
        self._negligible = _NEGLIGIBLE * trace or TINY

    def _residual(self, values: Floats, vectors: Floats) -> Floats:
        return self.rows.T @ (self.shares[:, None] * (self.rows @ vectors)) - values * vectors

    def orthonormal(self, block: Floats) -> Floats:
        basis, triangle = np.linalg.qr(block)
        return np.asarray(basis * np.copysign(1, triangle.diagonal()))

    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        count = min(_BATCH, most)
        drawn = np.searchsorted(self._cumulative, run.rng.random(count) * self._cumulative[-1])
        x = self.rows[drawn]
        image = x.T @ (self._importance[drawn, None] * (x @ block))
        scale = np.maximum(values, self._negligible)
        gain = run.gain(done)
        if gain is not None:
            return block + gain * image, count, min(gain * count * scale[run.modes - 1], 1.0)
        # Each column has a gain to suit its own variance, which may be millions below the first.
        h = 1 / math.sqrt(1 + done / _FULL_GAIN) / _BATCH
        return block + h / scale * image, count, h * count

    def ritz_modes(self, block: Floats) -> Modes:
        # Singular values keep twice the digits of eigenvalues, which unscaled features need.
        triangle = np.linalg.qr(np.sqrt(self.shares)[:, None] * (self.rows @ block), mode="r")
        _, singular, rotation = np.linalg.svd(triangle)
        values = np.pad(singular**2, (0, len(rotation) - len(singular)))  # there may be few rows
        block = block @ rotation.T
        residual = self._residual(values, block)
        for _ in range(2):  # what lies within the block is rounding
            residual -= block @ (block.T @ residual)
        return Modes(values, block, np.linalg.norm(residual, axis=0))

    def tolerance(self, values: Floats) -> Floats:
        return _TOLERANCE * values + _NEGLIGIBLE_ERROR * self._negligible

    def check(self, values: Floats, vectors: Floats, run: Run) -> Floats:
        """The residuals of modes from another sample, which hold the error of sampling too."""
        squares = (self.rows @ vectors) ** 2
        stderr = squares.std(axis=0) / math.sqrt(len(squares))
        error = np.maximum(abs(squares.mean(axis=0) - values), 2 * stderr)
        is_off = error > _SAMPLING_TOLERANCES * self.tolerance(values)
        if is_off.any():
            k = is_off.argmax()
            run.note(
                "sampling_error",
                f"A sample of {len(squares):,} rows fixes eigenvalue {k} only to "
                f"{error[k] / values[k]:.0%}: the data have heavy tails or very many features. If "
                "their variance is finite, draw a larger table and pass that.",
            )
        return np.asarray(np.linalg.norm(self._residual(values, vectors), axis=0))


def _read(data: Any) -> tuple[Floats, Any]:
    """The rows of an array or a table, and the labels of its features."""
    if isinstance(data, Mapping | pd.DataFrame):
        table = as_table(data).arrays
        rows = np.hstack([x.reshape(len(x), -1) for x in table.values()], dtype=float)
        features: Any = Layout({name: x.shape[1:] for name, x in table.items()}).labels
    else:
        data = oriented(data, ROW_NAMES, FEATURE_NAMES)
        rows = as_reals(data, "data")
        if rows.ndim != 2:
            raise invalid("data", "be an array as (row, feature)", rows)
        features = np.arange(rows.shape[1])
    if len(rows) < 2:
        raise ModelError(f"data must have at least two rows; got {len(rows)}.")
    if isinstance(data, pd.DataFrame):
        features = data.columns.to_flat_index().rename(None)
    if isinstance(data, xr.DataArray):
        features = data[data.dims[1]].values
    return rows, features


def _draw(data: DataMeasure, run: Run) -> tuple[Floats, Floats | None, list[str]]:
    """Rows, their probabilities, and the labels of the features.

    The rows are all possible data, if those are few enough. Otherwise they are a sample, and the
    probabilities are None.
    """
    draws = Draws()
    fields = data._draw(draws)
    for check in draws.checks.values():
        if complaint := check():
            run.note("stale_field", complaint)
    if is_complex([*fields.values()]):
        raise ModelError(f"data must be real; got {data!r}. For complex data, use mf.rules.oja.")
    features = Layout({name: x.shape for name, x in fields.items()}).labels
    run.check_size(len(features), "features")
    graph = draws.graph([], fields.values())
    if any(isinstance(x, Signal | Controlled) for x in graph.needed.values()):
        raise ModelError(
            f"data must have a law that can be drawn from afresh; got {data!r}. Give the rows of "
            "data.sample(steps) instead."
        )
    sources: Any = graph.flat_sources
    count = np.clip(_MOST_NUMBERS // len(features), _FEWEST_ROWS, _MOST_ROWS)
    sizes = [x.size for x in sources if isinstance(x, Finite)]
    probabilities: Any = None
    if len(sizes) == len(sources) and (len(sizes) == 1 or math.prod(sizes) <= count):
        count = math.prod(sizes)
        atoms = np.indices(sizes, float).reshape(len(sizes), count)
        probabilities = np.ones(1)
        for source in sources:
            probabilities = np.kron(probabilities, source.probabilities)
    rows = np.empty((count, len(features)))
    for piece in pieces(count, _ROWS_AT_ONCE):
        size = piece.stop - piece.start
        if probabilities is None:
            inputs = np.array([x.quantile(run.rng.random(size)) for x in sources])
        else:
            inputs = atoms[:, piece]
        rows[piece] = evaluate_rows(graph.program, inputs.T)
    is_finite = np.isfinite(rows).all(axis=0)
    if not is_finite.all():
        raise ModelError(f"The field {features[is_finite.argmin()]} is inf or NaN for some data.")
    return rows, probabilities, features
