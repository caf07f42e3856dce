"""Which route an average takes."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from masterflow._averaging.adaptive import AdaptiveQuadrature, sobol_nodes
from masterflow._averaging.expectation import Expectation
from masterflow._averaging.iterated import Samples
from masterflow._averaging.outcomes import Outcomes
from masterflow._averaging.split_expectation import SplitExpectation
from masterflow._backend.kernel import work_of
from masterflow._cost import NUMPY_ENTRY, PYTHON_CALL
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.operations import Form
from masterflow._expression.scalars import Whole, whole_of
from masterflow._expression.switches import in_sign_form, switches
from masterflow._numerics.arrays import Floats, ranks
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._problem import Problem
from masterflow._sources.random_map import RandomMap
from masterflow._sources.sources import Continuous, Finite

_FEW_SOURCES = 3  # past this, splitting at mere corners costs more than Sobol points
_MOST_NODES = 2**17  # of a sampled average
_ROUGH_NODES, _ROUGH_UNTRACED_NODES = 512, 64  # enough to find a well and its width


def average(
    function: RandomMap, power: int, points: Floats, derivatives: Sequence[int] = ()
) -> Expectation:
    """For products of up to ``power`` outputs, converged at ``points``, with their derivatives."""
    if whole_of(function.program):
        if any(derivatives) and (True, True) in function.tests:
            raise UnsupportedError(
                f"The rule jumps with the state, and has {Whole.reason}. The derivative of its "
                "mean cannot be found."
            )
        return Expectation(function, power, points, derivatives)
    program, sources = in_sign_form(function.program, function.continuous), function.continuous
    masks, given = structure.dependencies(program), (1 << function.given) - 1
    found = switches(program, sources)
    if any(masks[k] & given for k in found):
        only_bends = not set(sources) & structure.inputs_through(function.program, Form.JUMP)
        if any(derivatives) or not only_bends or len(sources) <= _FEW_SOURCES:
            return SplitExpectation(function, power, points)
    return Expectation(function, power, points, derivatives)


def exact_nodes(function: RandomMap, power: int, most: int) -> Quadrature | None:
    """A quadrature with no error, if there is one with so few nodes."""
    if math.prod(x.size for x in function.finite.values()) > most:
        return None
    exact = AdaptiveQuadrature(function, power, most=most).exact
    return exact if exact and len(exact.weights) <= most else None


def few_nodes(function: RandomMap, power: int, most: int = _ROUGH_NODES) -> Quadrature:
    """For a check, not an answer: the exact quadrature if it is small, or else Sobol points."""
    return exact_nodes(function, power, most) or sobol_nodes(function, most)


def rough_moments(function: RandomMap) -> Callable[[Floats], tuple[Floats, Floats]]:
    """For a first look, not an answer: from points to the mean and mean square of a map."""
    outcomes = Outcomes(function)
    most = _ROUGH_UNTRACED_NODES if function.program.calls else _ROUGH_NODES
    fixed = sobol_nodes(function, most) if outcomes.size(0) > most else None
    search = AdaptiveQuadrature(function, 2)
    if len(function.used) <= 4 and search.exact and len(search.exact.weights) <= most:
        fixed = search.exact
    if any(type(x) is Continuous for x in function.used.values()):
        try:
            search.check_tails(np.zeros((1, function.given)))
        except UnsupportedError:  # far out in such a tail, rounding would swamp the drift
            fixed = search.sample(most, stretch=False)

    def moments(points: Floats) -> tuple[Floats, Floats]:
        if fixed:
            values = function.values(points, fixed.nodes)
            return (values @ fixed.weights).T, (values**2 @ fixed.weights).T
        sums = np.zeros((2, len(points), len(function.program.outputs)))
        for rows, (owner, values, weights) in outcomes.at(points, 0):
            firsts = np.searchsorted(owner, np.arange(rows.stop - rows.start))
            terms = [values * weights, values**2 * weights]
            sums[:, rows] = np.add.reduceat(terms, firsts, axis=2).mT
        return sums[0], sums[1]

    return moments


def weighted_samples(
    function: RandomMap, power: int | None = None
) -> Callable[[Floats], tuple[Floats, Floats]]:
    """For the estimate of an error: a few samples, for moments up to a power or for the tails too.

    The function gives values as (point, output, sample), and weights as (point, sample).
    """
    most = _ROUGH_UNTRACED_NODES if function.program.calls else _ROUGH_NODES
    levels = []
    if len(function.continuous) <= _FEW_SOURCES:
        with contextlib.suppress(UnsupportedError):
            outcomes = Outcomes(function, power)
            levels = [k for k in range(min(outcomes.levels, 3)) if outcomes.size(k) <= most]
            # Fixed samples of a jump flip one by one, which looks like a large change of the noise.
            if not levels and (True, True) in function.tests and outcomes.size(0) <= 8 * most:
                levels = [0]
    fixed = None if levels else sobol_nodes(function, most)

    def samples(points: Floats) -> tuple[Floats, Floats]:
        if fixed:
            values = function.values(points, fixed.nodes).swapaxes(0, 1)
            return values, np.tile(fixed.weights, (len(points), 1))
        found = outcomes.at(points, levels[-1])
        own = Samples.join([x._replace(owner=x.owner + rows.start) for rows, x in found])
        counts = np.bincount(own.owner, minlength=len(points))
        values = np.zeros((len(points), len(own.rows), counts.max()))
        weights, place = np.zeros((len(points), counts.max())), ranks(counts)
        values[own.owner, :, place], weights[own.owner, place] = own.rows.T, own.weights
        return values, weights / weights.sum(axis=1, keepdims=True)

    return samples


def average_cost(problem: Problem, power: int = 2) -> float:
    """Roughly, of one average of a power of Q. This is quick at any size of model."""
    graph, program = problem.summand_graph, problem.summand_graph.program
    curved = structure.non_polynomial_inputs(program)
    atoms, plain, smooth = 1.0, 0, 0
    for k, source in graph.needed.items():
        count = math.prod(graph.drawn[k][1])
        if isinstance(source, Finite):
            atoms *= float(source.size) ** min(count, 4)
        elif graph.given + k in curved:
            smooth += count
        else:
            plain += count
    nodes = atoms * (2.0 * plain + 1) ** min(power, 4) * 40.0 ** min(smooth, 4)
    nodes = min(nodes, max(_MOST_NODES, min(atoms, 2**22)))
    if smooth and structure.inputs_through(program, Form.JUMP) & set(range(graph.given)):
        nodes *= 20  # it is split at each jump
    return nodes * (NUMPY_ENTRY * work_of(program) + PYTHON_CALL * len(program.calls))
