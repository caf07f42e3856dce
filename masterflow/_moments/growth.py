"""Whether the moments of one degree grow, as a function of the gains."""

from collections.abc import Callable

from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import Atoms, Moves
from masterflow._moments.equations import Equations
from masterflow._moments.gaussian import GaussianEquations, GaussianRule
from masterflow._moments.hierarchy import Hierarchy, monomials
from masterflow._moments.polynomials import PolynomialStep
from masterflow._moments.relaxation import Relaxation
from masterflow._moments.table import TableEquations
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic

Growth = Callable[[Floats], float]  # from the gains by part; positive if the moments grow


def growth_of(rule: AffineRule, point: Floats, degree: int) -> tuple[Growth, list[Diagnostic]]:
    """For the linearisation at a point. Without signals, the degree is 1 or 2."""
    rule, owners, caveats = rule.linearised(point), rule.problem.layout.owners, list[Diagnostic]()
    moves = Moves.of(rule.chains)
    if rule.has_signals:
        wanted = monomials(len(point), degree)
        system = Hierarchy(step := PolynomialStep(rule, moves, 0 * point), wanted)
        caveats += [x for nodes in step.quadratures for x in nodes.diagnostics]
        return lambda gains: system.growth(gains, degree), caveats
    if gaussian := GaussianRule.of(rule):
        equations: Equations = GaussianEquations(gaussian, [])
    else:
        equations = TableEquations(rule, atoms := Atoms.of(rule, moves, rule.q, degree, 0 * point))
        caveats += atoms.nodes.diagnostics
    growth = Relaxation.mean_growth if degree == 1 else Relaxation.square_growth
    return lambda gains: growth(Relaxation(equations, gains[owners])), caveats
