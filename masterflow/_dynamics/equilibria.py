"""What kind of fixed point a zero of the mean field is.

The eigenvalues of the Jacobian decide. Where that is singular or missing, the drift is probed at
a small distance.
"""

import contextlib
import itertools

import attrs
import numpy as np
import scipy

from masterflow._dynamics.flow import BlowUp, flow
from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import ALIKE, TINY, MeanField
from masterflow._dynamics.roots import ROUNDING, polish
from masterflow._dynamics.validity import check_corner
from masterflow._numerics.arrays import Floats

# All of these were found by trial.
_SCALES = np.array([1e-2, 1e2])  # times the typical size: the range of the scale of a start at 0
_AT_ORIGIN = 1e-4  # a point within this share of the scale has no size of its own
_REACH = 0.05  # the distance of a probe, as a share of the size of the state
_CORNER_REACH = 1e-3  # the share of that distance at a corner
_RETURN_TIME = 100  # times what the first speed would take to cover the distance
_RETURN_STEPS = 500  # of the solver
_RETURN_TOLERANCE = 1e-6
_VALLEY_STEPS = 12  # of Gauss and Newton's method
_FLAT = 1e-7  # a slope below this share of the others, or of the secants nearby, may be 0
_NO_SLOPE = 2e-14  # below this share it is 0
_NO_DRIFT = 1e-11  # below this share a probe is on a fixed point too
_INDEPENDENT = 0.3  # the least singular value of unit tangents that differ
_STRIDE = 1 / 8  # of a walk along a continuum, as a share of the whole way
_MOST_STRIDES = 30
_LEAST_PROGRESS = 1 / 200
_ARRIVED = 1e-6


@attrs.frozen(eq=False)
class Equilibrium:
    """A fixed point, with the counts of its directions of each kind."""

    location: Floats
    eigenvalues: np.typing.NDArray[np.complex128]  # by falling real part; NaN at a corner
    is_stable: bool
    unstable: int = 0
    flat: int = 0  # with a force, but no linear one
    symmetries: int = 0  # in which fixed points go on as a continuum
    rotations: int = 0  # eigenvalues on the imaginary axis

    @property
    def kind(self) -> str:
        """In a word or two."""
        if np.isnan(self.eigenvalues).any():
            return "corner" if self.is_stable else "corner, unstable"
        if self.unstable:
            name = "saddle" if (self.eigenvalues.real < 0).any() else "source"
        elif self.flat:
            name = "flat sink" if self.is_stable else "flat, unstable"
        else:
            name = "centre" if self.rotations else "sink"
        return f"{name}, continuum" if self.symmetries else name


@attrs.frozen(eq=False)
class Equilibria:
    """Classifies the fixed points of the flow ``speeds * f``."""

    field: MeanField
    speeds: Floats
    start: Floats

    @property
    def scale(self) -> float:
        """The size of a state: that of the start, or else near 1."""
        return float(abs(self.start).max() or np.clip(1.0, *_SCALES * self.field.sizes.max()))

    def units(self, point: Floats) -> Floats:
        """Those of the field, but such that no coupling near a fixed point looks huge."""
        units = self.field.units(point)
        jacobian = np.nan_to_num(self.field.slope_beside(point), posinf=0, neginf=0)
        balancing = natural_units(jacobian * units / units[:, None])
        if balancing.max() > ALIKE * balancing.min():
            units = units * balancing
        return np.asarray(units / units.max())

    @np.errstate(all="ignore")
    def classify(self, point: Floats) -> Equilibrium:
        """The result does not depend on the units of the components."""
        units = self.units(point)
        if units.min() == 1:
            return self._classify(point)
        start = self.start / units
        field = MeanField(self.field.problem.in_units(units), start, derivatives=1)
        found = Equilibria(field, self.speeds, start)._classify(point / units)
        return attrs.evolve(found, location=point)

    def _classify(self, point: Floats) -> Equilibrium:
        """For components of like size."""
        field = self.field
        length = abs(point).max()
        reach = _REACH * (length if length > _AT_ORIGIN * self.scale else self.scale)
        is_free = field.mean(point) == field.drift(point)  # else a wall holds it
        is_on_wall = field.problem.touches(point).any()  # where only one side counts
        jacobian = field.slope_beside(point) if is_on_wall else field.jacobian(point)
        rates = (self.speeds[:, None] * jacobian)[np.ix_(is_free, is_free)]
        if not np.isfinite(rates).all() or (not is_on_wall and check_corner(field, point)):
            unknown = np.full(len(point), complex(np.nan, np.nan))
            return Equilibrium(point, unknown, self._attracts(point, _CORNER_REACH * reach))

        axes = np.eye(len(point))
        nearby = field.average.mean(field.clip(point + reach * axes))
        secant = np.nanmax(abs(self.speeds * nearby * is_free), initial=0) / reach
        size = max(abs(rates).max(initial=0), secant, TINY)  # of a slope
        _, slopes, directions = np.linalg.svd(rates)
        directions = directions @ axes[is_free]
        is_null = slopes < _FLAT * size
        for k in np.flatnonzero(is_null & (slopes > _NO_SLOPE * size)):
            # A slope that is merely small, as in a badly scaled regression, predicts the drift.
            drift = self._probe(point, reach * directions[k])[1]
            is_null[k] = not 0.5 < np.linalg.norm(drift) / (slopes[k] * reach) < 2
        null = directions[is_null]
        symmetries, returns = self._along(point, null, reach, _NO_DRIFT * size * reach)

        values = np.linalg.eigvals(rates).astype(complex)
        values[np.argsort(abs(values))[: len(null)]] = 0.0
        is_neutral = abs(values.real) <= _FLAT * abs(values)
        unstable = int((values.real[~is_neutral] > 0).sum())
        rotations = int(is_neutral.sum()) - len(null)
        values = np.append(values, np.full((~is_free).sum(), -np.inf))
        is_stable = returns and not (unstable or rotations)
        flat = len(null) - symmetries
        return Equilibrium(
            point, np.sort(values)[::-1], is_stable, unstable, flat, symmetries, rotations
        )

    def _probe(self, point: Floats, offset: Floats) -> tuple[Floats, Floats]:
        """The offset with the least drift in the plane across the given one; and that drift."""
        plane = scipy.linalg.null_space(offset[None])
        state = point + offset
        for _ in range(_VALLEY_STEPS if plane.size else 0):
            slopes = self.field.slope_beside(state) @ plane
            drift = self.field.drift(state)
            if not (np.isfinite(slopes).all() and np.isfinite(drift).all()):
                break
            state = state - plane @ np.linalg.lstsq(slopes, drift, ROUNDING)[0]
        return state - point, self.speeds * self.field.drift(state)

    def _along(self, point: Floats, null: Floats, reach: float, least: float) -> tuple[int, bool]:
        """How many null directions are symmetries, and whether the others all lead back."""
        tangents = []
        returns = True
        for direction in (*null, *-null):
            offset, drift = self._probe(point, reach * direction)
            if abs(drift).max() < least:
                tangents.append(null @ offset / np.linalg.norm(offset))
            else:
                returns &= bool(drift @ offset < 0)
        return int(np.linalg.matrix_rank(tangents, _INDEPENDENT)) if tangents else 0, returns

    def _attracts(self, point: Floats, reach: float) -> bool:
        """Whether the flow comes nearer from each of eight points around this one."""
        field = self.field
        offsets = reach * np.random.default_rng(0).normal(size=(4, len(point)))
        tolerances = _RETURN_TOLERANCE, _RETURN_TOLERANCE * reach
        for start in field.clip(point + np.vstack([offsets, -offsets])):
            speed = abs(self.speeds * field.drift(start)).max()
            time = _RETURN_TIME * reach / (speed or reach)
            solvers = flow(field, start, lambda _: self.speeds, time, *tolerances)
            end = start
            with contextlib.suppress(BlowUp):
                for solver in itertools.islice(solvers, _RETURN_STEPS):
                    end = solver.y
            if not abs(end - point).max() <= abs(start - point).max():
                return False
        return True

    def are_one(self, a: Equilibrium, b: Equilibrium) -> bool:
        """Whether two points of continua lie on one, or on copies of it."""
        if not a.symmetries or (a.symmetries, a.unstable) != (b.symmetries, b.unstable):
            return False
        if np.allclose(a.eigenvalues, b.eigenvalues, rtol=1e-5, atol=1e-9):
            return True
        # Walk from one to the other, and return to the continuum after each stride.
        point = a.location
        whole = left = np.linalg.norm(b.location - point)
        for _ in range(_MOST_STRIDES):
            share = np.minimum(_STRIDE * whole / (left + TINY), 1)
            point = polish(self.field, point + share * (b.location - point))
            before = left
            left = np.linalg.norm(b.location - point)
            if left < _ARRIVED * whole:
                return True
            if left > before - _LEAST_PROGRESS * whole:
                break
        return False
