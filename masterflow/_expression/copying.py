"""A copy of a user's function that reads narrow numbers as wide ones, and some values as others.

It follows names through the user's own functions, containers, objects and modules, and stops at
libraries. Only what leads to such a value is copied, so no other thread sees a change.
"""

import abc
import builtins
import collections
import contextlib
import copy
import functools
import operator
import os
import sys
import types
import typing
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from masterflow._errors import ModelError
from masterflow._expression.dtypes import widened

_ATOMS = {bool, int, float, str, type(None)}
_HOOKS = {"__init_subclass__", "__del__"}
_INSTALLED = {"site-packages", "dist-packages"}  # `site` knows only some folders of these names
_LONG = 100  # items; a longer container is slow to walk, so one of each type stands for the others


def is_library(module: str | None) -> bool:
    """Whether a module is Python's, ours or an installed one, and so not the user's."""
    if not isinstance(module, str | None):  # Cython's own classes have a descriptor there
        return True
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_known = package in sys.stdlib_module_names or package == "masterflow"
    return package != "__main__" and (is_known or not _INSTALLED.isdisjoint(file.split(os.sep)))


def _is_plain_class(kind: type) -> bool:
    """Whether it is the user's throughout, and no hook would notice a subclass or a copy."""
    own = [x for x in kind.__mro__ if x not in (object, abc.ABC, typing.Generic)]
    if not own or type(kind) not in (type, abc.ABCMeta):
        return False
    return not any(is_library(x.__module__) or _HOOKS & vars(x).keys() for x in own)


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names, in inner functions too."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _are_same(new: Any, old: Any) -> bool:
    return all(map(operator.is_, new, old))


class _Copier:
    """``replace`` gives a value's stand-in, or the value itself if it has none."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self._replace = replace
        self._copies: dict[int, Any] = {}  # by the id of the original
        self.values: list[Any] = []  # all that it has met, which so keep their ids
        self.has_replaced = False
        self.names: set[str] = set()  # in all the code that it has met

    def __call__(self, value: Any, names: Set[str] = frozenset()) -> Any:
        """Of a module, only the ``names`` are copied."""
        self.values.append(value)
        if type(value) in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        new = self._replace(value)
        if new is not value:
            self.has_replaced = True
        elif isinstance(value, types.ModuleType):
            return value if is_library(value.__name__) else self._module(value, names)
        else:
            self._copies[id(value)] = value  # in case it holds itself
            new = self._rebuilt(value)
        self._copies[id(value)] = new
        return new

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        match kind:
            case types.FunctionType if not is_library(value.__globals__.get("__name__")):
                return self._function(value)
            case types.MethodType:
                return self._made(value, kind, value.__func__, value.__self__)
            case functools.partial:
                return self._made(value, _partial, value.func, value.args, value.keywords)
            case builtins.staticmethod | builtins.classmethod:
                return self._made(value, kind, value.__func__)
            case builtins.property:
                return self._made(value, value.getter, value.fget)
            case functools._lru_cache_wrapper:  # its cache may hold narrow results
                return self._made(value, lambda function: function, value.__wrapped__)
            case np.vectorize:
                options = {x: getattr(value, x) for x in ("otypes", "excluded", "signature")}
                return self._made(value, functools.partial(np.vectorize, **options), value.pyfunc)
        match value:
            case types.MappingProxyType() | collections.UserDict() | np.lib.npyio.NpzFile():
                return self._made(value, dict, dict(value))
            case dict():
                return self._dict(value)
            case tuple():  # a named one has another constructor
                return self._made(value, functools.partial(tuple.__new__, kind), list(value))
            case list() | set() | frozenset() | collections.deque():
                items = self._each(value)
                return value if items is value else kind(items)
            case type():
                return self._class(value) if _is_plain_class(value) else value
        is_open = kind is types.SimpleNamespace or _is_plain_class(kind)
        return self._instance(value) if is_open else value

    def _made(self, value: Any, make: Callable[..., Any], *parts: Any) -> Any:
        """Anew from the copies of its parts, if any of those differs."""
        new = [self(x) for x in parts]
        return value if _are_same(new, parts) else make(*new)

    def _each(self, items: Any) -> Any:
        """The copies as a list; or the items themselves, if none differs."""
        if len(items) > _LONG:
            examples = dict(zip(map(type, items), items, strict=True))
            if np.ndarray not in examples and all(self(x) is x for x in examples.values()):
                return items
        new = [self(x) for x in items]
        return items if _are_same(new, items) else new

    def _dict(self, value: dict[Any, Any]) -> Any:
        old = value.keys(), value.values()  # a key that is copied elsewhere must still be found
        copies = [*map(self._each, old)]
        if _are_same(copies, old):
            return value
        new = copy.copy(value)
        new.clear()
        for key, item in zip(*copies, strict=True):
            new[key] = item
        return new

    def _class(self, kind: type) -> type:
        """A subclass of it, and of the copies of its bases."""
        members = {name: x for base in kind.__mro__[-2::-1] for name, x in vars(base).items()}
        own = {
            name: self(x)
            for name, x in members.items()
            if not name.startswith("__") or name in ("__call__", "__init__", "__getitem__")
        }
        bases = [self(x) for x in kind.__bases__ if self(x) is not x]
        if not bases and _are_same(own.values(), map(members.get, own)):
            return kind
        return type(kind.__name__, (kind, *bases), {**own, "__slots__": ()})

    def _instance(self, value: Any) -> Any:
        state: Any = object.__getstate__(value)  # its attributes, or those and its slots
        attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
        own = self._dict(attributes)
        kind = self(type(value))
        if own is attributes and kind is type(value):
            return value
        new = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        for name, x in own.items():
            object.__setattr__(new, name, x)
        return new

    def _module(self, module: types.ModuleType, names: Set[str]) -> types.ModuleType:
        space = vars(module)
        own = {name: self(space[name], names - {name}) for name in sorted(names & space.keys())}
        if _are_same(own.values(), map(space.get, own)):
            return module
        new = types.ModuleType(module.__name__)
        vars(new).update(space | own)
        return new

    def _function(self, function: Any) -> Any:
        code = function.__code__
        names = names_in(code)
        self.names |= names
        space = dict(function.__globals__)
        cells = [types.CellType() for _ in code.co_freevars]
        new = types.FunctionType(code, space, function.__name__, closure=tuple(cells))
        self._copies[id(function)] = new  # it may call itself
        changes = []

        def follow(value: Any) -> Any:
            own = self(value, names)
            changes.append(own is not value)
            return own

        for name in ("__dict__", "__defaults__", "__kwdefaults__", "__qualname__"):
            setattr(new, name, follow(getattr(function, name)))
        for name in sorted(names & space.keys()):
            space[name] = follow(space[name])
        closure = function.__closure__ or ()
        for name, cell, old in zip(code.co_freevars, cells, closure, strict=True):
            if old != types.CellType():  # it has a value; and `super` needs the true class
                value = old.cell_contents
                cell.cell_contents = value if name == "__class__" else follow(value)
        return new if any(changes) else function


def _partial(function: Any, arguments: Any, keywords: Any) -> Any:
    return functools.partial(function, *arguments, **keywords)


def reached(function: Callable[..., Any]) -> list[Any]:
    """The values that a function can read."""
    copier = _Copier(lambda value: value)
    with contextlib.suppress(RecursionError):  # it reads a long chain of objects
        copier(function)
    return copier.values


def copied(
    function: Callable[..., Any], replace: Callable[[Any], Any] = lambda value: value
) -> Callable[..., Any]:
    """The copy; or the function itself, if it reads nothing that is narrow or replaced."""
    integers = set()  # the narrow types that it reads

    def replace_wide(value: Any) -> Any:
        wide = widened(value)
        if wide is not value and hasattr(value, "dtype") and value.dtype.kind in "iu":
            integers.add(str(value.dtype))
        return replace(wide)

    copier = _Copier(replace_wide)
    try:
        new: Callable[..., Any] = copier(function)
    except RecursionError:  # it reads a long chain of objects
        return function
    if integers and {"iinfo", "dtype"} <= copier.names:
        kind = min(integers)
        raise ModelError(
            f"A function reads an array of {kind} and asks iinfo about a dtype. Such an array is "
            f"read as int64, so that it cannot wrap round. Name the type: np.iinfo(np.{kind})."
        )
    return new if copier.has_replaced else function
