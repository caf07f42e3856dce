"""An answer that was not sampled, beside the pilot. Its figures never change, only their errors.

At a small gain a series knows its own error, and simulation is dear. At a large gain, or far from
equilibrium, its next term misleads, but members forget quickly and simulation is cheap.
"""

import contextlib
import functools
from collections.abc import Callable

import attrs
import numpy as np

from masterflow._accuracy.gaps import MARGIN, Gaps, threshold
from masterflow._accuracy.methods import EXACT, solve
from masterflow._accuracy.moments import moments_of, widened
from masterflow._accuracy.other_wells import wells_of
from masterflow._accuracy.pilot import FEWEST, SECONDS, Pilot
from masterflow._accuracy.verdict import UNBOUNDED
from masterflow._cost import OutOfWork, counted
from masterflow._errors import MasterflowError
from masterflow._expansion.remainder import along_steps
from masterflow._numerics.arrays import Floats
from masterflow._numerics.paths import between
from masterflow._problem import Diagnostic, Law, Propagator
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import Sample
from masterflow._simulation.stationary import TimeAverages
from masterflow._simulation.transient import Transient
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.windows import Diverged

# These were found by trial.
_EXPLOSIVE = 100  # growth of a variance in twice the time; diffusion gives 2
_RELAXATIONS = 8  # after which a burn-in is over, if the answer is right
_TOO_EARLY = 1 / 4  # of the pilot's reach; steps before that say little about the rest
_NEARLY_ALL = 0.95  # of the members; the exits of fewer may not be typical
_SIGNIFICANT = 3  # times its error, by which a mean passage time must be off
_TOO_SHORT = 10  # times the stated time, which the true one must pass if no member has left
_ROUNDING = 1e-9  # of a passage time


class CrossCheck:
    """``whole`` is the method's law. `law` is that of the kept components, with what is found."""

    is_refuted = False
    sampled_variance: Floats | float = (
        np.nan
    )  # the pilot's, at the next step that it has, for each row

    def __init__(self, method: Propagator, whole: Law, pilot: Pilot) -> None:
        self.method = method
        self.whole = whole
        self.pilot = pilot
        self.is_exact = isinstance(method, EXACT)
        self.law = whole.narrowed(pilot.request)

    def run(self) -> Law:
        """Compare with all members that have been run."""
        pilot = self.pilot
        unchecked = self.law
        for sample in pilot.samples:
            # Only the last sample gives diagnostics, since it goes furthest.
            self.law = attrs.evolve(self.law, diagnostics=unchecked.diagnostics)
            found = pilot.lifted(sample.shown())
            self.sampled_variance = found.variance
            getattr(self, f"_{pilot.request.verb}")(sample, found)
        if self.is_refuted and self._is_pilot_misled():
            self.law = unchecked
            self.is_refuted = False
        if isinstance(pilot.failure, Diverged):
            self._diverged(pilot.failure.step, self.law.unbounded())
        elif pilot.failure and not isinstance(pilot.failure, MasterflowError | MemoryError):
            message = f"In a small simulation, a function of the model raised {pilot.failure!r}."
            self.law = self.law.noting(Diagnostic("not_finite", message))
        if pilot.samples:
            self._allow_for_unmet_divergence(pilot.samples[-1])
        if self.law.diverged.any():  # all of its members do, and of the true ones perhaps few
            self.law = self.law.at_least(diverged=np.where(self.law.diverged > 0, 1.0, 0), mass=1.0)
        if self.is_exact and self.is_refuted:
            message = (
                "A small simulation contradicts this answer, though it should be exact. Its "
                "uncertainties span the gap."
            )
            self.law = self.law.noting(Diagnostic("contradicted", message))
        return self.law

    def _is_pilot_misled(self) -> bool:
        """By its rounding, at a tie; or in a well that it does not leave in its time."""
        pilot = self.pilot
        whole = self.whole
        if whole.has_ties and whole.has_ties():
            return True
        weighs_wells = self.is_exact or (whole.uncertainty and not whole.sees_one_well)
        if not (weighs_wells and isinstance(pilot.first, TimeAverages)):
            return False
        wells = wells_of(pilot.first.shown(), pilot)
        return wells.places is not None or (self.is_exact and not wells.is_searched)

    def _diverged(self, step: int, doubted: Law) -> None:
        """Members did, by this step. Unless the method says so itself, take the ``doubted`` law."""
        if self.law.diverged.any() or (self.is_exact and self.law.has(UNBOUNDED)):
            return
        message = (
            f"In a small simulation of this model, members became inf or NaN by step {step:,}. The "
            "answer does not show them, and the true moments may be infinite."
        )
        self.law = doubted.noting(Diagnostic("diverged", message))
        self.is_refuted = True

    def _allow_for_unmet_divergence(self, sample: Sample) -> None:
        """A share of 3 / n may diverge in the sample's steps, and more in proportion after them."""
        request = self.pilot.request
        is_lattice = self.whole.has_ties is not None
        if is_lattice or self.pilot.is_affine or not sample.is_random:
            return
        share: Floats | float = UNMET / sample.members
        if request.verb == "evolve" and request.steps is not None:
            share *= np.maximum(request.steps / max(sample.steps, 1), request.steps > 0)
        self.law = self.law.at_least(diverged=share)

    def _compare(
        self,
        stated: Law,
        found: Law,
        sample: Sample,
        carry: Callable[[Floats], Floats] = np.asarray,
    ) -> Floats:
        """The errors of the moments, in the rows of these laws. Other figures are widened here.

        ``carry`` takes the errors of quantiles from those rows to all.
        """
        gaps = Gaps(stated, found, sample, self.pilot, self.is_exact)
        errors = gaps.of_moments()
        others = gaps.of_other_figures()
        if "quantiles" in others:
            others["quantiles"] = carry(np.nan_to_num(others["quantiles"], posinf=np.inf))
        self.law = self.law.at_least(**others)
        self.is_refuted |= gaps.is_refuted
        return errors

    def _evolve(self, sample: Transient, found: Law) -> None:
        request = self.pilot.request
        steps = np.asarray(request.steps)
        visited = np.asarray(sample.request.steps)
        reach = visited[-1]
        self.sampled_variance = found.variance[np.searchsorted(visited[:-1], steps)]
        checked = np.intersect1d(steps, visited)
        stated = self.law.rows(np.searchsorted(steps, checked))
        if checked.max(initial=0) < _TOO_EARLY * reach:  # so ask the method for the pilot's steps
            early = attrs.evolve(
                request, steps=visited, covariance=False, axes=(), wants_extent=False
            )
            seconds = max(self.whole.work, SECONDS)
            with contextlib.suppress(MasterflowError, OutOfWork), counted(seconds):
                stated = solve(self.method, self.pilot.problem, early).narrowed(request)
                checked = visited
        if len(checked):
            rows = found.rows(np.searchsorted(visited, checked))
            errors = self._compare(stated, rows, sample, functools.partial(between, steps, checked))
            sized = attrs.evolve(self.law, variance=_sizes(self.law))
            carried = along_steps(sized, steps, checked, errors.swapaxes(0, 1), _sizes(stated))
            # Of later steps it says nothing, unless the method has been caught out.
            is_known = (steps <= reach) | self.is_refuted
            self.law = widened(self.law, moments_of(carried), is_known[:, None])
        half, last = found.variance[np.searchsorted(visited, [reach // 2, reach])].sum(axis=1)
        if last > _EXPLOSIVE * half > 0:  # that tells where there is no estimate at all
            is_unknown = (steps > reach)[:, None] & np.isnan(self.law.errors.mean)
            self.law = widened(self.law, np.inf, is_unknown)
        if found.diverged.any():
            is_sound = found.diverged == 0
            errors = np.where(steps > visited[is_sound].max(initial=-1), np.inf, np.nan)
            doubted = widened(self.law, errors[:, None]).at_least(diverged=errors)
            self._diverged(visited[is_sound.argmin()], doubted)

    def _stationary(self, sample: TimeAverages, found: Law) -> None:
        """Members that mix slowly are no stationary law yet, but show a well that was missed."""
        if self.pilot.request.is_local and wells_of(found, self.pilot).places is not None:
            return  # they have left the well
        is_overdue = sample.burn_in > _RELAXATIONS * self.law.relaxation and self.law.sees_one_well
        if not found.has({"still_drifting"}) and (is_overdue or not found.has({"slow_mixing"})):
            errors = self._compare(self.law, found, sample)
            self.law = widened(self.law, errors)

    def _first_passage(self, sample: Exits, found: Law) -> None:
        passage = self.law.passage
        assert passage
        assert found.passage
        has_left = np.isfinite(sample.times)
        if found.has({"diverged"}):
            self._diverged(int(sample.times[has_left].max()), self.law.unbounded())
            return
        times = np.minimum(sample.times, sample.horizon)
        if self.is_exact:
            gap = _exact_time_gap(passage.mean, passage.variance, times, has_left.all())
        else:
            gap = _time_gap(passage.mean, times, has_left.sum())
        self.is_refuted |= bool(gap > _SIGNIFICANT * self.law.errors.passage)
        # An error of the mean time stretches the whole law of the time.
        share = gap / max(passage.mean, 1.0)
        stretched = passage.variance * share * (2 + share)
        self.law = self.law.at_least(passage=gap, passage_variance=stretched)
        if found.passage.survival is not None and not has_left.all():  # it is unknown later
            found.passage.survival[np.asarray(sample.request.steps) > sample.horizon] = np.nan
        if has_left.sum() < max(sample.members * (1 if self.is_exact else _NEARLY_ALL), FEWEST):
            found = attrs.evolve(found, mean=np.nan * found.mean, variance=np.nan * found.variance)
        errors = self._compare(self.law, found, sample)
        self.law = widened(self.law, errors)


def _sizes(law: Law) -> Floats:
    """Variances, or what stands in for them, of which an error is a share."""
    stand_in = np.where(np.isnan(law.variance), law.mean**2, law.errors.variance)
    return np.where(law.variance > 0, law.variance, stand_in)


def _time_gap(stated: float, times: Floats, exits: int) -> float:
    """The error of an approximate mean time. Members still inside count as for an exponential law.

    Then the mean is ``sum(times) / exits``, and its logarithm has the error ``1 / sqrt(exits)``.
    """
    if not exits:  # some would most likely have left, if the time were below this
        return np.inf if _TOO_SHORT * stated < times.sum() / UNMET else 0.0
    mean = times.sum() / exits
    error = (times.std() / mean if exits == len(times) else 1.0) / np.sqrt(exits)
    if abs(np.log((mean + _ROUNDING) / (stated + _ROUNDING))) > _SIGNIFICANT * error:
        return float(abs(mean * np.exp(MARGIN * error * np.array([-1, 1])) - stated).max())
    return 0.0


def _exact_time_gap(stated: float, variance: float, times: Floats, have_all_left: np.bool) -> float:
    """With no assumption on the law, members that are still inside give only a lower bound."""
    noise = np.sqrt(np.maximum(variance, times.var()) / len(times))
    excess = times.mean() - stated
    gap = abs(excess) if have_all_left else excess
    if gap > threshold(1, len(times), is_exact=True) * noise + _ROUNDING * stated:
        return float(gap + MARGIN * noise) if have_all_left else np.inf
    return 0.0
