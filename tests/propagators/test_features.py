"""Each propagator on each feature of a model: it agrees with a plain NumPy loop where it must
answer, and refuses the rest.
"""

import functools
import warnings

import attrs
import numpy as np
import pytest

import masterflow as mf
from masterflow._problem.features import Feature
from support import ROOT, manual, simulation

pytestmark = pytest.mark.slow
EXTENSIONS = manual("extending.md", "model = ")
PROPAGATORS = {
    "MonteCarlo": simulation(),
    "FluidLimit": mf.FluidLimit(),
    "PerturbativeOU": mf.PerturbativeOU(),
    "ExactMoments": mf.ExactMoments(),
    "ExactPiecewise": mf.ExactPiecewise(),
    "KramersMoyal": mf.KramersMoyal(diffusion="central"),
    "MasterEquation": mf.MasterEquation(),
    "Splitting": mf.Splitting(members=250, seed=0),
    "Langevin": EXTENSIONS["Langevin"](particles=1000),
}
GAIN, STEPS, MEMBERS = 1 / 16, 24, 50_000
STICKY = np.array([[0.7, 0.3], [0.6, 0.4]])
TAPE = np.array([1.0, 0, 0])


class Plain:
    """w relaxes to 1 from 1/2, in unit noise. A subclass adds one feature, to both descriptions."""

    feature = row = None
    quantity, noise = "w", mf.Independent(z=mf.Normal())

    def __init__(self, squash):
        self.squash = squash

    def q(self, w, z):
        return self.squash(1 + z - w)

    def model(self, rule=None, data=None, schedule=None, **options):
        rule, options = rule or mf.rule(self.q), {"initial": 0.5} | options
        return mf.Ensemble(rule, data or self.noise, schedule or mf.Constant(GAIN), **options)

    def start(self, rng):
        self.w = np.full(MEMBERS, 0.5)

    def step(self, n, z, rng):
        self.w = self.w + GAIN * self.q(self.w, z)


class Varying(Plain):
    feature, row = Feature.VARYING_GAIN, "Varying gains"

    def model(self):
        return super().model(schedule=mf.Staircase(GAIN, every=8))

    def step(self, n, z, rng):
        self.w = self.w + GAIN / 2 ** (n // 8) * self.q(self.w, z)


class Pair(Plain):
    """w relaxes to u, which relaxes to 1."""

    feature, gain = Feature.SEVERAL_COMPONENTS, GAIN

    def both(self, u, w, z, e):
        return {"u": self.q(u, e), "w": self.squash(u + z - w)}

    def model(self):
        data, rule = mf.Independent(self.noise, e=mf.Normal()), mf.rule(self.both, state=("u", "w"))
        return super().model(rule, data, {"u": mf.Constant(self.gain), "w": mf.Constant(GAIN)})

    def start(self, rng):
        self.u = self.w = np.full(MEMBERS, 0.5)

    def step(self, n, z, rng):
        q = self.both(self.u, self.w, z, rng.normal(size=MEMBERS))
        self.u, self.w = self.u + self.gain * q["u"], self.w + GAIN * q["w"]


class GainPerPart(Pair):
    feature, row, gain = Feature.GAIN_PER_PART, "One gain per part", GAIN / 2


class Fast(Pair):
    feature, row, gain = Feature.FAST_PART, "Fast part", 1

    def both(self, u, w, z, e):
        return {"u": self.squash(e / 2 - u / 2), "w": self.squash(1 + u / 4 + z - w)}


class Averaged(Plain):
    row, quantity = "Averaged part", "w_average"

    def model(self):
        return super().model().averaged()

    def step(self, n, z, rng):
        self.w_average = (n * getattr(self, "w_average", 0) + self.w) / (n + 1)
        super().step(n, z, rng)


class Markov(Plain):
    feature, row = Feature.MARKOV_DATA, "`MarkovChain`"

    def shifted(self, w, z, current):
        return self.q(w, z + current)

    def model(self, data=None):
        data = mf.Independent(data or mf.MarkovChain(STICKY), self.noise)
        return super().model(mf.rule(self.shifted), data)

    def start(self, rng):
        super().start(rng)
        self.current = 1 * (rng.random(MEMBERS) < 1 / 3)

    def step(self, n, z, rng):
        super().step(n, z + self.current, rng)
        self.current = 1 * (rng.random(MEMBERS) < STICKY[self.current, 1])


class Recorded(Markov):
    feature, row = Feature.RECORDED_DATA, "`Trajectory`"

    def model(self):
        return super().model(mf.Trajectory({"current": TAPE}))

    def step(self, n, z, rng):
        Plain.step(self, n, z + TAPE[(np.arange(MEMBERS) + n) % 3], rng)


class TwoChains(Markov):
    feature, row = Feature.SEVERAL_CHAINS, "Several of them"

    def shifted(self, w, z, current, taped):
        return self.q(w, z + current + taped)

    def model(self):
        return super().model(mf.Independent(mf.MarkovChain(STICKY), mf.Trajectory({"taped": TAPE})))

    def step(self, n, z, rng):
        super().step(n, z + TAPE[(np.arange(MEMBERS) + n) % 3], rng)


class Splitting(Markov):
    feature, row = Feature.SPLITTING_DATA, "A chain that splits"

    def model(self):
        return super().model(mf.MarkovChain(np.eye(2), initial=[2 / 3, 1 / 3]))

    def step(self, n, z, rng):
        Plain.step(self, n, z + self.current, rng)


class Filtered(Plain):
    feature, row = Feature.FILTERED_DATA, "`filtered`, `delay_line`"

    def model(self):
        data = self.noise.filtered("z", b=[0.9, 0.2], name="y")
        return super().model(mf.rule(lambda w, y, z: self.q(w, y)), data)

    def start(self, rng):
        super().start(rng)
        self.earlier = rng.normal(size=MEMBERS)

    def step(self, n, z, rng):
        super().step(n, 0.9 * z + 0.2 * self.earlier, rng)
        self.earlier = z


class Steered(Markov):
    feature, row = Feature.CONTROLLED_DATA, "`ControlledChain`"

    def rising(self, current, w):
        return 0.3 + 0.1 * current + 0.1 * np.tanh(w - 1)

    def model(self):
        def transition(current, w):
            return np.array([1 - self.rising(current, w), self.rising(current, w)])

        return super().model(mf.ControlledChain(transition, states=2, initial=[2 / 3, 1 / 3]))

    def step(self, n, z, rng):
        following = 1 * (rng.random(MEMBERS) < self.rising(self.current, self.w))
        Plain.step(self, n, z + self.current, rng)
        self.current = following


class Shuffled(Markov):
    feature, row = Feature.RESHUFFLED_DATA, "`Reshuffled`"

    def model(self):
        return super().model(mf.Reshuffled({"current": TAPE}))

    def step(self, n, z, rng):
        self.place = self.place if n % 3 else rng.integers(3, size=MEMBERS)
        Plain.step(self, n, z + (self.place == n % 3), rng)


class Clocked(Plain):
    feature, row = Feature.CLOCK, "`Clock`, `adam`, `step` in `transformed`"

    def model(self):
        rule = mf.rule(lambda w, z, n: self.q(w, z + (n > 9)))
        return super().model(rule, mf.Independent(self.noise, mf.Clock()))

    def step(self, n, z, rng):
        super().step(n, z + (n > 9), rng)


class Adaptive(Plain):
    feature, row = Feature.ADAPTIVE_STEP, "`rmsprop`"

    def model(self):
        return super().model(mf.rule(self.q).rmsprop())

    def step(self, n, z, rng):
        self.s = 0.9 * getattr(self, "s", 0) + 0.1 * (q := self.q(self.w, z)) ** 2
        self.w = self.w + GAIN * q / (np.sqrt(self.s) + 1e-8)


class Projected(Plain):
    feature, row = Feature.PROJECTION, "`Box`"

    def q(self, w, z):
        return self.squash(1.5 + z - w)

    def model(self):
        return super().model(projection=mf.Box(high=1))

    def step(self, n, z, rng):
        self.w = np.minimum(self.w + GAIN * self.q(self.w, z), 1)


class Wrapped(Plain):
    """Some members cross the seam."""

    feature, row = Feature.PERIODIC, "`Periodic`"

    def q(self, w, z):
        return self.squash(z - np.sin(np.pi * (w - 0.7)) / 2)

    def model(self):
        return super().model(projection=mf.Periodic(low=-0.7, high=1.3))

    def step(self, n, z, rng):
        self.w = (self.w + GAIN * self.q(self.w, z) + 0.7) % 2 - 0.7


class RandomStart(Plain):
    feature, row = Feature.RANDOM_START, "Random start"

    def model(self):
        return super().model(initial=mf.Discrete([0.25, 0.5, 0.75]))

    def start(self, rng):
        self.w = rng.choice([0.25, 0.5, 0.75], MEMBERS)


class Jump(Plain):
    feature, row = Feature.JUMP, "A jump in the mean of Q"

    def q(self, w, z):
        return self.squash(z + np.where(w < 0.9, 0.5, -0.25))


class Branch(Jump):
    feature, row = Feature.BRANCH, "A Python `if` on the state"
    noise = mf.Independent(z=mf.Discrete([-1, 0, 1]))

    def model(self):
        return super().model(mf.rule(lambda w, z: self.squash(z + (0.5 if w < 0.9 else -0.25))))

    def step(self, n, z, rng):
        super().step(n, rng.integers(-1, 2, MEMBERS), rng)


class OwnMeasure(Plain):
    def model(self):
        return super().model(mf.rule(lambda w, x: self.q(w, x)), EXTENSIONS["Contaminated"](0.25))

    def step(self, n, z, rng):
        super().step(n, z * np.where(rng.random(MEMBERS) < 0.25, 3, 1), rng)


CASES = [Plain, Varying, Pair, GainPerPart, Fast, Averaged, Markov, Recorded, TwoChains, Splitting]
CASES += [Projected, Wrapped, RandomStart, Jump, Branch, OwnMeasure]
CASES += (BEYOND := [Filtered, Steered, Shuffled, Clocked, Adaptive])
SQUASHES = [np.positive, np.sign]  # a density, and a lattice


SMOOTH = {Plain, Varying, Pair, GainPerPart, OwnMeasure}
# What each method must answer, from its mathematics. It must refuse the rest.
TREATS = {
    "MonteCarlo": set(CASES),
    "FluidLimit": SMOOTH | {Averaged, Markov, Recorded, TwoChains, Projected, *BEYOND[:3]},
    "PerturbativeOU": SMOOTH
    | {Fast, Averaged, Markov, Recorded, RandomStart, Filtered, Steered, Adaptive},
    "ExactMoments": set(CASES) - {Projected, Wrapped, Jump, Branch, *BEYOND[1:]},
    "ExactPiecewise": set(CASES) - {Averaged, TwoChains, Wrapped, *BEYOND},
    "KramersMoyal": SMOOTH | {Projected, Wrapped, RandomStart, Jump, Branch},
    "MasterEquation": set(CASES) - {Averaged, TwoChains, *BEYOND[:4]},
    "Splitting": set(CASES) - {Splitting, Shuffled, Clocked},
    "Langevin": SMOOTH | {Averaged, RandomStart},
}
LACKS = {
    "FluidLimit": {"first_passage"},
    "PerturbativeOU": {"first_passage"},
    "ExactMoments": {"first_passage"},
    "Splitting": {"evolve", "stationary"},
    "Langevin": {"stationary", "first_passage"},
}


def must_answer(verb, case, name):
    """The squashes for which a refusal would be a fault."""
    needs_constant_gain = verb == "stationary" or (verb == "first_passage" and name != "MonteCarlo")
    if case not in TREATS[name] or verb in LACKS.get(name, ()):
        return set()
    if (needs_constant_gain and case in (Varying, Averaged)) or (verb, case) == (
        "stationary",
        Clocked,
    ):
        return set()
    if name not in ("Auto", "MonteCarlo", "Splitting") and case in (Filtered, Steered):
        return {np.positive}  # no free noise blurs their jump
    if (name, case) == (
        "MasterEquation",
        Adaptive,
    ):  # the grid of a passage reaches squares below 0
        return {np.sign} if verb == "first_passage" else set(SQUASHES)
    if (name, case, verb) == ("KramersMoyal", Wrapped, "first_passage"):  # one exit is the seam
        return set()
    # Finite data make a lattice of `Branch` unsquashed, and an `if` hides any lattice from a grid.
    only = {
        "ExactPiecewise": {np.sign},
        "MasterEquation": {np.positive},
        "ExactMoments": {np.positive},
    }
    return only[name] if name in only and case is not Branch else set(SQUASHES)


ROUGH = Projected, Jump, Branch
SMALL_GAIN = {"FluidLimit", "PerturbativeOU", "KramersMoyal", "Langevin"}
EXIT = 0.78
REQUESTS = {
    "evolve": {"steps": [STEPS]},
    "stationary": {},
    "first_passage": {"steps": [STEPS], "leaves": {"w": (-np.inf, EXIT)}},
}


@functools.cache
def looped(case, squash, steps):
    """The members' values at the last two steps, and the largest that w has been."""
    loop, rng, peak = case(squash), np.random.default_rng(1), -np.inf
    loop.start(rng)
    for n in range(steps):
        before = getattr(loop, loop.quantity, None)
        loop.step(n, rng.normal(size=MEMBERS), rng)
        peak = np.maximum(peak, loop.w)
    return before, getattr(loop, loop.quantity), peak


def members(name, verb, case):
    if name == "MonteCarlo":
        return 300 if case is Branch else 2000 if verb == "stationary" else 20_000
    return 1000 if name == "Splitting" else getattr(PROPAGATORS[name], "particles", np.inf)


@functools.cache
def answers(verb, case, name):
    """For each squash that is not refused: the result, and whether it came with a warning."""
    found, propagator = {}, PROPAGATORS[name]
    if name == "MonteCarlo":
        burn_in = 10 * STEPS if case is Branch else None
        propagator = simulation(members(name, verb, case), burn_in=burn_in)
    elif name == "KramersMoyal" and issubclass(case, Pair | Jump):  # refining these takes long
        propagator = attrs.evolve(propagator, cells=80)
    for squash in SQUASHES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mf.AccuracyWarning)
            warnings.simplefilter("ignore", mf.PerformanceWarning)
            try:
                result = getattr(case(squash).model(), verb)(propagator, **REQUESTS[verb])
            except mf.UnsupportedError as refusal:
                if not refusal.reasons:
                    raise
            else:
                found[squash] = result, bool(caught)
    return found


def noise_of(*run):
    """Four standard errors of a mean of unit spread, between a propagator and the loop."""
    return 4 * np.sqrt(1 / MEMBERS + 1 / members(*run))


@pytest.mark.parametrize("name", PROPAGATORS)
@pytest.mark.parametrize("verb", ["evolve", "stationary"])
@pytest.mark.parametrize("case", CASES)
def test_moments_are_right_or_refused(case, verb, name):
    found = answers(verb, case, name)
    noise = noise_of(name, verb, case)
    assert set(found) == must_answer(verb, case, name)
    for squash, (result, is_warned) in found.items():
        before, values, _ = looped(case, squash, STEPS if verb == "evolve" else 10 * STEPS)
        if verb == "stationary":  # a lattice has the period 2
            values = np.append(before, values)
        mean, variance = (result[f"{case.quantity}_{x}"].item() for x in ("mean", "variance"))
        # Small-gain theory errs by the order of the gain: by a whole step at a wall or a jump.
        is_rough = name in SMALL_GAIN or (is_warned and case in (Branch, Adaptive))
        slack = GAIN * is_rough * (1 if case in ROUGH else 0.25)
        assert abs(mean - values.mean()) < noise * values.std() + slack
        assert not is_warned or case in (*ROUGH, Splitting, Fast, Adaptive, Wrapped)
        if name != "FluidLimit" and not (is_warned and slack == GAIN):
            scatter = np.std((values - values.mean()) ** 2)
            assert abs(variance - values.var()) < noise * scatter + 4 * slack * variance


@pytest.mark.parametrize("name", PROPAGATORS)
@pytest.mark.parametrize("case", [x for x in CASES if x is not Averaged])
def test_survival_is_right_or_refused(case, name):
    found = answers("first_passage", case, name)
    assert set(found) == must_answer("first_passage", case, name)
    for squash, (result, _) in found.items():
        *_, peak = looped(case, squash, STEPS)
        slack = GAIN * (name in SMALL_GAIN)  # a diffusion also leaves between the steps
        low, high = np.mean(peak < EXIT - slack), np.mean(peak < EXIT)
        noise = noise_of(name, "first_passage", case) / 2
        assert low - noise < result.survival.item() < high + noise


def manuals_table():
    lines = (ROOT / "docs/propagators.md").read_text("utf-8").split("\n\n")[1].splitlines()
    names, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: dict(zip(names[1:], row[1:], strict=True)) for row in rows}


@pytest.mark.parametrize("case", [x for x in CASES if x.row])
def test_the_manual_says_who_answers(case):
    for name, cell in manuals_table()[case.row].items():
        assert bool(answers("evolve", case, name.strip("`"))) == (cell != "no"), name


def test_the_manual_says_who_has_first_passage():
    for name, cell in manuals_table()["`first_passage`"].items():
        assert bool(answers("first_passage", Plain, name.strip("`"))) == (cell != "no"), name


def test_every_feature_has_a_case_which_a_bare_propagator_refuses():
    class Bare(mf.Propagator):
        def stationary(self, recursion):
            raise AssertionError

    assert {case.feature for case in CASES} == {None, *Feature}
    for case in (x for x in CASES if x.feature):
        with pytest.raises(mf.UnsupportedError) as refusal:
            case(np.sign).model().evolve(Bare(), steps=1)
        assert f"Bare cannot treat {case.feature.value}." in refusal.value.reasons
