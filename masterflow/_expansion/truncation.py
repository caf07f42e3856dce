"""Where the expansion is cut off, and whether that is within the limits."""

import attrs

from masterflow._averaging import Driver, coefficient_count, state_degree
from masterflow._dynamics.history import has_history
from masterflow._expansion.closure import term_count
from masterflow._expansion.observables import degree_needed
from masterflow._expansion.regression import reasons_against_lags
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.hierarchy import derivatives_needed
from masterflow._problem import Feature, Problem, Request, features
from masterflow._sources import Cycle

# The limits of docs/propagators.md, which bound the time and the memory of a call.
MAX_COMPONENTS = 500
MAX_ORDER = 16
MAX_UNKNOWNS = 10_000  # cumulants of one degree, which are one dense linear system
MAX_MOMENTS = 2_000  # carried by evolve, for all states of a chain together
MAX_TERMS = 10_000_000  # coefficients in one step, or in one order
WITH_HISTORY = {Feature.RECORDED_DATA, Feature.FILTERED_DATA, Feature.CONTROLLED_DATA}


@attrs.frozen
class Truncation:
    """The series through ``gain**(order / 2)``, for cumulants up to the degree ``cumulants``.

    With ``jumps`` it is that of the Kramers-Moyal equation with so many jump moments, whose updates
    come at Poisson times.
    """

    order: int
    cumulants: int
    jumps: int | None = None

    @classmethod
    def of(cls, order: int, request: Request) -> "Truncation":
        """With just the cumulants that a request needs."""
        return cls(order, int(min(degree_needed(request), order + 2)))

    def closure_degree(self, problem: Problem, request: Request) -> int:
        """The highest moment that `evolve` carries; 0 for the plain Gaussian.

        A closure at the even degree K errs by ``gain**(K/2 + 1)``, and the cumulant of degree n
        starts at ``gain**(n - 1)``.
        """
        if not self.order:
            is_markov = Feature.MARKOV_DATA in features(problem) and not has_history(problem)
            return 2 if is_markov else 0
        if state_degree(problem.summand) <= 1:
            return self.cumulants
        return max(2 * self.cumulants - 2, self.order + 2 + self.order % 2)

    def reasons_to_refuse(self, name: str, problem: Problem, request: Request) -> list[str]:
        """The reasons against a series of this order."""
        d = problem.size
        present = features(problem)
        reasons = [] if request.lags is None else [*reasons_against_lags(name, problem, request)]
        order = self.jumps or self.order  # as the user gave it
        if Feature.MARKOV_DATA in present and self.order > 1:
            reasons.append(f"With Markov data, {name} has the orders 0 and 1; got {self.order}.")
        is_stationary = request.verb == "stationary"
        if problem.averages and problem.is_steady and self.order and is_stationary:
            reasons.append("Beside a moving average, the stationary law has no series in the gain.")
        if Feature.FAST_PART in present and is_stationary:
            if self.order:
                reasons.append("Beside a fast part, the stationary law has no series in the gain.")
            if Feature.MARKOV_DATA in present and problem.has_other_fast_parts:
                reasons.append("A fast part does not average Markov data; use evolve.")
        if present & {*WITH_HISTORY, Feature.CLOCK}:
            return reasons + self._reasons_in_history(name, problem, request, present)
        if d > MAX_COMPONENTS or self.order > MAX_ORDER:
            highest = MAX_ORDER + order - self.order
            limits = f"the limits of {MAX_COMPONENTS} components and order {highest}"
            return [*reasons, f"{d:,} components at order {order} are past {limits}."]
        for count, limit, what in self._sizes(problem, request):
            if count > limit:
                size = f"Order {order} in {d} components needs {count:,} {what}"
                return [*reasons, f"{size}, past the limit of {limit:,}."]
        return reasons

    def _reasons_in_history(
        self, name: str, problem: Problem, request: Request, present: set[Feature]
    ) -> list[str]:
        """Those for recorded, filtered or controlled data."""
        kinds = [x.value for x in Feature if x in present & WITH_HISTORY]
        reasons = [f"With {x}, {name} has only order 0." for x in kinds if self.order]
        if problem.has_other_fast_parts:
            reasons += [f"A fast part, other than momentum, does not average {x}." for x in kinds]
        sources = problem.increment_graph.needed.values()
        is_fixed = any(isinstance(x, Cycle) and x.start is not None for x in sources)
        if is_fixed and request.verb == "evolve":
            reasons.append(
                "With Trajectory(start=...) all members read the same rows, so those are no noise. "
                "Leave start out, or use stationary."
            )
        return reasons

    def _sizes(self, problem: Problem, request: Request) -> list[tuple[int, int, str]]:
        """Each count that the series needs, with its limit and what it counts."""
        d = problem.size
        rule = state_degree(problem.summand)
        chain = Driver.of(problem.summand).chain

        def capped(derivatives: list[int]) -> list[int]:
            """The k-th power of a polynomial rule has only so many."""
            return [int(min(n, k * rule)) for k, n in enumerate(derivatives, 1)]

        if request.verb == "evolve":
            degree = self.closure_degree(problem, request)
            terms = chain.size * term_count(d, degree, capped([degree] * degree))
            moments = chain.transition.shape[0] * poly.count(d, degree) if degree else 0
            return [(moments, MAX_MOMENTS, "moments"), (terms, MAX_TERMS, "terms a step")]
        if chain.size > 1 or not self.order:
            return [(chain.size * d * d + self.order * d**3, 10 * MAX_TERMS, "derivatives")]
        derivatives = derivatives_needed(self.order, self.cumulants)
        products = poly.count(d - 1, self.order + 1) ** 2
        terms = max(coefficient_count(d, capped(derivatives)), products)
        unknowns = poly.count(d - 1, len(derivatives))
        return [(unknowns, MAX_UNKNOWNS, "cumulants of one degree"), (terms, MAX_TERMS, "terms")]
