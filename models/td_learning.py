"""TD(0) with linear features: divergence off policy, Markov noise, and a bias that can be removed.

python models/td_learning.py
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf


@mf.rule
def td(w: Any, phi: Any, next_phi: Any, reward: Any, *, discount: float = 0.5) -> Any:
    """The temporal difference, along the features."""
    return (reward + np.dot(discount * next_phi - phi, w)) * phi


def build(rate: float = 0.01, *, shuffled: bool = False) -> mf.Ensemble:
    """A two-state chain that stays with probability 0.9; or its transitions in random order."""
    moves = {"current": [0, 0, 1, 1], "following": [0, 1, 0, 1]}
    chain = (
        mf.Empirical(moves, weights=[9, 1, 1, 9])
        if shuffled
        else mf.MarkovChain([[0.9, 0.1], [0.1, 0.9]])
    )
    data = chain.derive(
        phi=lambda current: 1.0 + current,
        next_phi=lambda following: 1.0 + following,
        reward=lambda current: 1.0 - current,
    )
    return mf.Ensemble(td, data, mf.Constant(rate), initial=0.0)


def baird() -> mf.Ensemble:
    """Baird's counterexample: states are drawn uniformly, but all lead to the last."""
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2
    data = mf.Empirical({"phi": features, "next_phi": features[[6] * 7], "reward": np.zeros(7)})
    return mf.Ensemble(
        td.bind(discount=0.99), data, mf.Constant(0.01), initial=[1, 1, 1, 1, 1, 1, 10, 1]
    )


def main(members: int = 4_000, picture: str = "td_learning.png") -> None:
    """Print the three findings, and draw two."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    simulation, points = mf.MonteCarlo(members=members, seed=0), mf.analysis.fixed_points(baird())
    print(f"Baird: {points.kind.item()}, eigenvalues {points.eigenvalue_real.values[0].round(4)}.")
    print(f"The largest stable gain is {mf.analysis.stability_limit(baird()).item():g}.\n")
    observe = {"size": lambda w: w @ w}
    run = mf.compare(baird().evolve, [simulation, mf.FluidLimit()], steps=1000, observe=observe)
    mf.plot.learning_curve(run, "size", ax=left).set(title="Baird's counterexample", ylabel="|w|^2")
    late, naive = (mf.analysis.asymptotics(build(shuffled=x)) for x in (False, True))
    best, wrong = late.averaged_covariance.item(), naive.averaged_covariance.item()
    print(f"At best n Var is {best:.4f}. Taking the data for independent gives {wrong:.4f}.\n")

    def bias(rate: float, method: mf.Propagator) -> float:
        return float(build(rate).stationary(method).w_mean.item() - late.location.item())

    rates, true = np.array([0.005, 0.01, 0.02, 0.04]), mf.MasterEquation()
    table = pd.DataFrame({"true": [bias(a, true) for a in rates]}, pd.Index(rates, name="gain"))
    table["simulated"], table["first order"] = (
        [bias(a, simulation) for a in rates],
        late.bias.item() * rates,
    )
    table["Richardson"] = 2 * table.true - [bias(2 * a, true) for a in rates]
    print(f"Bias; Richardson's is that of 2 w(gain) - w(2 gain):\n{table.round(5)}")
    table.plot(ax=right, style=["-", "o", "--", "s-"], loglog=True, title="bias at a constant gain")
    right.set_xticks(rates, map(str, rates))
    right.set_xticks([], minor=True)
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
