"""The defect of a Gaussian, from true steps that start at a few of its points.

Let v be the offset of such a probe from the mean, let L v be the linear part of the mean of its
step, r the nonlinear rest, and D(v) the covariance of its step. The linearised rule then misses

    b = E r    and    B = Cov(v + L v + r) - Cov(v + L v) + E D(v) - D(0)

of the change of the mean and the covariance. The number of probes is fixed, so the cost hardly
grows with the model.
"""

import attrs
import numpy as np
import scipy

from masterflow._averaging import few_nodes, state_degree, weighted_samples
from masterflow._cost import in_numpy, spend
from masterflow._dynamics.choices import chooses_otherwise, has_choices
from masterflow._dynamics.history import History
from masterflow._dynamics.mean_field import MeanField
from masterflow._expansion.next_term import TINY, Correction, largest_ratio, normal_points, offsets
from masterflow._expression.switches import continued
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._numerics.paths import checkpoints

# These were found by trial.
PROBES = 32
_NEAR = 0.1  # the share of a probe's distance at which the linear part is read
_CORNER_REACH = 1.5  # the multiple of it within which a corner counts
_CHOOSERS = 128  # points at which choices are compared,
_WIDTHS = 1.4 ** np.arange(8)  # in Gaussians that are so many times wider,
_FELT = 0.12  # until this share differs
_PIECES = 8  # points beyond a tie at which the Jacobian is read
_NEARER = 0.8  # a tie counts as at this share of its distance, since the tails are not Gaussian
_RECORDED = 2**13  # numbers that a `History` evaluates at a probe
_WORK = 2e8  # operations on single samples, for all the probes along a path
_PYTHON_CALL = 1000  # such operations, for a function that was not traced
_FEWEST_CHECKED = 6  # steps
_MOST_CHECKED = 36
_AROUND_A_TURN = [-2, -1, 0, 1, 4, 16]  # steps that are checked where a gain changes much


class Probes:
    """Finds the defects of one model. ``with_history`` adds those from the past of its data."""

    def __init__(self, field: MeanField, *, with_history: bool) -> None:
        self.field = field
        self.problem = problem = field.problem
        self.history = History(problem.recorded_graph, _RECORDED) if with_history else None
        self.samples = (
            self.history.samples if self.history else weighted_samples(problem.summand, 4)
        )
        self.is_affine = state_degree(problem.summand) <= 1

    def checkpoints(self, steps: Integers, dearer: int = 1) -> Integers:
        """The steps to probe: as many as it can afford, if each is so many times ``dearer``."""
        problem = self.problem
        program = problem.summand.program
        operations = len(program.instructions) + _PYTHON_CALL * len(program.calls)
        samples = self.samples(np.zeros((1, problem.size)))[1].size
        if self.field.average.is_split:
            samples += self.field.average.size
        work = 2 * PROBES * samples * operations + 10 * problem.size**3
        # A History's noise may fall by decades along the path, which few steps would not follow.
        fewest = _MOST_CHECKED // 2 if self.history else _FEWEST_CHECKED
        count = int(np.clip(_WORK / work, fewest, _MOST_CHECKED)) // dearer
        turns = problem.turns(int(steps[-1]))[1:-1][:_MOST_CHECKED]
        near_turns = np.add.outer(turns, _AROUND_A_TURN).clip(0, steps[-1])
        return np.union1d(checkpoints(steps, count), near_turns)

    def moments(self, points: Floats, gains: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """At each point, the mean and covariance of a step; its third and fourth cumulants."""
        q, weights = self.samples(points)
        spend(in_numpy(150, 0) + in_numpy(8, q.size))
        mean = np.vecdot(q, weights[:, None])
        q = gains[:, None] * (q - mean[..., None])
        weighted = q * weights[:, None]
        covariance = weighted @ q.mT
        squares = q * q
        third = np.vecdot(weighted, squares)
        fourth = np.vecdot(weighted * q, squares) - 3 * covariance.diagonal(0, 1, 2) ** 2
        if self.field.average.is_split:  # a few samples of a jump do not show its small changes
            mean = self.field.rough.average.mean(points)
        batch = self.problem.batch
        return gains * mean, covariance / batch, third / batch**2, fourth / batch**3

    def defect(self, mean: Floats, covariance: Floats, gains: Floats) -> Correction:
        """At one Gaussian."""
        d = len(mean)
        root = square_root(covariance)
        v = (root @ normal_points(d, PROBES)).T
        v[:, d - len(self.problem.carried) :] = 0  # a gain varies by rounding alone
        # The first row is at the mean itself.
        at_probes = self.moments(self.field.clip(np.vstack([mean, mean + v])), gains)
        drift, noise, _, _ = (x[0] for x in at_probes)
        drifts, noises, thirds, fourths = (x[1:] for x in at_probes)
        near = self.moments(self.field.clip(mean + _NEAR * v), gains)[0]
        linear = (near - np.roll(near, PROBES // 2, axis=0)) / (2 * _NEAR)  # from mirror images
        rest = 0 * drifts if self.is_affine else drifts - drift - linear
        shift = rest.mean(axis=0)
        rest -= shift
        pull = rest.T @ (v + linear + rest / 2) / PROBES
        spread = pull + pull.T + (noises - noise).mean(axis=0)

        rates = gains[:, None] * self.field.slope_beside(mean)
        if self.history and np.isfinite(rates).all():
            count = min(4 << (d - 1).bit_length(), PROBES)  # enough to match the covariance
            lagged = self.history.defect(mean, offsets(covariance, count), gains, rates)
            shift += lagged[0]
            spread += lagged[1]

        # What a step adds to the third and fourth cumulants. One of degree n relaxes n / 2 times as
        # fast as the variance is renewed, and settles where the two balance.
        variance = abs(covariance.diagonal()) + TINY  # rounding can make a 0 negative
        local = noises.diagonal(0, 1, 2)
        third = 3 * (v**2 - variance) * rest + 3 * v * local + thirds
        fourth = 6 * (v**2 - variance) * local + 4 * v * thirds + fourths
        fourth += 4 * v * (v**2 - 3 * variance) * rest
        renewal = np.maximum(local.mean(axis=0), 2 * abs((v * linear).mean(axis=0))) + TINY
        renewal[variance <= 1e-20 * mean**2 + 1e10 * TINY] = np.inf  # such a width is rounding
        return Correction(
            mean=mean,
            covariance=covariance,
            root=root,
            shift=shift + gains * self.field.bias(mean),
            spread=spread,
            skewness=abs(third.mean(axis=0)) / (1.5 * renewal) / np.sqrt(variance),
            kurtosis=np.max(abs(fourth.mean(axis=0)) / (2 * renewal) / variance),
            curvature=largest_ratio(rest.std(axis=0), linear.std(axis=0)),
            rates=rates,
            drift=drift,
            noise=noise + spread,
        )

    def beyond_choices(self, defect: Correction, gains: Floats) -> Correction | None:
        """With what the members add that choose otherwise than the mean does; None if none do.

        They may be too rare for a probe. If a share q of a Gaussian that is r times as wide lies
        beyond a tie, that tie is at ``z = -r ndtri(q)``, and the defect there counts as
        ``ndtr(-z) / q``, times the factor by which the way back is slower.
        """
        if not has_choices(self.problem):
            return None
        v = offsets(defect.covariance, _CHOOSERS)
        for width in _WIDTHS:
            is_beyond = chooses_otherwise(self.problem, defect.mean, width * v)
            share = is_beyond.mean()
            if share > _FELT:
                break
        if not share:
            return None
        z = -width * scipy.special.ndtri(min(share, 0.5))
        beyond = defect.mean + width * v[is_beyond][:_PIECES]
        rates = gains[:, None] * np.nan_to_num([*map(self.field.slope_beside, beyond)])
        slower = abs(np.linalg.eigvals(np.linalg.pinv(rates) @ defect.rates)).max(initial=1)
        weight = min(slower * scipy.special.ndtr(-_NEARER * z), 1) / share
        far = self.defect(defect.mean, width**2 * defect.covariance, gains)
        return attrs.evolve(
            defect,
            shift=defect.shift + weight * far.shift,
            spread=defect.spread + weight * far.spread,
            skewness=defect.skewness + weight * width**3 * far.skewness,
            kurtosis=defect.kurtosis + weight * width**4 * far.kurtosis,
        )

    def crosses_corner(self, gaussian: Correction) -> bool:
        """Whether the mean of Q bends within the Gaussian, which no higher order would see."""
        function = self.problem.summand
        piece = continued(function.program, gaussian.mean.tolist(), function.continuous)
        if not piece:
            return False
        points = gaussian.mean + _CORNER_REACH * offsets(gaussian.covariance, PROBES)
        nodes = few_nodes(function, 1).nodes
        smooth = attrs.evolve(function, program=piece).values(points, nodes)
        return not np.allclose(function.values(points, nodes), smooth, rtol=1e-9, atol=0)
