"""The mean field f(s) = E Q(s, x), its Jacobian, and the scales of the state."""

import copy
import functools

import numpy as np

from masterflow._averaging import average
from masterflow._errors import ConvergenceError
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.taylor import nudged
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem

TINY = 1e-300  # added to a divisor that may be 0

# These three were found by trial.
ALIKE = 1e3  # components within this factor of one another can share their units
_NEAR_ZERO = 1e-6  # a start below this share of the typical sizes sets no scale
_ERROR_MARGIN = 3  # from the estimated error of a quadrature to a bound


def start_point(problem: Problem) -> Floats:
    """The start of a model whose start is not random."""
    program = problem.start_graph.program
    return np.asarray(evaluate_rows(program, np.zeros((1, program.sizes[0])))[0])


class MeanField:
    """The drift of a model, held inside its walls. Its quadrature is chosen ``near`` a state."""

    def __init__(self, problem: Problem, near: Floats, derivatives: int = 0) -> None:
        self.problem = problem
        self._near = near
        self.average = average(problem.summand, 1, near[None], [derivatives])
        if not np.isfinite(self.drift(near)).all():
            raise ConvergenceError(
                f"The mean of Q is not finite at the state {brief(near)}: the rule gives inf or "
                "NaN for some datum there. Guard its divisions and logarithms."
            )

    @property
    def rough(self) -> "MeanField":
        """With a cheaper quadrature, where the problem's tolerance allows it."""
        if not self.problem.tolerance:
            return self
        other = copy.copy(self)
        other.average = self.average.rougher()
        return other

    def refine(self, points: Floats) -> bool:
        """Make the quadrature fit these points too. Returns whether that changed it."""
        has_changed = self.average.refine(points)
        if has_changed:  # a single node at the mean may have given sizes that are mere rounding
            vars(self).pop("sizes", None)
        return has_changed

    def clip(self, state: Floats) -> Floats:
        """The nearest state inside the walls."""
        return np.minimum(np.maximum(state, self.problem.low), self.problem.high)

    def mean(self, state: Floats, *, absolute: bool = False) -> Floats:
        """E Q, or E |Q|, at the nearest state inside the walls."""
        return np.asarray(self.average.mean(self.clip(state)[None], absolute=absolute)[0])

    def drift(self, state: Floats, held: Array | bool = False) -> Floats:
        """f(s), less what pushes into a wall that is touched or ``held``."""
        return self.problem.projected(self.mean(state), state, held)

    def jacobian(self, state: Floats) -> Floats:
        """That of f, at the nearest state inside the walls. It is NaN at a corner."""
        return np.asarray(self.rough.average.jacobian(self.clip(state)[None])[0])

    def slope_beside(self, state: Floats) -> Floats:
        """As `jacobian`, but at a corner that of one side, which will do for a search."""
        slope = self.jacobian(state)
        for side in (1, -1):
            if np.isnan(slope).any():
                slope = np.where(np.isnan(slope), self.jacobian(nudged(state, side)), slope)
        return slope

    def bias(self, state: Floats) -> Floats:
        """An error of the drift: in the direction of the `rough` one's, and of the stated size."""
        rough = self.rough
        if rough.average is self.average:
            return np.zeros(len(state))
        gap = rough.mean(state) - self.mean(state)
        size = np.max(abs(gap) / (rough.mean(state, absolute=True) + TINY))
        return np.asarray(gap * min(_ERROR_MARGIN * self.average.error / (size + TINY), 1))

    @functools.cached_property
    def sizes(self) -> Floats:
        """A typical size of each component: that of its start, or of what Q adds in unit time."""
        near = self.clip(self._near)
        sizes = np.fmax(abs(near), self.mean(near, absolute=True))
        for _ in range(2):
            if not sizes.all():  # a component that rests may be moved once the others have
                sizes = np.where(sizes > 0, sizes, self.mean(near + sizes / 3, absolute=True))
        return np.where(sizes > 0, sizes, sizes.max() or 1.0)

    @property
    def scale(self) -> float:
        """The size of a state, for where the state itself is 0."""
        start = self.length(self._near).max()
        return float(start if start > _NEAR_ZERO * self.sizes.max() else self.sizes.max())

    def units(self, state: Floats) -> Floats:
        """Powers of 2, of which the largest is 1, in which the components are of like size."""
        sizes = np.maximum(abs(state), self.sizes)
        if not ALIKE * sizes.min() < sizes.max() < np.inf:
            return np.ones(len(state))
        return np.asarray(2 ** np.round(np.log2(sizes / sizes.max())))

    def length(self, state: Floats, least: float = 0.0) -> Floats:
        """The size of a whole state, in the units of each component."""
        units = self.units(state)
        return np.asarray(units * max(abs(state / units).max(), least))

    def absolute(self, tolerance: float) -> Floats:
        """An absolute tolerance for each component: tighter for those smaller than 1."""
        return tolerance * np.minimum(self.sizes, 1.0)
