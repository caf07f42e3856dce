import annealing
import basin_hopping
import flat_minimum
import lms_equilibrium
import manhattan_learning
import optimal_gain
import pytest
import safe_step_size
import td_learning

from support import assert_within_errors


@pytest.mark.parametrize(
    ("study", "size"),
    [
        (annealing, {"steps": 100, "members": 4000}),
        (lms_equilibrium, {"members": 500}),
        (td_learning, {"members": 500}),
        (optimal_gain, {"members": 200, "steps": 1000}),
        (safe_step_size, {"members": 500}),
        (flat_minimum, {"members": 200, "gains": (0.01, 0.005)}),
        (manhattan_learning, {"members": 500}),
        (basin_hopping, {"members": 50, "patience": 1000}),
    ],
)
def test_a_study_prints_and_draws(study, size, tmp_path, capsys):
    study.main(**size, picture=tmp_path / "picture.png")
    assert "simulated" in capsys.readouterr().out
    assert (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("rate", "exponent", "neglected"),
    [(2, 1, 11 / 2 / 10_000), (0.25, 1, 0.018), (0.5, 0.75, 0.075)],
)
def test_annealing_against_leen_and_simulation(rate, exponent, neglected):
    """`neglected` is the first term that equation 4.25 drops, relative to what it keeps."""
    last = annealing.errors(rate, exponent, 10_000, 10_000).iloc[-1]
    assert_within_errors(last.simulated, last.series, last["+-"])
    assert abs(last.series / last.Leen - 1) == pytest.approx(neglected, rel=0.2)
