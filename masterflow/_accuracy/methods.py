"""What the judge and `Auto` need to know of a method, and the one way to run it."""

import attrs

from masterflow._cost import counted
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.master_equation import MasterEquation
from masterflow._simulation.sampling import Sampling
from masterflow.extend._points import solve_by_points

EXACT = ExactMoments | ExactPiecewise | MasterEquation  # their laws are the recursion's own


def inner(method: Propagator) -> Propagator:
    """The one that does the work."""
    return method.method if isinstance(method, OrderParameters) else method


def is_sampling(method: Propagator) -> bool:
    """Whether it runs members. Any other method is called a theory."""
    return isinstance(inner(method), Sampling)


def named(method: Propagator) -> str:
    """Its call, with just the settings that `Auto` chooses."""
    if isinstance(method, OrderParameters):
        return f"OrderParameters({named(method.method)})"
    shown = (f"{k}={getattr(method, k)}" for k in ("members", "order") if getattr(method, k, 0))
    return f"{type(method).__name__}({', '.join(shown)})"


def solve(method: Propagator, problem: Problem, request: Request) -> Law:
    """Its own answer, unchecked."""
    with counted() as meter:
        if request.verb in method._verbs:
            law = method._solve(problem, request)
        else:
            law = solve_by_points(method, problem, request)
    law = attrs.evolve(law, work=meter.spent)
    return law.binned(request) if law.histogram and request.axes else law
