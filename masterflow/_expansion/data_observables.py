"""Observables that read the data, under a Gaussian law of the state.

At the lowest order the state is independent of the datum that it is about to use. For dependent
data the next order is not, and that enters the uncertainty.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._averaging import exact_nodes, sobol_nodes
from masterflow._backend.kernel import work_of
from masterflow._dynamics.history import History
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import ALONG_A_PATH, start_memory
from masterflow._expansion.next_term import MARGIN, square_root
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._numerics.paths import between, checkpoints
from masterflow._problem import Law, Problem, Request
from masterflow._problem.law import ROUNDING
from masterflow._sources.lags import FOR_EVER
from masterflow._sources.long_run import weighted
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Gaussian, RandomGraph, Record, is_dependent

_WORK = 5e8  # for all rows, as in `work_of`
_FEWEST, _MOST, _PROBED = 2**10, 2**19, 2**11  # samples for one row
_SCRAMBLES, _STUDENT = 8, 2.36  # Student's 95% point for so many
_CHECKED = 16  # rows
_UNSETTLED = 3.0  # standard deviations by which data that are not yet stationary may be off


class _Average:
    """Of a graph's outputs, over its data and a Gaussian state."""

    def __init__(self, graph: RandomGraph, size: int, is_spread: bool, rows: int) -> None:
        function, self.size, self.is_spread = RandomMap.of(weighted(graph)), size, is_spread
        self.pointwise = attrs.evolve(function, sources=(Gaussian(),) * size + function.sources)
        # For the choice of nodes: once they are mixed, each z may be in every component.
        z, data = new_inputs(size), new_inputs(len(function.sources))
        state = sum(z[1:], z[0]) if is_spread else Node("constant", payload=0.0)
        outputs = function.program.inline([state] * size + data)
        self.mixed = RandomMap(Program.of(z + data, outputs), self.pointwise.sources)
        work = _WORK / (rows * (work_of(graph.program) + size**2 / 8 * is_spread + 8 * size))
        most = 2 ** int(math.log2(np.clip(work * (not graph.program.calls), _FEWEST, _MOST)))
        exact = exact_nodes(self.mixed, 1, most)
        self.scrambles = [exact] if exact else self.sampled(most // _SCRAMBLES, _SCRAMBLES)

    def sampled(
        self, count: int, scrambles: int, function: RandomMap | None = None
    ) -> list[Quadrature]:
        """Independent sets of Sobol points."""
        return [
            sobol_nodes(function or self.mixed, count, seed, stretch=False)
            for seed in range(scrambles)
        ]

    def values(self, mean: Floats, root: Floats | None, nodes: Floats) -> Floats:
        """As (output, node), where the covariance of the state is ``root @ root.T``."""
        z = nodes[: self.size]
        states = mean[:, None] + (0 * z if root is None else root @ z)
        return self.pointwise.values(np.zeros((1, 0)), np.vstack([states, nodes[self.size :]]))[
            :, 0
        ]

    def __call__(self, law: Law) -> tuple[Floats, Floats]:
        """The average at each row, and its error."""
        means, covariances = law.mean[:, : self.size], law.covariance if self.is_spread else None
        roots = [None] * len(means) if covariances is None else map(square_root, covariances)
        nodes = np.hstack([x.nodes for x in self.scrambles])
        weights, count = np.array([x.weights for x in self.scrambles]), len(self.scrambles)
        each = np.array(
            [
                np.vecdot(self.values(*row, nodes).reshape(-1, *weights.shape), weights)
                for row in zip(means, roots, strict=True)
            ]
        )
        return each.mean(axis=2), _STUDENT * each.std(axis=2) / math.sqrt(max(count - 1, 1))


def _with_observables(problem: Problem, request: Request) -> RandomGraph:
    """Q, followed by the observables that read the data."""
    graph = problem.increment_graph
    inputs = graph.program.nodes()[0]
    assert request.fields
    observed = request.graph.inline(inputs[: graph.given] + request.fields.inline(inputs))
    outputs = [*graph.program.inline(inputs), *itertools.compress(observed, request.reads_data)]
    return attrs.evolve(graph, program=Program.of(inputs, outputs))


def _powers(joint: RandomGraph) -> list[RandomGraph]:
    """The observables alone, and their squares."""
    inputs = joint.program.nodes()[0]
    observed = joint.program.inline(inputs)[joint.given :]
    both = observed, [x * x for x in observed]
    return [attrs.evolve(joint, program=Program.of(inputs, x)) for x in both]


def _from_the_state(averages: list[_Average], law: Law, rows: Integers, size: int) -> Floats:
    """The errors that those of the state bring, as (row, statistic, component)."""
    assert law.uncertainty
    nodes, weights = averages[0].sampled(_PROBED, 1, averages[0].pointwise)[0]
    mirrored = np.vstack([-nodes[:size], nodes[size:]])
    nodes, weights = np.hstack([nodes, mirrored]), np.tile(weights / 2, 2)
    signs = np.vstack([np.ones(size), np.random.default_rng(0).choice([-1, 1], (2, size))])

    def figures(mean: Floats, root: Floats) -> Floats:
        first, second = (x.values(mean, root, nodes) @ weights for x in averages)
        return np.array([first, second - first**2])

    errors = []
    for row in rows:
        mean, variance = law.mean[row, :size], abs(law.variance[row, :size])
        shift, wider = law.uncertainty.mean[row, :size], law.uncertainty.variance[row, :size]
        covariance = np.zeros((size, size)) if law.covariance is None else law.covariance[row]
        root = square_root(covariance)
        stretched = np.where(variance > 0, np.sqrt(1 + wider / variance), 0)[:, None] * root
        stretched += np.diag(np.sqrt(wider) * (variance == 0))
        base = figures(mean, root)
        moved = [
            abs(figures(mean + side * x * shift, root) - base) for x in signs for side in (1, -1)
        ]
        errors.append(np.max(moved, axis=0) + abs(figures(mean, stretched) - base))
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def _from_the_past(
    problem: Problem, graph: RandomGraph, joint: RandomGraph, steps: Integers, states: Floats
) -> tuple[Floats, float]:
    """What the state's memory of dependent data adds to the means, as (row, component).

    Then the steps for which the data are not yet stationary. ``joint`` is the graph, recorded.
    """
    size, outputs = problem.size, joint.program.sizes[1] - problem.size
    if not any(map(is_dependent, graph.needed.values())):
        return np.zeros((len(steps), outputs)), 0.0
    try:
        history, field = History(joint, ALONG_A_PATH // 4), MeanField(problem, states[0])
        forces = []
        for step, state in zip(steps.tolist(), states, strict=True):
            gains = problem.gains_at(0 if step == FOR_EVER else max(step - 1, 0))
            rates = np.nan_to_num(gains[:, None] * field.slope_beside(state))
            forces.append(history.force(state, gains, rates, step)[size:])
        return MARGIN * np.abs(forces), start_memory(graph, history, states[0])
    except UnsupportedError:  # only the cross-check can tell
        return np.full((len(steps), outputs), np.nan), 0.0


@np.errstate(all="ignore")
def with_data_observables(
    solve: Callable[[Problem, Request], Law], problem: Problem, request: Request, is_spread: bool
) -> Law:
    """The answer to a request that reads data, from a method that answers the others."""
    if request.is_binned:
        raise UnsupportedError(
            "Theory gives no bins beside an observable that reads the data.",
            "Ask for the two in separate calls.",
        )
    joint = problem.recorded(graph := _with_observables(problem, request))
    plain = attrs.evolve(request.without_data, covariance=request.covariance or is_spread)
    law, size = solve(problem, plain), problem.size
    (alive,), owners = np.nonzero(law.diverged == 0), request.quantities.owners
    columns = np.array([False] * len(problem.state) + request.reads_data)[owners]
    figures, errors = np.full((2, request.rows, 2, columns.sum()), np.nan)
    if len(alive):
        averages = [_Average(x, size, is_spread, len(alive)) for x in _powers(joint)]
        (mean, error), (square, wide) = (x(law.rows(alive)) for x in averages)
        variance = np.maximum(square - mean**2, 0)
        figures[alive] = np.stack([mean, variance], axis=1)
    if len(alive) and law.uncertainty and size <= MAX_COMPONENTS:
        steps = np.array([FOR_EVER]) if request.steps is None else request.steps
        rows = alive[checkpoints(np.array([len(alive) - 1]), _CHECKED)]
        past, memory = _from_the_past(problem, graph, joint, steps[rows], law.mean[rows, :size])
        width = np.sqrt(figures[:, 1])
        found = _from_the_state(averages, law, rows, size)
        found += np.stack([past, 2 * past * width[rows]], axis=1)
        # As shares of the figures, which may fall by decades between the rows.
        scales = np.stack([width, width**2], axis=1) + 1e-300
        shares = between(alive, rows, found / scales[rows])
        found = np.where(shares < 1, shares * scales[alive], between(alive, rows, found))
        scales = scales[alive] * [[1], [2]]
        if memory and request.steps is not None:
            found += _UNSETTLED * np.exp(-steps[alive] / memory)[:, None, None] * scales
        share = sum(x.error for x in joint.needed.values() if isinstance(x, Record))
        sampling = np.stack([error, np.hypot(wide, 2 * mean * error)], axis=1)
        rounding = ROUNDING * np.stack([abs(mean), square], axis=1)
        errors[alive] = found + np.hypot(sampling, share * scales) + rounding

    def filled(moments: Any, own: Floats) -> dict[str, Any]:
        mean, variance = moments.mean.copy(), moments.variance.copy()
        mean[:, columns], variance[:, columns] = own.swapaxes(0, 1)
        return {"mean": mean, "variance": variance}

    return attrs.evolve(
        law,
        **filled(law, figures),
        covariance=law.covariance if request.covariance else None,
        uncertainty=law.uncertainty
        and attrs.evolve(law.uncertainty, **filled(law.uncertainty, errors)),
    )
