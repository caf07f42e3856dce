"""A size past a limit is refused by name, before time or memory is spent on it."""

import tracemalloc

import numpy as np
import pytest
import scipy

import masterflow as mf
from support import relaxation, signed, simulation

MODEL = relaxation()
ANNEALED = relaxation(gain=mf.PowerLaw(1))
PLANE = relaxation(mf.Independent(x=mf.Normal(std=[1, 1])), initial=[0, 0])
SPACE = signed(relaxation(mf.Independent(x=mf.Normal(std=np.ones(6))), 0.001, np.zeros(6)))
RING = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(200_000, 200_000))
LONG = {"steps": [10**12]}


@pytest.mark.parametrize(
    ("ask", "size"),
    [
        (lambda: MODEL.evolve(simulation(10**12), steps=1), "1,000,000,000,000 members"),
        (lambda: MODEL.evolve(simulation(), steps=10**11), "100,000,000,000"),
        (lambda: MODEL.evolve(simulation(), steps=range(10**11)), "100,000,000,000"),
        (lambda: MODEL.evolve(simulation(10**6, paths=10**6), steps=999), "1,000,000,000 numbers"),
        (lambda: MODEL.stationary(simulation(), bins={"w": 10**10}), "0,000,000,0.. numbers"),
        (lambda: MODEL.stationary(mf.PerturbativeOU(order=1000)), "order 1000"),
        (lambda: MODEL.stationary(mf.KramersMoyal(order=1000)), "order 1000"),
        (lambda: MODEL.stationary(mf.KramersMoyal(cells=10**9)), "1,000,000,000 cells"),
        (lambda: PLANE.stationary(mf.MasterEquation(cells=10**4)), "10,000 cells"),
        (lambda: SPACE.evolve(mf.ExactPiecewise(), steps=1000), r"e\+15 sites"),
        (lambda: mf.analysis.jump_moments(PLANE, points=[[0, 0]], order=29), "536,870,912"),
        (lambda: mf.spectral.graph_partition(RING, modes=5000), "200,000"),
    ],
)
def test_a_size_past_a_limit_is_named_before_memory_is_taken(ask, size):
    tracemalloc.start()
    try:
        with pytest.raises(mf.UnsupportedError, match=size):
            ask()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("ask", "size"),
    [
        (lambda: mf.MarkovChain(np.broadcast_to(1 / 50_000, (50_000, 50_000))), "2,500,000,000"),
        (lambda: MODEL.evolve(mf.PerturbativeOU(), **LONG), "1,000,000,000,000"),
        (lambda: ANNEALED.evolve(mf.FluidLimit(), **LONG), "1,000,000,000,000"),
        (lambda: ANNEALED.evolve(simulation(), **LONG), "10,000,000,000"),
        (lambda: ANNEALED.evolve(mf.KramersMoyal(), **LONG), "100,000,000"),
        (lambda: ANNEALED.evolve(mf.MasterEquation(), **LONG), "100,000,000"),
        (lambda: MODEL.rule.minibatch(10**7), "10,000,000"),
    ],
)
def test_long_work_is_refused_at_once(ask, size):
    with pytest.raises(mf.UnsupportedError, match=size):
        ask()
