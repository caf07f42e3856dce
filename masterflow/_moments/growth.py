"""Whether the moments of one degree grow under a linearised rule, as a function of the gains.

A step ``v <- (I + G A(x)) v`` maps the moments of each degree to themselves. They grow if the
spectral radius of that map exceeds 1.
"""

from collections.abc import Callable

import numpy as np

from masterflow._averaging import Driver, JumpMoments
from masterflow._errors import UnsupportedError
from masterflow._expression.inner_products import size_of
from masterflow._expression.structure import inputs_through
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import DataAtoms, Moves
from masterflow._moments.equations import Equations
from masterflow._moments.gaussian import GaussianEquations
from masterflow._moments.gaussian_rule import GaussianRule
from masterflow._moments.hierarchy import Hierarchy, monomials
from masterflow._moments.polynomials import PolynomialStep
from masterflow._moments.relaxation import MAX_UNKNOWNS, ConstantGains
from masterflow._moments.table import table_equations
from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly
from masterflow._problem import Diagnostic, Problem
from masterflow._sources.random_map import RandomMap

Growth = Callable[[Floats], float]  # from the gains by part; positive if the moments grow
Averaged = tuple[Growth, list[Diagnostic], float]  # with the caveats and error of its averages


def is_opaque(problem: Problem) -> bool:
    """Whether the state passes through a function that was not traced."""
    graph = problem.summand_graph
    return any(k < graph.given for k in inputs_through(graph.program, None))


def require_unknowns(count: int) -> None:
    """Refuse a map whose eigenvalues would take too long."""
    if count > MAX_UNKNOWNS:
        raise UnsupportedError(
            f"That needs {count:,} moments, past the limit of {MAX_UNKNOWNS:,}.",
            "Ask for a lower moment.",
        )


def log_radius_on_chain(driver: Driver, blocks: Floats) -> float:
    """Of the map on (state of the chain, moment), from one matrix for each transition."""
    chain = driver.chain
    size = blocks.shape[-1]
    whole = np.zeros((driver.states, size, driver.states, size))
    whole[driver.targets, :, chain.origins] = chain.transition.data[:, None, None] * blocks
    kept = np.concatenate(chain.classes)
    matrix = whole[kept][:, :, kept].reshape(len(kept) * size, -1)
    return float(np.log(abs(np.linalg.eigvals(matrix)).max() + 1e-300))


def growth_of(problem: Problem, point: Floats, degree: int) -> Averaged:
    """For the linearisation at a point.

    If the rule `is_opaque`, the degree is 1.
    """
    if is_opaque(problem):
        return _by_jump_moments(problem, problem.summand, point, degree)
    rule = AffineRule.of(problem).linearised(point)
    origin = np.zeros(len(point))
    if rule.signals:
        step = PolynomialStep(rule, Moves.of(rule.chains), origin)
        hierarchy = Hierarchy(step, monomials(len(point), degree))
        caveats = [x for nodes in step.quadratures for x in nodes.diagnostics]
        error = max((nodes.error for nodes in step.quadratures), default=0.0)
        return lambda gains: hierarchy.growth(gains, degree), caveats, error
    if degree > 2:
        if size_of(rule.chains) > 1:
            raise UnsupportedError(
                "With several chains, or a minibatch of consecutive data, ask for 'mean' or the "
                "moment 2."
            )
        # The slope is the same everywhere, but its tails show only away from 0.
        return _by_jump_moments(problem, RandomMap.of(rule.graph), origin + 1, degree)
    if gaussian := GaussianRule.of(rule):
        equations: Equations = GaussianEquations(gaussian, [])
        caveats = []
        error = 0.0
    else:
        atoms = DataAtoms.of(rule, Moves.of(rule.chains), rule.q, degree, origin)
        equations = table_equations(rule, atoms)
        caveats = [*atoms.nodes.diagnostics]
        error = atoms.nodes.error
    growth = ConstantGains.mean_growth if degree == 1 else ConstantGains.square_growth
    owners = problem.layout.owners
    return lambda gains: growth(ConstantGains(equations, gains[owners])), caveats, error


def _by_jump_moments(problem: Problem, q: RandomMap, point: Floats, degree: int) -> Averaged:
    """For what two moments do not reach: higher degrees, and rules that were not traced.

    By the binomial theorem, with multi-indices a and k,

        E (v + G A v)**k = k! sum over a <= k of  G**a  E[(A v)**a / a!]  v**(k - a) / (k - a)!

    The averages are the highest Taylor coefficients of the jump moments. A `Hierarchy` would
    multiply them out term by term, which is too slow for more than a few correlated inputs.
    """
    size = len(point)
    driver = Driver.of(q)
    require_unknowns(driver.states * poly.count(size, degree))
    pairs = driver.paired(point[None])
    jumps = JumpMoments(driver.function, range(1, degree + 1), pairs[:8], batch=problem.batch)
    averages = jumps.at(pairs)
    factorials = poly.factorials(size, degree)

    def growth(gains: Floats) -> float:
        steps = np.tile(np.eye(len(factorials)), (len(pairs), 1, 1))
        for power, average in enumerate(averages[: degree * jumps.degree], 1):
            scales = poly.monomial_values(gains[problem.layout.owners], power)
            term = scales[:, None] * average[..., poly.span(size, power)]
            # One row of `products` holds the places of k, for one value of k - a.
            places = poly.products(size, degree - power, power)
            for k, divisor in zip(places, poly.factorials(size, degree - power), strict=True):
                steps[:, k[:, None], k] += factorials[k, None] / divisor * term
        return log_radius_on_chain(driver, steps)

    return growth, [*jumps.average.check("the powers of Q over the data")], jumps.average.error
