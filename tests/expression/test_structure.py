"""Degrees and ranges, which are read off a graph without running it."""

import math

import numpy as np
import pytest

from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.ranges import ANY, certain_range, ranges
from masterflow._expression.structure import degree, degrees, non_polynomial_inputs
from support import array_program


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, x: np.tanh(x) * (w @ x) * w, 2),
        (lambda w, x: np.where(x > 0, w**3, w) / x[0], 3),
        (lambda w, x: np.linalg.solve(np.outer(x, x) + np.eye(2), w), 1),
        (lambda w, x: np.sqrt(w @ w / 2 + 1) ** 2, 2),
        (lambda w, x: np.sqrt(w @ w - 1) ** 2, math.inf),
        (lambda w, x: x / w, math.inf),
        (lambda w, x: x[np.argmax(w)], math.inf),
    ],
)
def test_programs_and_nodes_have_the_same_degree(function, expected):
    program = array_program(function, 2, 2)
    inputs, nodes = program.nodes()
    output = nodes[program.outputs[0]]
    assert degrees([output], inputs[:1])[output] == expected
    assert (math.inf if 0 in non_polynomial_inputs(program) else degree(program, [0])) == expected


def test_the_square_of_a_root_keeps_its_nan():
    program = array_program(lambda w: np.sqrt(w * w + -1.0) ** 2 + np.sqrt(-2 * w**2) ** 2, ())
    assert np.isnan(evaluate_rows(program, np.array([[0.5]])))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w: np.sum(w * w), (0, 12)),
        (lambda w: np.cumsum(w + 2), (1, 12)),
        (lambda w: 1 / (w + 2), (0.25, 1)),
        (lambda w: 1 / w, ANY),
        (lambda w: np.log(w), ANY),
        (lambda w: np.where(w > 0, np.sin(1 / w), 3), (-1, 3)),
    ],
)
def test_ranges(function, expected):
    assert ranges(array_program(function, 3), [(-1, 2)]) == [expected]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w: 2 * np.sum(w > 0) - 1, (-1, 5)),
        (lambda w: np.argmax(w), (0, 2)),
        (lambda w: np.floor(np.tanh(w)), ANY),
        (lambda w: np.clip(w, 0, 1), ANY),
    ],
)
def test_an_index_relies_on_no_value_that_may_be_nan(function, expected):
    program = array_program(function, 3)
    assert certain_range(program.nodes()[1][program.outputs[0]]) == expected
