"""What reaches the compiler, where its code is kept, and Ctrl-C while it runs."""

import signal

import llvmlite.binding
import numpy as np
import pytest

import masterflow as mf
from masterflow._backend import code_cache, lane_kernel
from support import model_of, simulation


def test_names_never_reach_generated_code(monkeypatch):
    lane_kernel._compiled.cache_clear()  # another test may have compiled the same graph
    parse = llvmlite.binding.parse_assembly
    sources = []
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


def test_ctrl_c_during_compilation_stops_the_run(monkeypatch):
    monkeypatch.setattr(code_cache, "store", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model_of(lambda w, x: np.sin(x) ** 7 - w).evolve(simulation(threads=1), steps=1)


def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MASTERFLOW_CACHE", "~/code")
    model_of(lambda w, x: np.cos(x) ** 7 - w).evolve(simulation(), steps=1)
    assert list(tmp_path.glob("code/*.kernel"))
