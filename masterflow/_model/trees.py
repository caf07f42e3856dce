"""A part of the state may be a tree: a nested mapping of arrays.

Each of its *leaves* is a part of its own for all the methods, with a name such as ``p_hidden_w``.
That name keeps its path, so the tree can be put together again wherever the user's code needs it.
In the same way a complex array is two parts for the methods, its *halves*.
"""

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, Self

from masterflow._errors import ModelError
from masterflow._expression.direct import Path, flattened, spelt
from masterflow._expression.dtypes import complex_from, is_complex
from masterflow._expression.traced import Complex, Traced


class Leaf(str):
    """The name of an array in a tree."""

    path: Path

    def __new__(cls, path: Path) -> Self:
        leaf = super().__new__(cls, name_of(path))
        leaf.path = path
        return leaf

    def __getnewargs__(self) -> tuple[Any]:
        return (self.path,)


class Half(str):
    """The name of the real or the imaginary part of an array, such as ``w.real``."""

    whole: str
    side: str

    def __new__(cls, whole: str, side: str) -> Self:
        half = super().__new__(cls, f"{whole}.{side}")
        half.whole = whole
        half.side = side
        return half

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.whole, self.side


def whole_of(name: str) -> str:
    """The array that has this half; any other name stays."""
    return name.whole if isinstance(name, Half) else name


def halves(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """With two real arrays for each complex one."""
    found: dict[str, Any] = {}
    for name, x in arrays.items():
        own = {name: x}
        if is_complex(x):
            own = {Half(name, "real"): x.real, Half(name, "imag"): x.imag}
        if shared := own.keys() & found:
            raise ModelError(f"{shared.pop()!r} also names a half of a complex array; rename it.")
        found |= own
    return found


def wholes(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The way back."""
    found = {}
    for name, x in arrays.items():
        if not isinstance(name, Half):
            found[name] = x
        elif name.side == "real":
            join = Complex if isinstance(x, Traced) else complex_from
            found[name.whole] = join(x, arrays[Half(name.whole, "imag")])
    return found


def name_of(path: Path) -> str:
    """Of a part, a branch or a leaf. netCDF forbids a slash in a name."""
    return "_".join(map(str, path)).replace("/", "_")


def path_of(name: str) -> Path:
    """It begins with the part."""
    name = whole_of(name)
    return name.path if isinstance(name, Leaf) else (name,)


def _leaf(path: Path) -> str:
    return Leaf(path) if len(path) > 1 else path[0]


def beside(leaf: str, suffix: str) -> str:
    """The same leaf of another part: ``p_average_out`` beside ``p_out``."""
    part, *keys = path_of(leaf)
    name = _leaf((f"{part}_{suffix}", *keys))
    return Half(name, leaf.side) if isinstance(leaf, Half) else name


def in_order(added: Mapping[str, str], leaves: Iterable[str]) -> list[str]:
    """Names that each lie `beside` a leaf, so that their trees have the order of the leaves."""
    places = {leaf: k for k, leaf in enumerate(leaves)}
    parts = [path_of(name)[0] for name in added]
    return sorted(added, key=lambda name: (parts.index(path_of(name)[0]), places[added[name]]))


def _stems(path: Path) -> list[Path]:
    """From the part down to the leaf."""
    return [path[:depth] for depth in range(1, len(path) + 1)]


def paths_by_name(leaves: Iterable[str]) -> dict[str, Path]:
    """Of all parts, branches and leaves. Each name must stand for one thing."""
    names: dict[str, Path] = {}
    for path in (stem for leaf in leaves for stem in _stems(path_of(leaf))):
        other = names.setdefault(name_of(path), path)
        if other != path:
            raise ModelError(
                f"{spelt(other)} and {spelt(path)} would both be named {name_of(path)!r}. Rename "
                "one of them."
            )
    return names


def leaves_of(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of some parts, by name."""
    found = flattened(parts)
    for path, value in found.items():
        if isinstance(value, Mapping):
            raise ModelError(f"{spelt(path)} is an empty mapping. Give it an array, or remove it.")
        if not all(isinstance(key, str | Integral) for key in path):
            raise ModelError(
                "The keys of a tree name its arrays in results, so each must be text or a whole "
                f"number; got {spelt(path)}."
            )
    leaves = [*map(_leaf, found)]
    paths_by_name(leaves)
    return dict(zip(leaves, found.values(), strict=True))


def nested(values: Mapping[Path, Any]) -> Any:
    """A tree, from the values at its paths; or the one array at the empty path."""
    top: dict[Any, Any] = {}
    for path, value in values.items():
        *keys, last = None, *path
        branch = top
        for key in keys:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return top[None]


def with_branches(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, and the tree under each name of a part or a branch."""
    found: dict[str, Any] = {}
    for name, value in leaves.items():
        path = path_of(name)
        for stem in _stems(path):
            found[name_of(stem)] = value if stem == path else found.get(name_of(stem), {})
            if len(stem) > 1:
                found[name_of(stem[:-1])][stem[-1]] = found[name_of(stem)]
    return found


def under(names: Iterable[str] | None, leaves: Collection[str], purpose: str) -> list[str]:
    """The leaves of some parts, branches or leaves, in their own order. None stands for all."""
    if names is None:
        return list(leaves)
    known = paths_by_name(leaves)
    if unknown := [x for x in names if x not in known]:
        raise ModelError(f"{purpose} must be one of {list(known)}; got {unknown[0]!r}.")
    chosen = {known[name] for name in names}
    return [x for x in leaves if not chosen.isdisjoint(_stems(path_of(x)))]


def matched(given: Mapping[Path, Any], leaves: Collection[str], subject: str) -> dict[str, Any]:
    """A value for each leaf, from a tree of the state's form. A lone part needs no name."""
    paths = {path_of(leaf): leaf for leaf in leaves}
    first, *others = dict.fromkeys(path[:1] for path in paths)
    prefixed = {first + path: x for path, x in given.items()}
    if not others and (prefixed.keys() == paths.keys() or {x[:1] for x in given} != {first}):
        given = prefixed
    faults = [f"{spelt(path)} is missing" for path in paths if path not in given]
    faults += [f"{spelt(x)} is no array of the state" for x in given if x and x not in paths]
    if () in given:
        faults = ["it is no mapping"]
    if faults:
        raise ModelError(f"{subject}, but {', and '.join(faults[:4])}.")
    return {leaf: given[path] for path, leaf in paths.items()}
