"""The workloads as a user would write them by hand, in NumPy, JAX and numba.

Each returns the final states as (member, weight).
"""

import functools

import jax
import jax.numpy as jnp
import numba
import numpy as np

jax.config.update("jax_enable_x64", True)

_row, _column = np.arange(569.0)[:, None], np.arange(8.0)
INPUTS = np.sqrt(2) * np.sin(0.7 * (_row + 1) * (_column + 1) + _column)
LABELS = 1.0 * (INPUTS @ (0.5 * (-1) ** _column) + 1.5 * np.sin(12.9898 * _row[:, 0]) > 0)


@functools.cache
def transition(states):
    return np.random.default_rng(0).dirichlet(np.ones(states), states)


def lms_numpy(members, steps, size, gain):
    rng, w, teacher = np.random.default_rng(0), np.zeros((members, size)), np.ones(size)
    for _ in range(steps):
        x, noise = rng.standard_normal((members, size)), 0.5 * rng.standard_normal(members)
        if size == 1:
            w += gain * (x + noise[:, None] - w * x) * x
        else:
            w += (gain * (x @ teacher + noise - np.einsum("md,md->m", w, x)))[:, None] * x
    return w


def logistic_numpy(members, steps):
    rng, w = np.random.default_rng(0), np.zeros((members, 8))
    for _ in range(steps):
        rows = rng.integers(len(LABELS), size=members)
        x = INPUTS[rows]
        p = 1 / (1 + np.exp(-np.einsum("md,md->m", w, x)))
        w += (0.05 * (LABELS[rows] - p))[:, None] * x
    return w


def td_numpy(members, steps, states):
    """All rows' running sums lie end to end, so that one search moves every member."""
    rng, w, own = np.random.default_rng(0), np.zeros((members, states)), np.arange(members)
    ladder, reward = transition(states).cumsum(), np.linspace(0, 1, states)
    i = rng.integers(states, size=members)
    for _ in range(steps):
        j = ladder.searchsorted(i + rng.random(members)) % states
        w[own, i] += 0.1 * (reward[i] + 0.9 * w[own, j] - w[own, i])
        i = j
    return w


def _scan(step, start, steps):
    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(lambda w, key: (step(w, key), None), start, keys)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def lms_jax(members, steps, size, gain):
    def step(w, key):
        z = jax.random.normal(key, (members, size + 1))
        x = z[:, :size]
        return w + gain * (((1 - w) * x).sum(axis=1) + 0.5 * z[:, size])[:, None] * x

    return _scan(step, jnp.zeros((members, size)), steps)


@functools.partial(jax.jit, static_argnums=(0, 1))
def logistic_jax(members, steps):
    def step(w, key):
        rows = jax.random.randint(key, (members,), 0, len(LABELS), jnp.int32)
        x, t = jnp.asarray(INPUTS)[rows], jnp.asarray(LABELS)[rows]
        return w + 0.05 * (t - 1 / (1 + jnp.exp(-(w * x).sum(axis=1))))[:, None] * x

    return _scan(step, jnp.zeros((members, 8)), steps)


def _with_generator(loop):
    compiled = numba.njit(loop, fastmath=True, error_model="numpy")
    return lambda *sizes: compiled(np.random.Generator(np.random.SFC64(0)), *sizes)


@_with_generator
def lms_numba(rng, members, steps, size, gain):
    w, x = np.zeros((members, size)), np.empty(size)
    for m in range(members):
        for _ in range(steps):
            error = 0.5 * rng.standard_normal()
            for k in range(size):
                x[k] = rng.standard_normal()
                error += (1 - w[m, k]) * x[k]
            for k in range(size):
                w[m, k] += gain * error * x[k]
    return w


@_with_generator
def logistic_numba(rng, members, steps):
    w = np.zeros((members, 8))
    for m in range(members):
        for _ in range(steps):
            row, score = int(rng.random() * len(LABELS)), 0.0
            for k in range(8):
                score += w[m, k] * INPUTS[row, k]
            error = 0.05 * (LABELS[row] - 1 / (1 + np.exp(-score)))
            for k in range(8):
                w[m, k] += error * INPUTS[row, k]
    return w
