"""Models with a flat minimum, a valley, a greedy policy or a growth rate that is known."""

import numpy as np
import scipy

import masterflow as mf

TRANSITIONS = np.array([[0.1, 0.9, 0], [0, 0.2, 0.8], [0.7, 0, 0.3]])
FEATURES = np.array([[1, 0], [0.5, 0.5], [0, 1]])
REWARDS = np.array([0.0, 1, -1])


def rotation(size, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]


def flat_floor(gain, size=2, start=0.0):
    """The loss (v - u^2)^2 / 2 + u^4 / 4, with further stiff directions, in rotated axes."""
    axes = rotation(size)
    stiffness = np.linspace(0, 3, size) * (np.arange(size) > 1)

    def loss(w, z):
        s = axes @ w
        return (s[1] - s[0] ** 2) ** 2 / 2 + s[0] ** 4 / 4 + stiffness @ s**2 / 2 - z @ w

    data = mf.Independent(z=mf.Normal(std=np.ones(size)))
    model = mf.Ensemble(mf.gradient_descent(loss), data, gain, initial=np.full(size, start))
    return model, {"square": lambda w: (axes[0] @ w) ** 2, "v": lambda w: axes[1] @ w}


def product_valley(gain, noise, start=(2, 0.5)):
    """Each step multiplies u^2 - v^2 by 1 - (gain * residual)^2."""
    rule = mf.gradient_descent(lambda w, z: (w[0] * w[1] - 1 - noise * z) ** 2 / 2)
    return mf.Ensemble(rule, mf.Independent(z=mf.Normal()), gain, initial=start)


def random_flat(seed, gain):
    """No gradient: the stiff directions turn, and push back on the flat one."""
    rng = np.random.default_rng(seed)
    size = 2 + seed % 4
    axes = rotation(size, seed)
    centre = rng.normal(size=size) * (seed % 2)
    pull = np.diag(rng.uniform(1, 3, size - 1)) + 0.3 * rng.normal(size=(size - 1, size - 1))
    bend, back = rng.uniform(-0.7, 0.7, (2, size - 1))
    kicks = np.eye(size) + 0.3 * rng.normal(size=(size, size))
    slope = rng.uniform(-0.5, 0.5, (size, size))
    force = rng.uniform(1, 4)

    def rule(w, z):
        s = axes @ (w - centre)
        u = s[0]
        off = s[1:] - bend * u**2
        slow = -force * u**3 + back @ (u * off + off**2)
        drift = np.concatenate([slow[None], -pull @ off])
        return axes.T @ (drift + kicks @ (z * (1 + np.tanh(slope @ s))))

    skewed = mf.Discrete([-0.5, 2], probabilities=[0.8, 0.2])
    data = mf.Independent(z=mf.Normal(std=np.ones(size)))
    if seed % 3 == 1:
        data = mf.Independent(a=skewed, b=mf.Normal(std=np.ones(size - 1)))
        data = data.derive(z=lambda a, b: np.concatenate([a[None], b]))
    observe = {
        "slow": lambda w: axes[0] @ (w - centre),
        "off": lambda w: axes[1] @ (w - centre) - bend[0] * (axes[0] @ (w - centre)) ** 2,
        "mixed": lambda w: (axes[0] @ (w - centre)) * (axes[1] @ (w - centre)),
        "distance": lambda w: (w - centre) @ (w - centre),
    }
    return mf.Ensemble(mf.rule(rule), data, gain, initial=centre + 0.05), observe


def random_valley(seed, gain):
    """A network that fits a few points exactly, under label noise; some with noise on all axes."""
    rng = np.random.default_rng(seed)
    units = 2 + seed % 2
    size = 2 * units
    axes = rotation(size, seed)
    inputs = (
        np.array([[-1.0, 0.8], [1.0, 2.0]][seed // 6 % 2]) if seed % 3 else np.eye(units)[:2] + 0.3
    )

    def output(w, x):
        a, b = (axes @ w).reshape(2, units)
        return a @ np.tanh(b * x + np.linspace(-1, 1, units)) if seed % 3 else (a * b) @ x

    teacher = axes.T @ (rng.uniform(0.6, 1.5, size) * rng.choice([-1, 1], size))
    labels = np.array([output(teacher, x) for x in inputs])
    shaken = 0.05 * (seed % 4 == 3)

    def loss(w, row, z, shake):
        return (output(w, inputs[row]) - labels[row] - 0.5 * z) ** 2 / 2 + shaken * shake @ w

    data = mf.Independent(
        row=mf.Discrete([0, 1]), z=mf.Normal(), shake=mf.Normal(std=np.ones(size))
    )
    rule = mf.gradient_descent(loss)
    if seed % 5 == 1:
        rule = rule.minibatch(2)
    if seed % 5 == 4:
        rule = rule.with_momentum(0.5)
    start = teacher + 0.2 * rng.normal(size=size) * (seed % 4 < 2)
    observe = {
        "size": lambda w: w @ w,
        "misfit": lambda w: (output(w, inputs[0]) - labels[0]) ** 2,
    }
    return mf.Ensemble(rule, data, gain, initial=start), observe


def q_learning(gain, start=0.0, rewards=None):
    """Three states and two actions, with the greedy action taken nine times in ten."""
    rng = np.random.default_rng(1)
    moves = rng.dirichlet(np.ones(3), size=6)
    rewards = rng.normal(size=6) if rewards is None else np.asarray(rewards, float)

    def policy(current, w):
        greedy = np.arange(2) == np.argmax(w, axis=1)[:, None]
        return (moves[current][:, None] * (0.1 + 0.8 * greedy)).ravel()

    def update(w, current, following):
        q = np.zeros_like(w)
        own = current // 2, current % 2
        q[own] = rewards[current] + 0.8 * np.max(w[following // 2]) - w[own]
        return q

    data = mf.ControlledChain(policy, states=6)
    return mf.Ensemble(mf.rule(update), data, gain, initial=np.full((3, 2), start))


def trace_learning(gain, trace=0.7):
    """TD(lambda) with the discount 0.9."""
    data = mf.MarkovChain(TRANSITIONS).derive(phi=lambda current: FEATURES[current])
    data = data.filtered("phi", a=[1, -0.9 * trace], name="z")

    def rule(w, current, following, phi, z):
        return (REWARDS[current] + (0.9 * FEATURES[following] - phi) @ w) * z

    return mf.Ensemble(mf.rule(rule), data, gain, initial=np.zeros(2))


def white_lms(gain, size, std=1.0):
    data = mf.Independent(x=mf.Normal(std=std * np.ones(size)), y=mf.Normal())
    return mf.Ensemble(mf.rules.lms, data, gain, initial=np.zeros(size))


def coloured_line(gain, taps):
    data = mf.Independent(u=mf.Normal(), y=mf.Normal(std=0.1))
    data = data.filtered("u", b=[0.6], a=[1, -0.8], name="c").delay_line("c", taps=taps, name="x")
    return mf.Ensemble(mf.rules.lms, data, gain, initial=np.zeros(taps))


def white_growth(size, moment):
    """The gain at which that moment of `white_lms` starts to grow.

    Whatever the unit vector s, |M s|^2 = (1 - a z^2)^2 + a^2 z^2 chi-square(size - 1).
    """
    z, z_weights = scipy.special.roots_hermitenorm(300)
    half, weights = scipy.special.roots_genlaguerre(150, (size - 3) / 2)
    weights = np.outer(z_weights / z_weights.sum(), weights / weights.sum())

    def rate(a):
        logs = np.log((1 - a * z[:, None] ** 2) ** 2 + 2 * (a * z[:, None]) ** 2 * half) / 2
        return np.log(np.sum(weights * np.exp(moment * logs))) if moment else np.sum(weights * logs)

    return scipy.optimize.brentq(rate, 0.01 / size, 3 / size)
