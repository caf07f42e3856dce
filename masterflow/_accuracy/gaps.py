"""What a sample shows of the errors of an answer, figure by figure.

The *gap* of a figure is its distance from the sample's, less what rounding may explain. Its *doubt*
is the sample's standard error if the answer is right. The answer is refuted if, for any figure,

    gap - claimed uncertainty > z * doubt,

where z is Student's quantile for the chance of a false alarm, shared among the figures
(Bonferroni's correction).

A sample can miss a tail, and is then too narrow, and so are its standard errors. So it easily shows
that a variance is too small, and hardly that one is too large.
"""

import numpy as np
import scipy

from masterflow._accuracy.moments import moments_of
from masterflow._accuracy.pilot import Pilot
from masterflow._numerics.arrays import Floats
from masterflow._problem import Law
from masterflow._problem.law import FAR
from masterflow._simulation.sample import Sample, coverage_factor

# The chance that sampling noise alone counts against any figure of an answer. An approximation
# loses little by that, but an exact method would be accused of a fault.
_FALSE_ALARM = 2e-3
_FALSE_ALARM_IF_EXACT = 1e-6
# The others were found by trial.
MARGIN = 2.5  # standard errors that are added to a gap; and that show one, once any is shown
_AMPLE = 0.1  # a variance with a smaller relative standard error is well measured
_DOMINATED = 0.15  # one with a larger relative standard error rests on a few members
_MOST_DOUBT = 1.5  # times the standard error, against an approximation, unless a few dominate
_LIGHT = 6.0  # a kurtosis; samples from a law without a variance all but never have less
_JUMPY = 50.0  # a kurtosis that no sum of many ordinary steps has
_CONCENTRATED = 0.5  # a standard deviation over its mean
_GROUPS = 32  # of members, whose scatter gives the noise of a time average's bins
# If the data have a long period, time averages may be off by these.
_ALIASED_MEAN = 0.01  # standard deviations
_ALIASED_MASS = 1e-3  # also as a share of the variance, for an autocovariance
_OTHER_FIGURES = "mass", "survival", "covariance", "passage_variance", "quantiles", "autocovariance"


def threshold(figures: int, members: int, is_exact: bool) -> float:
    """The z of the test, for so many figures."""
    chance = (_FALSE_ALARM_IF_EXACT if is_exact else _FALSE_ALARM) / (2 * max(figures, 1))
    return float(-scipy.special.stdtrit(max(members - 1, 1), chance))


class Gaps:
    """Between a method's ``stated`` law and that ``found`` by a sample, with the same rows.

    Arrays are (statistic, row, component), or (row, component) if they concern the variances.
    """

    is_refuted = False  # by the figures that have been compared so far

    def __init__(self, stated: Law, found: Law, sample: Sample, pilot: Pilot, is_exact: bool):
        self.stated = stated
        self.found = found
        self.sample = sample
        self.pilot = pilot
        self.is_exact = is_exact
        self.spread = np.sqrt(found.variance)
        rounding = pilot.scales.rounding(found) + 0 * self.spread  # NaN if that has overflowed
        if is_exact and pilot.request.verb == "stationary":
            rounding += _ALIASED_MEAN * self.spread
        self.has_spread = self.spread > rounding
        unresolved = np.array([rounding, rounding * (rounding + 2 * self.spread)])
        self.distance = abs(moments_of(found) - moments_of(stated))
        self.gap = np.maximum(self.distance - unresolved, 0.0)
        self.claimed = moments_of(stated.errors)
        self.z = threshold(self.gap.size, sample.members, is_exact)

        self.noise = moments_of(found.errors) / coverage_factor(sample.members)
        self.scatter = self.noise[1] / found.variance  # the standard error of its logarithm
        # The logarithm of the sample's variance, over the largest that the answer allows.
        allowed = stated.variance + np.nan_to_num(self.claimed[1]) + unresolved[1]
        self.excess = np.log(found.variance / allowed)
        # If the answer is right that the law is wider than the sample, so is the noise.
        ratio = np.nan_to_num(np.fmax(stated.variance / found.variance, 1.0), posinf=1.0)
        self.inflation = np.array([np.sqrt(ratio), ratio])

        self.kurtosis = 1 + sample.independent * self.scatter**2
        is_complete = sample.is_random and not (is_exact and sample.may_miss_data())
        self.is_light = (self.kurtosis < _LIGHT) & self.has_spread & is_complete
        self.knows_variance = self.is_light & (self.scatter < _AMPLE)

    def of_moments(self) -> Floats:
        """The errors of the means and variances; 0 where it shows none."""
        errors = self._of_exact_moments() if self.is_exact else self._of_approximate_moments()
        return np.nan_to_num(errors, posinf=np.inf)

    def _test(self, doubt: Floats) -> None:
        self.is_refuted |= bool(np.any(self.gap - self.claimed > self.z * doubt))

    def _of_exact_moments(self) -> Floats:
        """The sample testifies only where no tail that it has missed could explain the gap."""
        variance = self.stated.variance
        is_certain = not self.sample.is_random
        of_mean = self.noise[0] * self.inflation[0]
        of_mean = np.where(self.has_spread, of_mean, np.sqrt(variance / self.sample.members))
        is_concentrated = self.is_light & (self.spread < _CONCENTRATED * abs(self.found.mean))
        knows_mean = np.isfinite(variance) | self.knows_variance | is_concentrated | is_certain
        of_mean = np.where(knows_mean, np.nan_to_num(of_mean, posinf=np.inf), np.inf)

        # Under a nonlinear rule, a well that no member finds may still add to the variance.
        is_narrower = self.knows_variance & self.pilot.is_affine & (self.excess < 0)
        is_wider = (self.scatter < 2 * _DOMINATED) & (self.excess > 0)
        score = np.where(is_narrower | is_wider | is_certain, abs(self.excess) / self.scatter, 0.0)
        score[self.excess > -np.log(_FALSE_ALARM_IF_EXACT)] = np.inf  # Markov's inequality
        self._test(np.array([of_mean, np.where(score > 0, self.gap[1] / score, np.inf)]))
        return np.where(self.is_refuted, self.distance + MARGIN * self.noise, 0.0)

    def _of_approximate_moments(self) -> Floats:
        """A significant gap; any gap, where the method has no estimate to trust; or inf."""
        is_dominated = self.scatter > _DOMINATED
        doubt = self.noise * np.minimum(self.inflation, np.where(is_dominated, np.inf, _MOST_DOUBT))
        self._test(doubt)
        errors = self._significant(doubt)

        # An estimate that has been caught out vouches for no figure. Nor does one that expands in
        # small steps, where rare large ones carry a part into the curvature of the rule.
        is_jumpy = self.pilot.scales.is_part & (self.kurtosis > _JUMPY) & (not self.pilot.is_affine)
        is_void = (self.is_refuted | is_jumpy) & np.isfinite(self.noise) | np.isnan(self.claimed)
        errors = np.where(is_void, np.maximum(errors, self.distance + 2 * self.noise), errors)

        # Where a few members have left the answer far behind, there is no telling where others go.
        is_far = self.excess > np.where(np.isinf(self.scatter), 1, -np.log(_FALSE_ALARM))
        return np.where(is_far & is_dominated, np.inf, errors)

    def _significant(self, doubt: Floats) -> Floats:
        """The gaps that pass the sample's noise, with a margin."""
        score = np.nan_to_num(self.gap / doubt)
        # A few members cannot make a variance large unless it is.
        excess = np.where(self.excess > 1, np.exp(self.excess), self.excess)
        score[1] = np.fmax(score[1], excess / self.scatter)
        is_shown = self.is_refuted or np.any((self.gap > self.z * doubt) & np.isnan(self.claimed))
        least = MARGIN if is_shown else self.z
        # A gap that is only just significant is itself more likely too large than too small.
        margin = np.clip(score - least + 0.5, 0, MARGIN) * self.noise
        return np.where(score > least, self.gap + margin, 0.0)

    def of_other_figures(self) -> dict[str, Floats]:
        """The errors of those that both laws have, by their names; NaN where it shows none."""
        errors = {}
        members = self.sample.members
        for name in _OTHER_FIGURES:
            stated = self.stated.figures.get(name, ())
            found = self.found.figures.get(name, ())
            if not np.size(found) or np.shape(stated) != np.shape(found):
                continue
            gap = abs(stated - found)
            claimed = getattr(self.stated.errors, name)
            noise = getattr(self.found.uncertainty, name) / coverage_factor(members)
            if name == "covariance":
                spread = np.where(self.knows_variance, self.spread, np.nan)[:, : gap.shape[1]]
                doubt = noise = spread[:, None] * spread[..., None] * np.sqrt(_LIGHT / members)
                claimed = self.stated.covariance_errors()
            elif name == "passage_variance":  # its tail is long, so a sample's is often too small
                doubt = noise * np.fmax(np.divide(stated, found), 1)
            elif name == "quantiles":  # a spacing near the quantile says little of those beyond
                assert self.found.slack is not None
                below, above = self.found.slack.swapaxes(0, 1)
                unresolved = self.pilot.scales.rounding(self.found)[:, None]
                doubt = (np.where(stated < found, below, above) + unresolved) / FAR
                noise = noise + unresolved
            elif name == "autocovariance":
                is_known = self.is_light & self.is_light[:, self.pilot.request.partners]
                doubt = noise * np.where(is_known, self.inflation[1], np.nan)[:, None]
                doubt += _ALIASED_MASS * self.found.variance[:, None]
            else:  # a binomial error, at the worst chance between the two
                chance = np.clip(0.5, *np.sort([stated, found], axis=0))
                binomial = np.sqrt(abs(chance * (1 - chance)) / self.sample.independent)
                doubt = np.maximum(noise, binomial)
            least = doubt * threshold(np.size(gap), min(members, _GROUPS), self.is_exact)
            is_wrong = np.any(gap - claimed > least + (_ALIASED_MASS if name == "mass" else 0))
            is_shown = is_wrong | np.isnan(claimed) | (gap > least) & (not self.is_exact)
            if name == "quantiles" and not self.is_exact:  # a smooth law cannot place it in a gap
                is_shown |= self.found.is_flat
            errors[name] = np.where(is_shown, gap + MARGIN * noise, np.nan)
            if is_wrong and name != "passage_variance" and not self.stated.ignores_noise:
                self.is_refuted = True
        return errors
