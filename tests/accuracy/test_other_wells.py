"""Wells that a method does not see, at rest, in a run, and inside the box of a first passage."""

import warnings

import numpy as np
import pytest
import scipy.stats
from accuracy.covering import SAMPLE, assert_covers, codes, slow, wells

import masterflow as mf
from support import NOISE, model_of, warns

pytestmark = pytest.mark.filterwarnings("ignore::masterflow.AccuracyWarning")


@pytest.mark.parametrize(
    ("gain", "method"),
    [
        slow(1e-5, mf.Auto()),
        (1e-5, mf.PerturbativeOU()),
        (1e-9, mf.PerturbativeOU()),
        (1e-5, mf.FluidLimit()),
        (0.05, SAMPLE),
        (0.05, mf.Auto()),
    ],
)
def test_the_stationary_law_weighs_both_wells(gain, method):
    law = wells(0.5, gain).stationary(method, bins={"w": [-2, 0, 2]})
    assert_covers(law, "w_mean", 0, 2.6)
    assert_covers(law, "probability", 0.5)
    assert abs(law.w_variance - 1) < law.w_variance_uncertainty + 0.02


@pytest.mark.parametrize("method", [mf.PerturbativeOU(), SAMPLE])
def test_a_loss_that_is_equal_in_the_wells_stays_sharp(method):
    observe = {"loss": lambda w: np.sum((w**2 - 1) ** 2), "first": lambda w: w[0]}
    law = wells(0.5, 0.01, 3).stationary(method, observe=observe)
    assert law.loss_mean_uncertainty < 0.1 * law.loss_mean
    assert_covers(law, "w_mean", 0)
    assert_covers(law, "first_mean", 0)
    assert "local=True" in " ".join(mf.analysis.diagnostics(law).message)


@pytest.mark.parametrize("method", [mf.Auto(), mf.PerturbativeOU(), SAMPLE])
def test_a_local_law_is_that_of_one_well(method):
    law = wells(0.5, 0.01).stationary(method, local=True)
    variance = 0.01 * 0.25 / 4  # a s**2 / 2 over the slope, and the bias is -3 / 2 of it
    assert law.w_mean.item() == pytest.approx(1 - 1.5 * variance, abs=1.2e-3)
    assert law.w_variance.item() == pytest.approx(variance, rel=0.05)
    assert law.w_mean_uncertainty < 2e-3
    assert not codes(law)


def test_a_grid_has_no_local_law():
    with pytest.raises(mf.UnsupportedError, match="Leave out local=True"):
        wells(0.5, 0.05).stationary(mf.MasterEquation(), local=True)


@pytest.mark.slow
def test_members_that_leave_the_well_are_no_local_law():
    law = wells(1.3, 0.05).stationary(SAMPLE, local=True)
    assert_covers(law, "w_mean", 0.95)
    assert "several_basins" in codes(law)


@pytest.mark.parametrize("method", [mf.Auto(), SAMPLE, mf.PerturbativeOU(order=2)])
def test_a_well_that_cannot_be_reached_is_no_caveat(method):
    data = mf.Independent(x=mf.Uniform(low=np.zeros(3), high=1))
    model = model_of(lambda w, x: (x - w) * (w + 1) * (w + 2) / 6, data, initial=np.full(3, 0.5))
    law = model.stationary(method)
    assert not codes(law)
    assert law.w_mean_uncertainty.max() < 0.01


def test_a_barrier_before_a_runaway_leaves_no_stationary_law():
    model = model_of(lambda w, x: x - w + w**2 / 4, NOISE, 0.01)
    with warns("local=True"):
        assert model.stationary(mf.PerturbativeOU()).w_mean_uncertainty == np.inf
    assert model.stationary(mf.PerturbativeOU(), local=True).w_mean_uncertainty < 0.01


@pytest.mark.slow
def test_wells_are_sought_however_dear_a_step_is():
    data = mf.Independent(x=mf.Normal(std=50))
    rule = mf.rule(lambda w, x: w - w**3 + np.tanh(x)).minibatch(20_000)
    law = mf.Ensemble(rule.with_noise(mf.Normal(std=0.3)), data, 0.2, initial=1.0).stationary(
        mf.MonteCarlo(members=8, burn_in=64, seed=0)
    )
    assert_covers(law, "w_mean", 0, 3)


def test_auto_prefers_a_method_that_weighs_the_wells():
    assert_covers(wells(0.5, 0.05).stationary(), "w_mean", 0, 1e-3)


@pytest.mark.slow
def test_wells_that_the_start_fills_unequally_are_not_taken_for_their_mixture():
    model = wells(1.2, 0.01, 10).replace(initial=np.linspace(0.05, 0.2, 10))
    law = model.stationary(mf.MonteCarlo(members=256, seed=0))
    assert_covers(law, "w_mean", 0)
    assert law.w_mean_uncertainty.median() < 3


@pytest.mark.slow
@pytest.mark.parametrize("method", [mf.Auto(), mf.FluidLimit()])
def test_a_run_that_is_long_enough_to_escape(method):
    """By then the law is the stationary one, whose variance a grid gives for one weight."""
    run = wells(0.8, 0.05, 3).evolve(method, steps=[10**10])
    assert_covers(run, "w_mean", 0)
    assert_covers(run, "w_variance", 0.982)


def test_a_gaussian_allows_for_a_few_escapes():
    model = wells(0.8, 0.05)
    truth = model.evolve(mf.MasterEquation(cross_check=False), steps=[10**6])
    run = model.evolve(mf.PerturbativeOU(), steps=[10**6])
    assert_covers(run, "w_variance", truth.w_variance.values)
    assert_covers(run, "w_mean", truth.w_mean.values)


def test_a_long_run_in_a_deep_well_stays_sharp():
    run = wells(0.5, 1e-3, 3).evolve(mf.FluidLimit(), steps=[10**9])
    assert run.w_mean_uncertainty.max() < 1e-3
    assert not codes(run)


def test_an_escape_that_no_member_has_made():
    model = wells(1.0, 0.05)
    truth = model.evolve(mf.MasterEquation(), steps=[4000]).w_variance.item()
    runs = [model.evolve(mf.MonteCarlo(members=300, seed=k), steps=[4000]) for k in range(5)]
    assert min(x.w_variance.item() for x in runs) < 0.8 * truth
    for run in runs:
        assert_covers(run, "w_variance", truth, 0.15)
    cold = wells(0.2, 0.05).evolve(SAMPLE, steps=[4000])
    assert cold.w_variance_uncertainty < 0.15 * cold.w_variance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "members", "gain", "steps"),
    [
        (400, 300, 0.05, 4000),
        (600, 300, 0.05, 4000),
        (2000, 30, 0.05, 4000),
        (20_000, 30, 0.05, 4000),
        (10**5, 16, 0.07, 300),
    ],
)
def test_escapes_that_no_member_has_made_among_many_components(size, members, gain, steps):
    """The components are independent, so 95% of them are covered, less 3 binomial errors."""
    truth = wells(1.0, gain).evolve(mf.MasterEquation(), steps=[steps]).w_variance.item()
    with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
        run = wells(1.0, gain, size).evolve(mf.MonteCarlo(members=members, seed=0), steps=[steps])
    is_covered = abs(run.w_variance - truth) <= run.w_variance_uncertainty
    assert is_covered.mean() > 0.95 - 3 * np.sqrt(0.05 * 0.95 / size)
    assert (
        run.w_variance_uncertainty.median() < 45 / members
    )  # 3 / n of them at a distance of 2 to 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "noise"),
    [
        (10, lambda zero: mf.Normal(mean=zero)),
        (30, lambda zero: mf.Normal(mean=zero)),
        (30, lambda zero: scipy.stats.laplace(zero, 0.67)),
        (3000, lambda zero: mf.Normal(mean=zero)),
        (3000, lambda zero: mf.Uniform(low=zero - 1.73, high=1.73)),
    ],
)
def test_one_component_among_many_that_can_escape(size, noise):
    """Alone, it has the same law. Of 20 runs 19 must be covered.

    About half of the samples have no member across, and a small part of the true variance.
    """
    alone = model_of(lambda w, x: w - w**3 + x, mf.Independent(x=noise(0.0)), 0.06, 1.0)
    truth = alone.evolve(mf.MasterEquation(), steps=[2000]).w_variance.item()
    rule = mf.rule(lambda w, x, *, a: a * (w - w**3) + (1 - a) * 2 * (1 - w) + x)
    covered = 0
    for seed in range(20):
        index = seed % size
        a = 1.0 * (np.arange(size) == index)
        model = mf.Ensemble(rule.bind(a=a), mf.Independent(x=noise(0 * a)), 0.06, initial=1 + 0 * a)
        run = model.evolve(mf.MonteCarlo(members=30, seed=seed), steps=[2000])
        covered += bool(
            abs(run.w_variance - truth)[0, index] <= run.w_variance_uncertainty[0, index]
        )
        assert run.w_variance_uncertainty.median() < 0.04  # the others stay sharp
    assert covered >= 19


def beside_a_well(noise):
    """A shallow well at 0, and a deep one at -4 behind a barrier at -1."""
    data = mf.Independent(x=mf.Normal(std=noise))
    return model_of(lambda w, x: x - np.tanh(w * (w + 1) * (w + 4) / 2), data, 0.1, 0.0)


@pytest.mark.parametrize("method", [SAMPLE, slow(mf.Splitting(seed=0)), slow(mf.Auto())])
def test_a_trap_that_no_member_falls_into_carries_the_mean_time(method):
    model = beside_a_well(0.62)
    asked = {"leaves": {"w": (-np.inf, 0.15)}, "steps": [10, 10**4]}
    truth = model.first_passage(mf.KramersMoyal(), leaves=asked["leaves"]).passage_mean.item()
    assert truth > 1e9  # a diffusion gives only its order, but the usual member takes 30 steps
    exits = model.first_passage(method, **asked)
    assert_covers(exits, "passage_mean", truth)
    assert isinstance(method, mf.Auto) or exits.survival_uncertainty.max() < 0.2


def test_a_well_inside_the_box_that_is_left_as_soon_does_no_harm():
    exits = wells(0.8, 0.1, 3).first_passage(SAMPLE, leaves={"w_0": (0.7, np.inf)}, steps=[10**4])
    assert not codes(exits)
    assert exits.passage_mean_uncertainty < 0.1 * exits.passage_mean


def test_a_member_that_starts_outside_the_box_is_not_taken_for_a_trapped_one():
    start = mf.Normal(mean=np.ones(3), std=0.4)
    model = wells(0.8, 0.1, 3).replace(initial=start)
    exits = model.first_passage(SAMPLE, leaves={"w_0": (0.7, np.inf)}, steps=[10**4])
    assert not codes(exits)
