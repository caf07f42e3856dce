"""A model as the recursion that it stands for."""

import masterflow as mf
from support import model_of


def test_a_model_prints_as_its_recursion():
    data = mf.Independent(x=mf.Normal(), y=mf.Normal())
    model = model_of(mf.rules.lms.minibatch(4), data, 0.5, projection=mf.Box(low=0))
    *step, _, last = str(model).splitlines()
    assert step == ["Q = (y - w * x) * x", "Q = mean of Q over 4 data", "w <- clip(w + 0.5 * Q)"]
    assert last == "start: w = 0.0"
    sgd = mf.gradient_descent(lambda w, x, y: (y - w * x) ** 2 / 2)
    assert str(model_of(sgd.signed().with_momentum(0.9), data, 0.5)).splitlines()[:-2] == [
        "loss = (y - w * x)**2 / 2",
        "Q = -d loss / d w",
        "Q = sign(Q)",
        "w_velocity <- 0.9 * w_velocity + Q",
        "Q = w_velocity",
        "w <- w + 0.5 * Q",
    ]
