"""The series' own estimate of its error, at a gain so small that no simulation could check it."""

import numpy as np
import pytest

import masterflow as mf
from support import skewed

GAIN = 1e-4
# The series of the skewed rule in test_series.py. Its next terms are below 1e-13.
MEAN = -GAIN / 8 - 35 / 576 * GAIN**2
VARIANCE = GAIN / 4 + 11 / 96 * GAIN**2


@pytest.mark.parametrize("theory", [mf.PerturbativeOU, mf.FluidLimit])
@pytest.mark.parametrize("steps", [None, [200_000]])
def test_it_covers_the_truth_and_has_the_order_of_the_next_term(theory, steps):
    """The mean of Q vanishes in the long run, so that of exp(w) is exactly 1."""
    method = theory(cross_check=False)
    observe = {"growth": lambda w: np.exp(w)}
    if steps is None:
        law = skewed(GAIN).stationary(method, observe=observe)
    else:
        law = skewed(GAIN).evolve(method, steps=steps, observe=observe)
    for name, truth in {"w_mean": MEAN, "w_variance": VARIANCE, "growth_mean": 1}.items():
        assert abs(law[name].item() - truth) <= law[f"{name}_uncertainty"].item() < GAIN
    if theory is mf.PerturbativeOU:
        assert law.w_variance_uncertainty.item() < GAIN**2
