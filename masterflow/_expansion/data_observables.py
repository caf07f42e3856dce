"""Observables that read the data, under a Gaussian law of the state.

At the lowest order the state is independent of the datum that it is about to use. For dependent
data the next order is not, and that enters the uncertainty.
"""

import contextlib
import math
from collections.abc import Callable

import attrs
import numpy as np

from masterflow._averaging import exact_nodes, sobol_nodes
from masterflow._backend.kernel import work_of
from masterflow._dynamics.history import History
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import ALONG_A_PATH
from masterflow._expansion.next_term import MARGIN, square_root
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._model.sources import Gaussian, RandomGraph, Shuffle, is_dependent
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._numerics.paths import between, checkpoints
from masterflow._problem import Law, Problem, RandomMap, Request, Uncertainty
from masterflow._problem.long_run import recorded, weighted

_WORK = 5e8  # for all rows, as in `work_of`
_FEWEST, _MOST, _PROBED = 2**10, 2**17, 2**11  # samples for one row
_SCRAMBLES, _STUDENT = 8, 2.36  # Student's 95% point for so many
_CHECKED = 16  # rows


class _Average:
    """Of a graph's outputs, over its data and a Gaussian state."""

    def __init__(self, graph: RandomGraph, size: int, is_spread: bool, rows: int) -> None:
        function, self.size = RandomMap.of(weighted(graph)), size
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

    def __call__(self, means: Floats, roots: list[Floats | None]) -> tuple[Floats, Floats]:
        """The average at each row, and its error."""
        nodes = np.hstack([x.nodes for x in self.scrambles])
        weights, count = np.array([x.weights for x in self.scrambles]), len(self.scrambles)
        each = np.array(
            [
                np.vecdot(self.values(*row, nodes).reshape(-1, *weights.shape), weights)
                for row in zip(means, roots, strict=True)
            ]
        )
        return each.mean(axis=2), _STUDENT * each.std(axis=2) / math.sqrt(max(count - 1, 1))


def _graphs(problem: Problem, request: Request) -> tuple[RandomGraph, RandomGraph, RandomGraph]:
    """On one record: the observables; their squares; and Q followed by the observables."""
    graph = problem.increment_graph
    inputs, parts = graph.program.nodes()[0], graph.given
    assert request.fields
    observed = request.graph.inline(inputs[:parts] + request.fields.inline(inputs))
    observed = [x for x, reads in zip(observed, request.reads_data, strict=True) if reads]
    outputs = graph.program.inline(inputs) + observed
    joint = recorded(attrs.evolve(graph, program=Program.of(inputs, outputs)))
    inputs = joint.program.nodes()[0]
    observed = joint.program.inline(inputs)[parts:]
    first, second = (Program.of(inputs, x) for x in (observed, [x * x for x in observed]))
    return attrs.evolve(joint, program=first), attrs.evolve(joint, program=second), joint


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
    problem: Problem, joint: RandomGraph, law: Law, steps: Integers, rows: Integers
) -> Floats:
    """What the state's memory of dependent data adds to the means, as (row, component)."""
    size, outputs = problem.size, joint.program.sizes[1] - problem.size
    if not any(is_dependent(x) for x in problem.increment_graph.needed.values()):
        return np.zeros((len(rows), outputs))
    with contextlib.suppress(UnsupportedError):
        if not any(isinstance(x, Shuffle) for x in joint.needed.values()):
            history, field = (
                History(joint, ALONG_A_PATH // 4),
                MeanField(problem, law.mean[0, :size]),
            )
            forces = []
            for step, state in zip(steps[rows].tolist(), law.mean[rows, :size], strict=True):
                gains = problem.gains_at(max(step - 1, 0)) * (step > 0)
                rates = np.nan_to_num(gains[:, None] * field.slope_beside(state))
                forces.append(history.force(state, gains, rates)[size:])
            return MARGIN * np.abs(forces)
    return np.full((len(rows), outputs), np.nan)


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
    *graphs, joint = _graphs(problem, request)
    law = solve(
        problem, attrs.evolve(request.without_data, covariance=request.covariance or is_spread)
    )
    size, (alive,) = problem.size, np.nonzero(law.diverged == 0)
    owners = request.quantities.owners - len(problem.state)
    columns = np.flatnonzero((owners >= 0) & np.array(request.reads_data)[owners.clip(0)])
    figures, errors = np.full((2, 2, request.rows, len(columns)), np.nan)
    if len(alive):
        averages = [_Average(x, size, is_spread, len(alive)) for x in graphs]
        roots = [
            square_root(law.covariance[k]) if is_spread and law.covariance is not None else None
            for k in alive
        ]
        (mean, error), (square, wide) = (x(law.mean[alive, :size], roots) for x in averages)
        variance = np.maximum(square - mean**2, 0)
        figures[:, alive] = mean, variance
        if law.uncertainty and size <= MAX_COMPONENTS:
            steps = np.ones(1, int) if request.steps is None else request.steps
            rows = alive[checkpoints(np.array([len(alive) - 1]), _CHECKED)]
            found = _from_the_state(averages, law, rows, size)
            past = _from_the_past(problem, joint, law, steps, rows)
            width = np.sqrt(figures[1])
            found += np.stack([past, 2 * past * width[rows]], axis=1)
            # As shares of the figures, which may fall by decades between the rows.
            scales = np.stack([width, width**2], axis=1) + 1e-300
            shares = between(alive, rows, found / scales[rows])
            found = np.where(shares < 1, shares * scales[alive], between(alive, rows, found))
            sampled = (
                max(getattr(x, "error", 0.0) for x in joint.needed.values())
                if joint.needed
                else 0.0
            )
            found += sampled * scales[alive] * [[1], [3]] + 1e-12 * np.stack(
                [abs(mean), square], axis=1
            )
            errors[:, alive] = found[:, 0] + error, found[:, 1] + wide + 2 * abs(mean) * error

    def filled(values: Floats, own: Floats) -> Floats:
        values = values.copy()
        values[:, columns] = own
        return values

    if own := law.uncertainty:
        own = Uncertainty(filled(own.mean, errors[0]), filled(own.variance, errors[1]))
    return attrs.evolve(
        law,
        mean=filled(law.mean, figures[0]),
        variance=filled(law.variance, figures[1]),
        covariance=law.covariance if request.covariance else None,
        uncertainty=own,
    )
