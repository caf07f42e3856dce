import os
import sys
import sysconfig
import warnings
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

from masterflow._backend import choice

matplotlib.use("Agg")
# For the workers of `pytest -n`, which start later: their BLAS threads would fight for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def _own_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTERFLOW_CACHE", str(tmp_path_factory.mktemp("code")))
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def _warnings_point_at_the_caller(monkeypatch):
    """Neither into masterflow nor into a library that it uses."""
    ours = str(Path(__file__).parent.parent / "masterflow")
    libraries = (ours, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    issue, strays = warnings.warn, []

    def checked(message, category=None, stacklevel=1, **options):
        if getattr(category, "__module__", "").startswith("masterflow"):
            file = sys._getframe(stacklevel).f_code.co_filename
            strays.extend([(file, message)] * file.startswith(libraries))
        issue(message, category, stacklevel + 1, **options)

    monkeypatch.setattr(warnings, "warn", checked)
    yield
    assert not strays


@pytest.fixture(params=["lanes", "loops"])
def kernel(request, monkeypatch):
    """Runs a test on each kernel, whatever the size of its model."""
    monkeypatch.setattr(choice, "_FEW_MEMBERS", 0 if request.param == "lanes" else 10**9)
    monkeypatch.setattr(choice, "_SHORT", 10**9)
