"""Borkar and Meyn ask whether control variates can cut the variance of Oja's rule. Two do.

    python models/oja_variance.py

The task is the two leading eigenvectors of w = I + D^-1/2 A D^-1/2 for a graph with m edges, from
one random edge (i, j) a step. With a = e_i / sqrt(d_i) and b = e_j / sqrt(d_j), w M is sampled as

    adjacency   [I + m (a b' + b a')] M
    Laplacian   [2 I - m (a - b)(a - b)'] M      quiet, as the wanted vectors are smooth on edges
    anchor      W (M - anchor) + w anchor        SVRG: quiet once M is near an old copy of itself

All three have the same mean, and so the same critical gain.
"""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

METHODS = ("adjacency", "Laplacian", "anchor")
PASSES = 5  # the mean life of an anchor, in units of m steps


def _times(M: Any, a: Any, b: Any, shift: float) -> Any:
    """W M for W = shift I + a b' + b a', in N k operations where the full matrix takes N^2 k."""
    return shift * M + np.outer(a, b @ M) + np.outer(b, a @ M)


def _oja(M: Any, image: Any) -> Any:
    """The scaled Q, for the sample `image` of w M."""
    return (image - M @ (M.T @ image)) / (1 + np.sum(M**2))


@mf.rule
def edge_oja(M: Any, a: Any, b: Any, *, shift: float = 1.0) -> Any:
    """The scaled `mf.rules.matrix_oja`, for W = shift I + a b' + b a'."""
    return _oja(M, _times(M, a, b, shift))


@mf.rule(state=("M", "anchor"))
def anchored_oja(M: Any, anchor: Any, a: Any, b: Any, renew: Any, *, w: Any) -> dict[str, Any]:
    """When `renew` is 1 the anchor jumps to M. Only then must a real program read all of w."""
    image = _times(M - anchor, a, b, 1.0) + w @ anchor
    return {"M": _oja(M, image), "anchor": renew * (M - anchor)}


def graph(nodes: int) -> tuple[Any, Any, Any]:
    """The rows a and b of each edge, and w, for two clusters with p_in = 0.7 and p_out = 0.06."""
    side = np.arange(nodes) < nodes // 2
    chance = np.where(side[:, None] == side, 0.7, 0.06)
    is_edge = np.random.default_rng(0).random(chance.shape) < chance
    edges = np.argwhere(np.triu(is_edge, 1) | np.eye(nodes, k=1, dtype=bool))  # a path connects it
    a, b = (np.eye(nodes) / np.sqrt(np.bincount(edges.ravel())))[edges.T]
    return a, b, np.eye(nodes) + a.T @ b + b.T @ a


def build(
    method: str = "Laplacian", nodes: int = 20, rate: float = 10.0, offset: float = 100.0
) -> mf.Ensemble:
    """One of `METHODS`, from a rough guess. The anchor keeps the first gain, rate / offset."""
    a, b, w = graph(nodes)
    m, gain = len(a), mf.PowerLaw(rate, offset=offset)
    guess = np.linalg.eigh(w).eigenvectors[:, -2:]
    start = np.linalg.qr(guess + np.random.default_rng(1).normal(size=(nodes, 2)) / nodes).Q
    adjacency = mf.Empirical({"a": a, "b": m * b})
    laplacian = mf.Empirical({"a": a - b, "b": -m * (a - b) / 2})
    renew = mf.Discrete([0, 1], probabilities=[1 - 1 / (PASSES * m), 1 / (PASSES * m)])
    return {
        "adjacency": mf.Ensemble(edge_oja, adjacency, gain, initial=start),
        "Laplacian": mf.Ensemble(edge_oja.bind(shift=2.0), laplacian, gain, initial=start),
        "anchor": mf.Ensemble(
            anchored_oja.bind(w=w),
            mf.Independent(adjacency, renew=renew),
            {"M": mf.Constant(gain(0)), "anchor": mf.Constant(1)},
            initial=start,
        ),
    }[method]


def limits(method: str, nodes: int) -> dict[str, float]:
    """The critical g, and the limit of n E error: as it is, and with averaging (the floor)."""
    vectors = np.linalg.eigh(graph(nodes)[2]).eigenvectors
    late = mf.analysis.asymptotics(build(method, nodes), about=vectors[:, -2:])
    outside = np.kron(vectors[:, :-2] @ vectors[:, :-2].T, np.eye(2))  # what tilts the plane
    return {
        "critical g": late.critical_rate.item(),
        "floor": np.trace(outside @ late.averaged_covariance.values),
        "theory": np.trace(outside @ late.covariance.values),
    }


def errors(method: str, nodes: int, steps: int, members: int) -> pd.DataFrame:
    """The sum of the squared sines of the angles between span M and the leading plane, by step."""
    with warnings.catch_warnings():
        # A rare edge kicks a few runs far in the first steps, and an anchor's error is lognormal.
        warnings.filterwarnings("ignore", "A few members dominate", mf.AccuracyWarning)
        run = build(method, nodes).evolve(
            mf.MonteCarlo(members=members, paths=members, seed=0),
            steps=np.unique(np.geomspace(10, steps, 40).round()),
        )
    rest = np.linalg.eigh(graph(nodes)[2]).eigenvectors[:, :-2]
    error = np.sum((rest.T @ np.linalg.qr(run.M_paths.values).Q) ** 2, axis=(-2, -1))
    each = pd.DataFrame(error, run.step.values)
    return each.agg(["mean", "sem", "median"], axis="columns")


def main(
    nodes: int = 20, steps: int = 20_000, members: int = 400, picture: str = "oja_variance.png"
) -> None:
    """Print theory beside simulation, and draw the errors against the edges read."""
    (figure, ax), rows = plt.subplots(layout="constrained"), {}
    print(f"A graph with {nodes} nodes and {len(graph(nodes)[0])} edges; gain 10 / (n + 100).")
    for colour, method in enumerate(METHODS[:2]):
        error, row = errors(method, nodes, steps, members), limits(method, nodes)
        last = (steps + 100) * error.iloc[-1]
        rows[method] = row | {"simulated": last["mean"], "+-": last["sem"]}
        ax.loglog(error["mean"], "o", color=f"C{colour}", markersize=4, label=method)
        ax.loglog(error.index, row["theory"] / (error.index + 100), color=f"C{colour}")
    print(f"n times the mean error:\n{pd.DataFrame(rows).T.round(2)}\n")

    error = errors("anchor", nodes, steps // 10, members)
    error.index = pd.Index(error.index * (1 + 1 / PASSES), name="edges read")  # m for each anchor
    last = error.iloc[-1]
    print(f"An anchor, at the constant gain 0.1, after {error.index[-1]:.0f} edges:", end=" ")
    print(f"median error {last['median']:.1e}, mean {last['mean']:.1e}.")
    ax.loglog(error["median"], "s-", color="C2", markersize=4, label="anchor (median)")
    ax.set(title="control variates (plain lines: theory)", xlabel="edges read", ylabel="error")
    ax.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
