"""The risk-sensitive cost of a queue, its large deviations, and a cost that a buffer hides.

    python models/risk_sensitive.py

Lambda(theta) = lim (1 / n) log E exp(theta (X_1 + ... + X_n)) for the length X of the queue. It is
the logarithm of the leading eigenvalue of E P, with E = diag(exp(theta x)). That matrix is
self-adjoint for the weights mu = pi / E, so Oja's rule is

    M += b(n) (I - M M' diag(mu)) E P M / (1 + sum mu M^2).

For theta > 0 an endless queue has Lambda = inf: n arrivals in a row have the chance p^n, and cost
about n^2 / 2. A buffer B cuts that down to a finite number near theta B, which means nothing.
"""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

import masterflow as mf

ARRIVAL = 1 / 3


@mf.rule(state=("M", "pi", "root"))
def twisted_oja(M: Any, pi: Any, root: Any, current: Any, following: Any, *, E: Any) -> Any:
    """`pi` counts the visits, and `root` follows the Rayleigh quotient, which tends to e^Lambda."""
    visit = np.arange(len(pi)) == current
    PM = M + visit * (M[following] - M[current]) / pi[current]
    top, bottom = pi @ (M * PM), pi @ (M**2 / E)
    return {
        "M": (E * PM - M * top) / (1 + bottom),
        "pi": visit - pi,
        "root": top - root * bottom,
    }


def queue(buffer: int) -> Any:
    """The transition matrix of an M/M/1 queue at load 1/2. A blocked move stays put."""
    P = ARRIVAL * np.eye(buffer + 1, k=1) + (1 - ARRIVAL) * np.eye(buffer + 1, k=-1)
    return P + np.diag(1 - P.sum(axis=1))


def build(theta: float = -0.2, buffer: int = 9, rate: float = 8) -> mf.Ensemble:
    """The rule along one path of the queue, from M = E.

    The k-th visit to a state moves its entry with a gain near rate / 2k. So a larger rate lets the
    first visits to the rare states overshoot, and can throw a run off for good.
    """
    E, states = np.exp(theta * np.arange(buffer + 1)), buffer + 1
    gains = {
        "M": mf.PowerLaw(rate, offset=100),
        "pi": mf.PowerLaw(1, offset=states + 1),
        "root": mf.PowerLaw(2, offset=100),  # twice a plain mean's gain, to forget the start
    }
    start = {"M": E, "pi": np.full(states, 1 / states), "root": 1.0}
    return mf.Ensemble(twisted_oja.bind(E=E), mf.MarkovChain(queue(buffer)), gains, initial=start)


def direct(theta: float, buffer: int) -> float:
    """Lambda by eigh. P is tridiagonal, so E P is similar to the root of E P times (E P)'."""
    twisted = np.exp(theta * np.arange(buffer + 1))[:, None] * queue(buffer)
    return float(np.log(np.linalg.eigvalsh(np.sqrt(twisted * twisted.T))[-1]))


def legendre(mean: float, buffer: int) -> float:
    """I(s) = sup [theta s - Lambda(theta)], for a time average s below the usual one."""
    return -float(minimize_scalar(lambda t: direct(t, buffer) - t * mean, bounds=(-5, 0)).fun)


def costs(thetas: Any, buffer: int, steps: int, members: int) -> pd.DataFrame:
    """Lambda three ways, and the rate function at s = Lambda' two ways."""
    chain, rows = mf.MarkovChain(queue(buffer)), []
    found = mf.spectral.risk_sensitive_cost(chain, np.arange(buffer + 1), theta=thetas, seed=0)
    for theta, slope in zip(thetas, found.growth_slope.values, strict=True):
        simulation = mf.MonteCarlo(members=members, paths=members, seed=0)
        each = np.log(build(theta, buffer).evolve(simulation, steps=[steps]).root_paths.values)
        stderr = each.std(ddof=1) / np.sqrt(members)
        rows.append([direct(theta, buffer), each.mean(), stderr, slope, legendre(slope, buffer)])
    names = ["direct", "simulated", "+-", "s", "I direct"]
    table = pd.DataFrame(rows, pd.Index(thetas, name="theta"), names)
    table.insert(1, "spectral", found.growth_rate.values)
    return table.assign(**{"I spectral": found.rate_function.values})


def truncated(buffers: Any, theta: float = 0.1) -> pd.DataFrame:
    """Lambda for each buffer, and whether the library warned that the cut decides it."""
    rows = []
    for buffer in buffers:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*may be infinite", mf.AccuracyWarning)
            found = mf.spectral.risk_sensitive_cost(
                mf.MarkovChain(queue(buffer)), np.arange(buffer + 1), theta=theta, seed=0
            )
        warned = any("may be infinite" in str(x.message) for x in caught)
        rows.append([direct(theta, buffer), found.growth_rate.item(), warned])
    return pd.DataFrame(rows, pd.Index(buffers, name="buffer"), ["direct", "spectral", "warned"])


def main(
    thetas: tuple[float, ...] = (-1.0, -0.7, -0.4, -0.2, -0.1, -0.03),
    steps: int = 100_000,
    members: int = 40,
    buffers: tuple[int, ...] = (9, 19, 29, 39),
    picture: str = "risk_sensitive.png",
) -> None:
    """Print the three findings, and draw them."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
    table, grid = costs(thetas, 9, steps, members), np.linspace(min(thetas), 0, 50)
    print(f"Lambda, and the rate function I at s = Lambda', for the buffer 9:\n{table.round(5)}\n")
    left.plot(grid, [direct(theta, 9) for theta in grid], "k", label="direct")
    left.plot(table.spectral, "o", label="mf.spectral")
    left.plot(table.simulated, "x", label="the rule along a path")
    left.set(title="risk-sensitive cost", xlabel="theta", ylabel="Lambda")
    means = np.linspace(0.02, 0.98, 50)
    middle.plot(means, [legendre(s, 9) for s in means], "k", label="Legendre transform of direct")
    middle.plot(table.s, table["I spectral"], "o", label="mf.spectral")
    middle.set(title="rate function", xlabel="time average s of the queue", ylabel="I(s)")

    cut = truncated(buffers)
    print(f"At theta = 0.1 Lambda grows with the buffer, without end:\n{cut.round(5)}")
    right.plot(cut.direct, "k", label="direct")
    right.plot(cut.spectral, "o", label="mf.spectral")
    right.set(title="theta = 0.1: the true cost is infinite", xlabel="buffer", ylabel="Lambda")
    for ax in (left, middle, right):
        ax.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
