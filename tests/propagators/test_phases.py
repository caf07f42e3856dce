"""A state that wraps round, against Nystroem's solution of its master equation."""

import numpy as np
import pytest
import scipy.stats

import masterflow as mf
from support import NO_DATA, NOISE, approximate, model_of, paths, simulation, warns

COSINE = {"c": lambda w: np.cos(w)}


def loop(drift, gain, noise, start=0.0, **circle):
    projection = mf.Periodic(**circle)
    return model_of(lambda w, x: drift(w) + noise * x, NOISE, gain, start, projection=projection)


def restoring(w):
    return -np.sin(w)


def wrapped_kernel(drift, gain, noise, arc=(-np.pi, np.pi)):
    """Gauss-Legendre nodes on an arc, and the chance of a step from any states to each node."""
    nodes, weights = np.polynomial.legendre.leggauss(600)
    nodes = np.mean(arc) + np.ptp(arc) / 2 * nodes

    def kernel(states):
        step = scipy.stats.norm((states + gain * drift(states))[:, None], gain * noise)
        return sum(step.pdf(nodes + 2 * np.pi * k) for k in (-1, 0, 1)) * weights * np.ptp(arc) / 2

    return nodes, kernel


def assert_covers(result, nodes, mass, precision):
    mean = mass @ nodes
    expected = {"c_mean": mass @ np.cos(nodes), "w_mean": mean}
    expected["w_variance"] = mass @ (nodes - mean) ** 2
    for name, value in expected.items():
        uncertainty = result[f"{name}_uncertainty"].item()
        # For a sample that is four standard errors.
        assert abs(result[name].item() - value) <= 2 * uncertainty + 1e-9, name
        assert uncertainty < precision * max(abs(value), 1), name


LOOPS = {
    "locked": (restoring, 0.1, 3, 0),
    "locked on the seam": (np.sin, 0.05, 1, 2),
    "pulled in across the seam": (lambda w: -np.sin(w - 2.8), 0.05, 1, -2.5),
    "slipping one way": (lambda w: 0.7 - np.sin(w), 0.1, 2, 3),
    "unlocked": (lambda w: 1.3 - np.sin(w), 0.03, 4, 0),
    "free": (lambda w: 0 * w, 0.1, 2, 3),
}
METHODS = [(mf.MasterEquation(), 1e-3), (mf.KramersMoyal(), 0.3), (simulation(), 0.15)]


@approximate
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(("method", "precision"), METHODS)
def test_the_law_on_the_circle(name, method, precision):
    *settings, start = LOOPS[name]
    model = loop(*settings, start)
    nodes, kernel = wrapped_kernel(*settings)
    step = kernel(nodes)
    mass = kernel(np.array([start]))[0] @ np.linalg.matrix_power(step, 49)
    assert_covers(model.evolve(method, steps=[50], observe=COSINE), nodes, mass, precision)
    mass = np.linalg.solve(np.eye(len(step)) - step.T + 1, np.ones(len(step)))
    assert_covers(model.stationary(method, observe=COSINE), nodes, mass, precision)


def test_a_phase_locked_loop_is_not_tikhonovs():
    law = loop(restoring, 0.1, 3).stationary(mf.MasterEquation(), observe=COSINE, bins={"w": 20})
    assert law.c_mean == pytest.approx(0.719062, abs=1e-6)
    assert law.w_variance == pytest.approx(0.695877, abs=1e-6)
    assert law.probability.sum() == pytest.approx(1, abs=1e-4)


def test_the_start_and_each_step_lie_on_the_circle(kernel):
    low, high = np.array([0, -1]), np.array([1, 3])
    circle = mf.Periodic(low=low, high=high)
    model = model_of(lambda w: np.array([-0.375, 9]), NO_DATA, 1, [1, -1e-20], projection=circle)
    expected = low + (np.outer(range(9), [-0.375, 9]) + np.array([1, 0]) - low) % (high - low)
    np.testing.assert_allclose(paths(model, 8)[:, 0], expected, atol=1e-15)
    assert "wrap(w + " in str(model)
    just_below = model.replace(initial=[-1e-20, np.nextafter(-1, -2)])
    assert (paths(just_below, [0]) < high).all()


def test_a_phase_one_turn_away_is_the_same_well():
    for start, drift in ((0, restoring), (3, np.sin)):
        law = loop(drift, 0.01, 1, start).stationary(simulation(1000), observe=COSINE)
        assert law.c_mean_uncertainty < 1e-4


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize("seed", range(4))
def test_a_crossing_of_the_seam_that_no_member_makes_is_allowed_for(seed, keep):
    """The well is Gaussian with the variance 1e-4, and 4.2 standard deviations from the seam."""
    model = loop(lambda w: np.sin(3.1 - w), 0.1, 0.19**0.5 / 10, 3.1)
    beyond = scipy.stats.norm.sf((np.pi - 3.1) / 0.01)
    observe = {"error": lambda w, x: (w - 3.1) ** 2 + 0 * x, **COSINE}
    run = model.evolve(simulation(seed=seed), steps=[100], observe=observe, keep=keep)
    expected = 1e-4 + beyond * (2 * np.pi - 0.044) ** 2
    assert abs(run.error_mean - expected) < run.error_mean_uncertainty
    assert keep == () or abs(run.w_variance - expected) < run.w_variance_uncertainty
    assert run.c_mean_uncertainty < 2.1 * run.c_mean_stderr


@pytest.mark.parametrize(
    ("method", "well", "bound"),
    [(simulation(1000), 2.95, 3.06), (mf.Splitting(seed=0), 2.82, 3.08)],
)
def test_an_exit_that_overshoots_the_seam_is_allowed_for(method, well, bound):
    settings = (lambda w: np.sin(well - w)), 0.1, 0.2
    nodes, kernel = wrapped_kernel(*settings, (2.3, bound))
    start = kernel(np.array([well]))[0]
    visits = np.linalg.solve(np.eye(len(nodes)) - kernel(nodes).T, start)
    beyond = visits @ scipy.stats.norm.sf(np.pi, nodes + 0.1 * settings[0](nodes), 0.02)
    run = loop(*settings, well).first_passage(method, leaves={"w": (2.3, bound)}, steps=[10**4])
    assert 1e-6 < beyond < 1e-3
    assert run.w_variance < beyond * (2 * np.pi) ** 2 + 1e-3
    assert run.w_variance_uncertainty > beyond * 6**2


def test_an_average_is_taken_on_the_circle():
    turning = loop(np.sin, 0.05, 1, 3).averaged()
    on_a_line = turning.replace(projection=None)
    wrapped, plain = (paths(x, [500], "w_average") for x in (turning, on_a_line))
    np.testing.assert_allclose(np.exp(1j * wrapped), np.exp(1j * plain), atol=1e-12)
    assert (abs(wrapped) <= np.pi).all()


def test_half_a_turn_away_is_another():
    """A Costas loop."""
    model = loop(lambda w: -np.sin(2 * w), 0.05, 1)
    with warns("several_basins"):
        law = model.stationary(simulation(1000), observe=COSINE)
    assert abs(law.c_mean) < law.c_mean_uncertainty
    with pytest.raises(mf.UnsupportedError, match="weighs them all"):
        model.stationary(mf.MasterEquation(), local=True)


def test_heavy_tailed_noise_leaves_a_phase_its_moments():
    """The wrapped Cauchy law has E cos w = exp(-scale)."""
    data = mf.Independent(x=scipy.stats.cauchy())
    model = model_of(lambda w, x: x, data, 0.1, projection=mf.Periodic())
    run = model.evolve(steps=[5], observe=COSINE)
    assert abs(run.c_mean - np.exp(-0.5)) < 2 * run.c_mean_uncertainty < 0.03
    assert run.w_variance_uncertainty < 0.1


@pytest.mark.parametrize(
    "method", [mf.Splitting(seed=0), pytest.param(mf.MasterEquation(), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("bounds", "arc"), [((-3.1, 3.1), (-3.1, 3.1)), ((-2.5, np.inf), (-2.5, np.pi))]
)
def test_a_slip_may_leap_the_gap_or_end_at_the_seam(method, bounds, arc):
    settings = (lambda w: 0.3 - np.sin(w)), 0.1, 1.4
    nodes, kernel = wrapped_kernel(*settings, arc)
    times = np.linalg.solve(np.eye(len(nodes)) - kernel(nodes), np.ones(len(nodes)))
    expected = 1 + kernel(np.zeros(1))[0] @ times
    found = loop(*settings).first_passage(method, leaves={"w": bounds})
    error = found.passage_mean_uncertainty
    assert abs(found.passage_mean - expected) < 2 * error + 1e-6 * expected < 0.25 * expected


@approximate
def test_a_diffusion_needs_room_at_the_seam():
    model = loop(restoring, 0.01, 8)
    on_a_line = model.replace(projection=None)
    times = [x.first_passage(mf.KramersMoyal(), leaves={"w": (-2, 2)}) for x in (model, on_a_line)]
    assert times[0].passage_mean == pytest.approx(times[1].passage_mean.item(), rel=1e-3)
    with pytest.raises(mf.UnsupportedError, match="wrap round past them"):
        model.first_passage(mf.KramersMoyal(), leaves={"w": (-3.1, 3.1)})


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.stationary(mf.FluidLimit()),
        lambda model: model.stationary(mf.PerturbativeOU()),
        lambda model: model.stationary(mf.ExactMoments()),
        lambda model: model.stationary(mf.KramersMoyal(order=3)),
        lambda model: model.replace(rule=model.rule.signed()).stationary(mf.ExactPiecewise()),
        lambda model: model.replace(rule=model.rule.with_momentum()).stationary(
            mf.MasterEquation()
        ),
        lambda model: model.stationary(mf.MasterEquation(bounds={"w": (-1, 1)})),
        lambda model: model.at_infinity(),
        lambda model: model.first_passage(leaves={"w": (-1, 4)}),
        lambda model: model.first_passage(leaves={"w": (np.pi, np.inf)}),
        lambda model: model.first_passage(leaves={"w": (-np.pi, np.pi)}),
        lambda model: mf.analysis.fixed_points(model),
        lambda model: mf.analysis.stability_limit(model),
        lambda model: mf.analysis.tail_index(model),
        lambda model: mf.analysis.asymptotics(model.replace(schedule=mf.PowerLaw(1))),
        lambda model: mf.analysis.lyapunov_check(model, lambda w: w**2, points=[1]),
        lambda model: mf.Periodic(low=0, high=np.inf),
        lambda model: mf.Periodic(low=1, high=1),
    ],
)
def test_the_others_refuse(call):
    with pytest.raises(mf.MasterflowError, match="Periodic"):
        call(loop(lambda w: -w, 0.1, 1))
