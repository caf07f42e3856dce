"""What importing the package offers, with and without its extras."""

import subprocess
import sys

import pytest

import masterflow as mf


def test_the_lazy_modules_are_listed():
    assert {"plot", "spectral", "symbolic", "Ensemble"} <= set(dir(mf))


@pytest.mark.slow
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
