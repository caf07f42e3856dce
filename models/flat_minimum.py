"""Minima with no curvature, where the spread goes as the fourth root of the gain.

    python models/flat_minimum.py

The first cost is ``u**4 / 4``. The second adds ``(y - u**2)**2 / 2``: y is stiff, but follows the
curve ``y = u**2``, so its law is neither centred nor Gaussian.
"""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import masterflow as mf

SQUARE = math.sqrt(2) * math.gamma(3 / 4) / math.gamma(1 / 4)  # E u^2 over the root of the gain
LIMITS = {"E y / root gain": SQUARE, "Var y / gain": 1 / 2 - SQUARE**2 + 1 / 8}


def build(rate: float = 0.01, *, mixed: bool = False) -> mf.Ensemble:
    """Gradient descent with noise of +-1 on u, and of +-1/2 on y."""
    data = mf.Independent(a=mf.Discrete([-1, 1]), b=mf.Discrete([-0.5, 0.5]))

    @mf.rule(state=("u", "y"))
    def valley(u: float, y: float, a: float, b: float) -> dict[str, float]:
        return {"u": a - u**3 + 2 * u * (y - u**2), "y": b - (y - u**2)}

    rule = valley if mixed else mf.rule(lambda u, a: a - u**3)
    return mf.Ensemble(rule, data, mf.Constant(rate), initial=0.0)


def main(
    members: int = 4_000,
    gains: tuple[float, ...] = (1e-2, 1e-3, 1e-4),
    picture: str = "flat_minimum.png",
) -> None:
    """Print how both approach their limits, and draw the densities."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    true = mf.MasterEquation()
    methods = {
        "true": true,
        "simulated": mf.MonteCarlo(members=members, seed=0),
        "limit": mf.PerturbativeOU(),
    }
    laws = mf.compare(build(gains[0]).stationary, methods, bins={"u": 30})
    print(
        f"Variance in the quartic at gain {gains[0]}:\n{laws.u_variance.to_pandas().to_string()}\n"
    )
    mf.plot.densities(laws, ax=left).set_title(f"quartic, gain {gains[0]}")
    rows = {}
    for gain in gains:
        law = build(gain, mixed=True).stationary(true)
        rows[f"gain {gain:g}"] = [law.y_mean.item() / np.sqrt(gain), law.y_variance.item() / gain]
    print(pd.DataFrame(rows | {"limit": [*LIMITS.values()]}, [*LIMITS]).T.round(4))
    law = build(gains[1], mixed=True).stationary(true, bins={"u": 40, "y": 40})
    mf.plot.densities(law, ax=right).set_title(f"valley, gain {gains[1]}")
    right.plot(law.u, law.u**2, "k:", label="y = u^2")
    right.set_ylim(law.y.min().item(), law.y.max().item())
    right.legend()
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
