"""The scalar readers of the graph, against NumPy and against arbitrary precision."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special

from masterflow._backend.lane_kernel import LaneKernel
from masterflow._expression.graph import Node, Program, apply
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.scalars import in_scalars
from masterflow._expression.taylor import expand
from masterflow._numerics.series.polynomials import terms
from masterflow._numerics.series.taylor_arithmetic import monomials
from support import array_program, one_step


def program_of(function, inputs):
    return in_scalars(array_program(function, inputs))


def compiled(program, inputs):
    return one_step(LaneKernel, program, inputs.T).T


# Floats where something changes: the ends of their range, and where exp overflows or underflows.
EXTREMES = np.array(
    [
        0,
        5e-324,
        1e-310,
        2.3e-308,
        1e-200,
        1e-17,
        0.5,
        1 - 2**-53,
        1,
        1 + 2**-52,
        2,
        19,
        40,
        708.4,
        709.78,
        709.79,
        745.1,
        745.2,
        1e17,
        1e300,
        1.797e308,
        np.inf,
        np.nan,
    ]
)
EXTREMES = np.concatenate([EXTREMES, -EXTREMES])
UNARY = """sqrt exp expm1 log log1p log2 log10 tanh expit sin cos arctan arcsin arccos erf
absolute sign floor trunc rint negative isnan"""
OUR_OWN = {"shift": 2, "gap": 2, "scale": 1, "side": 1, "slip": 2}  # with their numbers of operands


@pytest.mark.parametrize("name", UNARY.split())
def test_vector_functions_are_within_a_few_ulps_of_numpy(name):
    rng = np.random.default_rng(0)
    wide = np.exp(rng.uniform(-744, 709, 20_000)) * rng.choice([-1, 1], 20_000)
    x = np.concatenate([EXTREMES, wide, rng.uniform(-750, 750, 20_000), rng.normal(size=40_000)])
    node = Node("input")
    (ours,) = compiled(Program.of([node], [apply(name, node)]), x[None])
    with np.errstate(all="ignore"):
        expected = getattr(np if hasattr(np, name) else scipy.special, name)(x) * 1.0
        regular = np.isfinite(expected) & (abs(expected) < 1e308)
    np.testing.assert_allclose(ours[~regular], expected[~regular], rtol=1e-15)
    assert np.max(abs(ours[regular] - expected[regular]) / np.spacing(abs(expected[regular]))) <= 4


@pytest.mark.parametrize(
    "name",
    sorted(set(OPERATIONS) - {*UNARY.split(), "where", "choose", *OUR_OWN, "erfc", "logaddexp"}),
)
def test_binary_operations_match_numpy_on_the_extremes(name):
    pairs = np.array(np.meshgrid(EXTREMES, EXTREMES)).reshape(2, -1)
    nodes = [Node("input"), Node("input")]
    with np.errstate(all="ignore"):
        # With AVX-512, NumPy has an arctan2 of its own, which is not rounded as the C library's is.
        expected = (np.vectorize(math.atan2) if name == "arctan2" else getattr(np, name))(*pairs)
    ours = compiled(Program.of(nodes, [apply(name, *nodes)]), pairs)[0]
    ulps = 2 if name == "power" else 0  # below 1e-308 an ulp no longer shrinks
    np.testing.assert_allclose(ours, expected, rtol=2e-16 * ulps, atol=5e-324 * ulps)


@pytest.mark.parametrize("name", OUR_OWN)
@np.errstate(all="ignore")
def test_the_readers_agree_on_operations_that_numpy_lacks(name):
    pairs = np.array(np.meshgrid(EXTREMES, EXTREMES)).reshape(2, -1)[: OUR_OWN[name]]
    pairs = pairs[:, pairs[0] >= 0] if name == "scale" else pairs
    nodes = [Node("input") for _ in pairs]
    ours = compiled(Program.of(nodes, [apply(name, *nodes)]), pairs)[0]
    np.testing.assert_array_equal(ours, OPERATIONS[name].numpy(*pairs))


def test_erfc_and_logaddexp_against_arbitrary_precision():
    x = np.random.default_rng(0).uniform(-25, 25, (2, 300))
    ours = compiled(program_of(lambda x: [scipy.special.erfc(x[0]), np.logaddexp(*x)], 2), x)
    with mpmath.workdps(40):
        exact = [[mpmath.erfc(a), mpmath.log(mpmath.exp(a) + mpmath.exp(b))] for a, b in x.T]
    np.testing.assert_allclose(ours.T, np.array(exact, float), rtol=2e-15)


# Each maps vectors of length 3 to one, and keeps moderate numbers moderate.
SMOOTH = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: -a * np.tanh(b),
    lambda a, b: a / (1 + b**2),
    lambda a, b: (1.5 + np.sin(a)) ** np.cos(b),
    lambda a, b: np.sqrt(1 + a @ a) - np.log(2 + np.cos(b)),
    lambda a, b: np.exp(-(a**2)) + np.log1p(b * b),
    lambda a, b: scipy.special.expit(np.outer(a, b)) @ a,
    lambda a, b: np.arctan(np.trace(np.outer(a, b))) - b.mean() * np.ones(3),
    lambda a, b: np.einsum("i,j,j->i", a, b, b) / (1 + np.linalg.norm(b) ** 2),
    lambda a, b: np.concatenate([a[1:], b[:1]]) + np.stack([b[2], 1.0, np.dot(a, b) / 9]),
    lambda a, b: np.array([a[0] * b[1], 2.0, np.sum(a)]) * np.tanh(b[::-1]),
]
ROUGH = [
    lambda a, b: np.where((a > 0.1) & ~(b <= -0.2), a, np.cos(b)),
    lambda a, b: np.sign(a + 0.1) * abs(b),
    # No plateau, even where a is b: argmax of a tie has no derivative.
    lambda a, b: np.clip(a, -0.4, 0.6) + np.minimum(a, b) - 0.7 * np.maximum(b, 0.3),
    lambda a, b: a[np.argmax(b)] - np.max(a) * (b >= 0.2),
]


def random_function(rng, choices):
    recipe = [(choices[rng.integers(len(choices))], *rng.integers(k, size=2)) for k in range(2, 9)]

    def function(x):
        values = [x[:3], x[3:]]
        for combine, i, j in recipe:
            values.append(combine(values[i], values[j]))
        return values[-1] + values[-2] * values[-3]

    return function


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 40))]
)
def test_all_readers_agree_with_a_direct_call(seed):
    rng = np.random.default_rng(seed)
    function = random_function(rng, SMOOTH + ROUGH * 2)
    points = rng.normal(size=(6, 20))
    program = program_of(function, 6)

    def direct(points):
        return np.array([function(point) for point in points.T]).T

    series = expand(program, points, monomials(6, 2), 20)
    for values in (evaluate(program, points, (20,)), compiled(program, points), series[:, 0]):
        np.testing.assert_allclose(values, direct(points), rtol=1e-11, atol=1e-12)
    for k, shift in enumerate(1e-6 * np.eye(6)[:, :, None]):
        slope = (direct(points + shift) - direct(points - shift)) / 2e-6
        np.testing.assert_allclose(series[:, 1 + k], slope, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, u, v: m.exp(u * v) / (2 + m.sin(u)),
        lambda m, u, v: m.tanh(u - v * v) * m.cos(u * v),
        lambda m, u, v: m.log(u + v) ** 3 - m.sqrt(u) * m.log1p(v),
        lambda m, u, v: u**v + 2.0**u + v**1.7 + 1 / u**2,
        lambda m, u, v: m.expm1(u * u) * (m.atan if m is mpmath else np.arctan)(u + 2 * v),
        lambda m, u, v: (m.sigmoid if m is mpmath else scipy.special.expit)(3 * u - v),
        lambda m, u, v: m.asin(u * v) * m.acos(u - v),
        lambda m, u, v: (m if m is mpmath else scipy.special).erf(u * v - 2),
        lambda m, u, v: (m if m is mpmath else scipy.special).erfc(u + v * v),
        lambda m, u, v: m.log(m.exp(u * v) + m.exp(v)) if m is mpmath else np.logaddexp(u * v, v),
    ],
)
def test_taylor_coefficients_to_order_six(formula):
    basis = monomials(2, 6)
    ours = expand(program_of(lambda x: formula(np, *x), 2), [0.7, 0.4], basis, 1)[0, :, 0]
    with mpmath.workdps(40):
        every = [x.tolist() for n in range(basis.order + 1) for x in terms(basis.variables, n)]
        for term, coefficient in zip(every, ours, strict=True):
            orders = term.count(0), term.count(1)
            derivative = mpmath.diff(lambda u, v: formula(mpmath, u, v), (0.7, 0.4), orders)
            exact = float(derivative) / math.prod(map(math.factorial, orders))
            assert coefficient == pytest.approx(exact, rel=1e-11, abs=1e-13)


def test_zero_times_nan_is_not_folded():
    program = program_of(lambda x: 0 * x, 1)
    x = np.array([[np.nan, np.inf]])
    assert np.isnan([evaluate(program, x, (2,)), compiled(program, x)]).all()


@pytest.mark.slow
def test_a_program_of_many_stages():
    matrix, points = np.random.default_rng(0).normal(size=(2, 40, 40))
    program = program_of(lambda x: np.tanh(matrix @ x) - x, 40)
    np.testing.assert_allclose(
        compiled(program, points), np.tanh(matrix @ points) - points, atol=1e-13
    )
