"""Propagators and measures that users write. test_features.py holds them to the contract."""

import dataclasses
import json

import numpy as np
import pytest
import scipy.stats

import masterflow as mf
from masterflow.extend import Feature, Points
from support import assert_within_errors, manual, relaxation, signed, three_states

EXTENSIONS = manual("extending.md", "model = ")


@dataclasses.dataclass(frozen=True)
class Particles(mf.Propagator):
    count: int = 20_000

    features = frozenset(Feature)

    def stationary(self, recursion):
        rng = np.random.default_rng(0)
        s = recursion.sample_start(self.count, rng)
        for n in range(150):
            s = recursion.project(s + recursion.gains(n) * recursion.sample_jumps(s, rng))
        return Points(s)


class Fixed(mf.Propagator):
    def __init__(self, *answers):
        self._answers = answers

    def evolve(self, recursion, steps):
        yield from self._answers


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(relaxation(EXTENSIONS["Contaminated"]()), marks=pytest.mark.slow),
        pytest.param(
            relaxation(mf.Independent(x=scipy.stats.expon()), initial=mf.Uniform()),
            marks=pytest.mark.slow,
        ),
        relaxation(mf.Empirical({"x": [0, 1, 5]}, weights=[3, 2, 1])),
        signed(relaxation(projection=mf.Box(low=0))),
    ],
)
def test_samples_have_the_models_law(model):
    true = mf.MasterEquation() if model.projection is None else mf.ExactPiecewise()
    laws = mf.compare(model.stationary, [Particles(), true])
    ours, exact = laws.w_mean
    assert_within_errors(ours, exact.round(9), np.sqrt(laws.w_variance[1] / 20_000))
    assert laws.w_variance[0] == pytest.approx(laws.w_variance[1], rel=4 * np.sqrt(4 / 20_000))


def test_compare_labels_and_bins_a_users_propagator():
    methods = [Particles(), Particles(100), mf.PerturbativeOU()]
    laws = mf.compare(relaxation().stationary, methods, bins={"w": 10})
    assert laws.propagator.values[1] == "Particles(count=100)"
    assert json.loads(laws.runs)[1]["settings"] == {"count": 100}
    assert mf.analysis.distance(laws, reference="PerturbativeOU")[0] < 0.03


def test_weighted_points_give_moments_observables_and_bins():
    points = Points([[-1], [3], [np.nan]], probabilities=[0.75, 0.25, 0])
    request = {"observe": {"cube": lambda w: w**3}, "bins": {"w": [-2, 0]}, "covariance": True}
    run = relaxation().evolve(Fixed(points), steps=[5], **request).squeeze()
    found = [run.w_mean, run.w_variance, run.covariance, run.cube_mean, run.probability]
    np.testing.assert_allclose([*found, run.outside], [0, 3, 3, 6, 0.75, 0.25])
    with pytest.warns(mf.AccuracyWarning, match="50%"):
        run = relaxation().evolve(Fixed(Points([[1], [np.inf]])), steps=[5])
    assert run.diverged == 0.5
    assert run.w_mean.isnull()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([], "each of 1 steps; got 0"),
        ([Points([[0]])] * 2, "got more"),
        ([np.zeros((1, 1))], "must answer with"),
        ([Points([[0], [1, 2]])], "array of real numbers"),
        ([Points([0, 1])], r"\(points, 1\); got \(2,\)"),
        ([Points([[0], [1]], probabilities=[1, 1])], "sum to 1"),
    ],
)
def test_a_faulty_answer_is_explained(answers, message):
    with pytest.raises(mf.ModelError, match=message):
        relaxation().evolve(Fixed(*answers), steps=[5])


def test_what_cannot_be_answered_is_refused():
    with pytest.raises(mf.UnsupportedError, match="Fixed has no stationary"):
        relaxation().stationary(Fixed())
    with pytest.raises(mf.UnsupportedError, match="depend on earlier data"):
        three_states(0.1).stationary(Particles())


def test_a_measure_must_be_defined_by_another():
    class Wrong(mf.DataMeasure):
        def define(self):
            return {"x": mf.Normal()}

    with pytest.raises(mf.ModelError, match="must return another DataMeasure"):
        relaxation(Wrong())
