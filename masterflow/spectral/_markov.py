"""The slow modes of a reversible Markov chain."""

from typing import Any

import numpy as np
import scipy
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._model.chains import MarkovChain
from masterflow._model.schedules import Schedule
from masterflow._numerics.arrays import Array
from masterflow._problem import Diagnostic
from masterflow._tasks import watched
from masterflow.spectral._chains import RARELY, count_transitions, flux_of, is_balanced, law_of
from masterflow.spectral._oja import Modes, Run
from masterflow.spectral._report import mode_variables, report
from masterflow.spectral._walk import walk_modes

_CLEARLY = 0.9  # a ratio of two rates of decay that is past their errors
_FEW_STATES = 200  # for these, all eigenvalues take a few milliseconds
_SYMMETRISED = (
    "The modes are those of the mean of the chain and its time reversal, and may be far from "
    "its own, which can be complex. For those, use scipy.sparse.linalg.eigs."
)


@watched
def markov_spectrum(
    chain: MarkovChain | ArrayLike,
    *,
    modes: int,
    steps: int | None = None,
    schedule: Schedule | None = None,
    seed: int | None = None,
) -> xr.Dataset:
    """The greatest eigenvalues and right eigenvectors of a reversible chain: ``P f = lambda f``.

    Parameters
    ----------
    chain
        A `MarkovChain`; or a trajectory, a sequence of hashable states; or a list of trajectories,
        each a list or an array. A recorded transition counts in both directions.
    modes
        The number of eigenvectors. Mode 0 is the constant 1.
    steps, schedule, seed
        As for `graph_partition`.

    Returns
    -------
    xarray.Dataset
        ``eigenvalue(mode)``; ``eigenvector(state, mode)``, with ``sum pi f^2 = 1``;
        ``residual(mode)``; and ``timescale(mode) = -1 / log |eigenvalue|``, in steps. States that
        no trajectory visits are left out. Those that a `MarkovChain` leaves for good get NaN.

    Examples
    --------
    >>> chain = mf.MarkovChain([[0.9, 0.1], [0.2, 0.8]])
    >>> mf.spectral.markov_spectrum(chain, modes=2).eigenvalue.values
    array([1. , 0.7])
    """
    run = Run(modes, steps, schedule, seed)
    found, states = (
        _of_chain(chain, run) if isinstance(chain, MarkovChain) else _of_trajectories(chain, run)
    )
    variables = mode_variables("state", 1 + found.values, found.vectors, found.residuals)
    shift = found.values[: run.modes]  # eigenvalue - 1
    with np.errstate(divide="ignore"):
        timescale = 1 / abs(np.log1p(np.where(shift < -1, -2 - shift, shift)))
    variables["timescale"] = (("mode",), timescale, {"long_name": "relaxation time in steps"})
    coords = {"state": states, "mode": np.arange(run.modes)}
    return report("markov_spectrum", run, variables, coords)


def _name_alternating_mode(least: float, found: Modes, run: Run) -> None:
    """An eigenvalue near -1 is as slow as one near 1. It warns if it is the slowest of all."""
    if any(x.code == "irreversible" for x in run.diagnostics):
        return
    given = 1 + found.values[1 : run.modes]
    outlasts = 1 + least < _CLEARLY * (1 - abs(given)) - 1e-12
    if run.modes > 1 and outlasts[-1]:
        message = (
            f"The eigenvalue {least:.3g} is not among the {run.modes} greatest, but its mode, "
            f"which changes sign at each step, decays more slowly than mode {outlasts.argmax() + 1}"
            ". For all the slow modes, give the chain of two steps: P @ P, or every second state."
        )
        run.diagnostics.append(Diagnostic("alternating_mode", message, is_quiet=not outlasts.all()))


def _least_eigenvalue(flux: Any) -> float:
    """From above, by Lanczos's method. Its start is exact for a chain of period 2."""
    root = np.sqrt(flux.sum(axis=1))
    symmetric = flux / root / root[:, None]
    if len(root) <= _FEW_STATES:
        return float(np.linalg.eigvalsh(symmetric.toarray())[0])
    _, parts = scipy.sparse.csgraph.connected_components(flux)
    _, firsts = np.unique(parts, return_index=True)
    depth = scipy.sparse.csgraph.dijkstra(flux, indices=firsts, unweighted=True, min_only=True)
    start = root * (-1) ** depth
    return float(scipy.sparse.linalg.eigsh(symmetric, 1, which="SA", v0=start, tol=0.01)[0][0])


def _of_chain(chain: MarkovChain, run: Run) -> tuple[Modes, Array]:
    transition, classes = chain._source.transition, chain._source.classes
    recurrent, states = np.concatenate(classes), np.arange(transition.shape[0])
    run.check_size(len(recurrent), "states that the chain keeps visiting")
    law = np.concatenate([law_of(transition[own][:, own]) for own in classes])
    flux = flux_of(transition[recurrent][:, recurrent], law)
    if not is_balanced(flux, 1e-3):
        run.note("irreversible", f"The chain is not reversible. {_SYMMETRISED}")
    least = _least_eigenvalue(flux + flux.T)
    found, _, _ = walk_modes(flux + flux.T, run, "the chain")
    _name_alternating_mode(least, found, run)
    vectors = np.full((len(states), run.modes), np.nan)
    vectors[recurrent] = found.vectors
    others = np.setdiff1d(states, recurrent)
    # No eigenvalue of a block exceeds its greatest row sum.
    if len(others) and transition[others][:, others].sum(axis=1).max() > max(
        1 + found.values[run.modes - 1], 0
    ):
        run.note(
            "transient_states",
            f"The chain is in {len(others):,} of its states only for a while, or never. They are "
            "left out, and so is any slow mode that lives on them, such as the escape from them.",
        )
    return Modes(found.values, vectors, found.residuals), states


def _of_trajectories(paths: Any, run: Run) -> tuple[Modes, Array]:
    counts = count_transitions(paths, run)
    run.check_size(len(counts.states), "states that occur")
    both_ways = counts.matrix + counts.matrix.T
    visits = both_ways.sum(axis=1) / 2
    least = _least_eigenvalue(both_ways)
    found, law, _ = walk_modes(both_ways, run, "the trajectories")
    if _is_plainly_irreversible(counts.matrix):
        run.note(
            "irreversible",
            "Transitions are seen much more often one way than back: the chain is not reversible, "
            f"or the trajectories are far from equilibrium. {_SYMMETRISED}",
        )
    _name_alternating_mode(least, found, run)
    _check_equilibrium(counts.matrix, found.first(run.modes), run)
    share = (law * (visits < RARELY)) @ found.vectors**2
    if (share > 0.5).any():
        run.note(
            "rare_states",
            f"Mode {(share > 0.5).argmax()} lives on states that were seen fewer than {RARELY} "
            "times, so it may be an accident of the sample. Record more, or merge rare states.",
        )
    return found, counts.states


def _check_equilibrium(counts: Any, found: Modes, run: Run) -> None:
    """In equilibrium, regressing a mode's next change on its value gives the same eigenvalue."""
    leaving = counts.sum(axis=1)
    f = found.vectors - leaving @ found.vectors / leaving.sum()
    change = (f * (counts @ f - leaving[:, None] * f)).sum(axis=0)
    expected = found.values * (leaving @ f**2)
    if (is_off := (found.values < 0) & (abs(change - expected) > 0.3 * abs(expected))).any():
        run.note(
            "not_in_equilibrium",
            f"Mode {is_off.argmax()} relaxes at another rate if the transitions are read forwards "
            "only, so its timescale may be far off. The trajectories are too short to be in "
            "equilibrium; record longer ones.",
        )


def _is_plainly_irreversible(counts: Any) -> bool:
    """Bowker's chi-squared test of symmetry, for an imbalance that is large enough to matter."""
    both = scipy.sparse.triu(counts + counts.T, 1, "csr")
    skew = scipy.sparse.triu(counts - counts.T, 1, "csr")
    statistic = skew.power(2).multiply(both.power(-1)).sum()
    # What enters a state leaves it, so only the cycles of the graph are free to be out of balance.
    freedom = max(both.nnz - counts.shape[0] + 1, 1)
    is_significant = scipy.special.chdtrc(freedom, statistic) < 1e-6
    return bool(is_significant and statistic - freedom > 0.05**2 * both.sum())
