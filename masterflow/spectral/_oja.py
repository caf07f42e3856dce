"""Oja's algorithm in its linear form, averaged, and run until its residual is small.

A block F of vectors follows ``F <- F + a W F`` for samples W of an operator, and is made
orthonormal now and then. To first order in the gain that is the rule ``(I - F F') W F``, up to a
rotation within the block (Oja and Karhunen, 1985). The run goes in epochs of doubling length. Each
averages its iterates (Polyak and Juditsky, 1992), and rotates the average to the best eigenvectors
that it holds.
"""

import math
import sys
from typing import NamedTuple, Protocol

import numpy as np

from masterflow._backend.jit import WIDTH
from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_count, as_optional_count, as_seed
from masterflow._model.schedules import Schedule
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic

TINY = 1e-300  # near the least float; it keeps a divisor, or a logarithm's argument, above 0
MAX_BLOCK = 100_000_000  # numbers in the block; a run holds about five copies, or 4 GB
_SPARE_COLUMNS = 4  # at least; the rate is then set by a wider gap, which they also measure

# When to stop. These are rules of thumb.
_AIMED_ANGLE = 0.01  # radians from the true eigenvectors
_ACCEPTED_ANGLE = 0.1  # the same, in a long run
_SHORTEST_EPOCH = 16  # in ODE time, for an operator of norm 1
_TIME_BY_GAP = 4  # the ODE time, over log(size), after which the gap is trusted
_TIME_BY_RESIDUAL = 16  # the same, for the residual alone

# Work, in steps along one edge of a graph.
_LONG_RUN = 30_000_000
_BUDGET = 300_000_000
_BUDGET_PER_ENTRY = 2_000
_LAST_EPOCH = 0.8  # no epoch begins past this share of the budget, since it would be too short
_WORK_OF_A_PAUSE = 4_000  # making a small block orthonormal takes as long as this many steps


class Run:
    """One call of a spectral function: the user's settings, and what has happened so far."""

    def __init__(
        self, modes: int, steps: int | None, schedule: Schedule | None, seed: int | None
    ) -> None:
        self.modes = as_count(modes, "modes", least=1)
        self.steps = as_optional_count(steps, "steps", least=1)
        if not isinstance(schedule, Schedule | None):
            raise invalid("schedule", "be a Schedule, such as PowerLaw(20, offset=100)", schedule)
        self.schedule = schedule
        self.seed = np.random.SeedSequence(as_seed(seed, "seed")).entropy
        self.rng = np.random.default_rng(self.seed)
        self.steps_taken = 0
        self.has_converged = True
        self.diagnostics: list[Diagnostic] = []

    def note(self, code: str, message: str, is_quiet: bool = False) -> None:
        """Add a diagnostic."""
        self.diagnostics.append(Diagnostic(code, message, is_quiet))

    def gain(self, step: int) -> float | None:
        """``b(n) / (1 + tr M M')`` for the user's schedule b, where the trace is `modes`."""
        if self.schedule is None:
            return None
        return float(self.schedule._gains(np.array([step]))[0]) / (1 + self.modes)

    def check_size(self, size: int, things: str) -> None:
        """Refuse more modes than there are, and a block past the limit."""
        if self.modes > size:
            raise ModelError(f"modes must not exceed the {size} {things}; got {self.modes}.")
        numbers = size * _block_width(self.modes, size)
        if numbers > MAX_BLOCK:
            raise UnsupportedError(
                f"{self.modes:,} modes of {size:,} {things} need a block of {numbers:,} numbers, "
                f"past the limit of {MAX_BLOCK:,}.",
                "Ask for fewer modes, or use scipy.sparse.linalg.eigsh.",
            )


class Modes(NamedTuple):
    """Eigenvalues from the greatest down, unit eigenvectors as columns, and ``|W f - value f|``.

    ``spare`` holds the eigenvalues of the spare columns, which come next.
    """

    values: Floats
    vectors: Floats
    residuals: Floats
    spare: Floats = np.empty(0)


class Operator(Protocol):
    """A matrix W that can be sampled. A block of vectors is an array as (entry, column)."""

    weights: Floats  # of the inner product, sum_i w_i f_i g_i
    dimension: int  # of the space in which the modes are sought
    work_of_a_step: float = 1.0

    def orthonormal(self, block: Floats) -> Floats:
        """Gram and Schmidt's basis for the columns."""

    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        """Up to ``most`` steps: the new block, the number of steps, and their ODE time.

        ``values`` are the latest eigenvalues, and ``done`` counts the steps so far.
        """

    def ritz_modes(self, block: Floats) -> Modes:
        """The best eigenvectors in the span of an orthonormal block (Rayleigh and Ritz)."""

    def tolerance(self, values: Floats) -> Floats:
        """How far each eigenvalue may be off."""

    def smoothed(self, block: Floats) -> Floats:
        """The average of a long run after a few exact steps, where that is worth their cost."""
        return block


def _block_width(modes: int, dimension: int) -> int:
    """The columns of the block. They fill whole vectors of the processor, if there is room."""
    return min(WIDTH * math.ceil((modes + _SPARE_COLUMNS) / WIDTH), dimension)


def _modes_in(operator: Operator, block: Floats) -> Modes:
    block = operator.orthonormal(operator.orthonormal(block))  # twice gives all the digits
    return operator.ritz_modes(block)


def _is_settled(operator: Operator, found: Modes, count: int, time: float, angle: float) -> bool:
    """Whether the leading modes are within ``angle``, and their values within tolerance.

    A mode lies about residual / gap from the block's span, and its value is off by
    residual**2 / gap. Where eigenvalues crowd, the residual alone bounds that error.
    """
    values = found.values[:count]
    residuals = found.residuals[:count]
    gaps = values - found.values[-1]
    tolerance = operator.tolerance(values)
    # A mode starts with 1 / size of the weight, and no residual shows it until it has grown.
    growth = time / math.log(len(operator.weights))
    by_gap = (residuals <= angle * gaps) & (residuals**2 <= tolerance * gaps)
    by_residual = residuals <= tolerance * angle / _ACCEPTED_ANGLE
    return all(by_gap & (growth >= _TIME_BY_GAP) | by_residual & (growth >= _TIME_BY_RESIDUAL))


def leading_modes(operator: Operator, count: int, run: Run, label: str) -> Modes:
    """The ``count`` leading modes of an operator, which diagnostics call ``label``."""
    shape = len(operator.weights), _block_width(count, operator.dimension)
    found = _modes_in(operator, run.rng.normal(size=shape) / np.sqrt(operator.weights[:, None]))
    is_exact = shape[1] == operator.dimension  # the block spans everything
    most_steps = run.steps or sys.maxsize
    budget = math.inf if run.steps else max(_BUDGET, _BUDGET_PER_ENTRY * shape[0])
    done = 0
    time = 0.0
    work = 0.0
    while not is_exact and done < most_steps and work < _LAST_EPOCH * budget:
        # Once doubling is dear, epochs grow more slowly, so as not to overshoot by much.
        end = time + max(time if work < _LONG_RUN else time / 2, _SHORTEST_EPOCH)
        if most_steps < 3 * done:
            end = math.inf  # a short last epoch would throw the average away
        block = found.vectors
        total = np.zeros(shape)
        while time < end and done < most_steps and work < budget:
            block, steps, span = operator.advance(block, found.values, run, done, most_steps - done)
            block = operator.orthonormal(block)
            total += span * block
            done += steps
            time += span
            work += steps * operator.work_of_a_step + _WORK_OF_A_PAUSE
        if total.any():  # the user's gain may be 0
            found = _modes_in(operator, total if work < _LONG_RUN else operator.smoothed(total))
        angle = _AIMED_ANGLE if work < _LONG_RUN else _ACCEPTED_ANGLE
        if not run.steps and _is_settled(operator, found, count, time, angle):
            break
    run.steps_taken += done
    if not is_exact and not _is_settled(operator, found, count, time, _ACCEPTED_ANGLE):
        run.has_converged = False
        remedy = ", or leave `schedule` to the library" if run.schedule else ""
        run.note(
            "not_converged",
            f"Oja's algorithm has not converged for {label} after {done:,} steps, so the result "
            f"may be far off; see `residual`. Give more `steps`{remedy}. Where eigenvalues lie "
            "close together, a direct method such as scipy.sparse.linalg.eigsh is much faster.",
        )
    values, vectors, residuals, _ = found
    return Modes(values[:count], vectors[:, :count].copy(), residuals[:count], values[count:])
