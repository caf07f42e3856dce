"""What the tests of uncertainties share."""

import numpy as np
import pytest
from scipy import stats

import masterflow as mf
from support import model_of

SAMPLE = mf.MonteCarlo(seed=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


METHODS = [
    mf.Auto(),
    SAMPLE,
    mf.PerturbativeOU(),
    slow(mf.PerturbativeOU(order=2)),
    slow(mf.KramersMoyal()),
    slow(mf.MasterEquation()),
    mf.FluidLimit(),
]


def assert_covers(result, name, truth, within=np.inf):
    """Figure by figure, with an uncertainty that is not itself past a limit."""
    error = result[f"{name}_uncertainty"].values
    assert np.all(abs(result[name].values - truth) <= error)
    assert np.all(error <= within)


def codes(result):
    return set(mf.analysis.diagnostics(result).code)


def wells(noise, gain, size=()):
    data = mf.Independent(x=mf.Normal(std=np.full(size, noise)))
    return model_of(lambda w, x: w - w**3 + x, data, gain, np.ones(size))


def outlying_table():
    values = np.random.default_rng(0).normal(size=200_000)
    values[1234] = 3000
    return values


def escape_time(gain, noise):
    """The mean steps from -1 to 0 or beyond, for Q = w - w**3 + noise * x with a normal x.

    It solves T(w) = 1 + E T(w') on Gauss-Legendre nodes (Nystrom's method). The nodes are
    eliminated one by one with no subtraction, so that a huge time keeps its digits.
    """
    nodes, weights = np.polynomial.legendre.leggauss(300)
    w = np.append(-1, 1.25 * (nodes - 1))  # the start, then nodes from -2.5 to 0
    step = stats.norm((w + gain * (w - w**3))[:, None], gain * noise)
    # For each node: the time of a visit, the chance to leave, and that to go to each node.
    table = np.hstack(
        [np.ones((len(w), 1)), step.sf(0), step.pdf(w) * np.append(0, 1.25 * weights)]
    )
    while len(table) > 1:
        last = table[-1, :-1]
        table = table[:-1, :-1] + np.outer(table[:-1, -1], last / last[1:].sum())
    return table[0, 0] / table[0, 1]
