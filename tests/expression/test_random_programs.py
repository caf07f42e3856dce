"""Random NumPy programs, through every reader and both kernels, against NumPy itself."""

import math

import numpy as np
import pytest
import scipy.special as special
from numpy.lib.stride_tricks import sliding_window_view

from masterflow._backend.lane_kernel import LaneKernel
from masterflow._backend.loop_kernel import LoopKernel
from masterflow._expression.arrays import constant
from masterflow._expression.batching import batched
from masterflow._expression.gradient import SLOPES, gradient
from masterflow._expression.graph import Node, Program
from masterflow._expression.numpy_reader import evaluate, evaluate_rows
from masterflow._expression.operations import OPERATIONS, Form
from masterflow._expression.scalars import in_scalars, scalar_count
from support import array_program, one_step


def cases(count, quick=()):
    return [pytest.param(k, marks=() if k in quick else pytest.mark.slow) for k in range(count)]


def which(a):
    """An index that depends on the data."""
    return np.argmax(a)


def through_a_view(a, b):
    m = np.outer(a, b)
    row = m[which(b)]
    row[1:] += a[:-1]
    m.T[0] = b
    return m.sum(axis=0) / len(a) + row


def chained_write(a, b):
    m = np.zeros_like(np.outer(a, a))
    m[which(a)][which(b)] = a[0]
    return m @ np.arange(len(a)) + m[1]


def overlapping(a, b):
    a = a.copy()
    a[1:] = a[:-1]
    a[::-1] -= a
    a[0], a[-1] = a[-1], b[0]
    return a


def a_copy_is_no_view(a, b):
    a = a + 0
    picked = a[[0, 1]]
    scalar = a[0]
    flat = a.reshape(1, -1).T.ravel()
    picked[0] = 7
    scalar += 1
    flat[1] = b[1]
    return a + scalar


def scattered(a, b):
    out = np.zeros_like(a)
    places = (b > 0) + 1
    np.add.at(out, places, a)
    out[places[:2] - 1] += 1
    return out


def masked(a, b):
    a = np.array(a)
    a[b > 0.3] = b[0]
    return a


def truncated(a, b):
    whole = np.zeros_like(a, dtype=int)
    whole[:] = 3 * np.nan_to_num(np.tanh(a))
    return whole // 2 + whole % 3 - (-whole) ** 2 / 4 + b


def gram(a):
    bounded = np.tanh(a)
    return np.outer(bounded, bounded) + np.eye(len(a))


# Each maps two vectors to one of the same length.
IDIOMS = [
    through_a_view,
    chained_write,
    overlapping,
    a_copy_is_no_view,
    scattered,
    masked,
    truncated,
    lambda a, b: a * b - a[::-1],
    lambda a, b: a / (1 + b @ b) + b / 3,
    lambda a, b: special.erf(a) - special.ndtr(b) + np.expm1(-abs(a)),
    lambda a, b: np.arcsin(np.tanh(a) / 2) * np.arccos(np.sin(b) / 2),
    lambda a, b: np.logaddexp(a, b) - special.logsumexp(a) + special.softmax(b),
    lambda a, b: special.log_softmax(np.outer(a, b), axis=0).mean(axis=1),
    lambda a, b: np.where(np.isnan(a), 2, a) + np.isfinite(b) - np.isinf(a),
    lambda a, b: np.tril(np.outer(a, b)).mean(axis=1) - np.triu(np.outer(b, b), 1).mean(axis=0),
    lambda a, b: np.diag(np.outer(a, b)) + np.diag(a[1:], -1).sum(axis=1),
    lambda a, b: np.roll(a, 2) + np.cumsum(b) / len(b) + np.cumprod(np.tanh(a)),
    lambda a, b: (
        np.convolve(a, b[:3], "same") + np.correlate(a, b, "full")[1 : len(a) + 1] / len(a)
    ),
    lambda a, b: np.append(np.diff(a > 0.5), a[0] < b[0]) * 1.0 + np.diff(b, prepend=0),
    lambda a, b: ((a > 0) + (b > 0)) * 1.0 + (a > 0) @ (b > 0) + np.sum(a > 0) / len(a),
    lambda a, b: np.floor(np.log10(abs(a) * 1000)) + np.floor(np.log2(abs(b))) / 9,
    lambda a, b: np.maximum(a, b) - np.min(b) * np.clip(a, -1, 0.5) + np.sign(b),
    lambda a, b: a[np.argmin(b) - 1] + b[(a > 0) * 2] + np.take(a, -1),
    lambda a, b: a[(b[0] > 1.2) * len(a)] * (b > 0),  # now and then out of range
    lambda a, b: np.einsum("ij,kj,k->i", np.outer(a, b), np.outer(b, a), a) / len(a) ** 2,
    lambda a, b: (np.outer(a, b) @ np.tanh(np.outer(b, a))).diagonal() / len(a),
    lambda a, b: np.stack([a, b]).var(axis=0) + np.stack([a, b], 1)[::-1].max(axis=1),
    lambda a, b: np.concatenate([a[2:], [1, b[0]]]) + np.pad(b[1:-1], 1, "edge"),
    lambda a, b: sliding_window_view(np.tile(a, 2), 3)[: len(a)] @ b[:3],
    lambda a, b: np.stack([a, b]).T.reshape(2, -1)[1] + np.stack([a, b]).ravel("F")[::2],
    lambda a, b: np.round(3 * a) / 3 + a % 2 + b // 0.5 / 2 + np.any(a > 2) - np.all(b),
    lambda a, b: a / np.linalg.norm(a) + abs(b) ** 1.5 / (1 + b**2) + np.kron(a[:1], b),
]
# NumPy may raise an error for a NaN in these, or may not.
LINEAR_ALGEBRA = [
    lambda a, b: np.linalg.solve(np.roll(gram(a), 1, axis=0), b),
    lambda a, b: np.linalg.inv(gram(a)) @ b,
    lambda a, b: np.linalg.cholesky(gram(a)) @ b,
]


def complex_writes(a, b):
    m = np.outer(a, b.conj())
    m[which(abs(b))] += 1j
    m.real[0] = b.imag
    row = m[1]
    row[1:] = row[:-1] * 1j
    np.add.at(row, [0, 0], b[:2])
    row[b.real > 0] = 2
    return m.mean(axis=0) + row


def well_posed(a, b):
    """Neither Hermitian nor symmetric."""
    return np.outer(a / (1 + abs(a)), b / (1 + abs(b))) / len(a) + (1 + 1j) * np.eye(len(a))


# The same for complex vectors. The shifts keep special values off the branch cuts and the poles.
OFF = 0.123 + 0.456j
COMPLEX_IDIOMS = [
    complex_writes,
    overlapping,
    a_copy_is_no_view,
    lambda a, b: a * b.conj() - 2j * a[::-1] + np.conj(a) * b.real - np.real(b) * np.imag(a),
    lambda a, b: a / (b + OFF) + b.real / (a + OFF) + a / 3 + b / (1 + 2j) + (a + OFF) ** -2,
    lambda a, b: a**3 / (1 + abs(a) ** 2) + np.square(b) / 9 + a**0 + np.reciprocal(b + OFF),
    lambda a, b: (
        np.fft.fftshift(np.tanh(a) ** (np.arange(len(a)) % 6))
        + (b + OFF) ** -(np.arange(len(a)) % 3)
    ),
    lambda a, b: (a + OFF) ** 1.3 + (b + OFF) ** (0.5 - 1j) + (1 + abs(a)) ** (1j * b.real),
    lambda a, b: np.sqrt(a + OFF) * np.log(b + OFF) + np.exp(1j * a.real - abs(b)),
    lambda a, b: np.angle(a + OFF) + 1j * np.angle(b + OFF, deg=True) / 90 + np.angle(a.real + 0.1),
    lambda a, b: np.sign(a) + np.sign(b.real) + 1j * np.sign(b.imag) + np.round(3 * a) / 3,
    lambda a, b: np.exp(np.sign(a)) * np.sin(np.sign(b)) + np.cos(np.sign(a)) + np.tanh(b),
    lambda a, b: np.where(abs(a) > 1, a, b.real) + np.where(a, 1j, 2) + (a == b) + (a != 0),
    lambda a, b: (a * np.vdot(a, b) + b * np.vdot(b.real, a) + a @ b + np.dot(a, 1j)) / len(a),
    lambda a, b: (np.vecdot(np.outer(a, b), a) + np.inner(a, b) * a) / len(a),
    lambda a, b: np.einsum("ij,kj,k->i", np.outer(a, b), np.outer(b.real, a), a) / len(a) ** 2,
    lambda a, b: (np.outer(a, b) @ np.outer(b, a).conj().T).diagonal() / len(a),
    lambda a, b: a / np.linalg.norm(a) + np.linalg.norm(b, 1) / len(b) + np.linalg.norm(b, np.inf),
    lambda a, b: np.var(a) + np.stack([a, b]).std(axis=0) + np.mean(b) + np.cumsum(b) / len(b),
    lambda a, b: np.convolve(a, b[:3], "same") + np.correlate(a, b[:3], "same"),
    lambda a, b: np.correlate(a[:2], b, "full")[1:] + np.kron(a[:1], b),
    lambda a, b: np.concatenate([a[2:], [1j, b[0].real]]) + np.pad(b[1:-1], 1) + np.roll(a, 1),
    lambda a, b: (
        np.tril(np.outer(a, b)).mean(axis=1) + np.diag(a).sum(axis=0) + a[np.argmax(abs(b))]
    ),
    lambda a, b: np.linalg.solve(well_posed(a, b), b) + np.linalg.solve(gram(a.real), b),
    lambda a, b: np.linalg.inv(well_posed(a, b)) @ b.real,
    lambda a, b: np.fft.fft(a, norm="ortho") + np.fft.ifft(b) + np.fft.fft(a.real) / len(a),
    lambda a, b: np.fft.irfft(a, len(a)) + np.fft.rfft(b.imag, 2 * len(b) - 1, norm="forward"),
]


def in_real_terms(function):
    """A real vector holds the real parts, and then the imaginary ones."""

    def joined(x):
        real, imag = np.split(x, 2)
        return real + 1j * imag

    def real_function(a, b):
        c = function(joined(a), joined(b))
        return np.concatenate([c.real, c.imag])

    return real_function


def complex_program(rng):
    first, second, third = rng.choice(COMPLEX_IDIOMS, 3)

    def function(a, b):
        c = first(a, b) + OFF
        return third(c / np.sqrt(1 + abs(c) ** 2), second(b, a) * OFF + OFF) + c

    return in_real_terms(function)


SPECIAL = [0, 1, -1, 2, 0.5, 100, 8, np.nan, np.inf, -np.inf]


def samples(rng, size, values):
    rows = rng.normal(size=(24, 2 * size))
    for row in rows[8:]:
        row[rng.integers(2 * size, size=2)] = rng.choice(values, 2)
    return rows


def readings(program, rows):
    yield "NumPy", evaluate_rows(program, rows)
    yield "loops", one_step(LoopKernel, program, rows)
    stacks = [Node("input", shape=(len(rows), *shape)) for shape in program.shapes[:2]]
    inputs, nodes = program.nodes()
    outputs = batched(
        [nodes[program.outputs[0]]], dict(zip(inputs, stacks, strict=True)), len(rows)
    )
    many = Program.of(stacks, outputs)
    flat = np.ravel(np.hsplit(rows, 2))[None]
    yield "loops along a batch", one_step(LoopKernel, many, flat).reshape(len(rows), -1)
    if scalar_count(program) < 1500:
        scalars = in_scalars(program, math.inf)
        yield "scalars", evaluate(scalars, rows.T, (len(rows),)).T
        yield "lanes", one_step(LaneKernel, scalars, rows)


def assert_means_what_numpy_means(function, rows):
    size = rows.shape[1] // 2
    expected = []
    with np.errstate(all="ignore"):
        for row in rows:
            try:
                expected.append(function(row[:size].copy(), row[size:].copy()))
            except IndexError:
                expected.append(np.full(size, np.nan))
        for reader, values in readings(array_program(function, size, size), rows):
            np.testing.assert_allclose(values, expected, rtol=1e-8, atol=1e-9, err_msg=reader)


@pytest.mark.parametrize("k", cases(len(IDIOMS + LINEAR_ALGEBRA), quick=(0, 23, 34)))
def test_each_idiom(k):
    rng = np.random.default_rng(k)
    values = SPECIAL if k < len(IDIOMS) else SPECIAL[:-3]
    for size in (3, [8, 19, 41][k % 3]):
        assert_means_what_numpy_means((IDIOMS + LINEAR_ALGEBRA)[k], samples(rng, size, values))


@pytest.mark.parametrize("seed", cases(20))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    first, second, third, fourth = rng.choice(IDIOMS, 4)

    def function(a, b):
        c = first(a, b)
        d = second(b, a)
        return fourth(third(c, b), d) + c

    assert_means_what_numpy_means(function, samples(rng, rng.choice([3, 4, 9, 16, 35]), SPECIAL))


@pytest.mark.parametrize("k", cases(len(COMPLEX_IDIOMS), quick=(0, 13, 26)))
def test_each_complex_idiom(k):
    rng = np.random.default_rng(k)
    for size in (3, [8, 19, 36][k % 3]):
        rows = samples(rng, 2 * size, SPECIAL[:-3])
        rows[-1, : 2 * size : size] = 0  # a complex zero
        assert_means_what_numpy_means(in_real_terms(COMPLEX_IDIOMS[k]), rows)


@pytest.mark.parametrize("seed", cases(12, quick=[0]))
def test_random_complex_programs(seed):
    rng = np.random.default_rng(seed)
    rows = samples(rng, 2 * rng.choice([3, 4, 9, 20]), SPECIAL[:5])
    assert_means_what_numpy_means(complex_program(rng), rows)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_fourier_transforms_of_any_length_axis_and_norm(name):
    rng = np.random.default_rng(0)
    lengths = [(2, None), (5, 1), (7, 12), (17, None), (9, 2 * 19), (64, 45), (1024, None)]
    for k, (length, n) in enumerate(lengths):
        options = {"n": n, "axis": k % 2, "norm": [None, "ortho", "forward", "backward"][k % 4]}
        shape = (3, length) if k % 2 else (length, 3)

        def function(a, b, options=options):
            result = getattr(np.fft, name)(a if name == "rfft" else a + 1j * b, **options)
            return np.stack([result.real, result.imag])

        a, b = rng.normal(size=(2, *shape))
        found = evaluate_rows(array_program(function, shape, shape), np.ravel([a, b])[None])
        np.testing.assert_allclose(found[0], function(a, b).ravel(), atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, a: np.kron(m, a),
        lambda m, a: np.kron(a[0], a),
        lambda m, a: np.cross(m, a),
        lambda m, a: np.block([[m, a[:, None]], [a, 1.0]]),
        lambda m, a: np.split(a, 3)[1] + np.array_split(m, 2, axis=1)[1],
        lambda m, a: np.linalg.matrix_power(m, 5),
        lambda m, a: np.stack([m, m.T]) @ a + a @ np.stack([m.T, m]) + np.vecdot(m, a),
        lambda m, a: np.tensordot(m, m, ([0, 1], [1, 0])) + np.inner(a, a) + np.vdot(m, m),
        lambda m, a: np.einsum("ii", m) + np.einsum("ii->i", m) + np.einsum("...i,...i", m, a),
        lambda m, a: np.vstack([a, m]) @ np.column_stack([a, m]),
        lambda m, a: np.convolve(a[:2], a) + np.convolve(a, a[:2], "valid").sum(),
        lambda m, a: np.reshape(m, (1, 9), order="F") * np.size(m, 1) * np.ndim(m),
        lambda m, a: np.take_along_axis(m, np.argmax(m, 1, keepdims=True), 1),
        lambda m, a: np.stack([m, m.T])[[0, 1], :, np.argmax(a)],
        lambda m, a: np.stack([m, m.T])[..., None, [0, 1], np.argmax(a)],
        lambda m, a: np.pad(m, ((1, 0), (0, 2)), constant_values=2),
        lambda m, a: np.triu(m, -1) + np.tril(a, 1) + np.add.outer(a, a),
    ],
)
def test_functions_of_matrices(function):
    rows = np.random.default_rng(0).normal(size=(4, 12))
    expected = [np.ravel(function(row[:9].reshape(3, 3), row[9:])) for row in rows]
    found = evaluate_rows(array_program(function, (3, 3), 3), rows)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def assert_has_the_gradient_of_differences(function, rng, size):
    program = array_program(function, size, size)
    weights = rng.normal(size=size)
    inputs, nodes = program.nodes()
    slopes = Program.of(inputs, gradient([nodes[program.outputs[0]]], [constant(weights)], inputs))
    points = np.minimum(rng.normal(size=(4, 2, size)), np.linspace(1.1, 1.19, size))
    shifts = 1e-6 * np.eye(2 * size).reshape(-1, 2, size)
    expected = [
        [weights @ (function(*x + h) - function(*x - h)) / 2e-6 for h in shifts] for x in points
    ]
    rows = points.reshape(4, -1)
    for found in (evaluate_rows(slopes, rows), one_step(LoopKernel, slopes, rows)):
        np.testing.assert_allclose(
            found, expected, rtol=1e-5, atol=1e-6 * (1 + np.abs(expected).max())
        )


def overwritten(a, b):
    out = a * b
    out[(b > 0) * 1] = a**2
    return out


DIFFERENTIATED = [
    *IDIOMS,
    *LINEAR_ALGEBRA,
    overwritten,
    lambda a, b: (
        np.where(a > 0, np.sqrt(a) * np.log(a), b) + np.prod(np.stack([a, b, a * 0]), axis=0)
    ),
    lambda a, b: np.maximum.accumulate(a) + np.prod(b) + (2 + np.sin(a)) ** b + np.arctan(b),
    lambda a, b: np.log2(1 + a**2) * np.log10(2 + np.cos(b)) + special.expit(a) * np.log1p(b**2),
]


@pytest.mark.parametrize("k", range(len(DIFFERENTIATED)))
@np.errstate(invalid="ignore")
def test_the_gradient_of_each_idiom(k):
    assert_has_the_gradient_of_differences(DIFFERENTIATED[k], np.random.default_rng(k), 3 + k % 3)


@pytest.mark.parametrize("seed", cases(12, quick=[0]))
def test_gradients_of_random_programs(seed):
    rng = np.random.default_rng(seed)
    first, second, third = rng.choice(IDIOMS + LINEAR_ALGEBRA, 3)

    def function(a, b):
        c = first(a, b)
        return c * second(b, a) + np.tanh(third(a, b)) * c

    assert_has_the_gradient_of_differences(function, rng, rng.choice([3, 9]))


@pytest.mark.parametrize("k", cases(len(COMPLEX_IDIOMS), quick=range(0, 26, 3)))
def test_the_gradient_of_each_complex_idiom(k):
    function = in_real_terms(COMPLEX_IDIOMS[k])
    assert_has_the_gradient_of_differences(function, np.random.default_rng(k), 6 + 2 * (k % 3))


@pytest.mark.parametrize("seed", cases(8))
def test_gradients_of_random_complex_programs(seed):
    rng = np.random.default_rng(seed)
    assert_has_the_gradient_of_differences(complex_program(rng), rng, rng.choice([6, 10]))


def test_every_smooth_operation_has_its_slopes():
    smooth = {name for name, x in OPERATIONS.items() if x.form is Form.SMOOTH}
    assert smooth - set(SLOPES) == {"shift", "scale"}
