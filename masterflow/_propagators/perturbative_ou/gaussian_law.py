"""Observables and bins under a Gaussian law of the state."""

import attrs
import numpy as np

from masterflow._expression.batch import evaluate
from masterflow._expression.graph import Node, Program
from masterflow._expression.structure import used_inputs
from masterflow._model.sources import Gaussian
from masterflow._numerics import cubature, gaussian
from masterflow._numerics.arrays import Floats
from masterflow._problem.expectation import Expectation
from masterflow._problem.law import Law
from masterflow._problem.problem import RandomMap
from masterflow._problem.request import Request

_BINNED_POINTS = 2**18  # where there is no formula for the cells


@attrs.frozen(eq=False, slots=False)
class _OfGaussian(RandomMap):
    """``observable(mean + L z)``, where a point is the matrix [mean, L], flattened.

    `program` only shows its structure, with every z in every component: one matrix product is far
    quicker than the graph of one.
    """

    observable: Program

    @classmethod
    def of(cls, observable: Program) -> "_OfGaussian":
        z = [Node("input") for _ in range(observable.inputs)]
        mixed = observable.inline([sum(z[1:], z[0])] * len(z))
        return cls(Program.of(z, mixed), (Gaussian(),) * len(z), observable)

    def values(self, points: Floats, nodes: Floats) -> Floats:
        matrices = points.reshape(len(points), len(nodes), -1)
        states = (matrices[..., :1] + matrices[..., 1:] @ nodes).swapaxes(0, 1)
        return evaluate(self.observable, states, states.shape[1:])


def _observe(
    request: Request, name: str, mean: Floats, covariance: Floats
) -> tuple[Floats, Floats]:
    """The mean and variance of one observable, as (row, component)."""
    state = [Node("input") for _ in range(mean.shape[1])]
    outputs = (state + request.observables.inline(state))[request.quantities.slices[name]]
    used = sorted(used_inputs(Program.of(state, outputs))) or [0]
    function = _OfGaussian.of(Program.of([state[k] for k in used], outputs))
    factors = gaussian.factor(covariance[:, used][:, :, used])
    points = np.concatenate([mean[:, used, None], factors], axis=-1).reshape(len(mean), -1)
    expectation = Expectation(function, 2, points[-1:])
    expectation.refine(points)
    expectation.report(f"the observable {name!r} over the Gaussian")
    return expectation.mean(points), np.maximum(expectation.covariance(points, diagonal=True), 0.0)


def _mass(request: Request, mean: Floats, covariance: Floats) -> Floats:
    """The mass in each slot, as (row, slot)."""
    binned, size = [axis.component for axis in request.axes], mean.shape[1]
    if len(binned) <= 2 and max(binned) < size:
        edges = [axis.thresholds for axis in request.axes]
        cells = np.array(
            [
                gaussian.cell_probabilities(edges, m[binned], s[np.ix_(binned, binned)]).ravel()
                for m, s in zip(mean, covariance, strict=True)
            ]
        )
        return np.column_stack([cells, np.maximum(1 - cells.sum(axis=1), 0.0)])
    z = cubature.sobol([Gaussian().quantile] * size, _BINNED_POINTS, seed=0).nodes
    samples = (
        m[:, None] + factor @ z for m, factor in zip(mean, gaussian.factor(covariance), strict=True)
    )
    return (
        np.vstack([request.histogram(request.measure(x[None])) for x in samples]) / _BINNED_POINTS
    )


def gaussian_law(request: Request, mean: Floats, covariance: Floats) -> Law:
    """The law for these moments of the state. A row whose mean is NaN has diverged."""
    rows, size = mean.shape
    alive = ~np.isnan(mean.sum(axis=1))
    means, variances = np.full((2, rows, request.quantities.size), np.nan)
    covariance = np.where(alive[:, None, None], covariance, np.nan)
    means[:, :size], variances[:, :size] = mean, np.maximum(covariance.diagonal(0, 1, 2), 0.0)
    mass = np.zeros((rows, request.slots))
    mass[:, -1:] = 1.0
    if alive.any():
        for name, here in request.quantities.slices.items():
            if here.start >= size:
                means[alive, here], variances[alive, here] = _observe(
                    request, name, mean[alive], covariance[alive]
                )
        if request.axes:
            mass[alive] = _mass(request, mean[alive], covariance[alive])
    return Law(
        mean=means,
        variance=variances,
        diverged=np.where(alive, 0.0, 1.0),
        covariance=covariance if request.covariance else None,
        mass=mass,
    )
