"""Distributions of one array: a data field, added noise, or a random start."""

import abc
import sys

import attrs
import numpy as np
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._expression.symbols import stand_in, symbols_in
from masterflow._expression.traced import Traced
from masterflow._model.draws import Draws, draw_row
from masterflow._model.inputs import as_formulas, as_numbers, as_weights, common_shape, tolerance_of
from masterflow._model.labels import (
    aligned,
    dimensions_of,
    in_order,
    merged,
    oriented,
    square,
    together,
)
from masterflow._model.values import Declared, brief
from masterflow._numerics.arrays import Array, Floats, read_only
from masterflow._numerics.blas import one_blas_thread
from masterflow._numerics.matrices import spikes_of
from masterflow._sources.sources import Finite, Flat, Gaussian

_FEW_COMPONENTS = 32  # for these, theory is shown which entries of a covariance are 0
_ISOTROPIC = 8  # from so many on, a covariance that is white but for a few spikes is seen as such


class Distribution(Declared, abc.ABC):
    """The law of one random array.

    A univariate `scipy.stats` distribution is accepted wherever a `Distribution` is.

    Examples
    --------
    >>> isinstance(mf.Normal(std=2), mf.Distribution)
    True
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""

    @abc.abstractmethod
    def _draw(self, draws: Draws) -> Traced:
        """One sample, as a function of sources."""


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Normal(Distribution):
    """Independent normal variables, ``mean + std * z``.

    Parameters
    ----------
    mean, std
        Numbers, or arrays that give the shape of a sample.

    Examples
    --------
    >>> mf.Normal(std=[1, 2]).shape
    (2,)
    """

    mean: Floats
    std: Floats

    def __init__(self, *, mean: ArrayLike = 0.0, std: ArrayLike = 1.0) -> None:
        mean, std, vars(self)["_axes"] = together(mean=mean, std=std)
        self.__attrs_init__(as_formulas(mean, "mean"), as_formulas(std, "std"))
        common_shape(mean=self.mean, std=self.std)
        if not symbols_in(self.std) and (self.std < 0).any():
            raise ModelError(f"std must be at least 0; got {brief(self.std)}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return common_shape(mean=self.mean, std=self.std)

    def _draw(self, draws: Draws) -> Traced:
        mean, std = map(draws.constants, (self.mean, self.std))
        return Traced(draws(Gaussian(), self.shape) * std + mean)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class MultivariateNormal(Distribution):
    """A normal vector with correlated components.

    Parameters
    ----------
    mean
        A vector, or one number for all components.
    covariance
        A symmetric, positive semi-definite matrix. It may be singular.

    Examples
    --------
    >>> mf.MultivariateNormal(mean=0, covariance=[[1, 0.5], [0.5, 2]]).shape
    (2,)
    """

    mean: Floats
    covariance: Floats

    @one_blas_thread()
    def __init__(self, *, mean: ArrayLike, covariance: ArrayLike) -> None:
        covariance, rows = square(covariance, "covariance")
        vars(self)["_axes"] = axes = merged(dimensions_of(mean)[:1], (rows,))
        covariance = in_order(covariance, axes[0], "covariance", "mean")
        vars(self)["_rounding"] = tolerance_of(covariance, 1)
        self.__attrs_init__(as_formulas(mean, "mean"), as_formulas(covariance, "covariance"))
        shape = self.covariance.shape
        if (
            len(shape) != 2
            or not shape[0] == shape[1] > 0
            or self.mean.shape not in ((), shape[:1])
        ):
            raise ModelError(
                f"Got a mean of shape {self.mean.shape} and a covariance of shape {shape}; "
                "give shapes (d,) and (d, d)."
            )
        vars(self)["_root"] = read_only(self._factor())
        is_large = shape[0] >= _ISOTROPIC and not symbols_in(self.covariance)
        vars(self)["_spikes"] = spikes_of(self.covariance) if is_large else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.covariance.shape[:1]

    def _factor(self) -> Floats:
        """A matrix L with ``L L' = covariance``, triangular but for the order of its rows."""
        if symbols_in(self.covariance):
            matrix = sys.modules["sympy"].Matrix(self.covariance)
            if not matrix.is_symmetric():
                raise ModelError(f"covariance must be symmetric; got {brief(self.covariance)}.")
            return np.array(matrix.cholesky(hermitian=False), object)
        scale = np.sqrt(abs(self.covariance.diagonal()))
        divisor = np.where(scale > 0, scale, 1.0)
        correlation = self.covariance / np.outer(divisor, divisor)  # the units may differ widely
        if abs(correlation - correlation.T).max() > (rounding := vars(self)["_rounding"]):
            raise ModelError(f"covariance must be symmetric; got {brief(self.covariance)}.")
        if np.linalg.eigvalsh(correlation)[0] < -rounding * len(scale):
            raise ModelError(
                f"covariance must be positive semi-definite; got {brief(self.covariance)}, which "
                f"has the eigenvalue {np.linalg.eigvalsh(self.covariance)[0]:.6g}."
            )
        lower, order, rank, _ = scipy.linalg.lapack.dpstrf(correlation, lower=True)
        return np.asarray(scale[:, None] * np.tril(lower)[np.argsort(order), :rank])

    def _draw(self, draws: Draws) -> Traced:
        factor, spikes = vars(self)["_root"], vars(self)["_spikes"]
        if spikes:  # the symmetric root, which is quicker, and shows that the rest is white
            (level, left, right), z = spikes, draws(Gaussian(), self.shape)
            if np.count_nonzero(self.covariance) == np.count_nonzero(self.covariance.diagonal()):
                own = z * np.sqrt(self.covariance.diagonal())
            else:
                values, turn = np.linalg.eigh(right.T @ left)
                excess, axes = np.sqrt(np.maximum(level + values, 0)) - level**0.5, left @ turn
                own = level**0.5 * z + (axes * excess) @ (z @ axes)
            return Traced(own + draws.constants(self.mean))
        z = draws(Gaussian(), factor.shape[1:])
        if len(factor) > _FEW_COMPONENTS:
            is_diagonal = np.count_nonzero(factor, axis=1).max() == 1
            own = z[abs(factor).argmax(axis=1)] * factor.sum(axis=1) if is_diagonal else factor @ z
            return Traced(own + draws.constants(self.mean))
        used = [(row, row != 0) for row in factor]
        rows = [z[own] @ draws.constants(row[own]) if own.any() else 0.0 for row, own in used]
        return Traced(Traced(rows) + draws.constants(self.mean))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Uniform(Distribution):
    """Independent variables that are uniform between ``low`` and ``high``.

    Parameters
    ----------
    low, high
        Numbers, or arrays that give the shape of a sample.

    Examples
    --------
    >>> mf.Uniform(low=-1)
    Uniform(low=-1.0, high=1.0)
    """

    low: Floats
    high: Floats

    def __init__(self, *, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        low, high, vars(self)["_axes"] = together(low=low, high=high)
        self.__attrs_init__(as_formulas(low, "low"), as_formulas(high, "high"))
        common_shape(low=self.low, high=self.high)
        if not symbols_in([self.low, self.high]) and (self.low > self.high).any():
            raise ModelError(f"low must not exceed high; got {self!r}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return common_shape(low=self.low, high=self.high)

    def _draw(self, draws: Draws) -> Traced:
        low, high = map(draws.constants, (self.low, self.high))
        return Traced(draws(Flat(), self.shape) * (high - low) + low)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Discrete(Distribution):
    """Finitely many atoms. Integer atoms stay integers, so they can index arrays.

    Parameters
    ----------
    values
        One atom for each first index.
    probabilities
        One for each atom, summing to 1. By default all are equal.

    Examples
    --------
    >>> mf.Discrete([1, -1], probabilities=[0.3, 0.7])
    Discrete(values=[1, -1], probabilities=[0.3, 0.7])
    """

    values: Array
    probabilities: Floats

    def __init__(self, values: ArrayLike, *, probabilities: ArrayLike | None = None) -> None:
        if len(own := dimensions_of(probabilities)) == 1:
            values = oriented(values, {own[0].name} - {None})
            probabilities = aligned(
                probabilities, "probabilities", dimensions_of(values)[:1], "values"
            )
        vars(self)["_axes"] = dimensions_of(values)[1:]
        atoms = (as_formulas if symbols_in(values) else as_numbers)(values, "values")
        if not (atoms.ndim and atoms.size):
            raise ModelError(f"values must list at least one atom; got {brief(values)}.")
        given = np.full(len(atoms), 1 / len(atoms)) if probabilities is None else probabilities
        if symbols_in(given):
            given = as_formulas(given, "probabilities")
            if given.shape != atoms.shape[:1] or not given.sum().equals(1):
                raise ModelError(
                    f"probabilities must be one for each atom, and sum to 1; got {brief(given)}."
                )
        else:
            given = as_weights(given, "probabilities", len(atoms), normalised=True)
        self.__attrs_init__(atoms, given)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.values.shape[1:]

    def _draw(self, draws: Draws) -> Traced:
        if symbols := symbols_in([self.values, self.probabilities]):
            draws.symbols |= symbols
            chances = np.abs([*map(stand_in, self.probabilities)])
            source = Finite(len(chances), chances / chances.sum(), self.probabilities)
            atom = draws(source)
            dtype = self.values.dtype if self.values.dtype != object else float
            return Traced(draws.constants(self.values), dtype)[atom]
        weights = self.probabilities if np.ptp(self.probabilities) else None
        return draw_row(draws, {"value": self.values}, weights)["value"]
