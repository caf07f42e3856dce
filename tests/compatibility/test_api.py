"""Released names, signatures and defaults stay for good.

released_api.txt is that of commit 04933bc, and is never written again. api.txt is today's, so that
nothing becomes public by accident: run this file as a script, and save what it prints.
"""

import ast
import enum
import inspect
import re
from pathlib import Path

import masterflow as mf


def signature(function):
    found = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    return str(inspect.Signature(bare))


def described(name, value):
    if inspect.ismodule(value):
        for key in sorted(value.__all__):
            yield from described(f"{name}.{key}", getattr(value, key))
    elif isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(sorted(value.__members__))}"
    elif isinstance(value, mf.UpdateRule):
        yield f"{name} = rule{signature(value.function)}"
    elif inspect.isclass(value):
        bases = [x.__name__ for x in value.__mro__[1:-1] if hasattr(mf, x.__name__) or is_error(x)]
        arguments = signature(value) if inspect.isfunction(value.__init__) else ""
        yield name + arguments + (f" < {', '.join(bases)}" if bases else "")
        for key, member in sorted(vars(value).items()):
            if not key.startswith("_") or key == "__call__":
                yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")
    else:
        yield name + (signature(value) if callable(value) else "")


def is_error(kind):
    return issubclass(kind, Exception)


def api():
    return [*described("mf", mf), *described("mf.symbolic", mf.symbolic)]


def pinned(name):
    return Path(__file__).with_name(name).read_text("utf-8").splitlines()


def parsed(line):
    """The name; what a call can pass by position and by keyword; what it must; the rest."""
    name, inside, rest = re.fullmatch(r"([\w.]+(?: = rule)?)(?:\((.*)\))?(.*)", line).groups()
    found = ast.parse(f"def f({inside or ''}): pass").body[0].args
    positional = [x.arg for x in found.posonlyargs + found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [x.arg for x in found.kwonlyargs]
    keywords = set(names[len(found.posonlyargs) :])
    keywords |= {stars for stars, x in (("*", found.vararg), ("**", found.kwarg)) if x}
    defaults = {k: x and ast.unparse(x) for k, x in zip(names, defaults, strict=True)}
    return name, (positional, keywords, defaults, set(re.findall(r"\w+", rest)))


def test_the_api_is_the_pinned_one():
    assert api() == pinned("api.txt")


NEW_DEFAULTS = {("mf.Auto", "rtol")}  # each has its upgrade step in docs/changelog.md


def test_released_calls_still_bind():
    today = dict(map(parsed, api()))
    for name, (positional, keywords, defaults, rest) in map(parsed, pinned("released_api.txt")):
        new_positional, new_keywords, new_defaults, new_rest = today[name]
        assert new_positional[: len(positional)] == positional, name
        assert keywords <= new_keywords, name
        assert rest <= new_rest, name
        kept = {k: x for k, x in defaults.items() if x and (name, k) not in NEW_DEFAULTS}
        assert kept.items() <= new_defaults.items(), name
        assert all(x or defaults.get(k, "new") is None for k, x in new_defaults.items()), name


if __name__ == "__main__":
    print(*api(), sep="\n")
