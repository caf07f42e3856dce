"""Leen's jumps q_i and their probabilities f_i(w), for a Q that takes finitely many values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from masterflow._averaging.integrand import CONVERGED
from masterflow._averaging.markov import shuffled
from masterflow._averaging.outcomes import Outcomes
from masterflow._errors import UnsupportedError
from masterflow._expression import structure
from masterflow._expression.switches import in_sign_form
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.commensurate import common_unit
from masterflow._problem import Diagnostic
from masterflow._sources.random_map import RandomMap

MAX_JUMPS = 100_000  # values of Q, at all points together
MAX_SAMPLES = 10**9  # points times outcomes
_TOLERABLE = 1e-5  # a probability that changes by more than this share of itself gets a warning
_NEGLIGIBLE = 1e-20  # a probability below this need only be right to this much
_MOST_REFINED = 10**8  # points times outcomes, past the first refinement
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def continuous_causes(function: RandomMap) -> set[int]:
    """The state's components and continuous sources that move Q continuously."""
    varying = {*range(function.variables), *function.continuous}
    program = in_sign_form(function.program, function.continuous)
    return structure.non_stepwise_inputs(program) & varying


def why_not_finite(function: RandomMap, name: str) -> list[str]:
    """The reason why a map takes a continuum of values at one point, if it does."""
    if not continuous_causes(function) & set(function.continuous):
        return []
    if function.program.calls:
        return [
            f"{name} reads continuous data in a function that cannot be traced, so its jumps "
            "cannot be found (write it with np.sign or np.where)."
        ]
    return [f"{name} takes a continuum of values, so there is no lattice."]


class JumpLaw:
    """The law of a map's value at each point. The values met so far are the rows of `jumps`."""

    def __init__(self, function: RandomMap) -> None:
        self.outcomes = Outcomes(function)
        self.error = 0.0  # the largest relative error of any probability so far
        self.jumps = np.zeros((0, len(function.program.outputs)))
        self._numbers: dict[int, int] = {}  # from the hash of a jump to its row

    def _number(self, values: Floats) -> Integers:
        """The row of `jumps` for each column of values. Sorting a hash is quicker than rows."""
        values = values + 0.0  # so that -0.0 has the bits of 0.0
        key = np.zeros(values.shape[1], np.uint64)
        for bits in values.view(np.uint64):
            key = (key ^ key >> 29 ^ bits ^ bits >> 32) * _HASH_FACTOR
        keys, first, which = np.unique(key, return_index=True, return_inverse=True)
        numbers = np.array([self._numbers.setdefault(k, len(self._numbers)) for k in keys.tolist()])
        self.jumps = np.vstack([self.jumps, values.T[first[numbers >= len(self.jumps)]]])
        if len(self.jumps) > MAX_JUMPS:
            raise UnsupportedError(f"Q takes more than {MAX_JUMPS:,} values.")
        return numbers[which]

    def at_level(self, points: Floats, level: int) -> Any:
        """As `at`, by one quadrature."""
        parts = []
        for rows, (owner, values, weights) in self.outcomes.at(points, level):
            entries = weights / np.bincount(owner, weights)[owner], (owner, self._number(values))
            parts.append(scipy.sparse.csr_array(entries, (rows.stop - rows.start, MAX_JUMPS)))
        return scipy.sparse.vstack(parts, format="csr")

    def at(self, points: Floats) -> Any:
        """The probabilities, as a sparse (point, jump). Each point is refined on its own."""
        levels = self.outcomes.levels
        work = len(points) * self.outcomes.size(0)
        if work > MAX_SAMPLES:
            raise UnsupportedError(
                f"{len(points):,} states with their data make {work:.2g} outcomes, past the limit "
                f"of {MAX_SAMPLES:.0e}."
            )
        pending = np.arange(len(points))
        latest = self.at_level(points, 0)
        done = []
        error = 0.0
        for level in range(1, levels):
            work = len(pending) * self.outcomes.size(level)
            if not work or (level > 1 and work > _MOST_REFINED):
                break
            fine = self.at_level(points[pending], level)
            inverse_mean = fine + latest
            inverse_mean.data = 2 / (inverse_mean.data + _NEGLIGIBLE)
            change = (abs(fine - latest) * inverse_mean).max(axis=1).toarray().ravel()
            is_done = change < CONVERGED
            done.append((pending[is_done], fine[is_done]))
            pending = pending[~is_done]
            latest = fine[~is_done]
            # Two sets of Sobol points can agree by luck, so their error at most halves.
            error = max(change.max(), error / 2 if self.outcomes.is_sampled else 0.0)
        self.error = float(max(self.error, error))
        order, parts = zip(*done, (pending, latest), strict=True)
        return scipy.sparse.vstack(parts, format="csr")[np.argsort(np.concatenate(order))]

    def check(self) -> Iterator[Diagnostic]:
        """Whether the probabilities have converged."""
        if self.error > _TOLERABLE:
            yield Diagnostic(
                "quadrature",
                "The probabilities of the jumps come from quadrature, and some change by "
                f"{self.error:.1e} of their value as it is refined. Tails and escape times "
                "multiply such errors.",
            )


def has_lattice(function: RandomMap) -> bool:
    """Whether the jumps at a few states are whole multiples of a unit for each component."""
    if continuous_causes(function):
        return False
    law = JumpLaw(shuffled(function))
    law.at_level(np.random.default_rng(0).normal(size=(4, function.given)), 0)
    return all(common_unit(np.nan_to_num(jumps)) is not None for jumps in law.jumps.T)
