"""The stationary law at a minimum that is flat in one direction, and stiff in any others.

Along the slow manifold, the coordinate u has a drift b and a noise D in each step. So its density
is ``exp(integral of 2 b / D) / D``, and the stiff directions are Gaussian about the manifold. For
the force ``-k u**p``, the width goes as ``gain**(1 / (p + 1))``.
"""

import contextlib
import functools
from collections.abc import Callable

import attrs
import numpy as np
import scipy

from masterflow._averaging import weighted_samples
from masterflow._dynamics.linearisation import Linearisation
from masterflow._dynamics.lyapunov import relaxation_time
from masterflow._errors import ConvergenceError, UnsupportedError
from masterflow._expansion.truncation import Truncation
from masterflow._grids.point_masses import PointMasses
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature import quadratures
from masterflow._problem import Histogram, Law, Request, Uncertainty
from masterflow._problem.law import ROUNDING
from masterflow._reductions.slow_manifold import Slow, SlowManifold
from masterflow._sources import Gaussian

# These were found by trial.
_DEEP = 30  # the fall of the logarithm of the density, at which the law ends
_DEEP_ENOUGH = 10  # if the manifold ends first, or the density rises again
_MOST_STRIDES = 120  # in the search for an end
_LEAST_STRIDE = 1e-10  # of the size of the state
_NODES = 65  # of the manifold, between which all is interpolated
_INTERPOLATED = 1e-6  # the relative error of that
_SETS = 4  # of points, whose differences give their error
_NUMBERS = 2**19  # in a set,
_POINTS = 2**11, 2**14  # which has at least and at most so many values of u
_RAREST = 1e-4  # level of a quantile
_NEGLIGIBLE = 0.1  # the linear force at one width, over the whole
_HOPELESS = 1.0  # a relative error
_MARGIN = 2


class _Floor:
    """The slow manifold through a flat point, as a function of u."""

    def __init__(self, model: Linearisation, point: Floats) -> None:
        self.manifold = manifold = SlowManifold(model, point, 1)
        self.frame = manifold.frame(point)
        self.dual = self.frame.dual_along[0]
        (self.centre,) = self._at(point[None])
        walked = [*self._walk(-1)[:0:-1], *self._walk(1)]
        points = np.array([x.point for x in walked])
        places = (points - point) @ self.dual
        self.u = np.linspace(places[0], places[-1], _NODES)
        guesses = scipy.interpolate.pchip_interpolate(places, points, self.u)
        self.nodes = self._at(guesses)
        self.drift, self.noise, self.force = np.transpose([*map(self._coefficients, self.nodes)])

    def _at(self, points: Floats) -> list[Slow]:
        return self.manifold.at(self.manifold.landed(points, self.frame), self.frame)

    def _coefficients(self, slow: Slow) -> tuple[float, float, float]:
        """The drift of u, its noise, and the force alone. The manifold's bend adds Ito's term."""
        bend = slow.offset(self.manifold.bends(slow.point, slow.diffusion).sum(axis=0))
        dual = self.dual
        noise = dual @ slow.diffusion @ dual
        terms = abs(dual @ slow.projector) @ np.sqrt(abs(slow.noise.diagonal()))
        if not noise > ROUNDING * terms**2:  # as where the rule conserves u
            raise ConvergenceError
        return dual @ (slow.drift + bend), noise, dual @ slow.force

    def _walk(self, side: int) -> list[Slow]:
        """Outwards in growing strides, until the density is gone."""
        walked = [self.centre]
        drift, noise, _ = self._coefficients(self.centre)
        stride = max(np.sqrt(noise) / 4, _LEAST_STRIDE)
        distance = level = top = 0.0
        with contextlib.suppress(ConvergenceError):
            while top - level < _DEEP and len(walked) < _MOST_STRIDES:
                tangent = walked[-1].projector @ self.frame.along[:, 0]
                step = side * stride * tangent / (self.dual @ tangent)
                (slow,) = self._at(walked[-1].point + step[None])
                slope = drift / noise
                drift, noise, _ = self._coefficients(slow)
                change = side * stride * (slope + drift / noise)
                if not np.isfinite(change) or (change > 0 and top - level > 1):
                    break
                walked.append(slow)
                distance += stride
                level += change
                top = max(top, level)
                stride = distance * (2 if abs(level) < 1e-4 else 0.15)
        if top - level < _DEEP_ENOUGH:
            raise ConvergenceError
        return walked

    def along(self, values: Floats) -> Callable[..., Floats]:
        """A spline through values at the nodes."""
        return scipy.interpolate.CubicSpline(self.u, values)

    def density(self, u: Floats, drift: Floats, noise: Floats) -> Floats:
        """On an even grid, with the sum 1."""
        slope = scipy.interpolate.make_interp_spline(self.u, 2 * drift / noise, k=5)
        logarithm = slope.antiderivative()(u) - self.along(np.log(noise))(u)
        density = np.exp(logarithm - logarithm.max())
        return np.asarray(density / density.sum())

    def states(self, u: Floats, z: Floats) -> Floats:
        """As (component, point), for standard normal z with one component less."""
        # The offset remembers the recent moves of u, which came more often from the dense side.
        score = 2 * self.drift / self.noise - np.gradient(np.log(self.noise), self.u)
        means = [
            x.point + x.offset(x.push) - slope * x.cross @ self.dual
            for x, slope in zip(self.nodes, score, strict=True)
        ]
        states = self.along(np.array(means))(u).T
        # The root of S is interpolated linearly. The symmetric one, across the frame, is smooth.
        place = np.interp(u, self.u, np.arange(_NODES))
        _, across, _, dual = self.frame
        for k, node in enumerate(self.nodes):
            values, axes = np.linalg.eigh(dual @ node.stiff @ dual.T)
            root = (across - node.projector @ across) @ (axes * np.sqrt(values.clip(0))) @ axes.T
            near = np.flatnonzero(abs(place - k) < 1)
            states[:, near] += (1 - abs(place[near] - k)) * (root @ z[:, near])
        return states

    def error(self, masses: Floats) -> tuple[float, float]:
        """The share that the next order may change, and the steps in which u relaxes."""
        mean = masses @ self.u
        variance = masses @ (self.u - mean) ** 2
        rate = masses @ self.noise / (2 * variance)
        manifold = self.manifold
        centre = self.centre
        jacobian = manifold.model.jacobian(centre.point[None])[0]
        slope = self.dual * manifold.gains @ jacobian @ self.frame.along[:, 0]
        if abs(slope) > _NEGLIGIBLE * rate:  # so it is not flat
            raise ConvergenceError
        # A step is no Gaussian, and not small beside the width.
        (q,), (weights,) = weighted_samples(manifold.model.problem.summand, 4)(centre.point[None])
        kicks = self.dual @ centre.projector * manifold.gains @ (q - (q @ weights)[:, None])
        third = weights @ kicks**3 / manifold.model.problem.batch**2
        fourth = weights @ kicks**4 / manifold.model.problem.batch**3
        noise = masses @ self.noise
        share = rate + abs(third) / noise / np.sqrt(variance) + fourth / noise / variance / 4
        if len(centre.point) > 1:
            along, _, in_all, _ = manifold.next_order(centre, self.frame)
            # The stiff directions lag behind u, the more so as their noise changes with it.
            share += rate * relaxation_time(centre.rates) + manifold.stiff_error(centre, in_all)
            turns = np.array([x.projector - centre.projector for x in self.nodes])
            share += (
                masses @ abs(turns * manifold.length / manifold.length[:, None]).max((1, 2)) ** 2
            )
            share += (self.dual @ along @ self.dual + abs(self.dual @ in_all @ self.dual)) / noise
        return _MARGIN * share + _INTERPOLATED, max(1 / rate, 1.0)


@functools.lru_cache(maxsize=2)
def _points(size: int) -> tuple[Floats, Floats]:
    """Even points u in (0, 1), in `_SETS` staggered sets. Each has a normal z, and its mirror."""
    count = 2 ** int(np.log2(np.clip(_NUMBERS / size, *_POINTS)))
    u = []
    z = []
    for k in range(_SETS):
        nodes = quadratures.sobol([Gaussian().quantile] * size, 2 * count, seed=k).nodes
        ranks = nodes[0, :count].argsort().argsort()
        u.append(np.tile((ranks + (k + 0.5) / _SETS) / count, 2))
        z.append(nodes[1:])
    return np.hstack(u), np.hstack(z)


def _require_support(request: Request, truncation: Truncation) -> None:
    if request.lags is not None:
        raise UnsupportedError("At a flat minimum the series takes no `lags`.") from None
    if np.minimum(request.levels, 1 - request.levels).min(initial=1) < _RAREST:
        raise UnsupportedError(
            f"At a flat minimum the series has no quantiles within {_RAREST:g} of 0 or 1."
        ) from None
    if truncation.order:
        raise UnsupportedError(
            f"At a flat minimum there is only order {2 if truncation.jumps else 0}; got "
            f"{truncation.jumps or truncation.order}.",
            "Use PerturbativeOU().",
        ) from None


@np.errstate(all="ignore")
def flat_law(
    model: Linearisation, request: Request, truncation: Truncation, point: Floats
) -> Law | None:
    """The law, if the point has one flat direction in which noise is held by a force."""
    try:
        floor = _Floor(model, point)
        share, relaxation = floor.error(floor.density(floor.u, floor.drift, floor.noise))
    except ConvergenceError:
        return None
    if not share < _HOPELESS:
        return None
    _require_support(request, truncation)
    even, z = _points(len(point))
    u = floor.u[0] + np.ptp(floor.u) * even
    reader = PointMasses(request, floor.states(u, z))
    masses = floor.density(u, floor.drift, floor.noise)
    # What the noise adds to the lowest order, a pure force, stands for what it adds beyond.
    steady = np.full(_NODES, floor.dual @ floor.centre.diffusion @ floor.dual)
    lowest = floor.density(u, floor.force, steady)
    change = min(_MARGIN * abs(lowest - masses).sum(), 1.0)
    sets = masses * (np.arange(len(u)) * _SETS // len(u) == np.arange(_SETS)[:, None])
    rivals = np.vstack([masses + change * (lowest - masses), sets / sets.sum(axis=1)[:, None]])

    law = reader.law(masses[None])
    of_order, *of_sets = (Uncertainty.between(law, reader.law(x[None])) for x in rivals)
    of_points = functools.reduce(lambda a, b: a.combined(b, np.maximum), of_sets)
    share += change**2
    # A rare event of the stiff directions may lie beyond all points, but not beyond wider ones.
    few = slice(None, None, _SETS**2)
    wider = PointMasses(request, floor.states(u[few], 3 * z[:, few]))
    wider_law = wider.law(masses[None, few] / masses[few].sum())
    of_points += float(10 * masses.max() * (len(point) > 1)) * Uncertainty.between(law, wider_law)
    # An observable may be a product, whose factors' errors add up.
    factors = 1 + (np.arange(request.quantities.size) >= len(point))
    law = law.uncertain_by(of_order, of_points, Uncertainty.relative(law, share * factors[None]))

    def histogram(binned: Request) -> Histogram:
        if len(point) == 1 and [axis.component for axis in binned.axes] == [0]:
            order = np.argsort(reader.values[0])[::2]
            below = scipy.interpolate.CubicSpline(reader.values[0, order], masses[order])
            below = below.antiderivative()
            ends = below.x[[0, -1]]
            cells = np.diff(below(binned.axes[0].edges.clip(*ends))) / below(ends[1])
            mass = np.append(cells, max(1 - cells.sum(), 0.0))[None]
        else:
            mass = binned.histogram(reader.values[None], masses)
        others = np.array([binned.histogram(reader.values[None], x) for x in rivals])
        errors = abs(others - mass)
        return Histogram(mass, error=errors[0] + errors[1:].max(axis=0) + 2 * masses.max())

    dropped = np.array([[share, share]])
    law = attrs.evolve(
        law, mass=None, histogram=histogram, slack=None, dropped=dropped, relaxation=relaxation
    )
    return law.noting(flat_directions=1, quadrature_error=model.error)
