"""From the members' records to a law, whose uncertainty is the gap between the twins."""

import numpy as np

from masterflow._modes.recursion import Recursion
from masterflow._modes.run import Run, Stretch
from masterflow._modes.stepping import stepper_of
from masterflow._modes.strays import left_behind
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Law, Request, Uncertainty

# From the twins' gaps and from the leverage to an error that is seldom passed. By trial.
_OF_THE_TWINS = 3.0
_OF_THE_STRAYS = 1.5
_OF_THE_LEVERAGE = 2.0
_OF_THE_SQUARES = 6.0
_OF_THE_SWAY = 2.0
_OF_SMALL_PARTS = 0.25  # of their variance, which leaves out how the modes answer them
_EPSILON = 1e-15  # the rounding of a step
_OF_B = 1e-12  # and that of B, which cancels as a unit meets its teacher; of a figure's peak


class Readout:
    """Figures are arrays of (statistic, ..., kept component), with the means first."""

    def __init__(self, recursion: Recursion, request: Request, may_leap: bool) -> None:
        self._recursion = r = recursion
        mode = r.mode
        kept = request.kept
        self._is_part = kept < r.problem.size
        self._is_small = np.isin(kept, mode.small)
        self._has_modes = bool(np.isin(mode.large[:, 0], kept).any())
        self.run = Run(stepper_of(r, self._has_modes), may_leap)
        listed = [r.problem.size + np.arange(len(r.observed)), mode.small, mode.large.ravel()]
        self._columns = np.argsort(np.concatenate(listed))[kept]

    def last_state(self) -> Floats:
        """The mean of all components, where the run has ended."""
        mode = self._recursion.mode
        stepper = self.run.stepper
        means = stepper.moments(self.run.states[0])[: len(mode.large)]
        state = np.empty(self._recursion.problem.size)
        state[mode.large] = means if mode.basis is None else means @ mode.basis.T
        state[mode.small] = self.run.states[0, stepper.small][: len(mode.small)]
        return state

    def _joined(self, observed: Floats, small: Floats, modes: Floats, power: int) -> Floats:
        """The kept components. For variances the basis enters with the power 2."""
        basis = self._recursion.mode.basis
        if basis is not None and self._has_modes:
            modes = modes @ basis.T**power
        modes = modes.reshape(*observed.shape[:-1], -1)
        return np.concatenate([observed, small, modes], axis=-1)[..., self._columns]

    def _split(self, records: Floats) -> tuple[Floats, Floats, Floats]:
        """The observables; and the means and the variances of the small parts and of the modes."""
        stepper = self.run.stepper
        r = self._recursion
        lead = records.shape[:-1]
        small = records[..., stepper.small][..., : 2 * r.small.count].reshape(*lead, 2, -1)
        small = small[..., : len(r.mode.small)]
        modes = records[..., stepper.small.stop :]
        modes = modes.reshape(*lead, 2, r.modes.count * self._has_modes, stepper.size)
        return records[..., stepper.observed], np.moveaxis(small, -2, 0), np.moveaxis(modes, -3, 0)

    def _figures(self, records: Floats) -> Floats:
        observed, small, modes = self._split(records)
        means = self._joined(observed, small[0], modes[0], 1)
        return np.array([means, self._joined(np.nan * observed, small[1], modes[1], 2)])

    def _gaps(self, stretch: Stretch, figures: Floats) -> Floats:
        """What the closure may have missed in each row."""
        scatter = self.run.scatter
        if not scatter:
            return np.zeros(figures[:, :, 0].shape)
        changes = figures[:, :, 1:] - figures[:, :, :1]
        r = self._recursion
        twins, doubts, strays = np.split(changes, [r.twins, r.members - 1], axis=2)
        gaps = abs(twins.mean(axis=2))
        # A shift can take an observable out of its domain, as it does a cosine past 1.
        gaps = np.where(np.isnan(gaps), np.fmax.reduce(abs(twins), axis=2), gaps)
        gaps[1] += (twins[0] ** 2).mean(axis=1)
        strays[1] += strays[0] ** 2
        gaps = np.maximum(_OF_THE_TWINS * gaps, _OF_THE_STRAYS * left_behind(strays))
        if r.has_squares:  # each member's own square evens out its steps, as no twin's does
            doubts[1] *= _OF_THE_SQUARES
        gaps += abs(doubts).sum(axis=2)

        shares, of_observed = scatter.cavity(stretch.expansion)
        observed, small, modes = self._split(stretch.records[:, 0])
        wider = self._joined(of_observed + 0 * observed, 0 * small[1], modes[1] * shares, 2)
        gaps[1] += _OF_THE_LEVERAGE * wider + _OF_SMALL_PARTS * self._is_small * figures[1, :, 0]
        spread = np.sqrt(abs(figures[1, :, 0])) + 1e-300
        gaps[0] += _OF_THE_LEVERAGE * np.where(self._is_part, wider / spread, wider)
        sway = min(stretch.expansion.sway[0], 1)
        gaps[0] += _OF_THE_SWAY * np.where(self._is_small, sway * spread, 0)
        return np.asarray(gaps)

    def _feedback(self, stretch: Stretch) -> float:
        """The scatter adds a share to the noise, which adds to the scatter: a geometric series."""
        sizes = stretch.expansion.sizes[: 1 + self._recursion.twins, :, 0]
        gains = np.nan_to_num(sizes[1:] / sizes[0] - 1).sum(axis=0) / self._recursion.twins
        share = np.median(gains) if gains.size else 0.0
        return 1 / (1 - max(share, 0)) if share < 1 else np.inf

    def _between_modes(self, steps: Integers, own: Floats, step: int, value: Floats) -> Floats:
        """The covariances of different modes, which a rotation or a mean brings into the variances.

        A step adds about d d' to them, for the mean step d; and never more than twice the rest.
        """
        is_large = self._is_part & ~self._is_small
        squares = np.where(is_large, ((own[0] - value[0]) / (steps - step)[:, None]) ** 2, 0)
        squares += is_large * squares.sum(axis=1, keepdims=True) / max(is_large.sum(), 1)
        return np.asarray(2 * np.fmin(steps[:, None] * squares, own[1]))

    @np.errstate(all="ignore")
    def law(self, steps: Integers, label: str) -> Law:
        """At these steps. After an overflow its figures are NaN."""
        values = np.full((2, len(steps), len(self._columns)), np.nan)
        errors = values.copy()
        earlier = None
        peak: Floats | float = 0.0
        for stretch in self.run.stretches(steps, label):
            figures = self._figures(stretch.records)
            gaps = self._gaps(stretch, figures)
            own = figures[:, :, 0]
            if earlier:  # a gap passes through 0 at other steps than the true error does
                step, value, gap = earlier
                if self._recursion.mode.basis is not None or self._recursion.along:
                    gaps[1] += self._between_modes(stretch.steps, own, step, value)
                fading = step / stretch.steps[:, None] * np.fmin(abs(own / value), 1)
                gaps = np.maximum(gaps, np.nan_to_num(gap * fading, posinf=np.inf))
            else:
                start = own
            earlier = stretch.steps[-1], own[:, -1:], gaps[:, -1:]
            tolerance = max(self.run.tolerance, self.run.has_leapt / (stretch.steps[0] + 1))
            size = np.where([[self._is_part], [False & self._is_part]], abs(own - start), abs(own))
            rounding = _EPSILON * np.minimum(stretch.steps[:, None] + 10, 1e6) * abs(own)
            if not self._recursion.averages.keeps_digits or self.run.scatter:
                rounding += _OF_B * peak
                peak = np.fmax(peak, abs(own[:, -1:]))
            gaps = gaps * self._feedback(stretch)
            rows = np.searchsorted(steps, stretch.steps)
            is_wanted = steps[rows] == stretch.steps
            values[:, rows[is_wanted]] = own[:, is_wanted]
            errors[:, rows[is_wanted]] = (gaps + tolerance * size + rounding)[:, is_wanted]
        errors[np.isnan(errors) & np.isfinite(values)] = np.inf
        return Law(
            mean=values[0],
            variance=np.maximum(values[1], 0.0),
            diverged=np.zeros(len(steps)),
            uncertainty=Uncertainty(*errors),
        )
