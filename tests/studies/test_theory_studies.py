import annealing
import basin_hopping
import best_schedule
import committee
import equaliser
import flat_minimum
import label_noise
import lms_equilibrium
import manhattan_learning
import numpy as np
import optimal_gain
import optimisers
import power_laws
import pytest
import receiver
import safe_step_size
import scaling_laws
import sharp_and_flat
import td_learning

from support import approximate, assert_within_errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "size"),
    [
        (annealing, {"steps": 100, "members": 4000}),
        (lms_equilibrium, {"members": 500}),
        (td_learning, {"members": 500}),
        (optimal_gain, {"members": 200, "steps": 1000}),
        (safe_step_size, {"members": 500}),
        (flat_minimum, {"members": 200, "gains": (0.01, 0.005)}),
        pytest.param(label_noise, {"members": 20, "gains": (0.03,)}, marks=approximate),
        (manhattan_learning, {"members": 500}),
        (basin_hopping, {"members": 50, "patience": 1000}),
        (equaliser, {"echoes": (0.22,)}),
        (power_laws, {"size": 40, "steps": 100, "members": 20}),
        pytest.param(scaling_laws, {"size": 400, "steps": 100, "members": 20}, marks=approximate),
        (best_schedule, {"steps": 100, "knots": 4, "batches": (1, 64), "members": 100}),
        (committee, {"sizes": (10,), "last": 10, "members": 10}),
        (sharp_and_flat, {"gains": (0.1,), "batches": (1,), "members": 100}),
        (receiver, {"steps": 100, "members": 200, "ratios": (1, 4)}),
        (optimisers, {"members": 3, "epochs": 5}),
    ],
)
def test_a_study_prints_and_draws(study, size, tmp_path, capsys):
    study.main(**size, picture=tmp_path / "picture.png")
    assert "simulated" in capsys.readouterr().out
    assert (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "exponent", "neglected"),
    [
        # Put m = A / s + B / s**2 into the recursion below: A = 4 / 3 and B = 11 A / 2.
        (2, 1, 11 / 2 / 10_010),
        # The start's memory is the product of 1 - 2 a + 3 a**2, whose logarithm is that of
        # (10 / s)**(2 rate), less (rate - rate**2) / 10 by the Euler-Maclaurin formula.
        (0.25, 1, -(0.25 - 0.25**2) / 10),
        # With dm/ds = -exponent m / s, the balance is m = a / 2 (1 + exponent / (2 a s)).
        (0.5, 0.75, 0.75 / (2 * 0.5 * 10_010**0.25)),
    ],
)
def test_annealing_against_leen_and_simulation(rate, exponent, neglected):
    """`neglected` is the first term that equation 4.25 drops, relative to what it keeps."""
    exact = 1.0
    for a in rate / np.arange(10, 10_010) ** exponent:
        exact = (1 - 2 * a + 3 * a**2) * exact + a**2  # the mean square, since E x**4 = 3
    last = annealing.errors(rate, exponent, 10_000, 10_000).iloc[-1]
    assert_within_errors(last.simulated, exact, last["+-"])
    assert_within_errors(last.simulated, last.series, last["+-"])
    assert exact / last.Leen - 1 == pytest.approx(neglected, rel=0.2)
    assert last.series / last.Leen - 1 == pytest.approx(neglected, rel=0.2)
