"""Split a graph by the signs of its second eigenvector, found from one random edge a step.

    python models/graph_partition.py [FILE.mtx] [--modes K]

M += b(n) (I - M M') W M / (1 + tr M M'), where W = 2 I - m u u' for one of the m edges (i, j), with
u = e_i / sqrt(d_i) - e_j / sqrt(d_j). The mean of W is w = I + D^-1/2 A D^-1/2.

FILE is a symmetric adjacency matrix in Matrix Market format, and is cut into K clusters. Without
FILE, a network of two clusters is generated, and the rule is followed with 2 and with 3 columns.
"""

import argparse
import io
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes

import masterflow as mf


@mf.rule
def edge_oja(M: Any, u: Any, *, edges: int) -> Any:
    """`mf.rules.matrix_oja` for W = 2 I - edges u u', without forming W."""
    image = 2 * M - np.outer(u, edges * (u @ M))
    return image - M @ (M.T @ image)


def network(nodes: int = 50) -> Any:
    """The adjacency matrix of two equal clusters, with p_in = 15 / nodes and p_out = 1 / nodes."""
    side = np.arange(nodes) < nodes // 2
    chance = np.where(side[:, None] == side, 15, 1) / nodes
    upper = np.triu(np.random.default_rng(0).random(chance.shape) < chance, 1)
    return 1.0 * (upper | upper.T)


def mean_matrix(adjacency: Any) -> Any:
    """The matrix w."""
    degrees = adjacency.sum(axis=1)
    return np.eye(len(degrees)) + adjacency / np.sqrt(np.outer(degrees, degrees))


def build(modes: int = 2, nodes: int = 50, rate: float = 20, offset: float = 100) -> mf.Ensemble:
    """The scaled rule on `network`, from random columns of about unit length."""
    adjacency = network(nodes)
    a, b = np.diag(adjacency.sum(axis=1) ** -0.5)[np.argwhere(np.triu(adjacency)).T]
    return mf.Ensemble(
        edge_oja.bind(edges=len(a)).scaled(lambda M: 1 / (1 + np.sum(M**2))),
        mf.Empirical({"u": a - b}),
        mf.PowerLaw(rate, offset=offset),
        initial=mf.Normal(std=np.full((nodes, modes), nodes**-0.5)),
    )


def errors(modes: int, nodes: int, steps: int, members: int) -> pd.DataFrame:
    """By step: the mean number of nodes with the wrong sign, and the median error of the span."""
    with warnings.catch_warnings():
        # Only signs and a median are used, and heavy tails harm neither.
        warnings.filterwarnings("ignore", "A few members dominate", mf.AccuracyWarning)
        run = build(modes, nodes).evolve(
            mf.MonteCarlo(members=members, paths=members, seed=0),
            steps=np.unique(np.geomspace(10, steps, 31).round()),
        )
    w, M = mean_matrix(network(nodes)), run.M_paths.values
    exact, basis = np.linalg.eigh(w).eigenvectors, np.linalg.qr(M).Q
    # The rule finds only the span. The eigenvectors of the small matrix M' w M undo the rotation.
    rotated = basis @ np.linalg.eigh(basis.mT @ w @ basis).eigenvectors

    def wrong(vector: Any) -> Any:
        count = np.sum(vector * exact[:, -2] < 0, axis=-1)
        return np.minimum(count, nodes - count).mean(axis=1)  # -v is as good as v

    sines = np.sum((exact[:, :-modes].T @ basis) ** 2, axis=(-2, -1))
    table = {"raw": wrong(M[..., 1]), "rotated": wrong(rotated[..., -2])}
    return pd.DataFrame(table | {"span": np.median(sines, axis=1)}, run.step.to_index())


def read_graph(path: str) -> Any:
    """The matrix in a file. Raises ValueError with one line that names any fault."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8.") from error
    lines = [" ".join(line.split()) for line in text.splitlines()]
    # SciPy wants the banner first. Blank lines go after it, which keeps the numbers of the others.
    first = next((k for k, line in enumerate(lines) if line), 0)
    stream = "\n".join(
        [*lines[first : first + 1], *lines[:first], *lines[first + 1 :], ""]
    ).encode()
    try:
        *_, layout, field, _ = scipy.io.mminfo(io.BytesIO(stream))
        _check_entries(lines, layout, field)
        return scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(stream)))
    except (ValueError, OverflowError) as error:
        hint = ". Nodes count from 1 up to the declared size." * ("out of bounds" in str(error))
        raise ValueError(f"Cannot read {path} in Matrix Market format: {error}{hint}") from error


def _check_entries(lines: list[str], layout: str, field: str) -> None:
    """SciPy drops in silence whatever follows an entry: it would read the weight 1,5 as 1."""
    real = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    weight = {"pattern": "", "integer": r"[-+]?\d+(\.0*)?"}.get(field, real)
    entry = re.compile(rf"\d+ \d+( |$){weight}" if layout == "coordinate" else weight)
    rows = [(k, line) for k, line in enumerate(lines, 1) if line and not line.startswith("%")]
    for number, line in rows[1:]:
        if not entry.fullmatch(line):
            raise ValueError(
                f"Line {number} is {line[:40]!r}, which is no entry of the '{layout} {field}' "
                "matrix that the banner declares. Write plain numbers, with spaces between."
            )


def partition(adjacency: Any, modes: int, ax: Axes) -> None:
    """Print the clusters that `mf.spectral` finds, and draw the matrix in their order."""
    found = mf.spectral.graph_partition(adjacency, modes=modes, seed=0)
    cluster, (i, j) = found.cluster.values, adjacency.nonzero()
    is_cut = cluster[i] != cluster[j]
    print(f"{len(cluster):,} nodes and {np.sum(i <= j):,} edges; {is_cut.sum() // 2:,} are cut.")
    print(f"Eigenvalues of D^-1/2 A D^-1/2: {found.eigenvalue.values.round(4)}")
    for k in np.unique(cluster):
        own = np.flatnonzero(cluster == k) + 1  # Matrix Market counts from 1
        listed = " ".join(map(str, own[:100])) + " ..." * (len(own) > 100)
        print(f"Cluster {k + 1} has {len(own):,} nodes: {listed}")
    place = np.argsort(np.lexsort((found.eigenvector.values[:, 1], cluster)))
    colours = np.where(is_cut, "k", np.char.add("C", (cluster[i] % 10).astype(str)))
    for colour in np.unique(colours):
        at, size = colours == colour, max(200 / len(cluster), 0.5)
        ax.plot(place[j[at]], place[i[at]], "s", color=colour, ms=min(size, 20), mew=0)
    ax.set(title="edges (black: cut)", xlabel="nodes, by cluster and by mode 1", aspect=1)
    ax.invert_yaxis()


def main(
    file: str | None = None,
    modes: int = 2,
    *,
    nodes: int = 50,
    steps: int = 10_000,
    members: int = 100,
    picture: str = "graph_partition.png",
) -> None:
    """Cut the graph in the file; or the generated one, and show how the rule gets there."""
    if modes < 2:
        raise ValueError(f"--modes must be at least 2; got {modes}.")
    adjacency = network(nodes) if file is None else read_graph(file)
    figure = plt.figure(figsize=(6, 6) if file else (14, 4.4), layout="constrained")
    axes = figure.subplots(1, 1 if file else 3, squeeze=False)[0]
    partition(adjacency, modes, axes[-1])
    if file is None:
        values = np.linalg.eigvalsh(mean_matrix(adjacency))[::-1]
        for k in (2, 3):
            table, gap = errors(k, nodes, steps, members), values[k - 1] - values[k]
            print(f"\nk = {k}, g = 20. The gap is {gap:.3f}, so g is critical at", end=" ")
            print(f"{(1 + k) / (2 * gap):.3g}.\nSimulated sign errors, and the error of the span:")
            print(table.iloc[::-10][::-1].round(4))
            axes[0].semilogx(table.rotated, f"C{k}", label=f"k = {k}, rotated")
            axes[0].semilogx(table.raw, f"C{k}--", label=f"k = {k}, raw column")
            axes[1].loglog(table.span, f"C{k}", label=f"k = {k}")
        axes[0].set(title="nodes on the wrong side", xlabel="step n", ylabel="mean sign errors")
        axes[1].set(title="error of the span", xlabel="step n", ylabel="sum of squared sines")
        axes[0].legend()
        axes[1].legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


def command(arguments: list[str] | None = None) -> None:
    """Run the study from the command line, with one line for each warning or error."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", nargs="?", metavar="FILE.mtx")
    parser.add_argument("--modes", type=int, default=2, metavar="K", help="default: 2")
    parser.add_argument("--picture", default="graph_partition.png", help="default: %(default)s")
    with warnings.catch_warnings(action="always", category=mf.AccuracyWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
        try:
            main(**vars(parser.parse_args(arguments)))
        except (OSError, ValueError, mf.MasterflowError) as error:
            sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    command()
