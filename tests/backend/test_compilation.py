"""What reaches the compiler, where its code is kept, and Ctrl-C while it runs."""

import os
import signal
import subprocess
import sys

import llvmlite.binding
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import masterflow as mf
from masterflow._backend import code_cache, lane_kernel, streams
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


def test_code_comes_from_the_disk_unless_it_is_damaged(tmp_path, monkeypatch):
    def numbers():
        streams._compiled_fill.cache_clear()
        return streams.draw(streams.seed_streams(0, 0, 8), 1, 1, range(2))

    monkeypatch.setenv("MASTERFLOW_CACHE", str(tmp_path))
    first = numbers()
    (stored,) = tmp_path.iterdir()
    whole = stored.read_bytes()
    os.utime(stored, (0, 0))
    assert_array_equal(numbers(), first)
    assert stored.stat().st_mtime == 0  # it was not compiled and written again
    for damaged in (b"", whole[:-9], whole[:100] + bytes(9) + whole[109:]):
        stored.write_bytes(damaged)
        assert_array_equal(numbers(), first)
        assert stored.read_bytes() == whole
    for unusable in ("", str(stored / "below a file")):
        monkeypatch.setenv("MASTERFLOW_CACHE", unusable)
        assert_array_equal(numbers(), first)


def test_the_cache_stays_small(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTERFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(code_cache, "_MOST_FILES", 4)
    for key in "abcdefghi":
        code_cache.store(key, b"code")
    assert 0 < len(list(tmp_path.iterdir())) <= 4


@pytest.mark.slow
def test_the_import_is_light():
    heavy = {"numba", "matplotlib", "sympy", "distributed", "scipy.stats"}
    script = f"import sys, masterflow; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
