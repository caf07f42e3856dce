"""Four ways to anneal LMS when one input is weak, so that plain 1/n is below its critical rate.

    python models/optimal_gain.py

Averaging, the matrix gain and a gain that learns the curvature all reach the least possible error.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

CURVATURE = np.array([1.0, 0.1])  # the variances of the inputs
METHODS = ("plain", "averaged", "matrix", "adaptive")


@mf.rule(state=("w", "h"))
def adaptive(w: Any, h: Any, x: Any, y: Any) -> dict[str, Any]:
    """LMS, divided by a running mean of the squared inputs."""
    return {"w": (y - w @ x) * x / h, "h": x**2 - h}


def build(method: str = "plain") -> mf.Ensemble:
    """One of `METHODS`, in the weight error."""
    data = mf.Independent(x=mf.Normal(std=np.sqrt(CURVATURE)), y=mf.Normal())
    plain = mf.Ensemble(mf.rules.lms, data, mf.PowerLaw(1, offset=10), initial=np.ones(2))
    return {
        "plain": plain,
        "averaged": plain.replace(schedule=mf.PowerLaw(1, exponent=0.55, offset=10)).averaged(),
        "matrix": plain.replace(rule=mf.rules.lms.preconditioned(np.diag(1 / CURVATURE))),
        "adaptive": plain.replace(rule=adaptive, initial={"w": np.ones(2), "h": np.ones(2)}),
    }[method]


def main(members: int = 2_000, steps: int = 100_000, picture: str = "optimal_gain.png") -> None:
    """Print prediction beside simulation, and draw the errors."""
    (figure, ax), rows = plt.subplots(layout="constrained"), {}
    for method in METHODS:
        model, is_averaged = build(method), method == "averaged"
        run = model.evolve(
            mf.MonteCarlo(members=members, seed=0), steps=np.geomspace(1, steps, 60).round()
        )
        part = "w_average" if is_averaged else "w"
        error = (run[f"{part}_variance"] + run[f"{part}_mean"] ** 2).sum(f"{part}_dim_0")
        late = mf.analysis.asymptotics(model)
        limit = np.trace((late.averaged_covariance if is_averaged else late.covariance)[:2, :2])
        rows[method] = [1.0 if is_averaged else late.decay.item(), limit, steps * error[-1].item()]
        ax.loglog(error.step, error, label=method)
    print(pd.DataFrame(rows, ["decay", "limit of n error", "simulated n error"]).T.round(2))
    ax.loglog(error.step, np.sum(1 / CURVATURE) / error.step, "k:", label="least possible")
    ax.set(xlabel="step n", ylabel="mean square weight error")
    ax.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
