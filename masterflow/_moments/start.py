"""The mean and the covariance of the first state."""

from typing import NamedTuple

from masterflow._errors import UnsupportedError
from masterflow._expression.affine import affine_map, exceeds
from masterflow._moments.affine_rule import start_of
from masterflow._moments.atoms import Nodes, law_of
from masterflow._moments.gaussian_data import as_gaussian
from masterflow._numerics.arrays import Floats
from masterflow._numerics.matrices import Matrix, product
from masterflow._problem import Problem

_MOST_AVERAGED = 200  # components of a start that is a nonlinear function of normal numbers


class Start(NamedTuple):
    """The covariance is ``left right'``."""

    mean: Floats
    left: Matrix
    right: Matrix
    used: list[Nodes]  # any quadrature that it took


def start_moments(problem: Problem, basis: Matrix | None) -> Start:
    """Those of the state's coordinates in the columns of any basis."""
    outputs, sources = start_of(problem)
    used = []
    gaussian = as_gaussian(outputs, sources, 1)
    if gaussian and exceeds(1, *gaussian):  # a memory may start at any function of its part
        gaussian = None
        if problem.size > _MOST_AVERAGED:
            raise UnsupportedError(
                f"A memory starts at a nonlinear function of a random start. That is averaged for "
                f"at most {_MOST_AVERAGED} components; got {problem.size:,}."
            )
    if gaussian:
        matrix = affine_map(*gaussian)
        mean = matrix[:, -1].toarray()
        left = right = matrix[:, :-1]
    else:
        law = law_of(outputs, sources, 2)
        used.append(law)
        mean = law.weights @ law.values
        left = (law.values - mean).T
        right = left * law.weights
    if basis is None:
        return Start(mean, left, right, used)
    return Start(basis.T @ mean, product(basis.T, left), product(basis.T, right), used)
