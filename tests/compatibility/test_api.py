"""Released names, signatures and defaults stay for good: api.txt may only grow.

After adding to the API, run this file as a script, and save what it prints as api.txt.
"""

import enum
import inspect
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


def test_the_api_is_the_pinned_one():
    pinned = Path(__file__).with_name("api.txt").read_text("utf-8").splitlines()
    assert api() == pinned


if __name__ == "__main__":
    print(*api(), sep="\n")
