"""Every example in the docstrings, the README and the manual runs."""

import doctest
import importlib
import pkgutil
import re

import numpy as np
import pytest
import xarray as xr

import masterflow as mf
from support import ROOT, examples_of

MODULES = [module.name for module in pkgutil.walk_packages(mf.__path__, "masterflow.")]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def examples_in(name):
    module = importlib.import_module(name)
    own_rules = {key: x.function for key, x in vars(module).items() if isinstance(x, mf.UpdateRule)}
    finder, names = doctest.DocTestFinder(), {"mf": mf, "np": np}
    found = [test for x in (module, *own_rules.values()) for test in finder.find(x, globs=names)]
    return list({test.name: test for test in found if test.examples}.values())


@pytest.mark.parametrize(
    "example", [x for name in MODULES for x in examples_in(name)], ids=lambda x: x.name
)
def test_docstring(example):
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_public_object_has_an_example():
    for namespace in (mf, mf.analysis, mf.extend, mf.plot, mf.rules, mf.spectral, mf.symbolic):
        for name in namespace.__all__:
            value = getattr(namespace, name)
            assert isinstance(value, type(mf)) or ">>>" in value.__doc__, name


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(examples_of(page), names)
    assert any(
        isinstance(x, mf.Ensemble | mf.UpdateRule | mf.DataMeasure | xr.Dataset)
        for x in names.values()
    )


def test_the_readme_shows_the_example_that_its_command_runs():
    script = (ROOT / "docs/example.py").read_text("utf-8")
    assert examples_of(ROOT / "README.md").replace("\n\n", "\n") == script.replace("\n\n", "\n")


def test_the_api_page_lists_what_it_does_not_find_by_itself():
    listed = re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8"))
    for namespace in (mf.extend, mf.plot, mf.rules, mf.symbolic):
        assert set(namespace.__all__) <= {*listed, *mf.__all__}


def test_the_gallery_shows_every_study():
    gallery = (ROOT / "docs/studies.md").read_text("utf-8")
    shown = set(re.findall(r"\(pictures/(\w+)\.png\)", gallery))
    assert shown == {path.stem for path in ROOT.glob("models/*.py")}
