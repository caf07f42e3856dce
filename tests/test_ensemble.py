"""The model: how it is changed, and what its verbs refuse."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import masterflow as mf
from support import heavy_ball, model_of, relaxation


def test_a_large_model_is_refused_by_its_size():
    model = model_of(lambda w: -w, mf.Independent(), initial=np.zeros(600))
    for ask in (mf.analysis.fixed_points, lambda x: x.stationary(mf.PerturbativeOU())):
        with pytest.raises(mf.UnsupportedError, match="600 components"):
            ask(model)


def test_a_lack_of_memory_is_a_refusal():
    class Greedy(mf.Propagator):
        def evolve(self, recursion, steps):
            return np.ones(2**50)

    with pytest.raises(mf.UnsupportedError, match="more memory than there is"):
        relaxation().evolve(Greedy(), steps=1)


@pytest.mark.parametrize("generator", [random, np.random])
def test_another_threads_random_numbers_are_not_blamed_on_the_rule(generator):
    def rule(w, x):
        time.sleep(0.001)  # lets the other thread in
        return x - w

    def draw():
        while not done.wait(0.0005):
            generator.random()

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            run = model_of(rule, initial=1).evolve(mf.PerturbativeOU(), steps=[1])
        finally:
            done.set()
    assert run.w_mean == pytest.approx(0.9)


def test_a_changed_model_keeps_its_averages_and_the_labels_of_its_start():
    start = pd.Series({"b": 2.0, "a": 1.0})
    model = relaxation(initial=start, dims="item", coords={"item": ["a", "b"]}).averaged()
    assert model.initial.tolist() == [1, 2]
    run = model.replace(coords={"item": ["b", "a"]}).evolve(mf.FluidLimit(), steps=[0])
    assert run.w_average_mean.dims == ("step", "item")
    assert run.w_average_mean.values.tolist() == [[2, 1]]


@pytest.mark.parametrize("changes", [{"schedule": {"w": 0.1}}, {"dims": {"u": "item"}}])
def test_keys_must_be_the_parts(changes):
    with pytest.raises(mf.ModelError, match=r"the parts of the state are \['w', 'v'\]"):
        heavy_ball().replace(**changes)
