"""The exact mean of a function that is affine in some filters of a Markov chain.

An eligibility trace is such a filter, ``y(n) = sum over k of h(k) u(n - k)``. The past and the next
move are independent once the present state i is given. So in the mean, y may be replaced by

    h(0) u(n) + sum over k > 0 of h(k) E[u(n - k) | i]
"""

import math

import numpy as np
import scipy

from masterflow._expression.arrays import rows
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.structure import is_affine_in
from masterflow._numerics.arrays import Floats, read_only
from masterflow._sources import Chain, Filter, Finite, RandomGraph, is_dependent

_FORGOTTEN = 1e-17  # of a response, which is then lost in rounding
_MOST_WORK = 1e9  # lags times transitions times entries, with some for each Python call
_CALL = 5_000


def _given_transition(chain: Chain, signal: Filter, u: Floats, lags: int) -> Floats:
    """``E[y | transition]``, from u for each transition. Both are (transition, entry)."""
    response = scipy.signal.lfilter(signal.b, signal.a, np.eye(1, lags + 1)[0])
    forward = chain.transition.T.tocsr()
    # E[u(n - k), and the state is now i], from k = 1 on.
    joint = np.zeros((len(chain.stationary), u.shape[1]))
    np.add.at(joint, chain.transition.indices, chain.probabilities[:, None] * u)
    past = np.zeros(joint.shape)
    for h in response[1:]:
        past += h * joint
        joint = forward @ joint
    past /= np.where(chain.stationary > 0, chain.stationary, 1.0)[:, None]
    return np.asarray(response[0] * u + past[chain.origins])


def conditioned(graph: RandomGraph) -> RandomGraph | None:
    """A graph with the same mean, and no signal; None if there is no such filter, or more."""
    dependent = {k: x for k, x in graph.needed.items() if is_dependent(x)}
    filters = {k: x for k, x in dependent.items() if isinstance(x, Filter)}
    match [(k, x) for k, x in dependent.items() if k not in filters]:
        case [(place, Chain() as chain)] if filters and not graph.drawn[place][1]:
            pass
        case _:
            return None
    are_plain = all(
        graph.read_by(graph.feeds[k]) == {place} and not (x.is_complex or x.lattice)
        for k, x in filters.items()
    )
    is_affine = is_affine_in(graph.program, {graph.given + k for k in filters})
    if not (are_plain and is_affine and len(chain.classes) == 1):
        return None
    inputs = graph.program.new_inputs()
    transition = inputs[graph.given + place]
    values = list(inputs)
    for k, signal in filters.items():
        lags = signal.memory(_FORGOTTEN)
        if lags * (chain.size * math.prod(signal.shape) + _CALL) > _MOST_WORK:
            return None
        feed = Program.of([transition], graph.feeds[k].inline(inputs))
        u = evaluate_rows(feed, np.arange(chain.size, dtype=float)[:, None])
        table = _given_transition(chain, signal, u, lags).reshape(-1, *graph.drawn[k][1])
        values[graph.given + k] = rows(read_only(table), transition)
    sources = (Finite(1) if k in filters else x for k, x in enumerate(graph.sources))
    return RandomGraph(Program.of(inputs, graph.program.inline(values)), tuple(sources))
