"""Oja's algorithm in its linear form, averaged, and run until its residual is small.

A block F of vectors follows ``F <- F + a W F`` for samples W of an operator, and is made
orthonormal now and then. To first order in the gain that is the rule ``(I - F F') W F``, up to a
rotation within the block (Oja and Karhunen). The run goes in epochs of doubling length. Each
averages its iterates, and rotates the average to the best eigenvectors that it holds.
"""

import abc
import math
from typing import Any

import attrs
import numpy as np

from masterflow._backend.jit import WIDTH
from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_count, as_optional_count, as_seed
from masterflow._model.schedules import Schedule
from masterflow._model.values import brief
from masterflow._numerics.arrays import Floats
from masterflow._problem import Diagnostic

MAX_BLOCK = 100_000_000  # numbers in the block; a run holds about five copies
GUARDS = 4  # further columns: the rate is then set by a wider gap, which they also measure
AIM, ACCEPT = 0.01, 0.1  # radians from the true eigenvectors
CHEAP, BUDGET = 30_000_000, 300_000_000  # work, in steps, before settling for less, and giving up
_WORK_OF_A_PAUSE = 4_000  # making a small block orthonormal takes as long as this many steps


@attrs.define
class Run:
    """What the user chose, the random stream, and how many steps have been taken in all."""

    modes: int
    steps: int | None
    schedule: Schedule | None
    seed: Any
    rng: np.random.Generator = attrs.field(init=False)
    taken: int = 0
    has_converged: bool = True
    diagnostics: list[Diagnostic] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        self.modes = as_count(self.modes, "modes", least=1)
        self.steps = as_optional_count(self.steps, "steps", least=1)
        if not isinstance(self.schedule, Schedule | None):
            raise ModelError(
                f"schedule must be a Schedule, such as PowerLaw(20, offset=100); got "
                f"{brief(self.schedule)}."
            )
        self.seed = np.random.SeedSequence(as_seed(self.seed, "seed")).entropy
        self.rng = np.random.default_rng(self.seed)

    def note(self, code: str, message: str) -> None:
        """Add a diagnostic."""
        self.diagnostics.append(Diagnostic(code, message))

    def gain(self, step: int) -> float | None:
        """The user's b(n), divided by Borkar and Meyn's 1 + tr M M'."""
        if self.schedule is None:
            return None
        return float(self.schedule._gains(np.array([step]))[0]) / (1 + self.modes)

    def check_size(self, size: int, things: str) -> None:
        """Refuse more modes than there are, and a block past the limit."""
        if self.modes > size:
            raise ModelError(f"modes must not exceed the {size} {things}; got {self.modes}.")
        if (numbers := size * min(size, block_width(self.modes))) > MAX_BLOCK:
            raise UnsupportedError(
                f"{self.modes:,} modes of {size:,} {things} need a block of {numbers:,} numbers, "
                f"past the limit of {MAX_BLOCK:,}.",
                "Ask for fewer modes, or use scipy.sparse.linalg.eigsh.",
            )


class Operator(abc.ABC):
    """A matrix that can be sampled, and the weights of the inner product ``sum w_i f_i g_i``."""

    weights: Floats
    dimension: int  # of the space in which the modes are sought
    is_symmetric = True
    work_of_a_step = 1.0

    @abc.abstractmethod
    def apply(self, block: Floats) -> Floats:
        """The exact product with a block, as (entry, column)."""

    @abc.abstractmethod
    def orthonormal(self, block: Floats) -> Floats:
        """Gram and Schmidt's basis for the columns."""

    @abc.abstractmethod
    def advance(
        self, block: Floats, values: Floats, run: Run, done: int, most: int
    ) -> tuple[Floats, int, float]:
        """Up to ``most`` steps: the new block, their number, and their ODE time in natural units.

        ``values`` are the latest eigenvalues, and ``done`` counts the steps so far.
        """

    def best_in(self, block: Floats) -> "Modes":
        """The best eigenvectors in the span of an orthonormal block."""
        image = self.apply(block)
        small = (self.weights[:, None] * block).T @ image
        if self.is_symmetric:
            values, rotation = np.linalg.eigh((small + small.T) / 2)
        else:  # a complex pair gives two real vectors that span its plane
            roots, turn = np.linalg.eig(small)
            values, rotation = roots.real, turn.real + turn.imag
        order = np.argsort(-values, kind="stable")
        values, block, image = values[order], block @ rotation[:, order], image @ rotation[:, order]
        image -= values * block
        return Modes(values, block, np.sqrt(self.weights @ image**2))

    def smoothed(self, block: Floats) -> Floats:
        """The average of a long run after a few exact steps, where that is worth their cost."""
        return block

    @abc.abstractmethod
    def tolerance(self, values: Floats) -> Floats:
        """How far each eigenvalue may be off."""


@attrs.frozen
class Modes:
    """Eigenvalues from the greatest down, unit eigenvectors as columns, and ``|W f - value f|``."""

    values: Floats
    vectors: Floats
    residuals: Floats

    def first(self, count: int) -> "Modes":
        """The leading modes."""
        return Modes(self.values[:count], self.vectors[:, :count].copy(), self.residuals[:count])


def block_width(modes: int) -> int:
    """Columns of the block, with its guards: whole vectors of the processor."""
    return WIDTH * math.ceil((modes + GUARDS) / WIDTH)


def rotated(operator: Operator, block: Floats) -> Modes:
    """The best eigenvectors in the span of a block (Rayleigh and Ritz)."""
    block = operator.orthonormal(operator.orthonormal(block))  # twice gives all the digits
    return operator.best_in(block)


def _is_settled(operator: Operator, found: Modes, count: int, time: float, angle: float) -> bool:
    """Whether the leading modes are within ``angle``, and their values within tolerance.

    A mode lies about residual / gap from the block's span, and its value is off by
    residual**2 / gap. Where eigenvalues crowd, the residual alone bounds that error.
    """
    values, residuals = found.values[:count], found.residuals[:count]
    gaps, tolerance = values - found.values[-1], operator.tolerance(values)
    # A mode starts with 1 / size of the weight, and no residual shows it until it has grown.
    growth = time / math.log(len(operator.weights))
    by_gap = (residuals <= angle * gaps) & (residuals**2 <= tolerance * gaps) & (growth >= 4)
    by_residual = (residuals <= tolerance * angle / ACCEPT) & (growth >= 16)
    return bool((by_gap | by_residual).all())


def leading_modes(operator: Operator, count: int, run: Run, label: str) -> Modes:
    """The ``count`` leading modes, then the guards. Diagnostics name the operator ``label``."""
    size, width = len(operator.weights), min(block_width(count), operator.dimension)
    start = run.rng.normal(size=(size, width)) / np.sqrt(operator.weights[:, None])
    found = rotated(operator, start)
    del start
    if width == operator.dimension:  # the block spans everything, so the rotation is exact
        return found
    done, time, work, budget = 0, 0.0, 0.0, max(BUDGET, 2_000 * size)
    limit = run.steps or 2**62
    while True:
        block, total = found.vectors, np.zeros_like(found.vectors)
        # Once doubling is dear, epochs grow more slowly, so as not to overshoot by much.
        until = time + max(time if work < CHEAP else time / 2, 16)
        if run.steps and limit < 3 * done:
            until = np.inf  # a short last epoch would throw the average away
        while time < until and done < limit and (run.steps or work < budget):
            block, steps, elapsed = operator.advance(block, found.values, run, done, limit - done)
            block = operator.orthonormal(block)
            total += elapsed * block
            done, time = done + steps, time + elapsed
            work += steps * operator.work_of_a_step + _WORK_OF_A_PAUSE
        if total.any():
            found = rotated(operator, total if work < CHEAP else operator.smoothed(total))
        if run.steps:
            if done == limit:
                break
        elif work >= 0.8 * budget or _is_settled(
            operator, found, count, time, AIM if work < CHEAP else ACCEPT
        ):
            break
    run.taken += done
    if not _is_settled(operator, found, count, time, ACCEPT):
        run.has_converged = False
        run.note(
            "not_converged",
            f"Oja's algorithm has not converged for {label} after {done:,} steps, so the result "
            "may be far off; see `residual`. Give more `steps`"
            + (", or leave `schedule` to the library" if run.schedule else "")
            + ". Where eigenvalues lie close together, a direct method such as "
            "scipy.sparse.linalg.eigsh is much faster.",
        )
    return found
