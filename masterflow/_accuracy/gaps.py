"""What a sample shows of the errors of an answer, figure by figure.

A sample can miss a tail, and is then too narrow, and so are its standard errors. So it easily shows
that a variance is too small, and hardly that one is too large.
"""

from typing import NamedTuple

import numpy as np
import scipy

from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Law, Uncertainty
from masterflow._simulation.sample import coverage_factor

# The chance that sampling noise alone counts against any figure of an answer. An approximation
# loses little by that, and an exact method would be slandered.
_FALSE_ALARM = {False: 2e-3, True: 1e-6}
ONCE_REFUTED = 2.5  # standard errors that suffice for the other figures after that
_DOMINATED = 0.15  # a variance with a larger relative standard error rests on a few members
_LIGHT = 6.0  # a kurtosis; samples from a law without a variance all but never have less
_JUMPY = 50.0  # a kurtosis that no sum of many ordinary steps has
_UNRESOLVED = 1e-3  # of a probability; time averages may be off by this, if a period is long
_CONCENTRATED = 0.5  # a standard deviation over its mean


class Evidence(NamedTuple):
    """A sample's law, and what is known of its powers."""

    law: Law
    members: int
    independent: float  # the values that they are worth
    rounding: Floats  # (row, component): a distance that the simulation does not resolve
    is_random: bool
    may_miss_data: bool
    is_part: Array  # (component,)


class Gaps(NamedTuple):
    """Errors as (row, statistic, component), and whether any passes what the answer claims."""

    errors: Floats
    is_refuted: bool


def threshold(figures: int, members: int, is_exact: bool) -> float:
    """In standard errors."""
    chance = _FALSE_ALARM[is_exact] / (2 * max(figures, 1))
    return float(-scipy.special.stdtrit(max(members - 1, 1), chance))


def _stacked(law: Law) -> tuple[Floats, Floats]:
    """Means and variances, and their uncertainties, as (row, statistic, component)."""
    figures, errors = np.stack([law.mean, law.variance], axis=1), law.uncertainty
    return figures, np.stack([errors.mean, errors.variance], axis=1) if errors else np.nan * figures


def _sees_tails(evidence: Evidence) -> tuple[Array, Array]:
    """Where the sample can vouch for its own mean, and where for its variance."""
    law, members = evidence.law, evidence.members
    if not evidence.is_random:
        return np.full(law.mean.shape, True), np.full(law.mean.shape, True)
    assert law.uncertainty
    carried = (law.uncertainty.variance / coverage_factor(members) / law.variance) ** 2
    kurtosis = 1 + evidence.independent * carried
    spread = np.sqrt(law.variance)
    is_light = (kurtosis < _LIGHT) & (spread > evidence.rounding) & (not evidence.may_miss_data)
    is_ample = carried < 0.01
    return is_light & (is_ample | (spread < _CONCENTRATED * abs(law.mean))), is_light & is_ample


def gaps(law: Law, evidence: Evidence, is_exact: bool, is_linear: bool) -> Gaps:
    """For the means and variances. Both laws have the same rows."""
    (stated, own), (found, noise) = _stacked(law), _stacked(evidence.law)
    noise = noise / coverage_factor(evidence.members)
    variance, sampled = stated[:, 1], found[:, 1]
    rounding = evidence.rounding + 0 * sampled
    rounding = np.stack([rounding, rounding * (rounding + 2 * np.sqrt(sampled))], axis=1)
    gap = np.maximum(abs(found - stated) - rounding, 0.0)

    # The noise, if the answer is right about the spread.
    scatter = noise[:, 1] / sampled
    widening = np.nan_to_num(np.maximum(variance / sampled, 1.0), nan=1.0, posinf=1.0)
    most = np.where(is_exact | (scatter > _DOMINATED), np.inf, 1.5)[:, None]
    doubt = noise * np.minimum(np.stack([np.sqrt(widening), widening], axis=1), most)
    excess = np.log(sampled / (variance + np.nan_to_num(own[:, 1]) + rounding[:, 1]))
    knows_mean, knows_variance = _sees_tails(evidence)
    if is_exact:
        is_collapsed = sampled <= evidence.rounding**2
        doubt[:, 0] = np.where(is_collapsed, np.sqrt(variance / evidence.members), doubt[:, 0])
        doubt[:, 0] = np.where(np.isfinite(variance) | knows_mean, doubt[:, 0], np.inf)
        doubt[:, 0] = np.nan_to_num(doubt[:, 0], posinf=np.inf)
        # Another well may be so rare that no member finds it, and still add to the variance.
        is_narrow = knows_variance & is_linear & (excess < 0) | (not evidence.is_random)
        is_wide = (scatter < 2 * _DOMINATED) & (excess > 0)
        score = np.where(is_narrow | is_wide, abs(excess) / scatter, 0.0)
        score = np.where(excess > -np.log(_FALSE_ALARM[True]), np.inf, score)  # Markov's inequality
        doubt[:, 1] = np.where(score > 0, gap[:, 1] / score, np.inf)
    score = np.nan_to_num(gap / doubt)
    if not is_exact:  # a few members cannot make a variance large unless it is
        score[:, 1] = np.fmax(score[:, 1], np.where(excess > 1, np.exp(excess), excess) / scatter)
    least = threshold(gap.size, evidence.members, is_exact)
    is_refuted = bool(np.any(gap - own > least * doubt))
    if is_refuted or np.any((gap > least * doubt) & np.isnan(own)):
        least = ONCE_REFUTED
    if is_exact:
        errors = np.where(is_refuted, abs(found - stated) + least * noise, 0.0)
        return Gaps(np.nan_to_num(errors, posinf=np.inf), is_refuted)
    # A gap that is only just significant is itself more likely too large than too small.
    margin = np.clip(score - least + 0.5, 0, ONCE_REFUTED) * noise
    errors = np.where(score > least, gap + margin, 0.0)
    # An estimate that has been caught out vouches for no figure. Nor does one that expands in small
    # steps, where rare large ones carry the variance of a part into the curvature of the rule.
    is_jumpy = evidence.is_part & (evidence.independent * scatter**2 > _JUMPY) & (not is_linear)
    is_void = (is_refuted | is_jumpy)[:, None] & np.isfinite(noise)
    unaided = np.maximum(errors, abs(found - stated) + 2 * noise)
    errors = np.where(np.isnan(own) | is_void, unaided, errors)
    # Where a few members have left the answer far behind, there is no telling where others go.
    is_outrun = np.where(np.isinf(scatter), 1, -np.log(_FALSE_ALARM[False])) < excess
    errors = np.where((is_outrun & (scatter > _DOMINATED))[:, None], np.inf, errors)
    return Gaps(np.nan_to_num(errors, posinf=np.inf), is_refuted)


def other_gaps(law: Law, evidence: Evidence, is_exact: bool) -> tuple[dict[str, Floats], bool]:
    """The errors of further figures, by their names; and whether any passes what is claimed."""
    sample, members = evidence.law, evidence.members
    assert sample.uncertainty
    own = law.uncertainty or Uncertainty.everywhere(law, np.nan)
    stated, found, errors, is_refuted = law.figures, sample.figures, {}, False
    for name in ("mass", "survival", "covariance", "passage_variance"):
        if not np.size(found.get(name, ())) or np.shape(stated.get(name, ())) != np.shape(
            found[name]
        ):
            continue
        gap, claimed = abs(stated[name] - found[name]), getattr(own, name)
        noise = getattr(sample.uncertainty, name) / coverage_factor(members)
        doubt = noise  # if the answer is right
        if name == "covariance":
            size = gap.shape[1]
            is_known = _sees_tails(evidence)[1][:, :size] & evidence.is_random
            spread = np.where(is_known, np.sqrt(sample.variance[:, :size]), np.nan)
            doubt = noise = spread[:, None] * spread[..., None] * np.sqrt(_LIGHT / members)
            claimed = law.covariance_errors()
        elif name == "passage_variance":  # its tail is long, so a sample's is often too small
            doubt = noise * np.fmax(np.divide(stated[name], found[name]), 1)
        else:
            middle = np.clip(0.5, *np.sort([stated[name], found[name]], axis=0))
            doubt = np.maximum(noise, np.sqrt(abs(middle * (1 - middle)) / evidence.independent))
        # The noise of a time average's bins comes from a few groups of members.
        least = threshold(np.size(gap), min(members, 32), is_exact)
        is_wrong = bool(np.any(gap - claimed > least * doubt + _UNRESOLVED * (name == "mass")))
        is_shown = is_wrong | np.isnan(claimed) | (gap > least * doubt) & (not is_exact)
        errors[name] = np.where(is_shown, gap + ONCE_REFUTED * noise, np.nan)
        is_refuted |= is_wrong and name != "passage_variance"
    return errors, is_refuted
