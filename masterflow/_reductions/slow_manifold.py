"""From the state to a slow manifold: a valley of minima, or the floor of a flat one.

A step is ``s <- s + F(s) + noise``, where ``F = gain * E Q`` has the Jacobian R, and the noise has
the covariance N. On the manifold, F has no stiff part. P projects on its tangent along the stiff
directions, and R+ inverts R in those. A state is a point y of the manifold plus a stiff offset v:

    S = Cov v                    solves  S = (1 + R) S (1 + R)' + (1 - P) N (1 - P)'
    C = Cov(v, recent moves of y) = -R+ N P'
    drift of y = P F + P F''[S + C + C'] / 2,        with the noise P N P'

That is Katzenberger's (1991) limit, in the form of Li, Wang and Arora (2022), for discrete steps.
"""

from typing import Any, NamedTuple

import numpy as np

from masterflow._averaging import sobol_nodes
from masterflow._cost import PRODUCT, in_numpy, spend
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import discrete_covariance
from masterflow._errors import ConvergenceError
from masterflow._numerics.arrays import Floats

# These were found by trial. Lengths are shares of the size of the state.
_NEWTON_STEPS = 12
_ARRIVED = 1e-8  # a step of Newton's after which only rounding is left
_LEAST_PROBE = 1e-4  # for a second difference
_MOST_NODES = 2**12  # at which the noise of the next order is found


class Frame(NamedTuple):
    """Directions along the manifold and across it at one point, as columns; and their duals."""

    along: Floats
    across: Floats
    dual_along: Floats
    dual_across: Floats


class Slow(NamedTuple):
    """One step at a point of the manifold."""

    point: Floats
    projector: Floats  # P
    rates: Floats  # R, with a stiff one in place of its slow eigenvalues
    noise: Floats  # N
    stiff: Floats  # S
    cross: Floats  # C
    force: Floats  # P F
    push: Floats  # F''[S + C + C'] / 2

    @property
    def drift(self) -> Floats:
        """Along the tangent."""
        return self.force + self.projector @ self.push

    @property
    def diffusion(self) -> Floats:
        """``P N P'``."""
        return self.projector @ self.noise @ self.projector.T

    def offset(self, force: Floats) -> Floats:
        """``-R+ force``: where a steady force holds the stiff directions."""
        return np.asarray(np.linalg.solve(self.rates, self.projector @ force - force), float)


class NextOrder(NamedTuple):
    """The covariances that a step has beyond N; and a shift."""

    along: Floats  # the manifold, of the order gain**3
    squared: Floats  # and a part of the next order, which is all that a conserved quantity has
    in_all: Floats  # directions
    shift: Floats  # of the mean from y, since the ways back to the manifold are curved


class SlowManifold:
    """Of some dimensions, for independent data and constant gains. It fails where it is lost."""

    def __init__(self, model: Linearisation, near: Floats, dimension: int) -> None:
        self.model = model
        self.dimension = dimension
        self.gains = model.problem.gains_at(0)
        self.length = model.field.length(near, model.field.scale / 100)

    def _force(self, points: Floats) -> Floats:
        return self.gains * self.model.first.mean(points)

    def _rates(self, points: Floats) -> Floats:
        return self.gains[:, None] * self.model.jacobian(points)

    def frame(self, point: Floats) -> Frame:
        """From the least singular values of the Jacobian."""
        units = self.length
        jacobian = self.model.jacobian(point[None])[0] * units / units[:, None]
        if not np.isfinite(jacobian).all():
            raise _lost()
        left, _, right = np.linalg.svd(jacobian)
        stiff = len(point) - self.dimension
        across = np.linalg.qr(self.gains[:, None] * left[:, :stiff])[0]
        basis = units[:, None] * np.hstack([right[stiff:].T, across])
        dual = np.linalg.pinv(basis / units[:, None]) / units
        return Frame(*np.hsplit(basis, [self.dimension]), *np.vsplit(dual, [self.dimension]))

    def landed(self, points: Floats, frame: Frame) -> Floats:
        """The points of the manifold that lie straight across from these, by Newton's method."""
        for _ in range(_NEWTON_STEPS):
            stiff = frame.dual_across @ self._rates(points) @ frame.across
            if not (np.isfinite(stiff).all() and np.linalg.slogdet(stiff)[0].all()):
                break
            steps = np.linalg.solve(stiff, frame.dual_across @ self._force(points)[..., None])
            points = points - (frame.across @ steps)[..., 0]
            if abs(steps).max(initial=0) < _ARRIVED:
                return points
        raise _lost()

    def bends(self, point: Floats, covariance: Floats, reach: float = 1.0) -> Floats:
        """``F''[covariance] / 2``, as a term for each of its axes, by probes about that far out."""
        values, axes = np.linalg.eigh(covariance / self.length / self.length[:, None])
        is_felt = abs(values) > 1e-12 * abs(values).max()
        sizes = reach * np.maximum(np.sqrt(abs(values[is_felt])), _LEAST_PROBE)[:, None]
        probes = sizes * axes.T[is_felt] * self.length
        forces = self._force(np.vstack([point, point + probes, point - probes]))
        up, down = np.split(forces[1:] - forces[0], 2)
        return np.asarray(values[is_felt, None] * (up + down) / (2 * sizes**2))

    def at(self, points: Floats, frame: Frame) -> list[Slow]:
        """For points of the manifold near that of the frame."""
        noises = np.outer(self.gains, self.gains) * self.model.diffusion(points)
        steps = zip(points, self._force(points), self._rates(points), noises, strict=True)
        return [self._slow(*step, frame) for step in steps]

    def _slow(
        self, point: Floats, force: Floats, rates: Floats, noise: Floats, frame: Frame
    ) -> Slow:
        spend(in_numpy(250, 0) + 100 * PRODUCT * len(point) ** 3)
        if not np.isfinite([rates, noise]).all():
            raise _lost()
        # Eliminating the stiff block gives the tangent and its dual, with no sorting of modes.
        inverse = frame.across @ np.linalg.solve(
            frame.dual_across @ rates @ frame.across, frame.dual_across
        )
        tangent = frame.along - inverse @ rates @ frame.along
        dual = frame.dual_along - frame.dual_along @ rates @ inverse
        projector = tangent @ np.linalg.solve(dual @ tangent, dual)
        rest = np.eye(len(point)) - projector
        rates = rest @ rates @ rest
        eigenvalues = np.linalg.eigvals(rates - projector)
        if (2 * eigenvalues.real + abs(eigenvalues) ** 2).max() >= 0:
            raise _lost()
        # Any rate will do for the slow modes, and one like the others keeps the digits.
        rates -= abs(eigenvalues).min() * projector
        stiff = discrete_covariance(rates, rest @ noise @ rest.T)
        cross: Any = -np.linalg.solve(rates, rest @ noise @ projector.T)
        push = self.bends(point, stiff + cross + cross.T).sum(axis=0)
        return Slow(point, projector, rates, noise, stiff, cross, projector @ force, push)

    def next_order(self, slow: Slow, frame: Frame) -> NextOrder:
        """What the offset v, and the size of a kick, add to the noise.

        Off the manifold, a kick q moves y by ``P q(y + v) + (v + q / 2)' H q``, where
        ``H = (1 + R)' H (1 + R) + P F''``. With label noise, that is all the noise along a valley.
        """
        point = slow.point
        size = len(point)
        rest = np.eye(size) - slow.projector
        values, axes = np.linalg.eigh(frame.dual_across @ slow.stiff @ frame.dual_across.T)
        widths = np.sqrt(values.clip(0))[:, None]
        directions = (rest @ frame.across @ axes).T
        reach = np.maximum(widths, _LEAST_PROBE)
        points = np.vstack([point, point + reach * directions, point - reach * directions])
        up, down = np.split(frame.dual_along @ slow.projector @ self._rates(points)[1:] @ rest, 2)
        coordinates = axes.T @ frame.dual_across @ rest
        curvatures = np.einsum("ki,kaj->aij", coordinates / (2 * reach), up - down)
        hessians = [discrete_covariance(slow.rates.T, (x + x.T) / 2) for x in curvatures]

        average = self.model.second
        function = average.function
        nodes, weights = average.choice.quadrature
        if average.is_split or len(weights) > _MOST_NODES:
            nodes, weights = sobol_nodes(function, _MOST_NODES)
        q = self.gains[:, None] * function.values(points, nodes).swapaxes(0, 1)
        q = (q - (q @ weights)[..., None]) / np.sqrt(self.model.problem.batch)
        up, down = np.split(q[1:], 2)
        slopes = (widths / reach)[..., None] * (up - down) / 2
        bent = np.tensordot(widths[:, 0] ** 2 / reach[:, 0] ** 2, up + down - 2 * q[0], 1)
        later = widths * directions @ (np.eye(size) + slow.rates).T
        moves = (
            frame.dual_along @ slow.projector @ slopes + (later @ hessians).swapaxes(0, 1) @ q[0]
        )
        moves = slow.projector @ frame.along @ moves
        half = (bent * weights) @ q[0].T
        in_all = ((slopes * weights) @ slopes.mT).sum(axis=0) + (half + half.T) / 2
        # The variance of q' H q / 2, as if q were Gaussian.
        weighed = np.array(hessians) @ slow.noise
        tangent = slow.projector @ frame.along
        squared = tangent @ np.einsum("aij,bji->ab", weighed, weighed) @ tangent.T / 2
        shift = -tangent @ np.sum(np.array(hessians) * slow.stiff, axis=(1, 2)) / 2
        return NextOrder(((moves * weights) @ moves.mT).sum(axis=0), squared, in_all, shift)

    def stiff_error(self, slow: Slow, in_all: Floats) -> float:
        """The share of S that the next order may change, from the noise that it adds `in_all`."""
        rest = np.eye(len(in_all)) - slow.projector
        size = abs(slow.stiff.diagonal() / self.length**2).max() + 1e-300
        wider = discrete_covariance(slow.rates, rest @ in_all @ rest.T).diagonal()
        # The square of the curvature, as the offset that it causes over the width.
        offsets = np.linalg.solve(slow.rates, self.bends(slow.point, slow.stiff).T)
        curved = (abs(offsets).sum(axis=1) / self.length).max() ** 2
        return float((abs(wider / self.length**2).max() + 2 * curved) / size)


def _lost() -> ConvergenceError:
    return ConvergenceError("The directions across the slow manifold are no longer stiff.")
