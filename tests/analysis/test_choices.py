"""Local theory for a greedy policy, and for an eligibility trace."""

import numpy as np
import pytest
from local_models import FEATURES, REWARDS, TRANSITIONS, q_learning, trace_learning

import masterflow as mf
from masterflow import analysis
from support import approximate, model_of, simulation


def best_values():
    """By value iteration."""
    rng = np.random.default_rng(1)
    moves = rng.dirichlet(np.ones(3), size=6)
    rewards = rng.normal(size=6)
    q = np.zeros(6)
    for _ in range(300):
        q = rewards + 0.8 * moves @ q.reshape(3, 2).max(axis=1)
    return q


# From above, the flow slides along ties for a long way.
@pytest.mark.parametrize("start", [0, pytest.param(10, marks=pytest.mark.slow)])
def test_q_learning_with_a_greedy_policy(start):
    late = analysis.asymptotics(q_learning(0.05, start))
    np.testing.assert_allclose(late.location, best_values(), rtol=1e-10)
    assert late.critical_rate == pytest.approx(30.97626, rel=1e-6)
    averaged = [3.81625, 2.92316, 21.88138, 8.40815, 3.49801, 6.16721]
    np.testing.assert_allclose(late.averaged_covariance.values.diagonal(), averaged, atol=5e-6)


@pytest.mark.slow
def test_its_fixed_point_is_found():
    points = analysis.fixed_points(q_learning(0.05))
    np.testing.assert_allclose(points.location, [best_values()], rtol=1e-10)
    assert points.kind == "sink"


@approximate
@pytest.mark.parametrize("gain", [0.01, pytest.param(0.2, marks=pytest.mark.slow)])
def test_its_stationary_law_covers_a_simulation(gain):
    model = q_learning(gain)
    law = model.stationary(mf.PerturbativeOU(cross_check=False))
    true = model.stationary(simulation(300))
    for name in "w_mean", "w_variance":
        allowed = law[f"{name}_uncertainty"] + 2 * true[f"{name}_uncertainty"]
        assert (abs(law[name] - true[name]) <= allowed).all()


@approximate
@pytest.mark.parametrize("distance", [1, 2.5, 3.5])
@pytest.mark.parametrize("order", [0, 2])
def test_members_beyond_a_tie_enter_the_uncertainty(distance, order):
    """The force doubles past a tie that is so many standard deviations away."""
    tie = distance * 0.005**0.5
    model = model_of(lambda w, x: x - w - 0.3 * (w > tie), gain=0.01)
    law = model.stationary(mf.PerturbativeOU(order=order, cross_check=False))
    true = model.stationary(mf.MasterEquation(cross_check=False))
    for name in "w_mean", "w_variance":
        assert abs(law[name] - true[name]) <= law[f"{name}_uncertainty"]
    assert distance < 3 or law.w_variance_uncertainty < 0.1 * law.w_variance


@approximate
def test_members_that_stay_long_beyond_a_tie():
    """The better arm of a bandit is hardly tried again once it looks worse."""

    def rule(w, explores, x):
        arm = np.where(explores, 1 - np.argmax(w), np.argmax(w))
        return (np.arange(2) == arm) * (np.array([1, 0.75]) + np.array([1, 0.1]) * x - w)

    data = mf.Independent(explores=mf.Discrete([0, 1], probabilities=[0.995, 0.005]), x=mf.Normal())
    model = model_of(rule, data, 0.01, [1, 0.75])
    law = model.stationary(mf.PerturbativeOU(cross_check=False))
    true = model.evolve(simulation(1000), steps=[100_000]).isel(step=0)
    assert true.w_variance[0] > 1.1 * law.w_variance[0]
    assert abs(law.w_variance - true.w_variance)[0] <= law.w_variance_uncertainty[0]


def test_a_tie_between_two_losers_does_no_harm():
    def rule(w, x):
        return np.array([0.0, 0, 1]) - w + x * (np.arange(3) == np.argmax(w))

    late = analysis.asymptotics(model_of(rule, initial=[0, 0, 0]))
    np.testing.assert_allclose(late.averaged_covariance, np.diag([0, 0, 1]), atol=1e-12)


@pytest.mark.parametrize(
    "model",
    [
        model_of(lambda w, x: x - w - np.sign(w - 0.2), initial=1),
        model_of(lambda w, x: x * (1 + (w > 0)) - w, initial=1),
        pytest.param(q_learning(0.05, rewards=np.ones(6)), marks=pytest.mark.slow),
    ],
    ids=["the drift jumps", "the noise jumps", "all actions are equally good"],
)
def test_a_true_tie_is_refused(model):
    for ask in analysis.asymptotics, lambda x: x.stationary(mf.PerturbativeOU()):
        with pytest.raises(mf.UnsupportedError, match="ties at"):
            ask(model)


@pytest.mark.parametrize("trace", [0.7, 1])
def test_an_eligibility_trace_has_its_exact_mean_field(trace):
    """Tsitsiklis and Van Roy's A w + b = 0."""
    law = np.linalg.matrix_power(TRANSITIONS, 200)[0]
    later = FEATURES.T * law @ np.linalg.inv(np.eye(3) - 0.9 * trace * TRANSITIONS)
    point = np.linalg.solve(later @ (np.eye(3) - 0.9 * TRANSITIONS) @ FEATURES, later @ REWARDS)
    found = analysis.fixed_points(trace_learning(0.01, trace))
    np.testing.assert_allclose(found.location, [point], rtol=1e-11)
    assert found.location_uncertainty.max() < 1e-9
