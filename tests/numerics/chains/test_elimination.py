from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import sympy

from masterflow._numerics.chains.elimination import Elimination


@pytest.mark.parametrize(
    ("seed", "size", "axes"),
    [
        (0, 1, 1),
        (1, 45, 1),
        pytest.param(2, 60, 2, marks=pytest.mark.slow),
        pytest.param(3, 50, 3, marks=pytest.mark.slow),
    ],
)
def test_against_rational_arithmetic_on_stiff_chains(seed, size, axes):
    rng = np.random.default_rng(seed)
    places = rng.integers(9, size=(axes, size))
    moves = 2.0 ** -rng.integers(40, size=(size, size)) * (rng.random((size, size)) < 1 / size)
    moves += np.eye(size, k=1) * 2.0 ** -rng.integers(8, size=size)
    np.fill_diagonal(moves, 0)
    exits = np.eye(size)[-1] * 2.0**-70
    exact = np.frompyfunc(Fraction, 1, 1)(moves)
    matrix = sympy.Matrix(np.diag(np.add(exact.sum(axis=1), [*map(Fraction, exits)])) - exact)
    inverse = np.array(matrix.to_DM().to_field().inv().to_Matrix(), float)
    elimination = Elimination(scipy.sparse.csr_array(moves), exits, places)
    np.testing.assert_allclose(elimination.visits(np.ones(size)), inverse.sum(axis=0), rtol=1e-13)
    np.testing.assert_allclose(elimination.visits(np.eye(size)[0]), inverse[0], rtol=1e-13)
