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
from masterflow._model.values import brief
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.chains.structure import reachable
from masterflow._results.dataset import Entry
from masterflow._tasks import watched
from masterflow.spectral._chains import RARELY, count_transitions, flux_of, is_balanced, law_of
from masterflow.spectral._oja import Run, leading_modes
from masterflow.spectral._perron import perron
from masterflow.spectral._report import report
from masterflow.spectral._walk import Walk

MAX_EXPONENT = 500  # of theta times the range of the cost; exp overflows a little past it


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
    run, thetas = Run(1, steps, schedule, seed), as_reals(theta, "theta")
    if thetas.ndim > 1 or not thetas.size:
        raise ModelError(f"theta must be a number or a sequence of them; got {brief(thetas)}.")
    if is_exact := isinstance(chain, MarkovChain):
        states, transition = _recurrent_chain(chain)
        law = law_of(transition)
        order = np.argsort(law)
        is_rare = np.isin(np.arange(len(law)), order[np.cumsum(law[order]) < 0.01])
        size, (axis,) = chain._source.transition.shape[0], chain._axes
        costs = _costs(_by_number(cost, axis.labels), states, size)
    else:
        states, transition, visits = _counted_chain(chain, run)
        law, is_rare, costs = visits / visits.sum(), visits < RARELY, _costs(cost, states, None)
    run.check_size(len(states), "states")
    if (exponent := abs(thetas).max() * np.ptp(costs)) > MAX_EXPONENT:
        raise UnsupportedError(
            f"theta times the cost's range is {exponent:.4g}, past the limit of {MAX_EXPONENT}.",
            "Use a smaller theta.",
        )
    rows, doubtful, flux = [], [], flux_of(transition, law)
    reverse = None if is_balanced(flux) else flux_of(flux.T, 1 / law)
    for value in thetas.ravel():
        growth, twisted, residual = _twist(transition, reverse, law, value * costs, value, run)
        slope = twisted @ costs
        rows.append([growth, slope, max(value * slope - growth, 0.0), residual])
        if twisted[is_rare].sum() > (0.5 if is_exact else 0.1):
            doubtful.append(float(value))
    if doubtful:
        where = (
            "states that the chain visits less than 1% of the time. The answer is for this very "
            "matrix. If that is cut from a larger chain, such as a queue, the cut decides it"
            if is_exact
            else f"states that were seen fewer than {RARELY} times, so the answer may be far off"
        )
        run.note(
            "rare_states",
            f"At theta = {brief(doubtful)} the twisted law sits on {where}, and the true growth "
            "rate may be infinite.",
        )
    long_names = {
        "growth_rate": "risk-sensitive cost",
        "growth_slope": "mean cost under the twisted law",
        "rate_function": "large-deviation rate",
        "residual": "residual, relative to the eigenvalue",
    }
    dims = ("theta",) * thetas.ndim
    variables: dict[str, Entry] = {
        name: (dims, column.reshape(thetas.shape), {"long_name": long_name})
        for (name, long_name), column in zip(long_names.items(), np.array(rows).T, strict=True)
    }
    return report("risk_sensitive_cost", run, variables, {"theta": (dims, thetas.copy())})


class _Twisted(Walk):
    """A matrix K with no negative entry, as a killed walk: ``K = scale (I + unit G)``."""

    def __init__(self, matrix: Any, law: Floats, is_symmetric: bool) -> None:
        sums = matrix.sum(axis=1)
        self.scale = sums.max()
        killing = 1 - sums / self.scale
        super().__init__(matrix / self.scale, law, killing=killing, is_symmetric=is_symmetric)

    def tolerance(self, values: Floats) -> Floats:
        # Lambda is a logarithm, so the eigenvalue of K must be right in relative terms too.
        return np.minimum(super().tolerance(values), 1e-3 * (1 / self.unit + values))


def _twist(
    transition: Any, reverse: Any, law: Floats, exponent: Floats, theta: float, run: Run
) -> tuple[float, Floats, float]:
    """Lambda, the twisted law and the residual. ``reverse`` is the adjoint of P, unless P is."""
    # Half of the factor on each side keeps a reversible chain self-adjoint for its own law.
    centre = (exponent.max() + exponent.min()) / 2
    half = scipy.sparse.diags_array(np.exp((exponent - centre) / 2))
    kernels = [half @ matrix @ half for matrix in (transition, reverse) if matrix is not None]
    vectors = []
    for kernel in kernels:
        walk = _Twisted(kernel, law, reverse is None)
        vectors.append(leading_modes(walk, 1, run, f"theta = {theta:g}").vectors[:, 0])
    growth, twisted, residual, change = perron(kernels, vectors, law, exponent - centre)
    rate = twisted @ (exponent - centre) - growth
    if (
        change > 0.02 * min(abs(growth + centre), abs(rate)) + 1e-13 * (1 + abs(centre))
        or residual > 0.05
    ):
        run.note(
            "not_converged",
            f"At theta = {theta:g} the leading eigenvector has not settled, so the growth rate and "
            f"the rate function may be off by {change:.1g} or more. Give more `steps`.",
        )
    return growth + centre, twisted, residual


def _cyclic_classes(matrix: Any) -> list[Array]:
    """The sets of states that reach one another, and in which a path can go on for ever."""
    _, label = scipy.sparse.csgraph.connected_components(matrix, connection="strong")
    source, target = matrix.nonzero()
    cyclic = np.unique(label[source][label[source] == label[target]])
    members = pd.Series(label).groupby(label).indices
    return [np.asarray(members[k]) for k in cyclic]


def _recurrent_chain(chain: MarkovChain) -> tuple[Array, Any]:
    source = chain._source
    classes = source.classes
    if source.initial is not None:
        reached = reachable(source.transition, np.flatnonzero(source.initial))
        classes = [own for own in _cyclic_classes(source.transition) if reached[own[0]]]
    if len(classes) > 1:
        raise UnsupportedError(
            f"From its start, the chain can stay in any of {len(classes)} sets of states that do "
            "not all reach one another, and each has a growth rate of its own.",
            "Start the chain in a closed class.",
        )
    return classes[0], source.transition[classes[0]][:, classes[0]]


def _counted_chain(paths: Any, run: Run) -> tuple[Any, Any, Floats]:
    """The states of the class with most transitions, its transition matrix, and their visits."""
    counts = count_transitions(paths, run)
    if not (classes := _cyclic_classes(counts.matrix)):
        raise ModelError(
            "No state of the trajectories is seen twice. Record more, or merge states."
        )
    leaving = counts.matrix.sum(axis=1)
    kept = max(classes, key=lambda own: leaving[own].sum())
    within = counts.matrix[kept][:, kept]
    if (lost := 1 - within.sum() / leaving.sum()) > 0.01:
        run.note(
            "transient_states",
            f"{lost:.0%} of the transitions are left out, since the trajectories do not pass both "
            "ways between their states and the rest. The answer is for the rest alone.",
        )
    visits = within.sum(axis=1)
    return counts.states[kept], flux_of(within, 1 / visits), visits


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
        cost = dict(cost.items()).__getitem__
    if callable(cost):
        values = as_reals([cost(state) for state in states.tolist()], "cost")
    else:
        values = as_reals(cost, "cost")
        is_index = states.dtype.kind in "iu" and 0 <= states.min() <= states.max() < values.size
        if not is_index or values.shape != (size or values.size,):
            raise ModelError(
                f"An array of costs needs an entry for each of the states 0, 1, 2, ...; got shape "
                f"{values.shape} for states from {states[0]} to {states[-1]}. For other states, "
                "give a mapping or a function."
            )
        values = values[states]
    if values.shape != (len(states),):
        raise ModelError(f"cost must give one number for a state; got shape {values.shape[1:]}.")
    return values
