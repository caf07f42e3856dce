"""Projections: walls that are part of a model."""

import copy
from typing import Any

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
    _given: tuple[Any, Any] | None  # the two with their labels, until the state's are known

    def __init__(self, *, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> None:
        low, high, axes = together(low=low, high=high)
        self.__attrs_init__(
            as_reals(low, "low", infinite=True),
            as_reals(high, "high", infinite=True),
            copy.deepcopy((low, high)) if axes else None,
        )
        common_shape(low=self.low, high=self.high)
        if ((self.low > self.high) | np.isposinf(self.low) | np.isneginf(self.high)).any():
            raise ModelError(f"{self!r} holds no point; low must not exceed high.")

    def _aligned(self, to: Dimensions) -> "Box":
        """In the order of a part's dimensions."""
        if self._given is None:
            return self
        low, high = self._given
        return Box(
            low=np.asarray(aligned(low, "the Box", to, "the state")),
            high=np.asarray(aligned(high, "the Box", to, "the state")),
        )

    def _from_afar(self) -> "Box":
        """As the ODE at infinity sees it: every finite wall is at 0."""
        walls = np.array(np.broadcast_arrays(self.low, self.high))
        low, high = np.where(np.isfinite(walls), 0.0, walls)
        return Box(low=low, high=high)
