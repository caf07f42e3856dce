import os

import matplotlib
import matplotlib.pyplot as plt
import pytest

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
