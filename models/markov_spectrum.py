"""The slow modes of a reversible Markov chain: Oja's rule beside counting and a direct solve.

    python models/markov_spectrum.py [FILE] [--modes K]

M += b(n) (I - M M' Pi) (I + P) M / (1 + tr M' Pi M), with Pi and P sampled along the path.

FILE is UTF-8 text with one trajectory a line, and spaces or tabs between states; or one trajectory
with one state a line. States are all whole numbers, or all names. # starts a comment. Without FILE,
a walk over three wells is generated, and three forms of the rule are raced against counting.
"""

import argparse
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

FORMS = ("unweighted trace", "weighted trace", "difference")
ENERGY = np.array([0.5, 0, 0.5, 2, 0.7, 0.2, 0.7, 2.5, 0.8, 0.3, 0.8])  # three wells, in kT
LAW = scipy.special.softmax(-ENERGY)
MISSING = ("nan", "na", "n/a", "null", "none", "?", "-")


def transition() -> Any:
    """Metropolis's walk between neighbouring sites."""
    uphill = np.diff(ENERGY)
    P = (np.diag(np.exp(-uphill).clip(max=1), 1) + np.diag(np.exp(uphill).clip(max=1), -1)) / 2
    return P + np.diag(1 - P.sum(axis=1))


def build(form: str = "difference", rate: float = 20, offset: float = 100) -> mf.Ensemble:
    """Three columns, by one of `FORMS`. The first two sample P M as e_i M_j / pi_i."""
    rule, states = mf.rules.markov_oja.bind(difference=form == "difference"), len(LAW)
    if form == "unweighted trace":
        rule = rule.scaled(lambda M, pi: (1 + np.sum(pi @ M**2)) / (1 + np.sum(M**2)), part="M")
    return mf.Ensemble(
        rule,
        mf.MarkovChain(transition()),
        {"M": mf.PowerLaw(rate, offset=offset), "pi": mf.PowerLaw(1, offset=states + 1)},
        initial={"M": mf.Normal(std=np.ones((states, 3))), "pi": np.full(states, 1 / states)},
    )


def walk(steps: int, members: int) -> Any:
    """Trajectories of the chain, as (member, step)."""
    rng, edges = np.random.default_rng(0), transition().cumsum(axis=1)[:, :-1]
    path = [rng.choice(len(LAW), members, p=LAW)]
    for _ in range(steps):
        path.append(np.sum(rng.random((members, 1)) > edges[path[-1]], axis=1))
    return np.transpose(path)


def counts(paths: Any, states: int) -> Any:
    """The transitions within each trajectory, counted both ways."""
    i, j = (np.concatenate([path[end] for path in paths]) for end in (np.s_[:-1], np.s_[1:]))
    forward = np.bincount(i * states + j, minlength=states**2).reshape(states, states)
    return forward + forward.T


def direct(flux: Any, modes: int) -> tuple[Any, Any]:
    """Solve flux f = lambda diag(row sums) f for the leading modes, with sum pi f^2 = 1."""
    flux = flux / flux.sum()
    values, vectors = scipy.linalg.eigh(flux, np.diag(flux.sum(axis=1)))
    return values[::-1][:modes], vectors[:, ::-1][:, :modes]


def error(M: Any) -> Any:
    """The sum of the squared sines between span M and the three slow modes, in the weights pi."""
    root, exact = np.sqrt(LAW)[:, None], direct(LAW[:, None] * transition(), len(LAW))[1]
    return np.sum(((root * exact[:, 3:]).T @ np.linalg.qr(root * M).Q) ** 2, axis=(-2, -1))


def race(steps: int, members: int) -> pd.DataFrame:
    """The median error of each form, and of counting, by step."""
    at, table = np.unique(np.geomspace(1000, steps, 13).round()).astype(int), {}
    simulation = mf.MonteCarlo(members=members, paths=members, seed=0)
    with warnings.catch_warnings():
        # Dividing by pi at a state seen once or twice kicks a few runs far; a median is safe.
        warnings.filterwarnings("ignore", "A few members dominate", mf.AccuracyWarning)
        for form in FORMS:
            table[form] = error(build(form).evolve(simulation, steps=at).M_paths.values)
    paths, prior = walk(steps, members), 1e-9 * LAW[:, None] * transition()  # for unseen states
    table["counting"] = error(
        np.array(
            [[direct(counts([x[: n + 1]], len(LAW)) + prior, 3)[1] for x in paths] for n in at]
        )
    )
    medians = {name: np.median(each, axis=1) for name, each in table.items()}
    return pd.DataFrame(medians, pd.Index(at, name="step"))


def read_trajectories(path: str) -> list[Any]:
    """The trajectories in a file. Raises ValueError with one line that names any fault."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8.") from error
    lines = pd.Series(["", *text.splitlines()], dtype=object)  # so that line 1 has the index 1
    words = lines.str.replace(r"(^|\s)#(?!N/A).*", "", regex=True).str.split().explode().dropna()
    if words.empty:
        raise ValueError(f"{path} holds no states.")
    numbers = pd.to_numeric(words, errors="coerce").astype(float)
    is_named = numbers.isna().all()
    for is_bad, remedy in [
        (words.str.contains("[,;|]"), "separate whole numbers or names by spaces or tabs"),
        (words.str.lower().isin(MISSING), "start a new line where a state is missing"),
        (
            (numbers % 1 != 0) & (not is_named),
            "states must be all whole numbers or all names. Start a title with #",
        ),
    ]:
        if len(bad := words[is_bad]):
            line, word = int(bad.index[0]), str(bad.iloc[0])[:30]
            raise ValueError(f"Line {line} of {path} has {word!r}; {remedy}.")
    states = words if is_named else numbers.astype(int)
    rows = {line: row.to_numpy() for line, row in states.groupby(level=0)}
    if states.index.is_unique:
        return [states.to_numpy()]
    if short := [line for line, row in rows.items() if len(row) == 1]:
        raise ValueError(f"Line {short[0]!s} of {path} has one state; a trajectory needs two.")
    first = pd.Index([row[0] for row in rows.values()])
    if len(rows) > max(map(len, rows.values())) and first.is_unique:
        raise ValueError(f"The first column of {path} looks like a time or an index; remove it.")
    return list(rows.values())


def spectrum(paths: list[Any], modes: int, ax: Axes) -> None:
    """Print the modes that `mf.spectral` finds beside those of eigh, and draw them."""
    found = mf.spectral.markov_spectrum(paths, modes=modes, seed=0)
    states, vectors = found.state.to_index(), found.eigenvector.values
    print(f"Trajectories: {len(paths):,}. Frames: {sum(map(len, paths)):,}.", end=" ")
    print(f"States: {len(states):,}.")
    table = pd.DataFrame({"timescale": found.timescale, "Oja": found.eigenvalue})
    place = np.arange(len(states))
    for mode in range(1, modes):
        ax.plot(place, vectors[:, mode], "o", color=f"C{mode}", label=f"mode {mode}")
    if len(states) <= 3000:  # eigh is cubic in the states
        flux = counts([states.get_indexer(path) for path in paths], len(states))
        table["counting + eigh"], exact = direct(flux, modes)
        cosine = flux.sum(axis=1) @ (exact * vectors) / flux.sum()
        table["squared cosine"] = cosine**2
        for mode in range(1, modes):
            ax.plot(place, np.sign(cosine[mode]) * exact[:, mode], color=f"C{mode}")
    print(table.rename_axis("mode").to_string(float_format="{:.6g}".format))
    every = -(-len(states) // 20)
    ax.set_xticks(place[::every], map(str, states[::every]), parse_math=False)
    ax.set(title="right eigenvectors (dots: Oja, lines: eigh)", xlabel="state")
    ax.legend()


def main(
    file: str | None = None,
    modes: int = 3,
    *,
    steps: int = 100_000,
    members: int = 40,
    picture: str = "markov_spectrum.png",
) -> None:
    """Find the modes of the file; or of a generated path, and race the forms of the rule."""
    if modes < 2:
        raise ValueError(f"--modes must be at least 2; got {modes}.")
    paths = list(walk(steps, 1)) if file is None else read_trajectories(file)
    figure = plt.figure(figsize=(7 if file else 11, 4.2), layout="constrained")
    axes = figure.subplots(1, 1 if file else 2, squeeze=False)[0]
    spectrum(paths, modes, axes[0])
    if file is None:
        print(f"The chain itself has {direct(LAW[:, None] * transition(), modes)[0].round(6)}.\n")
        table = race(steps, members)
        print("Median error of the span, simulated:")
        print(table.iloc[::-6][::-1].to_string(float_format="{:.2g}".format))
        table.plot(ax=axes[1], loglog=True, title="error of the span of three modes")
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


def command(arguments: list[str] | None = None) -> None:
    """Run the study from the command line, with one line for each warning or error."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", nargs="?", metavar="FILE")
    parser.add_argument("--modes", type=int, default=3, metavar="K", help="default: 3")
    parser.add_argument("--picture", default="markov_spectrum.png", help="default: %(default)s")
    with warnings.catch_warnings(action="always", category=mf.AccuracyWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
        try:
            main(**vars(parser.parse_args(arguments)))
        except (OSError, ValueError, mf.MasterflowError) as error:
            sys.exit(f"error: {' '.join(str(error).split())}")


if __name__ == "__main__":
    command()
