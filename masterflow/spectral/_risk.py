"""The risk-sensitive cost of a Markov chain, and its large deviations."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.chains import MarkovChain
from masterflow._model.inputs import as_array, as_reals
from masterflow._model.labels import Dimension, aligned, dimensions_of, is_labelled
from masterflow._model.schedules import Schedule
from masterflow._model.values import brief, invalid
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.structure import reachable
from masterflow._results.dataset import entry
from masterflow._tasks import watched
from masterflow.spectral._chains import is_balanced, law_of, scaled_rows
from masterflow.spectral._oja import Run, leading_modes
from masterflow.spectral._perron import perron
from masterflow.spectral._report import recorded
from masterflow.spectral._trajectories import FEW_VISITS, count_transitions
from masterflow.spectral._walk import ROUNDING, Walk

MAX_EXPONENT = 500  # of theta times the range of the cost; exp overflows a little past it

# These are rules of thumb.
_EIGENVALUE_TOLERANCE = 1e-3  # relative, for Oja's algorithm
_MOST_CHANGE = 0.02  # relative, in the last half of the exact steps
_MOST_RESIDUAL = 0.05
_RARE = 0.01  # a share of the time
_ON_RARE_STATES = 0.5  # the twisted law's share that is warned of, for a given chain
_ON_RARELY_SEEN = 0.1  # the same for counts, which tell little of such states

_LONG_NAMES = {
    "growth_rate": "risk-sensitive cost",
    "growth_slope": "mean cost under the twisted law",
    "rate_function": "large-deviation rate",
    "residual": "residual, relative to the eigenvalue",
}


@watched
def risk_sensitive_cost(
    chain: MarkovChain | ArrayLike,
    cost: ArrayLike | Mapping[Hashable, float] | Callable[..., float],
    *,
    theta: ArrayLike,
    steps: int | None = None,
    schedule: Schedule | None = None,
    seed: int | None = None,
) -> xr.Dataset:
    """``Lambda(theta) = lim (1 / n) log E exp(theta (c(X_1) + ... + c(X_n)))``.

    It is the logarithm of the leading eigenvalue of ``diag(exp(theta c)) P``. Its slope is the
    mean cost under the twisted law, and the chance that n steps average that cost falls as
    ``exp(-n rate_function)``. The chain need not be reversible.

    Parameters
    ----------
    chain
        As for `markov_spectrum`.
    cost
        The cost of each state: a function, a mapping, or an array if the states are 0, 1, 2, ...
    theta
        A number, or a sequence of them.
    steps, schedule, seed
        As for `graph_partition`. ``steps`` is for each theta.

    Returns
    -------
    xarray.Dataset
        ``growth_rate`` (Lambda), ``growth_slope`` (Lambda'), ``rate_function``
        (``theta Lambda' - Lambda``) and ``residual``, relative to the eigenvalue.

    Examples
    --------
    >>> coin = mf.MarkovChain([[0.5, 0.5], [0.5, 0.5]])
    >>> result = mf.spectral.risk_sensitive_cost(coin, [0, 1], theta=np.log(3))
    >>> round(float(np.exp(result.growth_rate)), 6), round(float(result.growth_slope), 6)
    (2.0, 0.75)
    """
    run = Run(1, steps, schedule, seed)
    thetas = as_reals(theta, "theta")
    if thetas.ndim > 1 or not thetas.size:
        raise invalid("theta", "be a number or a sequence of them", thetas)
    if isinstance(chain, MarkovChain):
        states, transition = _recurrent_chain(chain._source)
        law = law_of(transition)
        cost = _by_number(cost, chain._axes[0].labels)
        costs = _costs(cost, states, chain._source.transition.shape[0])
        order = np.argsort(law)
        rare = order[np.cumsum(law[order]) < _RARE]
        most_on_rare = _ON_RARE_STATES
        where = (
            "states that the chain visits less than 1% of the time. The answer is for this very "
            "matrix. If that is cut from a larger chain, such as a queue, the cut decides it"
        )
    else:
        states, transition, visits = _counted_chain(chain, run)
        law = visits / visits.sum()
        costs = _costs(cost, states, None)
        rare = np.flatnonzero(visits < FEW_VISITS)
        most_on_rare = _ON_RARELY_SEEN
        where = f"states that were seen fewer than {FEW_VISITS} times, so the answer may be far off"
    run.check_size(len(states), "states")
    exponent = abs(thetas).max() * np.ptp(costs)
    if exponent > MAX_EXPONENT:
        raise UnsupportedError(
            f"theta times the cost's range is {exponent:.4g}, past the limit of {MAX_EXPONENT}.",
            "Use a smaller theta.",
        )
    flux = scaled_rows(transition, law)
    directions = [transition] if is_balanced(flux) else [transition, scaled_rows(flux.T, 1 / law)]
    rows: list[Any] = []
    doubtful = []
    for value in thetas.ravel().tolist():
        growth, twisted, residual = _twist(directions, law, value * costs, value, run)
        slope = twisted @ costs
        rows.append([growth, slope, max(value * slope - growth, 0.0), residual])
        if twisted[rare].sum() > most_on_rare:
            doubtful.append(value)
    if doubtful:
        run.note(
            "rare_states",
            f"At theta = {brief(doubtful)} the twisted law sits on {where}, and the true growth "
            "rate may be infinite.",
        )
    variables = {
        name: entry(["theta"], column, _LONG_NAMES[name])
        for name, column in zip(_LONG_NAMES, np.transpose(rows), strict=True)
    }
    result = xr.Dataset(variables, {"theta": thetas.flatten()})
    return recorded(result if thetas.ndim else result.squeeze(), "risk_sensitive_cost", run)


class _KilledWalk(Walk):
    """A matrix with no negative entry, as ``largest row sum * (I + G)`` for a generator G."""

    def __init__(self, matrix: Any, law: Floats, is_symmetric: bool) -> None:
        sums = matrix.sum(axis=1)
        super().__init__(matrix / sums.max(), law, 1 - sums / sums.max(), is_symmetric)

    def tolerance(self, values: Floats) -> Floats:
        # Lambda is a logarithm, so the matrix's eigenvalue must be right in relative terms too.
        relative = _EIGENVALUE_TOLERANCE * (1 / self.unit + values)
        return np.minimum(super().tolerance(values), relative)


def _twist(
    directions: list[Any], law: Floats, exponent: Floats, theta: float, run: Run
) -> tuple[float, Floats, float]:
    """Lambda, the twisted law and the residual, for ``exponent = theta c``.

    ``directions`` holds P and, unless that is the same, its time reversal. The matrix
    ``K = exp(theta c / 2) P exp(theta c / 2)`` has the eigenvalues of ``exp(theta c) P``, and is
    self-adjoint for the law of P if P is.
    """
    centre = (exponent.max() + exponent.min()) / 2
    centred = exponent - centre
    half = scipy.sparse.diags_array(np.exp(centred / 2), format="csr")
    kernels = [half @ matrix @ half for matrix in directions]
    walks = (_KilledWalk(kernel, law, is_symmetric=len(kernels) == 1) for kernel in kernels)
    vectors = [leading_modes(x, 1, run, f"theta = {theta:g}").vectors[:, 0] for x in walks]
    growth, twisted, residual, change = perron(kernels, vectors, law, centred)
    size = min(abs(growth + centre), abs(twisted @ centred - growth))  # of Lambda, and of the rate
    if change > _MOST_CHANGE * size + ROUNDING * (1 + abs(centre)) or residual > _MOST_RESIDUAL:
        run.note(
            "not_converged",
            f"At theta = {theta:g} the leading eigenvector has not settled, so the growth rate and "
            f"the rate function may be off by {change:.1g} or more. Give more `steps`.",
        )
    return growth + centre, twisted, residual


def _cyclic_classes(matrix: Any) -> list[Array]:
    """The sets of states that reach one another, and in which a path can go on for ever."""
    _, label = scipy.sparse.csgraph.connected_components(matrix, connection="strong")
    classes: Any = pd.Series(label).groupby(label).indices.values()
    staying = matrix.diagonal()
    return [own for own in classes if len(own) > 1 or staying[own[0]]]


def _recurrent_chain(source: Any) -> tuple[Array, Any]:
    """The states of the one class that a chain can stay in, and its transition matrix."""
    transition = source.transition
    classes = source.classes
    if source.initial is not None:
        reached = reachable(transition, np.flatnonzero(source.initial))
        classes = [own for own in _cyclic_classes(transition) if reached[own[0]]]
    if len(classes) > 1:
        raise UnsupportedError(
            f"From its start, the chain can stay in any of {len(classes)} sets of states that do "
            "not all reach one another, and each has a growth rate of its own.",
            "Start the chain in a closed class.",
        )
    (states,) = classes
    return states, transition[states][:, states]


def _counted_chain(paths: Any, run: Run) -> tuple[Any, Any, Floats]:
    """The states of the class with most transitions, its transition matrix, and their visits."""
    counts, states = count_transitions(paths, run)
    classes = _cyclic_classes(counts)
    if not classes:
        raise ModelError(
            "No state of the trajectories is seen twice. Record more, or merge states."
        )
    leaving = counts.sum(axis=1)
    kept = max(classes, key=lambda own: leaving[own].sum())
    within = counts[kept][:, kept]
    visits = within.sum(axis=1)
    lost = 1 - visits.sum() / leaving.sum()
    if lost > _RARE:
        run.note(
            "transient_states",
            f"{lost:.0%} of the transitions are left out, since the trajectories do not pass both "
            "ways between their states and the rest. The answer is for the rest alone.",
        )
    return states[kept], scaled_rows(within, 1 / visits), visits


def _by_number(cost: Any, labels: Any) -> Any:
    """Costs that are given by the labels of a chain's states, in the order of their numbers."""
    if not is_labelled(labels):
        return cost
    if isinstance(cost, Mapping) and all(x in cost for x in labels):
        return [cost[x] for x in labels]
    if dimensions_of(cost):
        return as_array(aligned(cost, "cost", (Dimension(None, labels),), "the chain"), "cost")
    return cost


def _costs(cost: Any, states: Any, size: int | None) -> Floats:
    """The cost of each of the states. ``size`` is the length that an array must have."""
    if isinstance(cost, xr.DataArray) and cost.ndim == 1 and cost.indexes:
        cost = cost.to_series()
    if isinstance(cost, Mapping | pd.Series):
        if missing := [state for state in states.tolist() if state not in cost]:
            raise ModelError(f"cost has no entry for the states {brief(missing)}.")
        cost = dict(cost.items()).get
    if callable(cost):
        values = as_reals([cost(state) for state in states.tolist()], "cost")
        if values.ndim > 1:
            raise ModelError(
                f"cost must give one number for a state; got shape {values.shape[1:]}."
            )
        return values
    values = as_reals(cost, "cost")
    is_index = states.dtype.kind in "iu" and 0 <= states.min() <= states.max() < values.size
    if not is_index or values.shape != (size or values.size,):
        raise ModelError(
            f"An array of costs needs an entry for each of the states 0, 1, 2, ...; got shape "
            f"{values.shape} for states from {states[0]} to {states[-1]}. For other states, give a "
            "mapping or a function."
        )
    return np.asarray(values[states])
