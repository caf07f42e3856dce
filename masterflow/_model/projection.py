"""Projections: walls, or the circle of a phase. They are part of a model."""

import copy
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_reals, common_shape
from masterflow._model.labels import Dimensions, aligned, together
from masterflow._model.values import Declared
from masterflow._numerics.arrays import Floats


def wrapped(x: Any, low: Floats, high: Floats) -> Any:
    """Into ``[low, high)``, whatever the rounding. It may be traced. What is inside stays exact."""
    period = high - low
    turns = np.floor((x - low) / period)
    return np.clip(x - period * turns, low, np.nextafter(high, low))


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Projection(Declared):
    """Into an interval for each entry of a part."""

    low: Floats
    high: Floats
    _given: tuple[Any, Any] | None  # the two with their labels, until the state's are known

    def __init__(self, *, low: ArrayLike, high: ArrayLike) -> None:
        low, high, axes = together(low=low, high=high)
        self.__attrs_init__(
            as_reals(low, "low", infinite=True),
            as_reals(high, "high", infinite=True),
            copy.deepcopy((low, high)) if axes else None,
        )
        common_shape(low=self.low, high=self.high)

    def _aligned(self, to: Dimensions) -> Self:
        """In the order of a part's dimensions."""
        if self._given is None:
            return self
        low, high = self._given
        name = f"the {type(self).__name__}"
        return type(self)(
            low=np.asarray(aligned(low, name, to, "the state")),
            high=np.asarray(aligned(high, name, to, "the state")),
        )

    def _from_afar(self) -> "Projection":
        """As the ODE at infinity sees it."""
        raise UnsupportedError(
            f"A part under {self!r} cannot be scaled.", "Name the other parts, with `part`."
        )


class Periodic(Projection):
    """Wrap the state into ``[low, high)``, at the start and after each step: it is a phase.

    Parameters
    ----------
    low, high
        Numbers, or arrays that broadcast to the shape of the part.

    Examples
    --------
    >>> turning = mf.rule(lambda w: 1.0)
    >>> circle = mf.Periodic(low=0, high=1)
    >>> model = mf.Ensemble(turning, mf.Independent(), 0.375, initial=0, projection=circle)
    >>> model.evolve(mf.MonteCarlo(), steps=3).w_mean.values
    array([0.   , 0.375, 0.75 , 0.125])
    """

    def __init__(self, *, low: ArrayLike = -np.pi, high: ArrayLike = np.pi) -> None:
        super().__init__(low=low, high=high)
        if not (np.isfinite(self.low) & np.isfinite(self.high) & (self.low < self.high)).all():
            raise ModelError(f"{self!r} is no circle; give finite bounds with low < high.")


class Box(Projection):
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

    def __init__(self, *, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> None:
        super().__init__(low=low, high=high)
        if ((self.low > self.high) | np.isposinf(self.low) | np.isneginf(self.high)).any():
            raise ModelError(f"{self!r} holds no point; low must not exceed high.")

    def _from_afar(self) -> "Box":
        """Every finite wall is at 0."""
        walls = np.array(np.broadcast_arrays(self.low, self.high))
        low, high = np.where(np.isfinite(walls), 0.0, walls)
        return Box(low=low, high=high)
