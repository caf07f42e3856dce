"""Principal components, from rows that are drawn at random."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._model.draws import Draws
from masterflow._model.inputs import as_reals
from masterflow._model.labels import oriented
from masterflow._model.layout import Layout
from masterflow._model.measures import DataMeasure
from masterflow._model.schedules import Schedule
from masterflow._model.tables import FEATURE_NAMES, ROW_NAMES, as_table
from masterflow._model.types import TableLike
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats, pieces
from masterflow._sources.sources import Controlled, Finite, Signal
from masterflow._tasks import watched
from masterflow.spectral._oja import Modes, Operator, Run, leading_modes
from masterflow.spectral._report import mode_variables, report

_ROUNDING = 1e-24  # variances below this share of the total count as 0
_BATCH = 256  # rows in one product
_SAMPLED_ROWS, _SAMPLED_NUMBERS = 2**19, 2**24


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
    rows, weights, features = _draw(data, run) if isinstance(data, DataMeasure) else _read(data)
    run.check_size(rows.shape[1], "features")
    is_sample = weights is None
    found = leading_modes(_Covariance(rows, weights), run.modes, run, "the data").first(run.modes)
    floor, ranges = 1e4 * _ROUNDING * found.values[0], np.ptp(rows, axis=0)
    if found.values[-1] < floor and ((ranges > 0) & (ranges**2 < 1e4 * floor)).any():
        run.note(
            "rounding",
            "The features differ so much in scale that rounding hides the variance of mode "
            f"{(found.values < floor).argmax()}. Rescale them.",
        )
    if is_sample:
        assert isinstance(data, DataMeasure)
        found = _checked_afresh(found, _Covariance(_draw(data, run)[0], None), run)
    variables = mode_variables("feature", found.values.clip(0), found.vectors, found.residuals)
    coords = {"feature": features, "mode": np.arange(run.modes)}
    return report("principal_components", run, variables, coords)


class _Covariance(Operator):
    """``sum_r share_r x_r x_r'`` for centred rows x."""

    def __init__(self, rows: Floats, shares: Floats | None) -> None:
        self.shares = np.full(len(rows), 1 / (len(rows) - 1)) if shares is None else shares
        self.rows = rows - np.average(rows, axis=0, weights=self.shares)
        self.dimension = rows.shape[1]
        self.weights, self.work_of_a_step = np.ones(self.dimension), 2 + self.dimension / 8
        # Long rows are drawn more often and count for less, so that no outlier jolts the block.
        lengths = np.einsum("ij,ij->i", self.rows, self.rows)
        if not np.isfinite(trace := self.shares @ lengths):
            raise ModelError("The squares of the data overflow. Rescale the features.")
        stress = 1 + lengths / (trace or 1)
        self._cumulative = np.cumsum(self.shares * stress)
        self._importance = self._cumulative[-1] / stress
        self._negligible = _ROUNDING * trace or 1e-300

    def apply(self, block: Floats) -> Floats:
        return self.rows.T @ (self.shares[:, None] * (self.rows @ block))

    def best_in(self, block: Floats) -> Modes:
        # Singular values keep twice the digits of eigenvalues, which unscaled features need.
        triangle = np.linalg.qr(np.sqrt(self.shares)[:, None] * (self.rows @ block), mode="r")
        _, lengths, rotation = np.linalg.svd(triangle)
        values, block = np.pad(lengths**2, (0, len(rotation) - len(lengths))), block @ rotation.T
        residual = self.apply(block) - values * block
        for _ in range(2):  # what lies within the block is rounding
            residual -= block @ (block.T @ residual)
        return Modes(values, block, np.linalg.norm(residual, axis=0))

    def orthonormal(self, block: Floats) -> Floats:
        basis, triangle = np.linalg.qr(block)
        return np.asarray(basis * np.copysign(1, triangle.diagonal()))

    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        count, scale = min(_BATCH, most), np.maximum(values, self._negligible)
        drawn = np.searchsorted(self._cumulative, run.rng.random(count) * self._cumulative[-1])
        x = self.rows[drawn]
        image = x.T @ (self._importance[drawn, None] * (x @ block))
        if (gain := run.gain(done)) is not None:
            return block + gain * image, count, min(gain * count * scale[run.modes - 1], 1.0)
        # Each column has a gain to suit its own variance, which may be millions below the first.
        h = 1 / math.sqrt(1 + done / _BATCH / 64)
        return block + h / (_BATCH * scale) * image, count, h * count / _BATCH

    def tolerance(self, values: Floats) -> Floats:
        return 0.01 * abs(values) + 100 * self._negligible


def _read(data: Any) -> tuple[Floats, Floats, Any]:
    """The rows, the share of each, and the features' labels."""
    if isinstance(data, Mapping | pd.DataFrame):
        table = as_table(data).arrays
        rows = np.hstack([x.reshape(len(x), -1) for x in table.values()], dtype=float)
        features: Any = Layout({name: x.shape[1:] for name, x in table.items()}).labels
        features = data.columns.to_flat_index() if isinstance(data, pd.DataFrame) else features
    else:
        data = oriented(data, ROW_NAMES, FEATURE_NAMES)
        rows = as_reals(data, "data")
        if rows.ndim != 2:
            raise ModelError(f"data must be an array as (row, feature); got {brief(rows)}.")
        is_labelled = isinstance(data, xr.DataArray)
        features = data[data.dims[1]].values if is_labelled else range(rows.shape[1])
    if len(rows) < 2:
        raise ModelError(f"data must have at least two rows; got {len(rows)}.")
    return rows, np.full(len(rows), 1 / (len(rows) - 1)), pd.Index(features).rename(None)


def _draw(data: DataMeasure, run: Run) -> tuple[Floats, Floats | None, list[str]]:
    """Every datum and its probability, if they are few enough; otherwise a sample, and None."""
    fields = data._draw(draws := Draws())
    for complaint in filter(None, (check() for check in draws.checks.values())):
        run.note("stale_field", complaint)
    features = Layout({name: x.shape for name, x in fields.items()}).labels
    run.check_size(len(features), "features")
    graph = draws.graph([], fields.values())
    if any(isinstance(x, Signal | Controlled) for x in graph.needed.values()):
        raise ModelError(
            f"data must have a law that can be drawn from afresh; got {data!r}. Give the rows of "
            "data.sample(steps) instead."
        )
    sources = graph.flat_sources
    count, shares = min(_SAMPLED_ROWS, max(_SAMPLED_NUMBERS // len(features), 1024)), None
    finite = [source for source in sources if isinstance(source, Finite)]
    sizes = [source.size for source in finite]
    if len(finite) == len(sources) and (len(finite) == 1 or math.prod(sizes) <= count):
        atoms = np.indices(sizes).reshape(len(sizes), count := math.prod(sizes))
        chances = [source.probabilities[k] for source, k in zip(finite, atoms, strict=True)]
        shares = np.prod([np.ones(count), *chances], axis=0)
    rows = np.empty((count, len(features)))
    for piece in pieces(count, 2**14):
        size = piece.stop - piece.start
        if shares is None:
            inputs = [source.quantile(run.rng.random(size)) for source in sources]
        else:
            inputs = list(atoms[:, piece].astype(float))
        rows[piece] = evaluate_rows(graph.program, np.reshape(inputs, (-1, size)).T)
    if not (is_finite := np.isfinite(rows).all(axis=0)).all():
        raise ModelError(f"The field {features[is_finite.argmin()]} is inf or NaN for some data.")
    return rows, shares, features


def _checked_afresh(found: Modes, fresh: _Covariance, run: Run) -> Modes:
    """Residuals on a second sample, so that they hold the error of sampling too."""
    image = fresh.apply(found.vectors)
    squares = (fresh.rows @ found.vectors) ** 2
    error = np.maximum(
        abs(squares.mean(axis=0) - found.values), 2 * squares.std(axis=0) / math.sqrt(len(squares))
    )
    if (is_off := error > 4 * fresh.tolerance(found.values)).any():
        run.note(
            "sampling_error",
            f"A sample of {len(squares):,} rows fixes eigenvalue {is_off.argmax()} only to "
            f"{(error / found.values)[is_off][0]:.0%}: the data have heavy tails or very many "
            "features. If their variance is finite, draw a larger table and pass that.",
        )
    residuals = np.linalg.norm(image - found.values * found.vectors, axis=0)
    return Modes(found.values, found.vectors, residuals)
