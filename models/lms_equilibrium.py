"""The equilibrium density of scalar LMS: Leen's figures 1 and 2.

    python models/lms_equilibrium.py

At gain 0.05 the first correction mends the Gaussian. At gain 0.1 the second correction is worse
than the first: the series is only asymptotic. Fokker-Planck has the right variance, but is further
from the true density than the Gaussian is.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import masterflow as mf

ORDERS = {0.05: (0, 2), 0.1: (2, 4)}  # those that Leen draws, by gain


def build(rate: float = 0.05, input_std: float = 2.0, noise_std: float = 1.0) -> mf.Ensemble:
    """LMS in the weight error."""
    data = mf.Independent(x=mf.Normal(std=input_std), y=mf.Normal(std=noise_std))
    return mf.Ensemble(mf.rules.lms, data, mf.Constant(rate), initial=0.0)


def laws(rate: float, members: int) -> xr.Dataset:
    """The stationary law by each method, on the same bins."""
    methods: dict[str, mf.Propagator] = {"simulated": mf.MonteCarlo(members=members, seed=0)}
    methods |= {"true": mf.MasterEquation(), "Fokker-Planck": mf.KramersMoyal()}
    methods |= {f"order {k}": mf.PerturbativeOU(order=k) for k in (0, 2, 4, 6, 8)}
    edges = np.linspace(-10, 10, 601) * np.sqrt(rate)
    return mf.compare(build(rate).stationary, methods, bins={"w": edges})


def main(members: int = 20_000, picture: str = "lms_equilibrium.png") -> None:
    """Print the distances between the laws, and draw the densities."""
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for ax, (rate, orders) in zip(axes, ORDERS.items(), strict=True):
        with warnings.catch_warnings(record=True, action="always") as caveats:
            result = laws(rate, members)
        distance = mf.analysis.distance(result, reference="true", metric="l1")
        table = xr.Dataset({"L1 distance": distance, "variance": result.w_variance})
        print(f"Gain {rate}\n{table.reset_coords(drop=True).to_pandas().round(5)}")
        print(*(f"Warning: {x.message}\n" for x in caveats or ()), sep="")
        shown = ["simulated", "true", "Fokker-Planck", *(f"order {k}" for k in orders)]
        mf.plot.densities(result.sel(propagator=shown), ax=ax)
        ax.set(title=f"gain {rate}", xlabel="weight error", xlim=np.sqrt(rate) * np.array([-4, 4]))
    figure.savefig(picture, dpi=120)
    plt.close(figure)
    print(f"Saved {picture}.")


if __name__ == "__main__":
    main()
