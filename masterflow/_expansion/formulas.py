"""The fixed point and the jump moments as exact expressions. Only `symbolic` loads this."""

import collections
import contextlib
import itertools
import math
from typing import Any

import numpy as np
import sympy

from masterflow._averaging import mean_of_copies, state_degree
from masterflow._dynamics.fixed_point import locate
from masterflow._dynamics.linearisation import start_moments
from masterflow._errors import ConvergenceError, MasterflowError, ModelError, UnsupportedError
from masterflow._expansion.truncation import MAX_ORDER
from masterflow._expression.structure import non_polynomial_inputs
from masterflow._expression.symbols import exact, formulas, stand_in
from masterflow._model.schedules import Constant
from masterflow._model.states import as_about
from masterflow._numerics.arrays import Array
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.hierarchy import derivatives_needed
from masterflow._problem import Feature, Problem, features
from masterflow._sources import Finite, Flat, Gaussian

# Limits that bound SymPy's time, found by trial.
MAX_ATOMS = 1_000  # combinations of the finite data
MAX_UNKNOWNS = 40  # cumulants of one degree
_SUPPORTED = {Feature.SEVERAL_COMPONENTS, Feature.RANDOM_START}


def normal_form(expression: Any) -> Any:
    """One fraction, in which whatever cancels has cancelled."""
    above, below = sympy.fraction(expression)  # or each term would get the whole denominator
    return sympy.cancel(sympy.expand(above) / sympy.expand(below))


def _reasons_to_refuse(problem: Problem, order: int) -> list[str]:
    used = problem.summand.used
    present = features(problem) - _SUPPORTED
    reasons = [f"There are no formulas for {x.value}." for x in Feature if x in present]
    rough = non_polynomial_inputs(problem.summand.program)
    continuous = {k: x for k, x in used.items() if not isinstance(x, Finite)}
    if any(k in rough or not isinstance(x, Gaussian | Flat) for k, x in continuous.items()):
        reasons.append("Formulas need finite data, or a polynomial in normal or uniform data.")
    atoms = math.prod(x.size for x in used.values() if isinstance(x, Finite))
    if atoms > MAX_ATOMS:
        reasons.append(f"{atoms:,} atoms of data are past the limit of {MAX_ATOMS:,} for formulas.")
    if order > MAX_ORDER or poly.count(problem.size - 1, order + 2) > MAX_UNKNOWNS:
        reasons.append(
            f"Order {order} in {problem.size} components is past the limits for formulas: order "
            f"{MAX_ORDER}, and {MAX_UNKNOWNS} cumulants of one degree."
        )
    return reasons


def _polynomials(expressions: list[Any], variables: list[Any]) -> tuple[Any, list[Any]]:
    """A ring, with the variables first, and the expressions in it.

    Every root or quotient of symbols is one more generator. As coefficients they would have SymPy
    simplify after each product, which takes hours.
    """
    found, elements = sympy.sring([*expressions, *variables], domain=sympy.QQ)
    ring = found.clone(symbols=(*variables, *(x for x in found.symbols if x not in variables)))
    return ring, [x.set_ring(ring) for x in elements[: len(expressions)]]


class _Rule:
    """Q for each atom of the finite data, as expressions in the state and the continuous data."""

    def __init__(self, problem: Problem) -> None:
        function = problem.summand
        self.state = sympy.symbols(f"s:{problem.size}", cls=sympy.Dummy, real=True)
        finite = {k: x for k, x in function.used.items() if isinstance(x, Finite)}
        continuous = {k: sympy.Dummy(real=True) for k in function.used if k not in finite}
        self.is_normal = {z: isinstance(function.used[k], Gaussian) for k, z in continuous.items()}
        laws = [x.probabilities if x.formulas is None else x.formulas for x in finite.values()]
        self.cases = []  # the chance of each, and Q
        for atoms in itertools.product(*(range(x.size) for x in finite.values())):
            given = dict(enumerate(self.state)) | continuous | dict(zip(finite, atoms, strict=True))
            inputs = [sympy.sympify(given.get(k, 0)) for k in range(function.program.inputs)]
            chances = (exact(law[atom]) for law, atom in zip(laws, atoms, strict=True))
            self.cases.append((sympy.Mul(*chances), formulas(function.program, inputs)))

    def moment(self, powers: tuple[int, ...]) -> Any:
        """Of the continuous data, which are standard normal or uniform on (0, 1)."""
        product = sympy.S.One
        for is_normal, n in zip(self.is_normal.values(), powers, strict=True):
            if is_normal:
                product *= 0 if n % 2 else sympy.factorial2(n - 1)
            else:
                product /= n + 1
        return product

    def drift(self) -> list[Any]:
        """E Q."""

        def mean(q: Any) -> Any:
            if not self.is_normal:
                return q
            return sum(x * self.moment(n) for n, x in sympy.Poly(q, *self.is_normal).terms())

        return [sum(p * mean(q[i]) for p, q in self.cases) for i in range(len(self.state))]

    def jump_moments(self, point: list[Any], derivatives: list[int]) -> list[Array]:
        """As `JumpMoments` has them, at one point."""
        d = len(point)
        at = dict(zip(self.state, point, strict=True))
        shapes = [(poly.count(d - 1, k), poly.count(d, n)) for k, n in enumerate(derivatives, 1)]
        moments = [np.full(shape, sympy.S.Zero) for shape in shapes]
        variables = [*self.state, *self.is_normal]
        for chance, q in self.cases:
            ring, series = _polynomials([self._taylor(x, at, derivatives[0]) for x in q], variables)
            products = [ring.one]
            for k, highest in enumerate(derivatives, 1):
                factors = zip(*poly.parents(d, k), strict=True)
                products = [products[i] * series[j] for i, j in factors]
                for row, product in enumerate(products):
                    kept = {n: x for n, x in product.items() if sum(n[:d]) <= highest}
                    products[row] = ring(kept)
                    for n, terms in self._averaged(ring, kept).items():
                        column = poly.count(d, sum(n) - 1) + poly.rank(d, np.repeat(range(d), n))
                        moments[k - 1][row, column] += chance * sympy.Add(*terms)
        factorials = [poly.factorials(d, k + 1).astype(np.int64) for k in range(len(moments))]
        return [x / factorial[:, None] for x, factorial in zip(moments, factorials, strict=True)]

    def _averaged(self, ring: Any, polynomial: dict[Any, Any]) -> dict[Any, list[Any]]:
        """The terms of its mean over the continuous data, by their powers of the state."""
        d = len(self.state)
        variables = d + len(self.is_normal)
        terms = collections.defaultdict(list)
        for powers, coefficient in polynomial.items():
            mean = self.moment(powers[d:variables])
            if mean:
                constants = ring({(0,) * variables + powers[variables:]: coefficient})
                terms[powers[:d]].append(mean * constants.as_expr())
        return terms

    def _taylor(self, expression: Any, at: dict[Any, Any], order: int) -> Any:
        """About a point; the symbols of the state then stand for the deviation from it."""
        d = len(at)
        level = [expression]  # the derivatives of one degree
        total = expression.subs(at)
        for n in range(1, order + 1):
            level = [level[i].diff(self.state[j]) for i, j in zip(*poly.parents(d, n), strict=True)]
            for derivative, factors, k in zip(
                level, poly.terms(d, n), poly.factorials(d, n), strict=True
            ):
                value = derivative.replace(sympy.DiracDelta, lambda *_: sympy.S.Zero).subs(at)
                total += value * sympy.Mul(*(self.state[i] for i in factors)) / int(k)
        return total


def _fixed_point(problem: Problem, rule: _Rule, about: Any) -> list[Any]:
    """The given one; or a rational one where the flow ends; or the one that SymPy solves for."""
    drift = rule.drift()

    def is_fixed(point: list[Any]) -> bool:
        there = dict(zip(rule.state, point, strict=True))
        return all(sympy.simplify(f.subs(there)) == 0 for f in drift)

    if about is not None:
        given = as_about(problem.layout, about, lambda x, _: np.array(x, object))
        point = [exact(sympy.sympify(x, strict=True)) for x in given]
        if not is_fixed(point):
            raise ModelError(f"about must be a state at which E Q is exactly 0; got {about}.")
        return point
    reached = None
    with contextlib.suppress(MasterflowError):
        reached = locate(problem, np.ones(problem.size), None)[1]  # with numbers for the symbols
        guess = [sympy.nsimplify(x, tolerance=1e-11, rational=True) for x in reached]
        if is_fixed(guess):
            return guess
    try:
        solutions = sympy.solve(drift, rule.state, dict=True)
    except NotImplementedError:
        solutions = []
    points = [[x[s] for s in rule.state] for x in solutions if len(x) == problem.size]
    if len(points) > 1 and reached is not None:
        near = [x for x in points if np.allclose([*map(stand_in, x)], reached, atol=1e-9)]
        points = near or points
    if len(points) != 1:
        listed = f", {points}" if points else ""
        raise ConvergenceError(
            f"SymPy found {len(points)} isolated fixed points{listed}. Name one with about=."
        )
    return points[0]


def _require_stable(problem: Problem, point: list[Any], jacobian: Any, about: Any) -> None:
    """Refuse a point that is unstable, or that may be so and was chosen by nobody."""
    rates: Any = [] if jacobian.free_symbols else np.linalg.eigvals(np.array(jacobian, float)).real
    # A stable matrix has positive coefficients in its characteristic polynomial.
    signs = [sympy.factor(x).is_positive for x in jacobian.charpoly().all_coeffs()]
    if max(rates, default=-1) > -1e-12 or False in signs:
        raise UnsupportedError(
            f"The fixed point {point} is unstable, or has a flat direction.",
            "Choose one with about=.",
        )
    if None in signs and about is None and state_degree(problem.summand) > 1:
        start = start_moments(problem)[0]
        if not np.allclose([*map(stand_in, point)], start, rtol=1e-12, atol=0):
            raise UnsupportedError(
                f"Whether the fixed point {point} is stable depends on the symbols.",
                "Name the stable one with about=.",
            )


def exact_jump_moments(
    problem: Problem, order: int, about: Any
) -> tuple[list[str], Any, list[Any], list[Array]]:
    """The labels of the components, the gain, the fixed point, and the jump moments there."""
    reasons = _reasons_to_refuse(problem, order)
    if reasons:
        raise UnsupportedError(reasons, "Use numbers, with PerturbativeOU or MonteCarlo.")
    rule = _Rule(problem)
    point = _fixed_point(problem, rule, about)
    moments = [x[None] for x in rule.jump_moments(point, derivatives_needed(order, order + 2))]
    moments = mean_of_copies(moments, problem.batch, problem.size)
    moments = [np.frompyfunc(normal_form, 1, 1)(x[0]) for x in moments]
    _require_stable(problem, point, sympy.Matrix(moments[0][:, 1 : problem.size + 1]), about)
    schedule = problem.schedules[0]
    gain = schedule.rate if isinstance(schedule, Constant) else problem.rates[0]
    return problem.layout.labels, exact(gain), point, moments
