"""The public names, signatures and defaults are those of the last release, but for listed changes.

released_api.txt describes version 0.1.0 (commit ebb39c2). Write it again only at a release: run
this file as a script, save what it prints, and empty `CHANGES`.
"""

import enum
import inspect
import re
from pathlib import Path

import masterflow as mf

# Each line that is new or differs from the release, with words of its step in docs/changelog.md.
CHANGES = {
    "mf.ComplexNormal(*, mean=0.0, std=1.0) < Distribution": "`ComplexNormal`",
    "mf.Periodic(*, low=-3.141592653589793, high=3.141592653589793)": "`Periodic`",
    "mf.extend.Feature: ADAPTIVE_STEP, BRANCH, CLOCK, CONTROLLED_DATA, FAST_PART, FILTERED_DATA, "
    "GAIN_PER_PART, JUMP, MARKOV_DATA, PERIODIC, PROJECTION, RANDOM_START, RECORDED_DATA, "
    "RESHUFFLED_DATA, SEVERAL_CHAINS, SEVERAL_COMPONENTS, SPLITTING_DATA, VARYING_GAIN": (
        "`Feature.PERIODIC`"
    ),
    "mf.UpdateRule.adam(self, decay=0.9, square_decay=0.999, *, epsilon=1e-08, part=None)": (
        "`part`"
    ),
    "mf.UpdateRule.rmsprop(self, square_decay=0.9, *, epsilon=1e-08, part=None)": "`part`",
    "mf.UpdateRule.with_momentum(self, decay=0.9, *, nesterov=False, part=None)": "`part`",
    "mf.UpdateRule.transformed(self, function, part=None, **memories)": "`transformed`",
    "mf.UpdateRule.with_weight_decay(self, rate, part=None)": "`with_weight_decay`",
    "mf.Auto(*, rtol=None, seconds=None, seed=0) < Propagator": "Auto(rtol=0.01)",
    "mf.Ensemble.stationary(self, propagator=Auto(), *, observe=None, bins=None, covariance=True, "
    "keep=None, local=False, quantiles=None, lags=None)": "local=True",
    "mf.Ensemble.evolve(self, propagator=Auto(), *, steps, observe=None, bins=None, "
    "covariance=False, keep=None, quantiles=None)": "`quantiles`",
    "mf.analysis.power_spectrum(result, quantity)": "`analysis.power_spectrum`",
    "mf.DeterministicEquivalent(*, cross_check=True) < Propagator": "`DeterministicEquivalent`",
    "mf.tune(build, parameters, *, objective, steps=None, propagator=Auto(), executor=None, "
    "progress=None)": "`tune`",
    "mf.ExactMoments(*, cross_check=True) < Propagator": "cross_check=False",
    "mf.ExactPiecewise(*, bounds=None, cross_check=True) < Propagator": "cross_check=False",
    "mf.MasterEquation(*, bounds=None, cells=None, cross_check=True) < Propagator": (
        "cross_check=False"
    ),
    "mf.OrderParameters(method=FluidLimit(), *, cross_check=True) < Propagator": (
        "cross_check=False"
    ),
}


def signature(function):
    """Without annotations. A propagator with default settings is written without them."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))
    for x in parameters:
        if isinstance(x.default, mf.Propagator):
            kind = type(x.default)
            text = text.replace(repr(kind()), f"{kind.__name__}()")
    return text


def described_class(name, kind):
    """Its constructor, its public bases, and the members that those lack."""
    bases = [x for x in kind.__mro__[1:-1] if hasattr(mf, x.__name__) or issubclass(x, Exception)]
    arguments = signature(kind) if inspect.isfunction(kind.__init__) else ""
    yield name + arguments + (f" < {', '.join(x.__name__ for x in bases)}" if bases else "")
    known = set(re.findall(r"\w+", arguments)).union(*map(dir, bases))
    for key in sorted(set(dir(kind)) - known):
        if not key.startswith("_") or key == "__call__":
            member = getattr(kind, key)
            yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def described(name, value):
    """One line for each public thing."""
    if inspect.ismodule(value):
        for key in sorted(value.__all__):
            member = getattr(value, key)
            if value is not mf and member is getattr(mf, key, None):
                yield f"{name}.{key} = mf.{key}"
            else:
                yield from described(f"{name}.{key}", member)
    elif isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(sorted(value.__members__))}"
    elif isinstance(value, mf.UpdateRule):
        yield f"{name} = rule{signature(value.function)}"
    elif inspect.isclass(value):
        yield from described_class(name, value)
    else:
        yield name + (signature(value) if callable(value) else "")


def api():
    return [*described("mf", mf), *described("mf.symbolic", mf.symbolic)]


def by_name(lines):
    return {re.match(r"[\w.]+", line).group(): line for line in lines}


def test_the_api_is_the_released_one_but_for_changes_with_an_upgrade_step():
    here = Path(__file__).parent
    released = (here / "released_api.txt").read_text("utf-8").splitlines()
    assert by_name(api()) == by_name(released) | by_name(CHANGES)
    changelog = (here / "../../docs/changelog.md").read_text("utf-8")
    assert [line for line, words in CHANGES.items() if words not in changelog] == []


if __name__ == "__main__":
    print(*api(), sep="\n")
