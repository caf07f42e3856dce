"""Sizes past a limit, names that users choose, and extras that are not installed."""

import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import masterflow as mf
from support import model_of, relaxation, signed, simulation

MODEL = relaxation()
PLANE = relaxation(mf.Independent(x=mf.Normal(std=[1, 1])), initial=[0, 0])
SPACE = signed(relaxation(mf.Independent(x=mf.Normal(std=np.ones(6))), 0.001, np.zeros(6)))
RING = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(200_000, 200_000))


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


def test_names_never_reach_generated_code(monkeypatch):
    import llvmlite.binding

    from masterflow._backend import lane_kernel

    lane_kernel._compiled.cache_clear()  # another test may have compiled the same graph
    parse, sources = llvmlite.binding.parse_assembly, []
    monkeypatch.setenv("MASTERFLOW_CACHE", "")
    monkeypatch.setattr(
        llvmlite.binding, "parse_assembly", lambda text, *a: sources.append(text) or parse(text, *a)
    )

    def zebra_rule(zebra_θ, zebra_x, *, zebra_k=3.0):
        return np.arctan(zebra_x) * np.tanh(zebra_k) - zebra_θ

    odd = 'zebra"\n; ret {0} %1'
    data = mf.Empirical({"zebra_x": [0.0, 0.0], odd: [1, 2]})
    model = model_of(zebra_rule, data, 0.5, 1.0)
    run = model.evolve(simulation(), steps=[2], observe={odd: lambda zebra_θ: 8 * zebra_θ})
    assert run[f"{odd}_mean"] == 2
    assert sources
    assert "zebra" not in "".join(sources)


def test_without_extras_results_are_saved_and_formulas_say_what_to_install(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["sympy", "distributed", "dask"]))
        import masterflow as mf
        model = mf.Ensemble(mf.rule(lambda w: -w), mf.Independent(), mf.Constant(0.1), initial=1)
        model.evolve(steps=[10**12]).to_netcdf("run.nc")
        mf.symbolic
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b'pip install "masterflow[symbolic]"' in done.stderr.splitlines()[-1]
    assert (tmp_path / "run.nc").exists()


LONG, ANNEALED = {"steps": [10**12]}, relaxation(gain=mf.PowerLaw(1))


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


def test_a_large_model_is_refused_before_it_is_traced():
    calls = []
    model = model_of(lambda w: calls.append(1) or -w, mf.Independent(), initial=np.zeros(600))
    calls.clear()
    for ask in (mf.analysis.fixed_points, lambda x: x.stationary(mf.PerturbativeOU())):
        with pytest.raises(mf.UnsupportedError, match="600 components"):
            ask(model)
    assert not calls


def test_a_lack_of_memory_is_a_refusal():
    with pytest.raises(mf.UnsupportedError, match="more memory than there is"):
        MODEL.evolve(
            type("Greedy", (mf.Propagator,), {"evolve": lambda *_: np.ones(2**50)})(), steps=1
        )


def test_ctrl_c_during_compilation_stops_the_run(monkeypatch):
    from masterflow._backend import code_cache

    monkeypatch.setattr(code_cache, "store", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model_of(lambda w, x: np.sin(x) ** 7 - w).evolve(simulation(threads=1), steps=1)


def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MASTERFLOW_CACHE", "~/code")
    model_of(lambda w, x: np.cos(x) ** 7 - w).evolve(simulation(), steps=1)
    assert list(tmp_path.glob("code/*.kernel"))
