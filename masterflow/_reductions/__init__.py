"""From a `Problem` to a smaller one, and the way back."""

import attrs

from masterflow._problem import Law, Problem, Request


@attrs.frozen(eq=False)
class Reduction:
    """A smaller problem, and the request on it that answers the user's.

    Any method can be run on it: ``reduction.lifted(solve(reduction.problem, reduction.request))``.
    """

    problem: Problem
    request: Request

    def lifted(self, law: Law) -> Law:
        """The answer to the user's request, from the answer to the smaller one."""
        raise NotImplementedError
