"""Are the uncertainties honest? Random models, against a plain NumPy simulation.

    OMP_NUM_THREADS=1 python tests/benchmarks/calibration.py [--models 500] [--seed 0] [--signals]

An answer is one propagator's result for one model, and is judged by its worst figure. Errors are
counted only as far as they pass three standard errors of the reference. A named method that takes
over 20 s of processor time is cut off, and counted apart. With --signals the data are filtered,
recorded or controlled, and the momentum is the built-in one.
"""

import argparse
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import scipy

import masterflow as mf

RULES = ["affine", "lms", "cubic", "saturating", "sign", "double well"]
SIZES = {1: 0.5, 2: 0.14, 3: 0.1, 5: 0.1, 10: 0.1, 30: 0.06}
PARTS = "w", "v", "w_velocity"
NUMBERS = 4e7  # member-steps times weights, in one reference
LONGEST = 20  # seconds for one answer


def dot(a, b):
    return (a * b).sum(axis=0)


class Case:
    """A random model. Its arrays have the weights first, so one formula serves both sides."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.rule, self.noise = rng.choice(RULES), rng.choice(["gaussian", "skewed", "markov"])
        self.verb = rng.choice(["evolve", "stationary", "first_passage"], p=[0.4, 0.4, 0.2])
        self.size = rng.choice(list(SIZES), p=list(SIZES.values()))
        self.decay = rng.uniform(0.3, 0.9) * (rng.random() < 0.15)
        self.std, self.stay = rng.uniform(0.3, 1.5), rng.uniform(0.6, 0.95)
        self.slopes = rng.uniform(0.6, 1.5, self.size)
        self.coupling, self.offset = rng.uniform(-0.4, 0.4), rng.uniform(-0.3, 0.3)
        limit = 2 / (self.size + 2) if self.rule == "lms" else 1.3
        tiny = 0.002 if self.size < 10 else 0.006
        self.rate = np.exp(rng.uniform(np.log(tiny), np.log(1.3 * limit)))
        self.gain = self.rate * (1 - self.decay)
        self.start = rng.normal(size=self.size) * rng.choice([0.1, 1])
        width = self.std * np.sqrt(self.rate / 2)
        self.wall = -rng.uniform(0, 2) * width if rng.random() < 0.15 else -np.inf
        self.start = np.maximum(self.start, self.wall)
        self.steps = np.unique(np.ceil(np.array([0.3, 1, 4]) / self.rate)).astype(int)
        self.exit = self.offset + rng.uniform(1, 3) * width
        if self.verb == "first_passage":
            self.start[0] = max(self.offset - rng.uniform(0, 2) * width, self.wall)
            if self.rule == "double well":
                self.start[0], self.wall, self.exit = -1, -np.inf, -1 + rng.uniform(1, 2.5) * width

    def q(self, w, z, x, current):
        e = (z**2 - 1) / np.sqrt(2) if self.noise == "skewed" else z
        e = self.std * (0.6 * e + 0.8 * (2 * current - 1) if self.noise == "markov" else e)
        v = w - self.offset
        pull = (self.slopes * v.T).T + self.coupling * v[np.arange(self.size) - 1] * (self.size > 1)
        match self.rule:
            case "affine":
                return e - pull
            case "lms":
                return x * (e[0] - dot(x, v))
            case "cubic":
                return e - pull - v**3 + self.coupling * v**2
            case "saturating":
                return np.tanh(e - pull)
            case "sign":
                return np.sign(e - pull)
        return e + w - w**3 + self.offset / 2

    def model(self):
        fields = {
            "z": mf.Normal(mean=np.zeros(self.size)),
            "x": mf.Normal(mean=np.zeros(self.size)),
        }
        chain = mf.MarkovChain([[self.stay, 1 - self.stay], [1 - self.stay, self.stay]])
        steady = mf.Independent(current=mf.Discrete([0]))
        data = mf.Independent(chain if self.noise == "markov" else steady, **fields)
        walls = {"w": mf.Box(low=self.wall)} if np.isfinite(self.wall) else None
        if not self.decay:
            rule = mf.rule(lambda w, z, x, current: self.q(w, z, x, current))
            return mf.Ensemble(
                rule, data, mf.Constant(self.gain), initial=self.start, projection=walls
            )

        @mf.rule(state=("w", "v"))
        def heavy_ball(w, v, z, x, current):
            velocity = self.decay * v + self.q(w, z, x, current)
            return {"w": velocity, "v": velocity - v}

        gains = {"w": mf.Constant(self.gain), "v": mf.Constant(1)}
        start = {"w": self.start, "v": 0 * self.start}
        return mf.Ensemble(heavy_ball, data, gains, initial=start, projection=walls)

    def states(self, members, steps):
        """The weights, and any velocities below them, after each step."""
        rng, w = self.rng, np.repeat(self.start[:, None], members, axis=1)
        v, current = 0 * w, rng.random(members) < 0.5
        for _ in range(steps):
            x = rng.normal(size=w.shape) if self.rule == "lms" else None
            z = rng.normal(size=(1, members) if self.rule == "lms" else w.shape)
            v = self.decay * v + self.q(w, z, x, current)
            w = np.maximum(w + self.gain * v, self.wall)
            if self.noise == "markov":
                current = current ^ (rng.random(members) > self.stay)
            yield np.vstack([w, v]) if self.decay else w

    @np.errstate(all="ignore")
    def reference(self, numbers=NUMBERS):
        """Figures and their standard errors, by name; None if the simulation cannot tell."""
        steps = {"evolve": self.steps[-1], "stationary": int(60 / self.rate + 2000)}
        steps = steps.get(self.verb, int(200 / self.rate + 2000))
        members = int(np.clip(numbers / (steps * self.size), 64, 200_000))
        states = enumerate(self.states(members, steps), 1)

        def averaged(samples):
            return samples.mean(axis=-1), samples.std(axis=-1) / np.sqrt(members)

        if self.verb == "first_passage":
            times = np.full(members, np.inf if self.start[0] < self.exit else 0)
            for n, w in states:
                times[np.isinf(times) & ~(w[0] < self.exit)] = n
                if np.isfinite(times).all():
                    return {"passage": averaged(times)}
            return None
        if self.verb == "evolve":
            w = np.array([w for n, w in states if n in self.steps])
            return {"mean": averaged(w), "variance": averaged((w - w.mean(-1, keepdims=True)) ** 2)}
        sums, trend, crossed = 0.0, 0.0, np.zeros(members, bool)
        for n, w in states:
            sums += np.array([w, w**2]) if n > steps // 2 else 0.0
            trend += w[0] * (n - 0.75 * steps - 0.5) if n > steps // 2 else 0.0
            crossed |= w[0] * self.start[0] < 0 if n > steps // 2 else False
        first, second = sums / (steps - steps // 2)
        mean = first.mean(axis=-1, keepdims=True)
        is_mixed = first.std(axis=-1).max() < 0.3 and crossed.any()
        is_mixed &= abs(trend.mean()) < 3 * averaged(trend)[1]
        if self.rule == "double well" and np.isfinite(mean).all() and not is_mixed:
            return None
        squares = second - 2 * mean * first + mean**2
        return {"mean": averaged(first), "variance": averaged(squares)}

    def answer(self, propagator, **asked):
        model = self.model()
        if self.verb == "first_passage":
            steps = [10**6] if isinstance(propagator, mf.MonteCarlo) else None
            leaves = {"w_0": (-np.inf, self.exit)}
            return model.first_passage(propagator, leaves=leaves, steps=steps, **asked)
        if self.verb == "evolve":
            return model.evolve(propagator, steps=self.steps, **asked)
        return model.stationary(propagator, **asked)


class Signals(Case):
    """The same rules, on data with a history."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.data = rng.choice(["filtered", "recorded", "controlled"], p=[0.5, 0.25, 0.25])
        self.noise = "markov" if self.data == "controlled" else rng.choice(["gaussian", "skewed"])
        self.verb, self.wall = rng.choice(["evolve", "stationary"]), -np.inf
        self.decay = rng.uniform(0.3, 0.9) * (rng.random() < 0.3)
        self.rate = self.rate if rng.random() < 0.3 else np.exp(rng.uniform(-6.5, -3.5))
        self.gain = self.rate * (1 - self.decay)
        self.steps = np.unique(np.ceil(np.array([0.3, 1, 4]) / self.rate)).astype(int)
        self.pole = rng.uniform(-0.6, 0.9)
        self.filter = {"b": [np.sqrt(1 - self.pole**2)], "a": [1, -self.pole]}
        white = rng.normal(size=(2, self.size, rng.choice([40, 1000, 30_000])))
        self.tape = scipy.signal.lfilter(**self.filter, x=white)

    def leaving(self, current, w):
        return (1 - self.stay) * (1 + 0.8 * np.tanh(w[0]) * (2 * current - 1))

    def row(self, current, w):
        up = np.where(current, 1 - self.leaving(current, w), self.leaving(current, w))
        return np.array([1 - up, up])

    def model(self):
        normal, steady = mf.Normal(mean=np.zeros(self.size)), mf.Discrete([0])
        if self.data == "controlled":
            data = mf.Independent(mf.ControlledChain(self.row, states=2), z=normal, x=normal)
        elif self.data == "recorded":
            tape = mf.Trajectory({"z": self.tape[0].T, "x": self.tape[1].T})
            data = mf.Independent(tape, current=steady)
        else:
            data = mf.Independent(e=normal, u=mf.Normal(), current=steady)
            data = data.filtered("e", **self.filter, name="z").filtered(
                "u", **self.filter, name="c"
            )
            data = data.delay_line("c", taps=self.size, name="x")
        rule = mf.rule(lambda w, z, x, current: self.q(w, z, x, current))
        rule = rule.with_momentum(self.decay) if self.decay else rule
        return mf.Ensemble(rule, data, self.gain, initial=self.start)

    def states(self, members, steps):
        rng, w = self.rng, np.repeat(self.start[:, None], members, axis=1)
        v, current, (b,) = 0 * w, np.zeros(members, int), self.filter["b"]
        z, x = rng.normal(size=(2, *w.shape))
        for k in range(1, self.size):
            x[k] = self.pole * x[k - 1] + b * x[k]
        row = rng.integers(self.tape.shape[2], size=members)
        for n in range(steps):
            if self.data == "recorded":
                z, x = self.tape.take(row + n, axis=2, mode="wrap")
            elif self.data == "controlled":
                z, x = rng.normal(size=(2, *w.shape))
            else:
                z = self.pole * z + b * rng.normal(size=w.shape)
                x = np.vstack([self.pole * x[0] + b * rng.normal(size=members), x[:-1]])
            v = self.decay * v + self.q(w, z, x, current)
            if self.data == "controlled":
                current = current ^ (rng.random(members) < self.leaving(current, w))
            w = w + self.gain * v
            yield np.vstack([w, v]) if self.decay else w


def methods(case):
    found = {
        "Auto": mf.Auto(),
        "MonteCarlo": mf.MonteCarlo(seed=int(case.std * 1e6), threads=1, progress=False),
        "FluidLimit": mf.FluidLimit(),
        "PerturbativeOU": mf.PerturbativeOU(),
        "ExactMoments": mf.ExactMoments(),
        "Splitting": mf.Splitting(seed=int(case.std * 1e6), threads=1, progress=False),
    }
    if case.size <= 2 and type(case) is Case:  # higher orders and grids take long with more weights
        found |= {
            "PerturbativeOU(order=2)": mf.PerturbativeOU(order=2),
            "KramersMoyal": mf.KramersMoyal(),
            "KramersMoyal(central)": mf.KramersMoyal(diffusion="central"),
            "KramersMoyal(order=4)": mf.KramersMoyal(order=4),
            "MasterEquation": mf.MasterEquation(),
            "ExactPiecewise": mf.ExactPiecewise(),
        }
    return found


@np.errstate(all="ignore")
def judge(result, reference):
    """How one answer fares. Errors are in units of each figure's scale."""
    figures = []
    for name, (true, stderr) in reference.items():
        if name == "passage":
            got, stated, scale = (
                result.passage_mean.values,
                result.passage_mean_uncertainty.values,
                max(true, 1),
            )
        else:
            got, stated = (
                np.concatenate(
                    [result[key] for x in PARTS if (key := f"{x}_{name}{end}") in result], -1
                )
                for end in ("", "_uncertainty")
            )
            scale = np.maximum(reference["variance"][0], 1e-14) ** (0.5 if name == "mean" else 1)
        figures.append(np.reshape([abs(got - true), stderr, stated], (3, -1)) / np.ravel(scale))
    error, stderr, stated = np.hstack(figures)
    sure = np.nan_to_num(error - 3 * stderr, nan=np.inf, posinf=np.inf)
    warned = not mf.analysis.diagnostics(result).query("code != 'variance_left_out'").empty
    is_covered = ~(stated + 1e-6 < sure)
    if result.method in ("MonteCarlo", "Splitting"):  # two standard errors are a claim per figure
        covered = is_covered.mean()
    else:  # where the reference diverged there is no error to cover, and a warning must do
        covered = is_covered.all() or (warned and np.isinf(sure).any())
    is_measured = np.isfinite(sure) & (error > 5 * stderr + 1e-6)
    return {
        "warned": warned,
        "sure": sure.max(),
        "far": sure.max() > 0.15,
        "near": bool(np.all(error < 0.05)),
        "covered": float(covered),
        "ratio": np.median((stated / error)[is_measured]) if is_measured.any() else np.nan,
        "error": error.max(),
        "stated": stated.max(),
    }


class CutOff(BaseException):
    """An answer took too long."""


def cut_off(*_):
    raise CutOff


def trial(seed, numbers=NUMBERS, longest=0, kind=Case):
    """One row for each answer about one model."""
    case, rows = kind(seed), []
    if not (reference := case.reference(numbers)):
        return []
    for name, propagator in methods(case).items():
        with warnings.catch_warnings(action="ignore", category=mf.AccuracyWarning):
            start = time.perf_counter()
            try:
                signal.setitimer(signal.ITIMER_PROF, longest * (name != "Auto"))
                verdict = judge(case.answer(propagator), reference)
            except CutOff:
                verdict = {"cut": True}
            except (mf.UnsupportedError, mf.ConvergenceError) as error:
                verdict = {"refused": str(error)}
            signal.setitimer(signal.ITIMER_PROF, 0)
        rows.append(
            {"seed": seed, "method": name, "seconds": time.perf_counter() - start} | verdict
        )
    return rows


def summary(answers):
    return pd.Series(
        {
            "answers": len(answers),
            "far off": answers.far.sum(),
            "of which silent": (answers.far & ~answers.warned).sum(),
            "covered, %": 100 * answers.covered.mean(),
            "median ratio": answers.ratio.dropna().median()
            if answers.ratio.notna().any()
            else np.nan,
            "within 5%": answers.near.sum(),
            "of which warned": (answers.near & answers.warned).sum(),
        }
    )


def answered(rows):
    return pd.DataFrame([x for x in rows if "far" in x])


def report(rows):
    answers = answered(rows)
    table = answers.groupby("method").apply(summary, include_groups=False)
    table.loc["all theory but FluidLimit"] = summary(
        answers[~answers.method.isin(["Auto", "MonteCarlo", "FluidLimit"])]
    )
    table.loc["all"] = summary(answers)
    print(f"{answers.seed.nunique()} models\n{table.round(1).to_string()}")
    print(f"{sum('cut' in x for x in rows)} answers were cut off")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signals", action="store_true")
    parser.add_argument("--save", help="a CSV file for all the answers, and the refusals")
    options, rows, done = parser.parse_args(), [], 0
    with ProcessPoolExecutor(2, None, signal.signal, (signal.SIGPROF, cut_off)) as pool:
        seeds = [(options.seed, k) for k in range(2 * options.models)]
        kind = Signals if options.signals else Case
        for own in pool.map(partial(trial, longest=LONGEST, kind=kind), seeds):
            rows += own
            if options.save:
                pd.DataFrame(rows).to_csv(options.save)
            if (done := done + bool(own)) == options.models:
                pool.shutdown(cancel_futures=True)
                break
    report(rows)
