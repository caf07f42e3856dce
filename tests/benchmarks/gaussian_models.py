"""Random models with many Gaussian inputs, and how well DeterministicEquivalent does on them.

    OMP_NUM_THREADS=1 python tests/benchmarks/gaussian_models.py [--models 200] [--seed 0]
    OMP_NUM_THREADS=1 python tests/benchmarks/gaussian_models.py --twelve

The reference is a simulation. A figure is covered if its uncertainty and three standard errors of
the reference reach the gap. The cross-check is off, so the uncertainty is the closure's own. Errors
are shares of a figure's scale, with the noise of the reference left in.
"""

import argparse
import itertools
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from scipy.special import erf, expit

import masterflow as mf

LOSSES = ["squares", "huber", "logistic", "hinge", "tanh", "committee", "relu", "layers", "classes"]
OPTIMISERS = ["sgd", "sgd", "momentum", "sign", "rmsprop", "adam"]


def relu(h):
    return np.maximum(h, 0)


class GaussianCase:
    """The keywords replace what would be drawn."""

    work = 3e9  # inputs times data times members, in the reference

    def __init__(self, seed, **fixed):
        rng = self.rng = np.random.default_rng(seed)
        self.loss, self.optimiser = rng.choice(LOSSES), rng.choice(OPTIMISERS)
        self.size, self.power = rng.choice([100, 200, 500]), rng.uniform(0, 1.5)
        self.batch, self.noise = rng.choice([1, 1, 2, 4, 8]), rng.choice([0, 0.1, 0.5])
        self.rate = np.exp(rng.uniform(np.log(0.05), np.log(0.8)))
        self.steps = np.array([20, 200, 1000])
        self.units = rng.integers(2, 4) if self.loss in ("committee", "relu", "layers") else 1
        self.teachers = rng.integers(1, 3) if self.loss in ("committee", "layers") else 1
        chances = {"bias": 0.25, "decay": 0.15, "average": 0.1, "anneal": 0.15, "random": 0.25}
        chances |= {"clock": 0.1, "dense": 0.15, "offset": 0.1}
        self.has = {name for name, chance in chances.items() if rng.random() < chance}
        vars(self).update(fixed)
        if self.optimiser not in ("sgd", "momentum"):
            self.has.discard("dense")
        spectrum = np.arange(1.0, self.size + 1) ** -self.power
        self.spectrum = spectrum / spectrum.sum()
        self.teacher = rng.uniform(0.7, 1.5) * rng.normal(size=(self.teachers, self.size))
        self.teacher /= np.sqrt(self.teacher**2 @ self.spectrum)[:, None] / rng.uniform(0.7, 1.5)
        self.turn = np.eye(self.size)
        if "dense" in self.has:
            self.turn = np.linalg.qr(rng.normal(size=(self.size, self.size)))[0]
        self.covariance = self.turn * self.spectrum @ self.turn.T
        self.teacher = self.teacher @ self.turn.T
        self.spread = 0.3 if self.units > 1 or "random" in self.has else 0.0
        self.start = self.spread * rng.normal(size=(self.units, self.size))
        self.decay = rng.uniform(0.5, 0.9)
        self.square_decay = rng.choice([0.95, 0.99, 0.999])
        self.offset = rng.uniform(0.2, 0.7) / self.size**0.5 * ("offset" in self.has)

    def __repr__(self):
        return (
            f"{self.loss} {self.units}/{self.teachers} {self.optimiser} N={self.size} "
            f"p={self.power:.1f} B={self.batch} rate={self.rate:.2f} noise={self.noise} "
            f"{' '.join(sorted(self.has))}"
        )

    def data(self):
        x = mf.Normal(mean=self.offset, std=self.spectrum**0.5)
        if "dense" in self.has:
            x = mf.MultivariateNormal(
                mean=np.full(self.size, self.offset), covariance=self.covariance
            )
        if self.loss == "classes":
            centre = 0.7 * self.covariance @ self.teacher[0]
            data = mf.Independent(z=x, y=mf.Discrete([0.0, 1.0]))
            return data.derive(x=lambda z, y: z + (2 * y - 1) * centre)
        fields = {"x": x, "u": mf.Uniform(), "e": mf.Normal(std=self.noise)}
        if "clock" in self.has:
            data = mf.Independent(mf.Clock(), **fields)
            data = data.derive(h=lambda x, n: np.where(n < 150, 1, 0.5) * (self.teacher @ x))
        else:
            data = mf.Independent(**fields).derive(h=lambda x: self.teacher @ x)
        labels = {
            "squares": lambda h, e: h[0] + e,
            "huber": lambda h, e: h[0] + e,
            "logistic": lambda h, u: 1.0 * (u < expit(2 * h[0])),
            "hinge": lambda h, e: np.sign(h[0] + e),
            "committee": lambda h, e: erf(h / 2**0.5).sum() + e,
            "relu": lambda h, e: relu(h[0]) + e,
        }
        return data.derive(y=labels.get(self.loss, lambda h, e: np.tanh(h).sum() + e))

    def value(self, h, y, a=None):
        match self.loss:
            case "squares":
                return (y - h[0]) ** 2 / 2
            case "huber":
                return np.sqrt(1 + (y - h[0]) ** 2) - 1
            case "logistic" | "classes":
                return np.logaddexp(0, h[0]) - y * h[0]
            case "hinge":
                return relu(1 - y * h[0])
            case "committee":
                return (y - erf(h / 2**0.5).sum()) ** 2 / 2
            case "relu":
                return (y - relu(h).sum()) ** 2 / 2
            case "layers":
                return (y - a @ np.tanh(h)) ** 2 / 2
        return (y - np.tanh(h).sum()) ** 2 / 2

    def loss_function(self):
        match "bias" in self.has, self.loss == "layers":
            case True, True:
                return lambda w, a, b, x, y: self.value(w @ x + b, y, a)
            case False, True:
                return lambda w, a, x, y: self.value(w @ x, y, a)
            case True, False:
                return lambda w, b, x, y: self.value(w @ x + b, y)
        return lambda w, x, y: self.value(w @ x, y)

    def model(self):
        initial = {"w": self.start}
        if "random" in self.has:
            initial["w"] = mf.Normal(std=np.full(self.start.shape, self.spread))
        if self.loss == "layers":
            initial["a"] = np.linspace(0.3, 0.8, self.units)
        if "bias" in self.has:
            initial["b"] = np.linspace(0.3, -0.2, self.units)
        rule = mf.gradient_descent(self.loss_function(), state=tuple(initial))
        rule = rule.minibatch(int(self.batch))
        gain = self.rate / self.units
        match self.optimiser:
            case "momentum":
                rule, gain = rule.with_momentum(self.decay), gain * (1 - self.decay)
            case "sign":
                rule, gain = rule.signed(), gain * 0.04
            case "rmsprop":
                rule, gain = rule.rmsprop(self.square_decay), gain * 0.02
            case "adam":
                rule, gain = rule.adam(self.decay, self.square_decay), gain * 0.04
        if "decay" in self.has:
            rule = rule.with_weight_decay(1e-3 / gain * self.rate, part="w")
        small = 0.2 if self.optimiser in ("sgd", "momentum") else 1.0

        def schedule(name):
            own = gain * (1 if name == "w" else small)
            return (
                own / np.sqrt(1 + np.arange(self.steps[-1]) / 100) if "anneal" in self.has else own
            )

        model = mf.Ensemble(rule, self.data(), {x: schedule(x) for x in initial}, initial=initial)
        return model.averaged("w", start=100) if "average" in self.has else model

    def observables(self):
        def risk(v):
            return v @ self.covariance @ v if "dense" in self.has else self.spectrum @ v**2

        found = {
            "loss": self.loss_function(),
            "distance": lambda w: risk(w.sum(axis=0) - self.teacher.sum(axis=0)),
            "first": lambda w: risk(w[0]),
        }
        if "average" in self.has:
            found["averaged"] = lambda w_average: risk(w_average[0] - self.teacher[0])
        return found

    def answer(self, propagator):
        model = self.model()
        parts = [x for x in ("w", "a", "b") if x in model.initial]
        return model.evolve(propagator, steps=self.steps, observe=self.observables(), keep=parts)

    @property
    def members(self):
        each = self.size * self.batch * self.steps[-1] * (10 if "dense" in self.has else 1)
        return int(np.clip(self.work / each, 64, 10_000))

    def reference(self):
        return self.answer(mf.MonteCarlo(members=self.members, seed=0, threads=1, progress=False))


def figures(case, result, reference):
    """One row for each: of the observables, the small parts, and five weights."""
    tables = []
    for name in result.data_vars:
        quantity, _, statistic = name.rpartition("_")
        is_observed = quantity in case.observables()
        if statistic not in ("mean", "variance") or (is_observed and statistic == "variance"):
            continue
        true, variance = reference[name], reference[f"{quantity}_variance"]
        scale = (
            variance
            if statistic == "variance"
            else np.maximum(variance**0.5, is_observed * abs(true))
        )
        if statistic == "mean":
            noise = reference[f"{name}_stderr"]
        else:  # its uncertainty may hold more than sampling noise
            noise = np.minimum(reference[f"{name}_uncertainty"] / 2, 3 * true / case.members**0.5)
        columns = [abs(result[name] - true), result[f"{name}_uncertainty"], noise]
        values = np.array([(x / scale).values for x in columns])
        values = values[..., [0, 1, 5, 30, -1]] if quantity == "w" else values
        table = pd.DataFrame(values.reshape(3, -1).T, columns=["error", "uncertainty", "noise"])
        kind = (
            "observables"
            if is_observed
            else f"{'weights' if quantity == 'w' else 'small'} {statistic}"
        )
        tables.append(table.assign(kind=kind, name=name))
    table = pd.concat(tables).dropna()
    return table.assign(covered=table.error <= table.uncertainty + 3 * table.noise)


def tried(case, reference=None):
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    result = case.answer(mf.DeterministicEquivalent(cross_check=False))
    seconds = time.perf_counter() - start
    table = figures(case, result, case.reference() if reference is None else reference)
    return table.assign(model=repr(case), optimiser=case.optimiser, seconds=seconds)


def summary(table):
    """Each model has the same weight in the share that is covered."""
    return pd.Series(
        {
            "covered": table.groupby("model").covered.mean().mean(),
            "median error": table.error.median(),
            "median noise": table.noise.median(),
            "median uncertainty": table.uncertainty.median(),
        }
    )


def twelve():
    """Three losses and four optimisers, on 1,000 inputs with variances as k**-1.5."""
    fixed = {"size": 1000, "power": 1.5, "batch": 8, "noise": 0.1, "rate": 0.5, "teachers": 1}
    for (loss, units), optimiser in itertools.product(
        [("squares", 1), ("logistic", 1), ("tanh", 2)], ["sgd", "momentum", "sign", "adam"]
    ):
        yield GaussianCase(0, loss=loss, units=units, optimiser=optimiser, has=set(), **fixed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--twelve", action="store_true")
    given = parser.parse_args()
    cases = (
        twelve() if given.twelve else (GaussianCase([given.seed, k]) for k in range(given.models))
    )
    with ProcessPoolExecutor() as pool:
        table = pd.concat(pool.map(tried, cases))
    pd.set_option("display.width", 160, "display.max_colwidth", 70, "display.precision", 4)
    pd.set_option("display.max_columns", None)
    observed = table[table.kind == "observables"]
    if given.twelve:
        columns = {"error": "max", "noise": "max", "uncertainty": "max", "covered": "all"}
        print(observed.groupby("model", sort=False).agg(columns))
    print(summary(table), table.groupby("kind").apply(summary), sep="\n")
    print(observed.groupby("optimiser").apply(summary))
    print("Seconds:", table.groupby("model").seconds.first().quantile([0.5, 0.9, 1]).values)
