"""Random models, each with a plain NumPy simulation of it."""

import functools

import numpy as np
import scipy

import masterflow as mf

RULES = ["affine", "lms", "cubic", "saturating", "sign", "double well"]
SIZES = {1: 0.5, 2: 0.14, 3: 0.1, 5: 0.1, 10: 0.1, 30: 0.06}
PARTS = "w", "v", "w_velocity"
NUMBERS = 4e7  # member-steps times weights, in one reference


def dot(a, b):
    return (a * b).sum(axis=0)


class Case:
    """A random model. Its arrays have the weights first, so one formula serves both sides."""

    is_symmetric = False  # then both wells of a double well weigh the same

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

        def rolled(q, velocity):
            return self.decay * velocity + q, {"velocity": self.decay * velocity + q}

        if int(self.decay * 1e6) % 2:  # the same law, through wrappers
            rule = mf.rule(lambda w, z, x, current: self.q(w, z, x, current) + w / 4)
            rule = rule.with_weight_decay(1 / 4).transformed(rolled, velocity=0)
            return mf.Ensemble(rule, data, self.gain, initial=self.start, projection=walls)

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

    @functools.cached_property
    def request(self):
        """What is asked beside the moments: for half the models, a tail and some bins."""
        rng = np.random.default_rng(int(self.std * 1e9))
        if self.verb == "first_passage" or rng.random() < 0.5:
            return None, None
        centre = np.sign(self.start[0]) if self.rule == "double well" else self.offset
        width = self.std * np.sqrt(self.rate / 2)
        edges = centre + width * np.linspace(-4, 4, 9) + 0.0137 * self.gain  # off any lattice
        return edges[4] + rng.uniform(0, 5) * width, edges if rng.random() < 0.6 else None

    def _marks(self, first):
        """The indicators of the tail and of the cells, as (figure, member)."""
        level, edges = self.request
        marks = [] if level is None else [first > level]
        if edges is not None:
            marks += [*((edges[:-1, None] <= first) & (first < edges[1:, None]))]
            marks += [~np.any(marks[1:], axis=0)]
        return np.reshape(marks, (-1, len(first)))

    def _passage(self, states, members):
        times = np.full(members, np.inf if self.start[0] < self.exit else 0)
        for n, w in states:
            times[np.isinf(times) & ~(w[0] < self.exit)] = n
            if np.isfinite(times).all():
                return {
                    "passage_mean": times,
                    "passage_variance": (times - times.mean()) ** 2,
                    "survival": times > self.steps[:, None],
                }
        return None

    def _transient(self, states):
        w = np.array([w for n, w in states if n in self.steps])
        return {
            "mean": w,
            "variance": (w - w.mean(-1, keepdims=True)) ** 2,
            # A member is in no cell once any of its weights has diverged.
            "marks": np.array([self._marks(x[0] + 0 * x.sum(axis=0)) for x in w]),
            "diverged": ~np.isfinite(w).all(axis=1),
        }

    def _stationary(self, states, steps):
        """Each member's averages over the second half of its run."""
        sums, marks, trend, side, crossed, count = 0.0, 0.0, 0.0, 0.0, False, 0
        for n, w in states:
            if n > steps // 2 and n % 3 == 0:
                sums += np.array([w, w**2, w * w[0]])
                marks += self._marks(w[0])
                trend += w[0] * (n - 0.75 * steps)
                side = side if count else w[0]
                crossed |= w[0] * side < 0  # a member that began in the other well shows nothing
                count += 1
        first, second, product = sums / count
        mean = first.mean(axis=-1, keepdims=True)
        is_mixed = first.std(axis=-1).max() < 0.3 and crossed.any()
        is_mixed &= abs(trend.mean()) < 3 * trend.std() / np.sqrt(len(trend))
        has_wells = self.rule == "double well" and not self.is_symmetric
        if has_wells and np.isfinite(mean).all() and not is_mixed:
            return None
        return {
            "mean": first,
            "variance": second - 2 * mean * first + mean**2,
            "covariance": (product - mean * first[0] - mean[0] * first + mean * mean[0])[1:2],
            "marks": marks / count,
        }

    @np.errstate(all="ignore")
    def reference(self, numbers=NUMBERS):
        """Figures and their standard errors, by name; None if the simulation cannot tell."""
        steps = {"evolve": self.steps[-1], "stationary": int(60 / self.rate + 2000)}
        steps = steps.get(self.verb, int(200 / self.rate + 2000))
        members = int(np.clip(numbers / (steps * self.size), 64, 200_000))
        states = enumerate(self.states(members, steps), 1)
        if self.verb == "first_passage":
            samples = self._passage(states, members)
        elif self.verb == "evolve":
            samples = self._transient(states)
        else:
            samples = self._stationary(states, steps)
        found = {}
        for name, x in (samples or {}).items():
            stderr = x.std(axis=-1) / np.sqrt(members)
            if name in ("marks", "diverged", "survival"):  # it has its own unmet events
                stderr = np.hypot(stderr, 1 / members / (1 + 9 * (self.verb == "stationary")))
            found[name] = x.mean(axis=-1), stderr
        return found

    def answer(self, propagator, **asked):
        model = self.model()
        if self.verb == "first_passage":
            if isinstance(propagator, mf.MonteCarlo):
                asked["steps"] = [*asked.get("steps", ()), 10**6]
            leaves = {"w_0": (-np.inf, self.exit)}
            return model.first_passage(propagator, leaves=leaves, **asked)
        if self.verb == "evolve":
            return model.evolve(propagator, steps=self.steps, **asked)
        return model.stationary(propagator, **asked)

    def asked(self):
        """The arguments for all the figures of the reference."""
        if self.verb == "first_passage":  # the curve of a grid in two dimensions takes long
            return {"steps": self.steps} if self.size != 2 else {}
        level, edges = self.request
        asked = {} if level is None else {"observe": {"tail": lambda w: w[0] > level}}
        return asked | ({} if edges is None else {"bins": {"w_0": edges}})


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


class Awkward(Case):
    """The same rules, on data with long tails, outliers or a sharp filter; or in equal wells."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.data = rng.choice(["student", "laplace", "lognormal", "outliers", "filter", "wells"])
        self.noise, self.decay, self.gain = "gaussian", 0.0, self.rate
        self.law = {
            "student": scipy.stats.t(rng.choice([2, 3, 4, 6])),
            "laplace": scipy.stats.laplace(scale=0.5**0.5),
            "lognormal": scipy.stats.lognorm(s := rng.uniform(0.4, 1.2), loc=-np.exp(s**2 / 2)),
        }.get(self.data, scipy.stats.norm())
        self.table = rng.normal(size=(rows := int(10 ** rng.uniform(2.5, 5)), self.size))
        self.table[rng.integers(rows, size=2), 0] = rng.uniform(0.3, 4, 2) * np.sqrt(rows)
        order, cutoff = rng.integers(2, 9), 10 ** rng.uniform(-1.5, -0.5)
        designs = [("butter", {}), ("cheby1", {"rp": 1}), ("ellip", {"rp": 1, "rs": 50})]
        kind, ripples = designs[rng.integers(3)]
        b, self.a = scipy.signal.iirfilter(order, cutoff, btype="low", ftype=kind, **ripples)
        self.b = b / np.sqrt(cutoff)
        if self.data == "wells":
            self.rule, self.verb, self.is_symmetric = "double well", "stationary", True
            self.offset, self.wall = 0.0, -np.inf
        if self.data == "filter":
            self.gain = self.rate = self.rate * cutoff**0.5
            self.verb = rng.choice(["evolve", "stationary"])

    def model(self):
        normal = mf.Normal(mean=np.zeros(self.size))
        data = mf.Independent(x=normal, current=mf.Discrete([0]))
        if self.data == "outliers":
            data = mf.Independent(data, mf.Empirical({"z": self.table}))
        elif self.data == "filter":
            data = mf.Independent(data, u=normal).filtered("u", b=self.b, a=self.a, name="z")
        elif self.data == "wells":
            data = mf.Independent(data, z=normal)
        else:
            settings = self.law.kwds | {"loc": np.full(self.size, self.law.kwds.get("loc", 0.0))}
            data = mf.Independent(data, z=self.law.dist(*self.law.args, **settings))
        walls = mf.Box(low=self.wall) if np.isfinite(self.wall) else None
        rule = mf.rule(lambda w, z, x, current: self.q(w, z, x, current))
        return mf.Ensemble(rule, data, self.gain, initial=self.start, projection=walls)

    def _noise(self, shape):
        """That of one step after another."""
        rng, memory = self.rng, np.zeros((len(self.a) - 1, *shape))
        if self.data == "filter":  # it starts in its stationary law
            sections = scipy.signal.tf2sos(self.b, self.a)
            slowest = abs(scipy.signal.sos2zpk(sections)[1]).max()
            memory = np.zeros((len(sections), 2, *shape))
            for _ in range(int(-0.6 / np.log(slowest)) + 2):
                _, memory = scipy.signal.sosfilt(sections, rng.normal(size=(10, *shape)), 0, memory)
        while True:
            if self.data == "filter":
                z, memory = scipy.signal.sosfilt(sections, rng.normal(size=(10, *shape)), 0, memory)
                yield from z
            elif self.data == "outliers":
                yield self.table[rng.integers(len(self.table), size=shape[1])].T
            else:
                yield from self.law.rvs((10, *shape), random_state=rng)

    def states(self, members, steps):
        rng, w = self.rng, np.repeat(self.start[:, None], members, axis=1)
        if self.is_symmetric:
            w = w * rng.choice([-1, 1], w.shape)
        for _, z in zip(range(steps), self._noise(w.shape), strict=False):
            x = rng.normal(size=w.shape) if self.rule == "lms" else None
            w = np.maximum(w + self.gain * self.q(w, z, x, 0), self.wall)
            yield w

    def reference(self, numbers=NUMBERS):
        """A simulation does not show that a variance is infinite."""
        if self.data == "filter":  # its warm-up is dear
            numbers = min(numbers / 4, 1e4 * (self.steps[-1] if self.verb == "evolve" else np.inf))
        found = super().reference(numbers)
        is_passed_on = self.data == "student" and self.rule in ("affine", "lms")
        if is_passed_on and self.law.args == (2,) and "variance" in found:
            found["variance"][0][...] = np.inf
            found.pop("covariance", None)
        return found


def random_case(seed):
    """Of any kind."""
    kinds = [Case, Case, Awkward, Awkward, Signals]
    return kinds[seed[-1] % len(kinds)](seed)


def methods(case):
    found = {
        "Auto": mf.Auto(),
        "MonteCarlo": mf.MonteCarlo(seed=int(case.std * 1e6), threads=1, progress=False),
        "FluidLimit": mf.FluidLimit(),
        "PerturbativeOU": mf.PerturbativeOU(),
        "ExactMoments": mf.ExactMoments(),
        "DeterministicEquivalent": mf.DeterministicEquivalent(),
        "Splitting": mf.Splitting(seed=int(case.std * 1e6), threads=1, progress=False),
    }
    if (
        case.size <= 2 and type(case) is not Signals
    ):  # higher orders and grids take long with more weights
        found |= {
            "PerturbativeOU(order=2)": mf.PerturbativeOU(order=2),
            "KramersMoyal": mf.KramersMoyal(),
            "KramersMoyal(central)": mf.KramersMoyal(diffusion="central"),
            "KramersMoyal(order=4)": mf.KramersMoyal(order=4),
            "MasterEquation": mf.MasterEquation(),
            "ExactPiecewise": mf.ExactPiecewise(),
        }
    return found
