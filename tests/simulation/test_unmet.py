"""A figure has an allowance for what no member has met wherever members can differ."""

import numpy as np
import scipy.stats

import masterflow as mf
from support import model_of, relaxation, simulation, warns


def test_members_differ_in_their_phase_in_a_record_with_a_set_start():
    """So a time average of a few may miss an outlying row, which carries most of the variance."""
    rows = np.append(np.random.default_rng(0).normal(size=10**6), 3000)
    with warns("too seldom"):
        law = relaxation(mf.Trajectory({"x": rows}, start=0)).stationary(simulation(64))
    truth = rows.var() / 19
    assert law.w_variance < truth / 5
    assert truth - law.w_variance < law.w_variance_uncertainty


def test_a_passage_is_random_if_only_the_bounded_observable_is():
    run = model_of(lambda w: -w).first_passage(
        simulation(500), leaves={"f": (-np.inf, 1)}, observe={"f": lambda x: x}, steps=[3, 1000]
    )
    truth = scipy.stats.norm.cdf(1) ** 4  # the datum of step 0 counts too
    assert abs(run.survival[0] - truth) < run.survival_uncertainty[0] < 0.05
