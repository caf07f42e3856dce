"""The slow modes of a reversible Markov chain."""

from typing import Any

import numpy as np
import scipy
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._model.chains import MarkovChain
from masterflow._model.schedules import Schedule
from masterflow._numerics.arrays import Array
from masterflow._results.dataset import entry
from masterflow._tasks import watched
from masterflow.spectral._chains import is_balanced, law_of, scaled_rows
from masterflow.spectral._oja import Modes, Run
from masterflow.spectral._report import recorded, spectrum
from masterflow.spectral._trajectories import FEW_VISITS, count_transitions
from masterflow.spectral._walk import UNRESOLVED, walk_modes

_FEW_STATES = 200  # for these, all eigenvalues take a few milliseconds

# When to warn. These are rules of thumb.
_IMBALANCE = 1e-3  # the relative difference between a flux and the one back, in a given chain
_COUNTED_IMBALANCE = 0.05  # its root mean square, in counts
_SIGNIFICANCE = 1e-6  # the chance that a reversible chain's counts are called irreversible
_SLOWER = 0.9  # a ratio of two rates of decay that is past their errors
_LANCZOS_TOLERANCE = 0.01  # relative, for the least eigenvalue
_RATE_MISMATCH = 0.3  # relative, between counts that are read one way and both ways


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
    if isinstance(chain, MarkovChain):
        found, states = _of_chain(chain, run)
    else:
        found, states = _of_trajectories(chain, run)
    result = spectrum(1 + found.values, found.vectors, found.residuals, "state", states)
    decay = np.maximum(found.values, -2 - found.values)  # abs(eigenvalue) - 1, with all its digits
    with np.errstate(divide="ignore"):
        result["timescale"] = entry(["mode"], 1 / abs(np.log1p(decay)), "relaxation time in steps")
    return recorded(result, "markov_spectrum", run)


def _of_chain(chain: MarkovChain, run: Run) -> tuple[Modes, Array]:
    transition = chain._source.transition
    classes = chain._source.classes
    recurrent = np.concatenate(classes)
    run.check_size(len(recurrent), "states that the chain keeps visiting")
    law = np.concatenate([law_of(transition[own][:, own]) for own in classes])
    flux = scaled_rows(transition[recurrent][:, recurrent], law)
    doubt = "" if is_balanced(flux, _IMBALANCE) else "The chain is not reversible."
    found = _symmetrised_modes(flux + flux.T, doubt, run, "the chain")
    states = np.arange(transition.shape[0])
    others = np.delete(states, recurrent)
    # No eigenvalue of a block exceeds its greatest row sum.
    if transition[others][:, others].sum(axis=1).max(initial=0) > max(1 + found.values[-1], 0):
        run.note(
            "transient_states",
            f"The chain is in {len(others):,} of its states only for a while, or never. They are "
            "left out, and so is any slow mode that lives on them, such as the escape from them.",
        )
    vectors = np.full((len(states), run.modes), np.nan)
    vectors[recurrent] = found.vectors
    return found._replace(vectors=vectors), states


def _of_trajectories(paths: Any, run: Run) -> tuple[Modes, Array]:
    counts, states = count_transitions(paths, run)
    run.check_size(len(states), "states that occur")
    both_ways = counts + counts.T
    visits = both_ways.sum(axis=1) / 2
    doubt = ""
    if _is_plainly_irreversible(counts):
        doubt = (
            "Transitions are seen much more often one way than back: the chain is not reversible, "
            "or the trajectories are far from equilibrium."
        )
    found = _symmetrised_modes(both_ways, doubt, run, "the trajectories")
    _check_equilibrium(counts, found, run)
    rare_law = (visits < FEW_VISITS) * visits / visits.sum()
    is_on_rare = rare_law @ found.vectors**2 > 1 / 2
    if is_on_rare.any():
        run.note(
            "rare_states",
            f"Mode {is_on_rare.argmax()} lives on states that were seen fewer than {FEW_VISITS} "
            "times, so it may be an accident of the sample. Record more, or merge rare states.",
        )
    return found, states


def _symmetrised_modes(flux: Any, doubt: str, run: Run, label: str) -> Modes:
    """The modes of a symmetric flux. ``doubt`` says why the chain's own flux is not, if so."""
    least = _least_eigenvalue(flux)
    found, _, _ = walk_modes(flux, run, label)
    # An eigenvalue near -1 is as slow as one near 1.
    outlasts = 1 + least < _SLOWER * (1 - abs(1 + found.values[1:])) - UNRESOLVED
    if doubt:
        run.note(
            "irreversible",
            f"{doubt} The modes are those of the mean of the chain and its time reversal, and may "
            "be far from its own, which can be complex. For those, use scipy.sparse.linalg.eigs.",
        )
    elif any(outlasts[-1:]):
        run.note(
            "alternating_mode",
            f"The eigenvalue {least:.3g} is not among the {run.modes} greatest, but its mode, "
            f"which changes sign at each step, decays more slowly than mode {outlasts.argmax() + 1}"
            ". For all the slow modes, give the chain of two steps: P @ P, or every second state.",
            is_quiet=not outlasts.all(),
        )
    return found


def _least_eigenvalue(flux: Any) -> Any:
    """For many states, from above, by Lanczos's method. Its start is exact for the period 2."""
    root = np.sqrt(flux.sum(axis=1))
    symmetric = flux / root / root[:, None]
    if len(root) <= _FEW_STATES:
        return np.linalg.eigvalsh(symmetric.toarray())[0]
    _, parts = scipy.sparse.csgraph.connected_components(flux)
    _, firsts = np.unique(parts, return_index=True)
    depth = scipy.sparse.csgraph.dijkstra(flux, indices=firsts, unweighted=True, min_only=True)
    start = root * (-1) ** depth
    values, _ = scipy.sparse.linalg.eigsh(
        symmetric, 1, which="SA", v0=start, tol=_LANCZOS_TOLERANCE
    )
    return values[0]


def _check_equilibrium(counts: Any, found: Modes, run: Run) -> None:
    """In equilibrium, ``E f(X_n) (f(X_n+1) - f(X_n)) = (eigenvalue - 1) E f(X_n)**2``."""
    leaving = counts.sum(axis=1)
    f = found.vectors - leaving @ found.vectors / leaving.sum()
    square = leaving @ f**2
    change = (f * (counts @ f)).sum(axis=0) - square
    expected = found.values * square
    is_off = (found.values < 0) & (abs(change - expected) > _RATE_MISMATCH * abs(expected))
    if is_off.any():
        run.note(
            "not_in_equilibrium",
            f"Mode {is_off.argmax()} relaxes at another rate if the transitions are read forwards "
            "only, so its timescale may be far off. The trajectories are too short to be in "
            "equilibrium; record longer ones.",
        )


def _is_plainly_irreversible(counts: Any) -> bool:
    """Bowker's (1948) test of symmetry, for an imbalance that is large enough to matter.

    Its statistic is the sum over pairs of ``(n_ij - n_ji)**2 / (n_ij + n_ji)``.
    """
    both = scipy.sparse.triu(counts + counts.T, 1, "csr")
    statistic = ((counts - counts.T) ** 2 * both**-1).sum()
    # What enters a state leaves it, so only the cycles of the graph are free to be out of balance.
    freedom = max(both.nnz - counts.shape[0] + 1, 1)
    is_significant = scipy.special.chdtrc(freedom, statistic) < _SIGNIFICANCE
    return bool(is_significant and statistic - freedom > _COUNTED_IMBALANCE**2 * both.sum())
