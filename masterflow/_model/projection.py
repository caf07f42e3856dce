"""Projections: walls that are part of a model."""

import copy

import attrs
import numpy as np
from numpy.typing import ArrayLike

from masterflow._errors import ModelError
from masterflow._model.inputs import as_reals, common_shape
from masterflow._model.labels import Dimensions, aligned, together
from masterflow._model.values import Declared
from masterflow._numerics.arrays import Floats


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Box(Declared):
    """Clip the state to ``[low, high]`` after each step.

    Parameters
    ----------
    low, high
        Numbers, or arrays that broadcast to the shape of the part.

    Examples
    --------
    >>> mf.Box(low=0)
    Box(low=0.0, high=inf)
    """

    low: Floats
    high: Floats

    def __init__(self, *, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> None:
        low, high, vars(self)["_axes"] = together(low=low, high=high)
        self.__attrs_init__(
            as_reals(low, "low", infinite=True), as_reals(high, "high", infinite=True)
        )
        vars(self)["_given"] = copy.deepcopy((low, high)) if self._axes else None
        common_shape(low=self.low, high=self.high)
        if ((self.low > self.high) | np.isposinf(self.low) | np.isneginf(self.high)).any():
            raise ModelError(f"{self!r} holds no point; low must not exceed high.")

    def _aligned(self, to: Dimensions) -> "Box":
        """In the order of a part's dimensions."""
        if not self._axes:
            return self
        low, high = (aligned(x, "the Box", to, "the state") for x in vars(self)["_given"])
        return Box(low=np.asarray(low), high=np.asarray(high))

    def _from_afar(self) -> "Box":
        """Every finite wall is at 0."""
        low, high = (np.where(np.isfinite(x), 0.0, x) for x in (self.low, self.high))
        return Box(low=low, high=high)
