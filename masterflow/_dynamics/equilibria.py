"""The zeros of the mean field, and what kind each is."""

import contextlib
import itertools

import attrs
import numpy as np
import scipy

from masterflow._dynamics.lyapunov import natural_units
from masterflow._dynamics.mean_field import BlowUp, MeanField
from masterflow._dynamics.validity import check_corner
from masterflow._numerics.arrays import Floats

_RETURN = 100  # times what the first speed would take to cover the distance
_FLAT = 1e-7  # a slope below this share of the others, or of the secants nearby, may be 0


@attrs.frozen(eq=False)
class Equilibrium:
    """A fixed point. A symmetry is a direction in which it goes on as a continuum."""

    location: Floats
    eigenvalues: np.typing.NDArray[np.complex128]  # by falling real part
    unstable: int
    flat: int
    symmetries: int
    rotations: int  # eigenvalues on the imaginary axis
    is_stable: bool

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
        return name + ", continuum" * bool(self.symmetries)


class Equilibria:
    """For the flow ``speeds * f``. The start shows what size a state has."""

    def __init__(self, field: MeanField, speeds: Floats, start: Floats) -> None:
        self.field, self.speeds, self.start = field, speeds, start
        self.scale = abs(start).max() or float(
            np.clip(1.0, *field.sizes.max() * np.array([1e-2, 1e2]))
        )

    def _beside(self, point: Floats, offset: Floats) -> Floats:
        """The state of least drift in the plane across ``offset``."""
        plane, state = scipy.linalg.null_space(offset[None]), point + offset
        for _ in range(12 * bool(plane.size)):
            slopes, drift = self.field.slope_beside(state) @ plane, self.field.drift(state)
            if not (np.isfinite(slopes).all() and np.isfinite(drift).all()):
                break
            state = state - plane @ np.linalg.lstsq(slopes, drift, rcond=1e-13)[0]
        return state

    def _at_corner(self, point: Floats, reach: float) -> Equilibrium:
        """Without a Jacobian, it is stable if the flow from points around it comes nearer."""
        field, is_stable = self.field, True
        for offset in reach * np.random.default_rng(0).normal(size=(4, len(point))):
            for start in map(field.clip, (point + offset, point - offset)):
                speed = abs(self.speeds * field.drift(start)).max()
                end, time = start, _RETURN * reach / (speed or reach)
                with contextlib.suppress(BlowUp):
                    flow = field.flow(start, lambda _: self.speeds, time, 1e-6, 1e-6 * reach)
                    for solver in itertools.islice(flow, 500):
                        end = solver.y
                is_stable &= abs(end - point).max() <= abs(start - point).max()
        return Equilibrium(
            point, np.full(len(point), complex(np.nan, np.nan)), 0, 0, 0, 0, is_stable
        )

    @np.errstate(all="ignore")
    def classify(self, point: Floats) -> Equilibrium:
        """By the Jacobian, and by probing the directions in which that vanishes."""
        if (units := self.units(point)).min() == 1:
            return self._classify(point)
        field = MeanField(self.field.problem.in_units(units), self.start / units, derivatives=1)
        found = Equilibria(field, self.speeds, self.start / units)._classify(point / units)
        return attrs.evolve(found, location=point)

    def units(self, point: Floats) -> Floats:
        """Those of the field, but such that no coupling near a fixed point looks huge."""
        units = self.field.units(point)
        jacobian = np.nan_to_num(self.field.slope_beside(point), posinf=0, neginf=0)
        balancing = natural_units(jacobian * units / units[:, None])
        units = units * (balancing if balancing.max() > 1e3 * balancing.min() else 1.0)
        return np.asarray(units / units.max())

    def _classify(self, point: Floats) -> Equilibrium:
        field, length = self.field, abs(point).max()
        reach = 0.05 * (length if length > 1e-4 * self.scale else self.scale)
        is_free = field.average.mean(point[None])[0] == field.drift(point)  # else a wall holds it
        is_on_wall = field.problem.touches(point).any()  # where only one side counts
        jacobian = field.slope_beside(point) if is_on_wall else field.jacobian(point)
        rates = (self.speeds[:, None] * jacobian)[np.ix_(is_free, is_free)]
        if not np.isfinite(rates).all() or (not is_on_wall and check_corner(field, point)):
            return self._at_corner(point, 1e-3 * reach)
        nearby = field.average.mean(field.clip(point + reach * np.eye(len(point))))
        secant = np.nanmax(abs(self.speeds * nearby * is_free), initial=0) / reach
        size = max(abs(rates).max(initial=0), secant, 1e-300)
        values = np.linalg.eigvals(rates).astype(complex)
        _, singular, vectors = np.linalg.svd(rates)
        vectors = vectors @ np.eye(len(point))[is_free]

        def is_linear(slope: float, direction: Floats) -> bool:
            """A slope that is merely small, as in a badly scaled regression, predicts the drift."""
            drift = self.speeds * field.drift(self._beside(point, reach * direction))
            return bool(slope > 2e-14 * size and 0.5 < np.linalg.norm(drift) / (slope * reach) < 2)

        is_null = [
            x < _FLAT * size and not is_linear(x, v) for x, v in zip(singular, vectors, strict=True)
        ]
        null = vectors[np.array(is_null, bool)]
        values[np.argsort(abs(values))[: len(null)]] = 0.0
        along, returns = [np.zeros(len(point))], True
        for offset in (*null * reach, *-null * reach):
            drift = self.speeds * field.drift(other := self._beside(point, offset))
            if abs(drift).max() < 1e-11 * size * reach:
                along.append((other - point) / np.linalg.norm(other - point))
            else:
                returns &= bool(drift @ (other - point) < 0)
        tangents = np.array(along) @ null.T
        symmetries = int(np.linalg.matrix_rank(tangents, tol=0.3)) if len(null) else 0
        neutral = abs(values.real) <= _FLAT * abs(values)
        unstable = int((values.real[~neutral] > 0).sum())
        rotations = int(neutral.sum()) - len(null)
        values = np.append(values, np.full((~is_free).sum(), -np.inf))
        values = values[np.lexsort((-values.imag, -values.real))]
        is_stable = returns and not (unstable or rotations)
        flat = len(null) - symmetries
        return Equilibrium(point, values, unstable, flat, symmetries, rotations, is_stable)

    def are_one(self, a: Equilibrium, b: Equilibrium) -> bool:
        """Whether two points of continua lie on one, or on copies of it."""
        if not a.symmetries or (a.symmetries, a.unstable) != (b.symmetries, b.unstable):
            return False
        if np.allclose(a.eigenvalues, b.eigenvalues, rtol=1e-5, atol=1e-9):
            return True
        point, whole = a.location, np.linalg.norm(b.location - a.location)
        for _ in range(30):  # walk from one to the other
            left = np.linalg.norm(b.location - point)
            step = np.minimum(whole / 8, left) / (left + 1e-300) * (b.location - point)
            point = self.field.polish(point + step)
            if np.linalg.norm(b.location - point) < 1e-6 * whole:
                return True
            if np.linalg.norm(b.location - point) > left - whole / 200:
                break
        return False
