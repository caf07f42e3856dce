"""Models and assertions that several test files share."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

import masterflow as mf
from masterflow._backend.kernel import KernelCall, Ports
from masterflow._expression.graph import Node, Program
from masterflow._expression.guards import enforced
from masterflow._expression.rebinding import rebound
from masterflow._expression.traced import Traced

ROOT = Path(__file__).parent.parent
NO_DATA = mf.Independent()
NOISE = mf.Independent(x=mf.Normal())
# For tests of a method against its own ideal, which may be far from the true law.
approximate = pytest.mark.filterwarnings("ignore:.*uncertain]$")


def examples_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def manual(page, until):
    """What the examples on a page define, before the first line that starts with `until`."""
    names = {"__name__": "__main__"}
    exec(examples_of(ROOT / "docs" / page).split(f"\n{until}")[0], names)
    return names


def model_of(function, data=NOISE, gain=0.1, initial=0.0, **options):
    rule = function if isinstance(function, mf.UpdateRule) else mf.rule(function)
    schedule = gain if isinstance(gain, mf.Schedule | dict) else mf.Constant(gain)
    return mf.Ensemble(rule, data, schedule, initial=initial, **options)


def relaxation(data=NOISE, gain=0.1, initial=0.0, **options):
    """With unit noise, the stationary variance is gain / (2 - gain)."""
    return model_of(lambda w, x: x - w, data, gain, initial, **options)


def scalar_lms(gain, initial=0.0, input_std=2.0):
    """Leen's example, in the weight error."""
    data = mf.Independent(x=mf.Normal(std=input_std), e=mf.Normal())
    return model_of(lambda v, x, e: x * (e - x * v), data, gain, initial)


def heavy_ball(gain=0.1):
    @mf.rule(state=("w", "v"))
    def rule(w, v, x):
        velocity = 0.9 * v - (w - x)
        return {"w": velocity, "v": velocity - v}

    return model_of(rule, NOISE, {"w": mf.Constant(gain), "v": mf.Constant(1)})


def coloured_noise():
    """With a fast part that is no velocity."""
    rule = mf.rule(lambda w, v, x: {"w": v - w, "v": x - v / 2}, state=("w", "v"))
    return model_of(rule, NOISE, {"w": mf.Constant(0.1), "v": mf.Constant(1)})


def baird():
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2

    def rule(w, i, *, features):
        return (0.99 * features[6] - features[i]) @ w * features[i]

    data = mf.Independent(i=mf.Discrete(range(7)))
    return model_of(mf.rule(rule).bind(features=features), data, 0.01, [1, 1, 1, 1, 1, 1, 10, 1])


CORRELATED = [[1, 0.5], [0.5, 2]]
CORNERS = mf.Independent(x=mf.Discrete([[1, 0], [0, 1], [-1, -1]]))


def lms_2d(gain=0.02, commuting=True):
    data = mf.Independent(x=mf.MultivariateNormal(mean=0, covariance=CORRELATED), e=mf.Normal())
    return model_of(
        lambda w, x, e: x * ((e if commuting else e * x[0]) - x @ w), data, gain, [0, 0]
    )


def skewed(gain=0.1, initial=0.0):
    return model_of(lambda w, x: x - np.exp(w), coin([0.5, 2], [2 / 3, 1 / 3]), gain, initial)


def defective(gain=0.1, initial=(0, 0)):
    def rule(w, x):
        return np.array([-w[0] + w[1] + w[1] ** 2 + x[0] * (1 + w[1]), -w[1] + x[1]])

    return model_of(rule, CORNERS, gain, initial)


def nongradient(gain=0.1):
    def rule(w, x):
        return x - w + np.array([np.sin(w[1]), (1 - np.cos(w[0]) - np.sin(w[0])) / 2])

    return model_of(rule, CORNERS, gain, [0, 0])


def centre_manifold(gain):
    def rule(w, x):
        return x + np.array([-(w[0] ** 3) + 2 * w[0] * (w[1] - w[0] ** 2), w[0] ** 2 - w[1]])

    return model_of(rule, coin([[1, 0.5], [1, -0.5], [-1, 0.5], [-1, -0.5]]), gain, [0, 0])


def plasticity(gain=0.1):
    return model_of(lambda w, x: x - (1 - x) * w, coin([0, 1]), gain)


def double_well(gain, tilt=0.0):
    return model_of(lambda w, x: w - w**3 + tilt + x, gain=gain, initial=-1)


def around(*points, width):
    """Edges whose even cells are centred on the points."""
    return np.add.outer(points, [-width / 2, width / 2]).ravel()


def quartic(gain=0.01, initial=0.0):
    return model_of(lambda w, x: x - w**3, coin([-1, 1]), gain, initial)


def three_states(gain):
    chain = mf.MarkovChain([[0.7, 0.3, 0], [0, 0.7, 0.3], [0.3, 0, 0.7]])
    data = chain.derive(a=lambda current: [2, 1, 3][current], y=lambda current: [1, 1, 4][current])
    return model_of(lambda w, a, y: y - a * np.exp(w), data, gain)


def temporal_difference(gain, initial=0.0, start=None):
    """TD(0) with the features 1 and 2, whose fixed point is 20/51."""

    def rule(w, current, following):
        return (1 - current + 0.5 * (1 + following) * w - (1 + current) * w) * (1 + current)

    return model_of(rule, mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]], initial=start), gain, initial)


def signed(model):
    return model.replace(rule=model.rule.signed())


def sign_well(gain, **options):
    """Up with probability Phi(-2 (w^3 - w))."""
    return model_of(lambda w, x: -np.sign(w**3 - w + x / 2), gain=gain, initial=-1, **options)


def clipped_well(gain):
    def rule(w, x):
        return np.where(x < (1 + np.clip(2 * (w - w**3), -1, 1)) / 2, 1, -1)

    return model_of(rule, mf.Independent(x=mf.Uniform()), gain, -1)


def sticky_signs(gain):
    data = mf.Independent(mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), z=mf.Normal())
    return model_of(lambda w, current, z: np.sign(2 * current - 1 + z - w), data, gain)


def coin(values, probabilities=None):
    return mf.Independent(x=mf.Discrete(values, probabilities=probabilities))


def simulation(members=4000, **options):
    return mf.MonteCarlo(members=members, **{"seed": 0, "progress": False, **options})


def assert_within_errors(value, expected, stderr, sigmas=4.0):
    """The errors must be small enough for the test to mean something."""
    value, expected, stderr = np.broadcast_arrays(np.asarray(value), expected, np.asarray(stderr))
    assert np.all(abs(value - expected) <= sigmas * stderr + 1e-12), (value, expected, stderr)
    assert np.all(stderr <= 0.1 * (abs(expected).max() or 1.0))


def assert_mean(result, name, expected):
    assert_within_errors(result[f"{name}_mean"], expected, result[f"{name}_mean_stderr"])


@contextlib.contextmanager
def warns(pattern):
    """One warning matches. No check hides another, so more may come."""
    with pytest.warns(mf.AccuracyWarning) as caught:
        yield caught
    assert any(re.search(pattern, str(x.message)) for x in caught), [x.message for x in caught]


def paths(model, steps, name="w", members=16):
    """The values of some members, as (step, member, ...)."""
    run = model.evolve(simulation(members, paths=members), steps=steps)
    return run[f"{name}_paths"].values


def oja(w, initial, is_scaled=True):
    """Without noise, for the matrix w."""
    rule = mf.rule(lambda m: w @ m - m @ m.T @ w @ m)
    rule = rule.scaled(lambda m: 1 / (1 + np.sum(m**2))) if is_scaled else rule
    return model_of(rule, NO_DATA, 0.1, initial)


def array_program(function, *shapes):
    nodes = [Node("input", shape=np.broadcast_shapes(shape)) for shape in shapes]
    return Program.of(nodes, enforced([Traced(rebound(function)(*map(Traced, nodes))).node]))


def one_step(kind, program, rows):
    """A program's outputs on a kernel, which takes the inputs for its random numbers."""
    old = [Node("input", shape=program.shapes[k]) for k in program.outputs]
    fed, (inputs, outputs) = program.new_inputs(), program.sizes
    step = Program.of(old + fed, program.inline(fed))
    kernel = kind(step, Ports(outputs, 0, inputs, 0, outputs), is_fed=True)
    padded = np.pad(rows, [(0, -len(rows) % 8), (0, 0)], mode="edge").T.copy()
    carried = np.zeros((outputs, padded.shape[1]), order="F" if kernel.by_member else "C")
    call = KernelCall(carried, padded[None], np.zeros((1, 0)), 0, np.array([0]))
    return kernel.advance(call)[0, :, : len(rows)].T
