"""Observables that read the data, under a Gaussian law of the state.

At the lowest order the state is independent of the datum that it is about to use. For dependent
data the next order is not, and that enters the uncertainty.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import attrs
import numpy as np

from masterflow._averaging import exact_nodes, sobol_nodes
from masterflow._backend.kernel import work_of
from masterflow._dynamics.history import ALONG_A_PATH, History
from masterflow._dynamics.mean_field import MeanField
from masterflow._errors import UnsupportedError
from masterflow._expansion.coloured import start_memory
from masterflow._expansion.next_term import MARGIN, response
from masterflow._expansion.remainder import along_steps
from masterflow._expansion.truncation import MAX_COMPONENTS
from masterflow._expression.graph import Node, Program, new_inputs
from masterflow._numerics.arrays import Array, Floats, Integers
from masterflow._numerics.cubature.gaussian import square_root
from masterflow._numerics.paths import checkpoints
from masterflow._problem import Law, Problem, Request, Uncertainty
from masterflow._problem.law import ROUNDING
from masterflow._sources import Gaussian, RandomGraph, Record, is_dependent
from masterflow._sources.lags import FOR_EVER
from masterflow._sources.long_run import weighted
from masterflow._sources.random_map import RandomMap

_SCRAMBLES = 8  # independent sets of Sobol points
_STUDENT = 2.36  # Student's two-sided 95% point, for 7 degrees of freedom
# The others were found by trial.
_WORK = 5e8  # operations as in `work_of`, for all rows
_FEWEST_SAMPLES = 2**10  # for one row
_MOST_SAMPLES = 2**19
_PROBED_SAMPLES = 2**11  # for the response to an error of the state
_CHECKED_ROWS = 16
_UNSETTLED = 3.0  # standard deviations by which data that are not yet stationary may be off

Moments = TypeVar("Moments", Law, Uncertainty)


class _JointAverage:
    """Of a graph's outputs, over its data and a Gaussian state ``mean + root @ z``.

    Without ``is_spread`` the state is a point.
    """

    def __init__(self, graph: RandomGraph, size: int, is_spread: bool, rows: int) -> None:
        function = RandomMap.of(weighted(graph))
        sources = (Gaussian(),) * size + function.sources
        self.pointwise = attrs.evolve(function, sources=sources)
        # For the choice of nodes: once they are mixed, each z may be in every component.
        z = new_inputs(size)
        data = new_inputs(len(function.sources))
        state = sum(z[1:], z[0]) if is_spread else Node("constant", payload=0.0)
        outputs = function.program.inline([state] * size + data)
        mixed = RandomMap(Program.of(z + data, outputs), sources)
        work = work_of(graph.program) + 8 * size + (size**2 / 8 if is_spread else 0)
        affordable = 0 if graph.program.calls else _WORK / (rows * work)
        count = 2 ** int(math.log2(np.clip(affordable, _FEWEST_SAMPLES, _MOST_SAMPLES)))
        exact = exact_nodes(mixed, 1, count)
        if exact:
            scrambles = [exact]
        else:
            count //= _SCRAMBLES
            scrambles = [sobol_nodes(mixed, count, k, stretch=False) for k in range(_SCRAMBLES)]
        self.nodes = np.hstack([x.nodes for x in scrambles])
        self.weights = np.array([x.weights for x in scrambles])

    def values(self, mean: Floats, root: Floats | None, nodes: Floats) -> Floats:
        """As (output, node)."""
        z, data = np.split(nodes, [len(mean)])
        states = mean[:, None] + (0 * z if root is None else root @ z)
        return self.pointwise.values(np.zeros((1, 0)), np.vstack([states, data]))[:, 0]

    def __call__(self, means: Floats, covariances: Floats | None) -> tuple[Floats, Floats]:
        """The average for each row, and its sampling error."""
        roots = [None] * len(means) if covariances is None else map(square_root, covariances)
        values = map(self.values, means, roots, itertools.repeat(self.nodes))
        weights = self.weights
        each = np.array([np.vecdot(x.reshape(-1, *weights.shape), weights) for x in values])
        return each.mean(axis=2), _STUDENT * each.std(axis=2) / math.sqrt(_SCRAMBLES - 1)


class _DataObservables:
    """Those of a request, under the laws of the state at some steps."""

    def __init__(self, problem: Problem, request: Request, law: Law, is_spread: bool) -> None:
        self.problem = problem
        self.law = law
        # Q comes first in the graph, since a `History` reads the observables beside it.
        graph = problem.increment_graph
        inputs = graph.program.new_inputs()
        assert request.fields
        observed = request.graph.inline(inputs[: graph.given] + request.fields.inline(inputs))
        outputs = [*graph.program.inline(inputs), *itertools.compress(observed, request.reads_data)]
        self.graph = attrs.evolve(graph, program=Program.of(inputs, outputs))
        self.recorded = recorded = problem.recorded(self.graph)

        inputs = recorded.program.new_inputs()
        observed = recorded.program.inline(inputs)[recorded.given :]
        self.states = law.mean[:, : problem.size]
        self.averages = []  # of the observables, and of their squares
        for outputs in observed, [x * x for x in observed]:
            graph = attrs.evolve(recorded, program=Program.of(inputs, outputs))
            self.averages.append(_JointAverage(graph, problem.size, is_spread, len(law.mean)))
        covariances = law.covariance if is_spread else None
        mean, mean_error = self.averages[0](self.states, covariances)
        square, square_error = self.averages[1](self.states, covariances)
        # All three are (statistic, row, component).
        self.figures = np.array([mean, np.maximum(square - mean**2, 0)])
        self.sampling = np.array([mean_error, np.hypot(square_error, 2 * mean * mean_error)])
        self.rounding = ROUNDING * np.abs([mean, square])

    def errors(self, steps: Integers) -> Floats:
        """Those of the figures, whose rows are at these steps."""
        variance = self.figures[1]
        width = np.sqrt(variance)
        rows = checkpoints(np.array([len(steps) - 1]), _CHECKED_ROWS)
        found = self._from_the_state(rows)
        memory = 0.0
        if any(map(is_dependent, self.graph.needed.values())):
            history = History(self.recorded, ALONG_A_PATH // 4)
            bias = MARGIN * self._from_the_past(history, steps[rows], self.states[rows])
            found += np.stack([bias, 2 * bias * width[rows]], axis=1)
            memory = start_memory(self.graph, history, self.states[0])
        observed = attrs.evolve(self.law, variance=variance)
        carried = along_steps(observed, steps, steps[rows], found, variance[rows])
        errors = self.rounding + np.array([carried.mean, carried.variance])

        scales = np.array([width, 2 * variance])
        if memory and steps[0] != FOR_EVER:
            errors += _UNSETTLED * np.exp(-steps / memory)[:, None] * scales
        of_records = sum(x.error for x in self.recorded.needed.values() if isinstance(x, Record))
        return np.asarray(errors + np.hypot(self.sampling, of_records * scales))

    def _from_the_state(self, rows: Integers) -> Floats:
        """The `response` to the errors of the state, as (row, statistic, component)."""
        law = self.law
        assert law.uncertainty
        size = self.problem.size
        nodes, weights = sobol_nodes(self.averages[0].pointwise, _PROBED_SAMPLES, 0, stretch=False)
        nodes = np.hstack([nodes, np.vstack([-nodes[:size], nodes[size:]])])  # with z mirrored
        weights = np.tile(weights / 2, 2)
        # The direction of the state's error is unknown, so a few are tried, each both ways.
        signs = np.vstack([np.ones(size), np.random.default_rng(0).choice([-1, 1], (2, size))])
        signs = np.vstack([signs, -signs])

        def figures(mean: Floats, root: Floats) -> Floats:
            first, second = (x.values(mean, root, nodes) @ weights for x in self.averages)
            return np.array([first, second - first**2])

        errors = []
        for row in rows:
            variance = abs(law.variance[row, :size])
            # The law at a flat minimum is no Gaussian, so all that its spread adds is in doubt.
            extra = law.uncertainty.variance[row, :size] + variance * law.details.get(
                "flat_directions", 0
            )
            root = square_root(np.diag(variance) if law.covariance is None else law.covariance[row])
            stretched = np.sqrt(1 + extra / variance)[:, None] * root
            wider = np.where(variance[:, None] > 0, stretched, np.diag(np.sqrt(extra)))
            shifts = signs * law.uncertainty.mean[row, :size]
            errors.append(response(figures, self.states[row], root, shifts, wider))
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

    def _from_the_past(self, history: History, steps: Integers, states: Floats) -> Floats:
        """What the state's memory of dependent data adds to the means, as (row, component)."""
        field = MeanField(self.problem, states[0])
        forces = []
        for step, state in zip(steps.tolist(), states, strict=True):
            gains = self.problem.gains_at(0 if step == FOR_EVER else max(step - 1, 0))
            rates = np.nan_to_num(gains[:, None] * field.slope_beside(state))
            forces.append(history.force(state, gains, rates, step)[len(state) :])
        return np.abs(forces)


def _with_columns(moments: Moments, columns: Array, values: Floats) -> Moments:
    """With other means and variances in some columns."""
    both = np.array([moments.mean, moments.variance])
    both[..., columns] = values
    return attrs.evolve(moments, mean=both[0], variance=both[1])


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
    plain = attrs.evolve(request.without_data, covariance=request.covariance or is_spread)
    law = solve(problem, plain)
    alive = np.flatnonzero(law.diverged == 0)
    columns = np.array([False] * len(problem.state) + request.reads_data)[request.quantities.owners]
    figures, errors = np.full((2, 2, request.rows, columns.sum()), np.nan)
    if len(alive):
        observables = _DataObservables(problem, request, law.rows(alive), is_spread)
        figures[:, alive] = observables.figures
        if law.uncertainty and problem.size <= MAX_COMPONENTS:
            steps = np.array([FOR_EVER]) if request.steps is None else request.steps[alive]
            with contextlib.suppress(UnsupportedError):  # then only the cross-check can tell
                errors[:, alive] = observables.errors(steps)
    law = _with_columns(law, columns, figures)
    return attrs.evolve(
        law,
        covariance=law.covariance if request.covariance else None,
        uncertainty=law.uncertainty and _with_columns(law.uncertainty, columns, errors),
    )
