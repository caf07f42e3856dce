"""ExactPiecewise."""

import json
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
import scipy.stats
import sympy

import masterflow as mf
from support import (
    NO_DATA,
    around,
    assert_mean,
    assert_within_errors,
    clipped_well,
    coin,
    lms_2d,
    model_of,
    relaxation,
    scalar_lms,
    sign_well,
    signed,
    simulation,
    sticky_signs,
    warns,
)

EXACT = mf.ExactPiecewise()
SIGN_LMS = signed(scalar_lms(0.05))


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def sign_lms_law():
    """Its sites from -5 to 5 and their stationary law, by detailed balance."""
    v = 0.05 * np.arange(-100, 101)
    up = 0.5 - np.arctan(2 * v) / np.pi
    law = np.cumprod(np.append(1, up[:-1] / up[::-1][1:]))
    return v, law / law.sum()


def climbing_time(up, down, start):
    """The mean time of a birth-death chain from a site to just past the last one.

    One site up takes ``t_i = (1 + down_i t_(i-1)) / up_i``. The first site reflects.
    """
    times = [0.0]
    for rises, falls in zip(up, down, strict=True):
        times.append((1 + falls * times[-1]) / rises)
    return sum(times[start + 1 :])


def sign_well_time(steps):
    """From -1 to 1, with so many steps in a unit of length."""
    w = np.arange(-2 * steps, steps) / steps
    pull = 2 * (w - w**3)
    return climbing_time(scipy.special.ndtr(pull), scipy.special.ndtr(-pull), steps)


def trapping_walk():
    return model_of(
        lambda w, x: np.where((w > 0) & (w < 4), x, 0), coin([1, -1], [2 / 3, 1 / 3]), 1, 1
    )


def test_sign_lms_in_one_dimension():
    law = SIGN_LMS.stationary(EXACT, bins={"v": around(0, 0.2, 2, width=0.05)})
    v, mass = sign_lms_law()
    exact = [mass @ v**2, *mass[[100, 104, 140]]]
    np.testing.assert_allclose([law.v_variance, *law.probability[::2]], exact, rtol=1e-8)
    assert law.leaked < 1e-16


@pytest.mark.slow
def test_sign_lms_in_two_dimensions():
    """Against 3,000 steps of Leen's (3.4) on |w| <= 4, with the arcsine law of the signs."""
    model = lms_2d(0.1).replace(rule=lms_2d().rule.signed().random_coordinate())
    law = model.stationary(EXACT, bins={"w_0": [-0.05, 0.05], "w_1": [-0.05, 0.05]})
    found = [*law.covariance.values[np.triu_indices(2)], law.probability.item()]
    np.testing.assert_allclose(
        found, [0.10396833336, -0.03004479458, 0.071300545416, 0.020678228309], rtol=1e-7
    )


@pytest.mark.slow
def test_moving_all_coordinates_keeps_the_parity():
    model = signed(lms_2d(0.2))
    observe = {"odd": lambda w: np.sin(np.pi * (w[0] + w[1]) / 0.4) ** 2}
    law = model.stationary(EXACT, observe=observe)
    late = model.evolve(EXACT, steps=[400, 401])
    assert law.odd_mean < 1e-20
    np.testing.assert_allclose(law.w_variance, late.w_variance.mean("step"), rtol=1e-10)


def test_markov_data_on_the_product_space():
    """Against a separate linear solve on the pairs (w, state of the chain), for |w| <= 6."""
    law = sticky_signs(0.1).stationary(EXACT, bins={"w": [-0.05, 0.05]})
    np.testing.assert_allclose(
        [law.w_variance, law.probability[0]], [0.33269787478, 0.058525165349], rtol=1e-8
    )


@pytest.mark.parametrize("steps", [*map(slow, [12, 25, 36, 50]), 105])
def test_escape_from_a_deep_well(steps):
    time = sign_well_time(steps)  # up to 3e39
    for model in (sign_well(1 / steps), sign_well(1 / steps, projection=mf.Box(low=-2))):
        passage = model.first_passage(EXACT, leaves={"w": (-np.inf, 1)})
        assert passage.passage_mean == pytest.approx(time, rel=1e-10)
        assert passage.passage_variance == pytest.approx(time**2, rel=1e-3)  # nearly exponential
        assert (passage.passage_probability, passage.w_mean) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [10, 50])
def test_a_clipped_well(steps):
    w = np.arange(-2 * steps, 0) / steps
    bias = np.clip(2 * (w - w**3), -1, 1)
    time = climbing_time((1 + bias) / 2, (1 - bias) / 2, steps)
    passage = clipped_well(1 / steps).first_passage(EXACT, leaves={"w": (-np.inf, 0)})
    assert passage.passage_mean == pytest.approx(time, rel=1e-9)


@pytest.mark.slow
def test_survival_over_a_hundred_billion_steps():
    steps = np.array([0, 1, 4]) * int(sign_well_time(25))
    passage = sign_well(1 / 25).first_passage(EXACT, leaves={"w": (-np.inf, 1)}, steps=steps)
    np.testing.assert_allclose(passage.survival, np.exp([0, -1, -4]), rtol=1e-7)


@pytest.mark.slow
def test_a_deeper_well_behind_a_high_barrier_is_found():
    model = model_of(lambda w, x: np.sign(x + 0.05 + 2 * (w - w**3)), gain=0.002, initial=-1)
    assert model.stationary(EXACT).w_mean == pytest.approx(1.012, abs=0.002)
    with pytest.warns(mf.AccuracyWarning, match="leaves that well out"):
        model.stationary(mf.ExactPiecewise(bounds={"w": (-2, -0.5)}))


@pytest.mark.slow
def test_a_far_start_and_a_barrier_past_the_range_of_doubles():
    far = SIGN_LMS.replace(initial=200).stationary(EXACT)
    v, mass = sign_lms_law()
    assert far.v_variance == pytest.approx(mass @ v**2, rel=1e-8)
    with pytest.raises(mf.UnsupportedError, match="range of floating-point"):
        sign_well(1 / 2000).first_passage(EXACT, leaves={"w": (-np.inf, 1)})


@pytest.mark.slow
def test_a_queue_against_a_wall():
    model = model_of(lambda w, x: x, coin([1, -1], [0.3, 0.7]), projection=mf.Box(low=0))
    for start in (0, np.pi / 10):
        law = model.replace(initial=start).stationary(EXACT, bins={"w": [-0.05, 0.05]})
        np.testing.assert_allclose([law.probability[0], law.w_mean], [4 / 7, 0.075], rtol=1e-12)


def test_a_chain_that_nearly_splits():
    def rule(w, x):
        return np.where(w < 0.5, 1.0 * (x < 1e-17), -1.0 * (x < 3e-17))

    law = model_of(rule, mf.Independent(x=mf.Uniform()), 1).stationary(EXACT)
    assert law.w_mean == pytest.approx(0.25, rel=1e-14)


@pytest.mark.slow
def test_traps_and_targets_that_can_be_missed():
    law = trapping_walk().stationary(EXACT, bins={"w": np.arange(6) - 0.5})
    np.testing.assert_allclose(law.probability, [7 / 15, 0, 0, 0, 8 / 15], rtol=1e-14)
    one = trapping_walk().first_passage(EXACT, leaves={"w": (-np.inf, 4)})
    either = trapping_walk().first_passage(EXACT, leaves={"w": (0, 4)})
    np.testing.assert_allclose(
        [one.passage_probability, one.passage_mean, one.w_mean], [8 / 15, np.inf, 4]
    )
    np.testing.assert_allclose([either.passage_mean, either.w_mean], [17 / 5, 32 / 15])
    never = trapping_walk().first_passage(EXACT, leaves={"w": (-1, 9)})
    assert (never.passage_probability, never.passage_mean) == (0, np.inf)
    assert np.isnan(never.w_mean)
    assert trapping_walk().first_passage(EXACT, leaves={"w": (2, 9)}).passage_mean == 0


@pytest.mark.slow
def test_a_walk_that_drifts_away():
    model = model_of(lambda w, x: x, coin([1, -1], [0.3, 0.7]))
    passage = model.first_passage(EXACT, leaves={"w": (-np.inf, 0.3)})
    assert (passage.passage_probability, passage.passage_mean) == (
        pytest.approx((3 / 7) ** 3),
        np.inf,
    )
    assert model.first_passage(EXACT, leaves={"w": (-5, np.inf)}).passage_mean == pytest.approx(125)
    with pytest.raises(mf.ConvergenceError, match="no stationary law"):
        model.stationary(EXACT)
    np.testing.assert_allclose(model.evolve(EXACT, steps=[3000]).w_variance, 30 * 0.84)


def test_a_periodic_chain():
    model = model_of(lambda w: np.sign(0.25 - w), NO_DATA)
    assert model.evolve(EXACT, steps=6).w_mean.values.tolist() == [0, 0.1, 0.2, 0.3, 0.2, 0.3, 0.2]
    law = model.stationary(EXACT, bins={"w": [0.2, 0.3, 0.4]})
    np.testing.assert_allclose(law.probability, 0.5)


@pytest.mark.slow
def test_a_million_steps_keep_their_mass():
    model = signed(relaxation(coin([-1, 0, 1], [0.333333333333] * 3), 0.01))
    run = model.evolve(EXACT, steps=[10**6], bins={"w": [-2, 2]})
    assert run.probability == pytest.approx(1, abs=1e-14)
    assert run.w_variance == pytest.approx(model.stationary(EXACT).w_variance.item(), rel=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        SIGN_LMS.replace(initial=1.03, schedule=mf.Staircase(0.2, every=12)),
        slow(SIGN_LMS.replace(initial=mf.Discrete([-0.5, 0.512]), projection=mf.Box(high=0.333))),
        slow(sticky_signs(0.1)),
        slow(signed(relaxation(mf.Trajectory({"x": [0.05, 0.95, 0.55]})))),
        slow(model_of(lambda w, x: np.floor(0.3 - w + x), mf.Independent(x=mf.Uniform()), 0.25, 2)),
        model_of(lambda w, x: x - (1 - x) * w, coin([0, 1]), 1),
        slow(signed(relaxation(mf.Independent(x=mf.Normal(mean=[0, 1, 2])), 0.5, np.zeros(3)))),
    ],
    ids=["stairs", "walls", "markov", "trajectory", "rounding", "resets", "three"],
)
def test_evolve_agrees_with_simulation(model):
    square = (lambda v: v**2) if "v" in model.rule.state else (lambda w: w**2)
    observe = {"square": square}
    exact = model.evolve(EXACT, steps=[3, 40], observe=observe)
    run = model.evolve(simulation(50_000), steps=[3, 40], observe=observe)
    assert_mean(run, "square", exact.square_mean.values)


@pytest.mark.slow
def test_passage_of_an_observable_agrees_with_simulation():
    model = signed(lms_2d(0.2))
    request = {
        "leaves": {"size": (-1, 0.9)},
        "observe": {"size": lambda w: w @ w},
        "steps": [50, 10_000],
    }
    exact = model.first_passage(EXACT, **request)
    run = model.first_passage(simulation(20_000), **request)
    assert_mean(run, "passage", exact.passage_mean.item())
    assert_mean(run, "size", exact.size_mean.item())
    assert_within_errors(run.survival[0], exact.survival[0], np.sqrt(0.25 / 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_chains_agree_with_rational_arithmetic(seed):
    rng = np.random.default_rng(seed)
    size = 7
    atoms = 3
    targets = np.clip(np.arange(size)[:, None] + rng.integers(-2, 3, (size, atoms)), 0, size - 1)
    targets[rng.random(size) < 0.15] = rng.integers(size)
    weights = [Fraction(1, 10**12), Fraction(1, 3)]
    weights.append(1 - sum(weights))
    matrix = sympy.zeros(size)
    for (state, atom), target in np.ndenumerate(targets):
        matrix[state, target] += weights[atom]
    rule = mf.rule(lambda w, x: targets[round(w), x] - w)
    model = model_of(
        rule, coin(range(atoms), [*map(float, weights)]), 1, 3, projection=mf.Box(low=0, high=6)
    )
    tiny = sympy.Rational(1, 10**200)  # Abel's mean is the time average

    def resolvent(moves):
        return (sympy.eye(moves.rows) - (1 - tiny) * moves).to_DM().inv().to_Matrix()

    law = model.stationary(EXACT, bins={"w": np.arange(size + 1) - 0.5})
    exact = np.array(tiny * resolvent(matrix)[3, :], float)[0]
    np.testing.assert_allclose(law.probability, exact, rtol=1e-12, atol=1e-100)
    visits = resolvent(matrix[:5, :5])
    times = visits * sympy.ones(5, 1)
    certainty = float(sum(visits[3, :] * matrix[:5, 5:]))
    passage = model.first_passage(EXACT, leaves={"w": (-1, 5)})
    assert passage.passage_probability == pytest.approx(certainty, rel=1e-12, abs=1e-100)
    assert passage.passage_mean == pytest.approx(
        float(times[3]) if times[3] < 1e100 else np.inf, rel=1e-12
    )
    if times[3] < 1e100:
        square = 2 * (visits * times)[3] - times[3]
        assert passage.passage_variance + passage.passage_mean**2 == pytest.approx(
            float(square), rel=1e-12
        )


@pytest.mark.slow
def test_automatic_bins_follow_the_occupied_sites():
    model = SIGN_LMS.replace(schedule=mf.Constant(0.005))
    laws = mf.compare(model.evolve, [mf.PerturbativeOU(), EXACT], steps=[1001], bins={"v": 60})
    np.testing.assert_allclose(laws.v / 0.005 % 2, 1)
    assert mf.analysis.distance(laws, reference="ExactPiecewise").max() < 0.005
    gap = abs(laws.probability[0] - laws.probability[1])
    assert (gap <= laws.probability_uncertainty[0]).mean() >= 0.95
    with pytest.warns(mf.AccuracyWarning, match="not aligned"):
        model.stationary(EXACT, bins={"v": np.linspace(-0.2, 0.2, 57)})


def test_bounds_hold_the_mass_and_say_so():
    narrow = mf.ExactPiecewise(bounds={"v": (-0.1, 0.1)})
    with warns("held at the edge"):
        run = SIGN_LMS.evolve(narrow, steps=3, bins={"v": [-0.11, 0.11]})
    outward = [0.5 - np.arctan(2 * v) / np.pi for v in (0.05, 0.1)]
    np.testing.assert_allclose(run.leaked, [0, 0, 0, np.prod(outward)])
    np.testing.assert_allclose(run.probability, 1)
    assert json.loads(run.runs)[0]["sites"] == 5
    time = SIGN_LMS.first_passage(narrow, leaves={"v": (-0.1, 0.1)}).passage_mean
    assert time == pytest.approx(2 / outward[0])
    with pytest.raises(mf.ModelError, match="outside the bounds"):
        SIGN_LMS.replace(initial=1).stationary(narrow)
    with pytest.raises(mf.ModelError, match="low < high"):
        mf.ExactPiecewise(bounds={"v": (1, 0)})


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (relaxation(), "continuum"),
        (SIGN_LMS.replace(initial=scipy.stats.norm()), "The start"),
        (model_of(lambda w, x: x - (1 - x) * w, coin([0, 1])), "no lattice"),
        (model_of(lambda w, x: x, coin([1, -np.sqrt(2)])), "no lattice"),
        (
            signed(relaxation(mf.Independent(x=mf.Normal(std=np.ones(6))), 0.001, np.zeros(6))),
            r"e\+15 sites",
        ),
        (SIGN_LMS.replace(schedule=mf.PowerLaw(1)), "leaves the lattice"),
        (SIGN_LMS.averaged(), "averaged"),
        (model_of(lambda w, x: np.sign(x - np.sqrt(w))), "inf or NaN"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(mf.UnsupportedError, match=f"{cause}.*MonteCarlo"):
        model.evolve(EXACT, steps=1000)


@pytest.mark.slow
def test_the_edge_of_the_window_makes_no_traps():
    rule = mf.rule(lambda a, b, x: {"a": np.sign(x - a), "b": np.sign(a - b)}, state=("a", "b"))
    model = model_of(
        rule, gain={"a": mf.Constant(0.25), "b": mf.Constant(0.125)}, initial={"a": 0, "b": 1}
    )
    late = model.evolve(EXACT, steps=[1000, 1001]).b_variance.mean().item()
    assert model.stationary(EXACT).b_variance == pytest.approx(late, rel=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("values", "chances"), [([-1, 1], None), ([-1, 2], [2 / 3, 1 / 3])])
def test_a_fair_walk_with_one_open_side_takes_for_ever(values, chances):
    walk = model_of(lambda w, x: x, coin(values, chances), initial=-1)
    law = walk.first_passage(mf.ExactPiecewise(), leaves={"w": (-np.inf, 0)})
    assert law.passage_mean == np.inf
    assert law.passage_probability == pytest.approx(1)


@pytest.mark.slow
def test_a_slight_drift_or_a_far_wall_keeps_the_time_finite():
    leaves = {"w": (-np.inf, 0)}
    walk = model_of(lambda w, x: x, coin([-1, 1], [0.4995, 0.5005]), initial=-1)
    assert walk.first_passage(mf.ExactPiecewise(), leaves=leaves).passage_mean == pytest.approx(1e4)
    walk = model_of(lambda w, x: x, coin([-1, 1]), 1, -1, projection=mf.Box(low=-20_000))
    time = walk.first_passage(mf.ExactPiecewise(), leaves=leaves).passage_mean
    assert time == pytest.approx(40_000)  # t(k) = k (2 L + 1 - k)
