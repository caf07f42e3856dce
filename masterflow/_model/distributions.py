"""Distributions of one array: a data field, added noise, or a random start."""

import abc
import functools
import math
import sys
from typing import Any

import attrs
import numpy as np
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._expression.symbols import stand_in, symbols_in
from masterflow._expression.traced import Traced, paired
from masterflow._model.draws import Draws, draw_row
from masterflow._model.inputs import (
    as_formulas,
    as_inexact,
    as_numbers,
    as_weights,
    common_shape,
    tolerance_of,
)
from masterflow._model.labels import (
    UNLABELLED,
    Dimensions,
    dimensions_of,
    in_order,
    merged,
    oriented,
    square,
    together,
)
from masterflow._model.values import Declared, invalid
from masterflow._numerics.arrays import Array, Floats, read_only
from masterflow._numerics.blas import one_blas_thread
from masterflow._numerics.matrices import spikes_of
from masterflow._sources import Finite, Flat, Gaussian

# Both are choices, with no derivation.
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

    _axes: Dimensions = ()  # the labels of one sample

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
    _axes: Dimensions

    def __init__(self, *, mean: ArrayLike = 0.0, std: ArrayLike = 1.0) -> None:
        mean, std, axes = together(mean=mean, std=std)
        self.__attrs_init__(as_formulas(mean, "mean"), as_formulas(std, "std"), axes)
        common_shape(mean=self.mean, std=self.std)
        if not symbols_in(self.std) and (self.std < 0).any():
            raise invalid("std", "be at least 0", self.std)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return common_shape(mean=self.mean, std=self.std)

    def _draw(self, draws: Draws) -> Traced:
        z = draws(Gaussian(), self.shape)
        return Traced(z * draws.constants(self.std) + draws.constants(self.mean))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class ComplexNormal(Distribution):
    """Independent circular normal variables, with ``E |z - mean|**2 = std**2``.

    The real and the imaginary part are independent, each with the variance ``std**2 / 2``.

    Parameters
    ----------
    mean, std
        Numbers, or arrays that give the shape of a sample. The mean may be complex.

    Examples
    --------
    >>> mf.ComplexNormal(mean=1j, std=[1, 2]).shape
    (2,)
    """

    mean: Array
    std: Floats
    _halves: tuple[Normal, Normal]
    _axes: Dimensions

    def __init__(self, *, mean: ArrayLike = 0.0, std: ArrayLike = 1.0) -> None:
        mean, std, axes = together(mean=mean, std=std)
        centre = as_inexact(mean, "mean")
        spread = Normal(std=std).std
        real = Normal(mean=centre.real, std=spread * math.sqrt(0.5))
        self.__attrs_init__(centre, spread, (real, Normal(mean=centre.imag, std=real.std)), axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._halves[0].shape

    def _draw(self, draws: Draws) -> Traced:
        return paired(*(x._draw(draws) for x in self._halves))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class MultivariateNormal(Distribution):
    """A normal vector with correlated components, ``mean + L z`` with ``L L' = covariance``.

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
    _axes: Dimensions
    _factor: Floats
    _spikes: tuple[float, Floats, Floats] | None  # c, U and V, if the covariance is c I + U V'

    @one_blas_thread()
    def __init__(self, *, mean: ArrayLike, covariance: ArrayLike) -> None:
        covariance, rows = square(covariance, "covariance")
        axes = merged(dimensions_of(mean)[:1], (rows,))
        covariance = in_order(covariance, [0, 1], axes[0].labels, "covariance", "mean")
        centre = as_formulas(mean, "mean")
        matrix = as_formulas(covariance, "covariance")
        shape = matrix.shape
        if len(shape) != 2 or not shape[0] == shape[1] > 0 or centre.shape not in ((), shape[:1]):
            raise ModelError(
                f"Got a mean of shape {centre.shape} and a covariance of shape {shape}; give "
                "shapes (d,) and (d, d)."
            )
        factor = _cholesky(matrix, tolerance_of(covariance, 1))
        is_large = len(matrix) >= _ISOTROPIC and not symbols_in(matrix)
        spikes = spikes_of(matrix) if is_large else None
        self.__attrs_init__(centre, matrix, axes, read_only(factor), spikes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.covariance.shape[:1]

    def _draw(self, draws: Draws) -> Traced:
        return Traced(self._deviation(draws) + draws.constants(self.mean))

    def _deviation(self, draws: Draws) -> Any:
        """L z, written so that theory sees the structure of the covariance."""
        if not self._spikes and len(self._factor) <= _FEW_COMPONENTS:
            z = draws(Gaussian(), self._factor.shape[1:])
            rows = zip(self._factor, self._factor != 0, strict=True)
            return Traced([z[k] @ draws.constants(row[k]) if k.any() else 0.0 for row, k in rows])
        variances = self.covariance.diagonal()
        if np.count_nonzero(self.covariance) == np.count_nonzero(variances):
            return draws(Gaussian(), self.shape) * np.sqrt(variances)
        if not self._spikes:
            return self._factor @ draws(Gaussian(), self._factor.shape[1:])
        # The symmetric root is quicker, and shows that the rest is white.
        level, left, right = self._spikes
        excess, turn = np.linalg.eigh(right.T @ left)
        directions = left @ turn
        stretch = np.sqrt(np.maximum(level + excess, 0)) - level**0.5
        z = draws(Gaussian(), self.shape)
        return level**0.5 * z + (directions * stretch) @ (z @ directions)


def _cholesky(covariance: Floats, rounding: float) -> Any:
    """L with ``L L' = covariance``, by Cholesky's method with pivoting.

    It has as many columns as the rank, and is triangular but for the order of its rows.
    """
    if symbols_in(covariance):
        matrix = sys.modules["sympy"].Matrix(covariance)
        if not matrix.is_symmetric():
            raise invalid("covariance", "be symmetric", covariance)
        return np.array(matrix.cholesky(hermitian=False), object)
    scale = np.sqrt(abs(covariance.diagonal()))
    divisor = np.where(scale > 0, scale, 1.0)
    correlation = covariance / np.outer(divisor, divisor)  # the units may differ widely
    if abs(correlation - correlation.T).max() > rounding:
        raise invalid("covariance", "be symmetric", covariance)
    if np.linalg.eigvalsh(correlation)[0] < -rounding * len(scale):
        cause = f"It has the eigenvalue {np.linalg.eigvalsh(covariance)[0]:.6g}."
        raise invalid("covariance", "be positive semi-definite", covariance, cause)
    lower, order, rank, _ = scipy.linalg.lapack.dpstrf(correlation, lower=True)
    return scale[:, None] * np.tril(lower)[np.argsort(order), :rank]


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
    _axes: Dimensions

    def __init__(self, *, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        low, high, axes = together(low=low, high=high)
        self.__attrs_init__(as_formulas(low, "low"), as_formulas(high, "high"), axes)
        common_shape(low=self.low, high=self.high)
        if not symbols_in([self.low, self.high]) and (self.low > self.high).any():
            raise invalid("low", "not exceed high", self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return common_shape(low=self.low, high=self.high)

    def _draw(self, draws: Draws) -> Traced:
        low = draws.constants(self.low)
        high = draws.constants(self.high)
        return Traced(draws(Flat(), self.shape) * (high - low) + low)


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Discrete(Distribution):
    """Finitely many atoms. They may be complex. Integers stay integers, so they can index arrays.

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
    _axes: Dimensions

    def __init__(self, values: ArrayLike, *, probabilities: ArrayLike | None = None) -> None:
        values = oriented(values, {x.name for x in dimensions_of(probabilities)} - {None})
        (_, labels), *axes = dimensions_of(values) or [UNLABELLED]
        chances = in_order(probabilities, [0], labels, "probabilities", "values")
        convert = as_formulas if symbols_in(values) else functools.partial(as_numbers, real=False)
        atoms = convert(values, "values")
        if not (atoms.ndim and atoms.size):
            raise invalid("values", "list at least one atom", values)
        if chances is None:
            chances = np.full(len(atoms), 1 / len(atoms))
        if symbols_in(chances):
            chances = as_formulas(chances, "probabilities")
            if chances.shape != atoms.shape[:1] or not chances.sum().equals(1):
                raise invalid("probabilities", "be one for each atom, and sum to 1", chances)
        else:
            chances = as_weights(chances, "probabilities", len(atoms), normalised=True)
        self.__attrs_init__(atoms, chances, tuple(axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.values.shape[1:]

    def _draw(self, draws: Draws) -> Traced:
        symbols = symbols_in([self.values, self.probabilities])
        if not symbols:
            weights = self.probabilities if np.ptp(self.probabilities) else None
            return draw_row(draws, {"value": self.values}, weights)["value"]
        draws.symbols |= symbols
        chances = np.abs([*map(stand_in, self.probabilities)])
        atom = draws(Finite(len(chances), chances / chances.sum(), self.probabilities))
        return draws.constants(self.values)[atom]
