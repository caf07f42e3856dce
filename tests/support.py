"""Models and assertions that several test files share."""

import numpy as np

import masterflow as mf

NO_DATA = mf.Independent()
NOISE = mf.Independent(x=mf.Normal())


def model_of(function, data=NOISE, gain=0.1, initial=0.0, **options):
    rule = function if isinstance(function, mf.UpdateRule) else mf.rule(function)
    schedule = gain if isinstance(gain, mf.Schedule | dict) else mf.Constant(gain)
    return mf.Ensemble(rule, data, schedule, initial=initial, **options)


def relaxation(data=NOISE, gain=0.1, initial=0.0, **options):
    """With unit noise, the stationary variance is gain / (2 - gain)."""
    return model_of(lambda w, x: x - w, data, gain, initial, **options)


def scalar_lms(gain, initial=0.0, input_std=2.0):
    """Leen's example, in the weight error."""
    data = mf.Independent(x=mf.Normal(std=input_std), e=mf.Normal())
    return model_of(lambda v, x, e: x * (e - x * v), data, gain, initial)


def heavy_ball(gain=0.1):
    @mf.rule(state=("w", "v"))
    def rule(w, v, x):
        velocity = 0.9 * v - (w - x)
        return {"w": velocity, "v": velocity - v}

    return model_of(rule, NOISE, {"w": mf.Constant(gain), "v": mf.Constant(1)})


def baird():
    features = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    features[6, 6:] = 1, 2

    def rule(w, i, *, features):
        return (0.99 * features[6] - features[i]) @ w * features[i]

    data = mf.Independent(i=mf.Discrete(range(7)))
    return model_of(mf.rule(rule).bind(features=features), data, 0.01, [1, 1, 1, 1, 1, 1, 10, 1])


def coin(values, probabilities=None):
    return mf.Independent(x=mf.Discrete(values, probabilities=probabilities))


def simulation(members=4000, **options):
    return mf.MonteCarlo(members=members, **{"seed": 0, "progress": False, **options})


def assert_within_errors(value, expected, stderr, sigmas=4.0):
    """The errors must be small enough for the test to mean something."""
    value, expected, stderr = np.broadcast_arrays(np.asarray(value), expected, np.asarray(stderr))
    assert np.all(abs(value - expected) <= sigmas * stderr + 1e-12), (value, expected, stderr)
    assert np.all(stderr <= 0.1 * (abs(expected).max() or 1.0))


def assert_mean(result, name, expected):
    assert_within_errors(result[f"{name}_mean"], expected, result[f"{name}_mean_stderr"])


def paths(model, steps, name="w", members=16):
    """The values of some members, as (step, member, ...)."""
    run = model.evolve(simulation(members, paths=members), steps=steps)
    return run[f"{name}_paths"].values
