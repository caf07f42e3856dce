"""Ready update rules."""

from typing import Any

import numpy as np

from masterflow._model.rules import rule

__all__ = ["lms", "markov_oja", "matrix_oja", "nlms", "oja"]


@rule
def lms(w: Any, x: Any, y: Any) -> Any:
    """Least mean squares (Widrow and Hoff, 1960): ``Q = (y - w.x) conj(x)``.

    Examples
    --------
    >>> data = mf.Empirical({"x": [1.0, 2.0], "y": [3.0, 6.0]})
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.1), initial=0)
    >>> round(model.stationary(mf.FluidLimit()).w_mean.item(), 9)
    3.0
    """
    return (y - np.dot(w, x)) * np.conj(x)


@rule
def nlms(w: Any, x: Any, y: Any) -> Any:
    """Normalised LMS (Nagumo and Noda, 1967): ``Q = (y - w.x) conj(x) / |x|**2``.

    An input of 0 gives NaN.

    Examples
    --------
    >>> data = mf.Empirical({"x": [1.0, 2.0], "y": [3.0, 6.0]})
    >>> model = mf.Ensemble(mf.rules.nlms, data, mf.Constant(1), initial=0)
    >>> model.evolve(mf.MonteCarlo(), steps=[1]).w_mean.item()
    3.0
    """
    return (y - np.dot(w, x)) * np.conj(x) / np.dot(np.conj(x), x).real


def _columns(M: Any) -> Any:
    """One mode may be given as a vector."""
    return np.reshape(M, (len(M), -1))


@rule
def oja(M: Any, x: Any) -> Any:
    """Oja's subspace rule (1989) for the sample ``x x'``: ``Q = (I - M M') x x' M``.

    ``M`` is (feature, mode), or a vector for one mode. Its columns come to span the leading
    eigenvectors of ``E x x'``, in some rotation. For complex data, ``'`` conjugates too.
    Borkar and Meyn's Lipschitz form is ``oja.scaled(lambda M: 1 / (1 + np.sum(abs(M)**2)))``.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=[2, 1]))
    >>> model = mf.Ensemble(mf.rules.oja, data, mf.Constant(0.01), initial=[0.5, 0.5])
    >>> abs(model.stationary(mf.FluidLimit(), local=True).M_mean.values).round(6)
    array([1., 0.])
    """
    m = _columns(M)
    output = x @ m.conj()
    return np.outer(x - m @ output, output.conj()).reshape(np.shape(M))


@rule
def matrix_oja(M: Any, W: Any) -> Any:
    """Oja's subspace rule for any sample matrix: ``Q = (I - M M') W M``.

    ``M`` is as for `oja`. The mean w of ``W`` needs ``w + w'`` positive definite: add a multiple
    of the identity if it is not.

    Examples
    --------
    >>> data = mf.Empirical({"W": [[[2, 1], [1, 2]]]})
    >>> model = mf.Ensemble(mf.rules.matrix_oja, data, mf.Constant(0.1), initial=[1, 0])
    >>> model.stationary(mf.FluidLimit()).M_mean.values.round(4)
    array([0.7071, 0.7071])
    """
    m = _columns(M)
    image = W @ m
    return (image - m @ (m.conj().T @ image)).reshape(np.shape(M))


@rule(state=("M", "pi"))
def markov_oja(
    M: Any, pi: Any, current: Any, following: Any, *, shift: float = 1.0, difference: bool = True
) -> Any:
    """Borkar and Meyn's rule for the right eigenvectors of a reversible chain.

    ``Q = (I - M M' Pi) (shift I + P) M / (1 + tr M' Pi M)``, with ``Pi = diag(pi)``. The part
    ``pi`` follows the frequencies of the states. Start it above 0 and keep its gain below 1, since
    the rule divides by it: for N states, ``1 / N`` under ``PowerLaw(1, offset=N + 1)`` counts the
    visits, with one more for each state.

    For a transition from i to j, ``P M`` is sampled as ``M + e_i (M_j - M_i) / pi_i``. With
    ``difference=False`` it is the noisier ``e_i M_j / pi_i``. ``shift`` plus the smallest wanted
    eigenvalue must be above 0.

    Examples
    --------
    >>> chain = mf.MarkovChain([[0.9, 0.1], [0.2, 0.8]])
    >>> start = {"M": [0.5, 2.0], "pi": [0.5, 0.5]}
    >>> model = mf.Ensemble(mf.rules.markov_oja, chain, mf.Constant(0.001), initial=start)
    >>> limit = model.stationary(mf.FluidLimit())
    >>> limit.M_mean.values.round(4), limit.pi_mean.values.round(4)
    (array([1., 1.]), array([0.6667, 0.3333]))
    """
    m = _columns(M)
    visit = np.arange(len(pi)) == current
    jump = m[following] - m[current] if difference else m[following]
    diagonal = shift + 1 if difference else shift
    image = diagonal * m + np.outer(visit, jump / pi[current])  # a sample of (shift I + P) M
    weighted = pi[:, None] * m
    q = (image - m @ (weighted.T @ image)) / (1 + np.sum(weighted * m))
    return {"M": q.reshape(np.shape(M)), "pi": visit - pi}
