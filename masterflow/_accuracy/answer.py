"""The one way from a propagator to a law, for every verb."""

import attrs

from masterflow._accuracy.advice import with_advice
from masterflow._accuracy.auto import Auto
from masterflow._accuracy.judge import judge
from masterflow._accuracy.methods import solve
from masterflow._accuracy.pilot import Pilot
from masterflow._problem import Law, Problem, Propagator, Request


def answer(method: Propagator, problem: Problem, request: Request, drafted: Law | None) -> Law:
    """The judged law of the kept components. A draft that can fill the bins is not solved again."""
    if isinstance(method, Auto):
        return method._solve(problem, request)
    law = drafted.binned(request) if drafted else solve(method, problem, request)
    pilot = Pilot(problem, request).beside(method)
    return with_advice(method, pilot, judge(method, law, pilot).law)


def draft(method: Propagator, problem: Problem, request: Request) -> Law:
    """A law without bins, from which their range is chosen."""
    return solve(method, problem, attrs.evolve(request, wants_extent=True))
