"""An answer that was not sampled, beside the pilot. Its figures never change, only their errors.

At a small gain a series knows its own error, and simulation is dear. At a large gain, or far from
equilibrium, its next term misleads, but members forget quickly and simulation is cheap.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from masterflow._accuracy.gaps import ONCE_REFUTED, Evidence, gaps, other_gaps, threshold
from masterflow._accuracy.other_wells import wells_of
from masterflow._accuracy.pilot import FEWEST, Pilot
from masterflow._accuracy.scales import Scales
from masterflow._errors import MasterflowError
from masterflow._expansion.remainder import along_steps
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Diagnostic, Law
from masterflow._simulation.passage import Exits
from masterflow._simulation.sample import Sample
from masterflow._simulation.stationary import Diverged, TimeAverages
from masterflow._simulation.transient import Transient
from masterflow._simulation.unmet import UNMET
from masterflow._simulation.wells import is_affine

UNBOUNDED = {"diverged", "mean_square_unstable", "overflow"}  # codes that say: there are no moments
_EXPLOSIVE = 100  # growth of a variance in twice the time; diffusion gives 2
_ALIASED = 0.01  # of a standard deviation; time averages may be off by this, if a period is long
_RELAXATIONS = 8  # after which a burn-in is over, if the answer is right


@attrs.define(eq=False)
class CrossCheck:
    """``whole`` is the method's law. ``law`` is that of the kept components, with what is found.

    ``solve_at`` gives the method's law at other steps.
    """

    whole: Law
    pilot: Pilot
    scales: Scales
    is_exact: bool
    solve_at: Callable[[Integers], Law | None]
    is_refuted: bool = False
    law: Law = attrs.field(init=False)

    @np.errstate(all="ignore")
    def run(self) -> None:
        """Compare with all members that have been run."""
        pilot = self.pilot
        self.law = law = self.whole.narrowed(pilot.request)
        for sample in pilot.witnesses:
            self.law = attrs.evolve(self.law, diagnostics=law.diagnostics)  # the larger one speaks
            getattr(self, f"_{pilot.request.verb}")(sample, pilot.law_of(sample))
        if self.is_refuted and self._is_pilot_misled():
            self.law, self.is_refuted = law, False
        if isinstance(pilot.failure, Diverged):
            self._exploded(pilot.failure.step)
        elif pilot.failure and not isinstance(pilot.failure, MasterflowError | MemoryError):
            message = f"In a small simulation, a function of the model raised {pilot.failure!r}."
            self.law = self.law.noting(Diagnostic("not_finite", message))
        if pilot.witnesses:
            self._unmet_divergence(pilot.witnesses[-1])
        if self.law.diverged.any():  # all of its members do, and of the true ones perhaps few
            self._widen(diverged=1.0 * (self.law.diverged > 0), mass=1.0 * self.law.diverged.any())
        if self.is_exact and self.is_refuted:
            message = (
                "A small simulation contradicts this answer, though it should be exact. Its "
                "uncertainties span the gap."
            )
            self.law = self.law.noting(Diagnostic("contradicted", message))

    def _is_pilot_misled(self) -> bool:
        """By its rounding, at a tie; or in a well that it does not leave in its time."""
        pilot, whole = self.pilot, self.whole
        if whole.has_ties and whole.has_ties():
            return True
        weighs_wells = self.is_exact or (whole.uncertainty and not whole.sees_one_well)
        if not (weighs_wells and isinstance(pilot.first, TimeAverages)):
            return False
        wells = wells_of(pilot.law_of(pilot.first), pilot)
        return wells.places is not None or (self.is_exact and not wells.is_searched)

    def _widen(self, mean: Any = np.nan, variance: Any = np.nan, **others: Any) -> None:
        self.law = self.law.at_least(mean=mean, variance=variance, **others)

    def _exploded(self, step: int, rows: Any = True) -> None:
        if self.law.diverged.any() or (self.is_exact and self.law.has(UNBOUNDED)):
            return
        unbounded = np.where(rows, np.inf, np.nan)
        if unbounded.ndim:
            self._widen(unbounded, unbounded, diverged=unbounded[:, 0])
        else:
            self.law = self.law.unbounded()
        message = (
            f"In a small simulation of this model, members became inf or NaN by step {step:,}. The "
            "answer does not show them, and the true moments may be infinite."
        )
        self.law, self.is_refuted = self.law.noting(Diagnostic("diverged", message)), True

    def _gaps(self, stated: Law, found: Law, sample: Sample, members: int) -> Floats:
        """Those of the means and variances. The other figures are widened here."""
        request = sample.request
        is_blind = self.is_exact and sample.may_miss_data()
        unresolved = self.scales.rounding(found)
        if self.is_exact and request.verb == "stationary":
            unresolved = unresolved + _ALIASED * np.sqrt(found.variance[0])
        evidence = Evidence(
            found,
            members,
            sample.independent,
            unresolved,
            sample.is_random,
            is_blind,
            self.scales.is_part,
        )
        errors, is_refuted = gaps(stated, evidence, self.is_exact, is_affine(self.pilot.problem))
        self.is_refuted |= is_refuted
        if request is self.pilot.simulated[1]:  # an early look has none of them
            others, is_refuted = other_gaps(stated, evidence, self.is_exact)
            self.law = self.law.at_least(**others)
            self.is_refuted |= is_refuted and not stated.ignores_noise
        return errors

    def _unmet_divergence(self, sample: Sample) -> None:
        """A method that has no members may not see a few of them diverge."""
        request, is_lattice = self.pilot.request, self.whole.has_ties is not None
        if is_lattice or is_affine(self.pilot.problem) or not (sample.is_random and sample.members):
            return
        times: Any = 1.0
        if request.verb == "evolve" and request.steps is not None:
            times = np.maximum(request.steps / max(sample.steps, 1), request.steps > 0)
        self._widen(diverged=times * UNMET / sample.members)

    def _evolve(self, sample: Transient, found: Law) -> None:
        steps, visited = self.pilot.request.steps, sample.request.steps
        assert steps is not None
        assert visited is not None
        checked, reach = np.intersect1d(steps, visited), visited[-1]
        stated = self.law.rows(np.searchsorted(steps, checked))
        # If no step that was asked for says much, the method is asked for the pilot's too.
        if 4 * checked.max(initial=0) < reach and (early := self.solve_at(visited)):
            checked, stated = visited, early
        if len(checked):
            seen = found.rows(np.searchsorted(visited, checked))
            errors = self._gaps(stated, seen, sample, sample.members)
            wanted, sizes = _sizes(self.law), _sizes(stated)
            spread = along_steps(
                attrs.evolve(self.law, variance=wanted), steps, checked, errors, sizes
            )
            # Of later steps it says nothing, unless the method has been caught out.
            is_known = (steps <= reach) | self.is_refuted
            self._widen(*np.where(is_known[:, None], [spread.mean, spread.variance], np.nan))
        if reach < steps[-1] and self.law.uncertainty:
            half, last = found.variance[np.searchsorted(visited, [reach // 2, reach])].sum(axis=1)
            if last > _EXPLOSIVE * half > 0:  # that tells where there is no estimate at all
                is_lost = (steps > reach)[:, None] & np.isnan(self.law.uncertainty.mean)
                unbounded = np.where(is_lost, np.inf, np.nan)
                self._widen(unbounded, unbounded)
        if found.diverged.any():
            is_sound = found.diverged == 0
            is_later = steps > visited[is_sound].max(initial=-1)
            self._exploded(visited[is_sound.argmin()], is_later[:, None])

    def _stationary(self, sample: TimeAverages, found: Law) -> None:
        """Members that mix slowly are no stationary law yet, but show a well that was missed."""
        if self.pilot.request.is_local and wells_of(found, self.pilot).places is not None:
            return  # they have left the well
        is_overdue = sample.burn_in > _RELAXATIONS * self.law.relaxation and self.law.sees_one_well
        if not found.has({"still_drifting"}) and (is_overdue or not found.has({"slow_mixing"})):
            self._widen(*self._gaps(self.law, found, sample, sample.members).swapaxes(0, 1))

    def _first_passage(self, sample: Exits, found: Law) -> None:
        passage, request, members = self.law.passage, sample.request, sample.members
        assert passage
        assert found.passage
        has_left = np.isfinite(sample.times)
        if found.has({"diverged"}):
            self._exploded(int(sample.times[has_left].max()))
            return
        times = np.minimum(sample.times, sample.horizon)
        if self.is_exact:
            gap = _exact_time_gap(passage.mean, passage.variance, times, bool(has_left.all()))
        else:
            gap = _time_gap(passage.mean, times, has_left.sum())
        self.is_refuted |= bool(self.law.uncertainty and gap > 3 * self.law.uncertainty.passage)
        # An error of the mean time stretches the whole law of the time.
        share = gap / max(passage.mean, 1.0)
        self._widen(passage=gap, passage_variance=passage.variance * share * (2 + share))
        if has_left.sum() < max(members * (1 if self.is_exact else 0.95), FEWEST):
            # The early ones may not be typical.
            found = attrs.evolve(found, mean=np.nan * found.mean, variance=np.nan * found.variance)
        if request.steps is not None and found.passage and found.passage.survival is not None:
            is_known = (request.steps <= sample.horizon) | has_left.all()
            known = np.where(is_known, found.passage.survival, np.nan)
            found = attrs.evolve(found, passage=attrs.evolve(found.passage, survival=known))
        self._widen(*self._gaps(self.law, found, sample, members).swapaxes(0, 1))


def _sizes(law: Law) -> Floats:
    """Variances, or what stands in for them, of which an error is a share."""
    errors = law.uncertainty.variance if law.uncertainty else np.nan
    return np.where(
        law.variance > 0, law.variance, np.where(np.isnan(law.variance), law.mean**2, errors)
    )


def _time_gap(stated: float, times: Floats, exits: int) -> float:
    """Members that are still inside count as for an exponential law."""
    if not exits:  # three would most likely have left, if the time were below this
        return np.inf if 10 * stated < times.sum() / 3 else 0.0
    mean = times.sum() / exits
    error = (times.std() / mean if exits == len(times) else 1.0) / np.sqrt(exits)  # of log(mean)
    if not abs(np.log((mean + 1e-9) / (stated + 1e-9))) > 3 * error:
        return 0.0
    return float(abs(mean * np.exp(ONCE_REFUTED * error * np.array([-1, 1])) - stated).max())


def _exact_time_gap(stated: float, variance: float, times: Floats, have_all_left: bool) -> float:
    """With no assumption on the law, members that are still inside give only a lower bound."""
    noise = np.sqrt(np.maximum(variance, times.var()) / len(times))
    excess = times.mean() - stated
    gap = abs(excess) if have_all_left else excess
    if not gap > threshold(1, len(times), True) * noise + 1e-9 * stated:
        return 0.0
    return float(gap + ONCE_REFUTED * noise) if have_all_left else np.inf
