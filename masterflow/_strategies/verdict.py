"""From a method's answer to one that says how good it is."""

import contextlib
import functools
from collections.abc import Iterator

import attrs

from masterflow._errors import UnsupportedError
from masterflow._problem import Law, Problem, Propagator, Request
from masterflow._strategies.advice import advice
from masterflow._strategies.cross_check import cross_checked
from masterflow._strategies.scales import check_uncertainty

_BESIDE_THE_POINT = {"misaligned_bins", "leaked", "well_outside_bounds"}  # they name their remedy


def judged(propagator: Propagator, problem: Problem, request: Request, law: Law) -> Law:
    """With the cross-check, the warning about its uncertainty, and advice in each warning."""
    if propagator._samples or request.verb not in propagator._verbs:
        return law
    own = law.uncertainty
    if getattr(propagator, "cross_check", False):
        law = cross_checked(problem, request, law)
    law = law.noting(*check_uncertainty(problem, request, law, own, propagator._ignores_noise))
    better = functools.cache(lambda: advice(propagator, problem, request, law))
    found = tuple(
        x
        if x.is_quiet or x.code in _BESIDE_THE_POINT
        else attrs.evolve(x, message=f"{x.message} {better()}")
        for x in law.diagnostics
    )
    return attrs.evolve(law, diagnostics=found)


@contextlib.contextmanager
def advising(propagator: Propagator, problem: Problem, request: Request) -> Iterator[None]:
    """Add to a refusal the methods that can answer."""
    try:
        yield
    except UnsupportedError as refusal:
        if not propagator._samples and "MonteCarlo" not in refusal.args[1]:
            remedy = f"{refusal.args[1]} {advice(propagator, problem, request)}"
            refusal.args = refusal.reasons, remedy.strip()
        raise
