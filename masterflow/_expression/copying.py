"""A copy of a user's function in which some of the values that it reads are replaced.

It follows names through the user's own functions, containers, objects and modules, and stops at
libraries. Nothing that another thread can see is changed.
"""

import abc
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

_ATOMS = {bool, int, float, str, type(None)}
_HOOKS = {"__init_subclass__", "__del__"}


def is_library(module: str | None) -> bool:
    """Whether a module is Python's, ours or an installed one, and so not the user's."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_known = package in sys.stdlib_module_names or package == "masterflow"
    return package != "__main__" and (is_known or "-packages" in file)


def _is_plain_class(kind: type) -> bool:
    """Whether it is the user's throughout, and no hook would notice a subclass or a copy."""
    own = [x for x in kind.__mro__ if x not in (object, abc.ABC)]
    if not own or type(kind) not in (type, abc.ABCMeta):
        return False
    return not any(is_library(x.__module__) or _HOOKS & vars(x).keys() for x in own)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


class Copier:
    """``replace`` gives a value's stand-in, or the value itself if it has none."""

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self.replace = replace
        self.has_replaced = False
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id

    def __call__(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """Of a module, only the ``names`` are copied."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if (new := self.replace(value)) is not value:
            self.has_replaced = True
        elif isinstance(value, types.ModuleType):
            return value if is_library(value.__name__) else self._module(value, names)
        else:
            self._copies[id(value)] = value, value  # in case it holds itself
            new = self._rebuilt(value)
        self._copies[id(value)] = value, new
        return new

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return value if is_library(value.__globals__.get("__name__")) else self._function(value)
        if kind is types.MethodType:
            return kind(self(value.__func__), self(value.__self__))
        if kind is functools.partial:
            return kind(self(value.func), *self(value.args), **self(value.keywords))
        if kind in (staticmethod, classmethod):
            return kind(self(value.__func__))
        if kind is property:
            return value.getter(self(value.fget))
        if isinstance(value, list | tuple | dict):
            return self._container(value)
        if isinstance(value, type):
            return self._class(value) if _is_plain_class(value) else value
        if kind is types.SimpleNamespace or _is_plain_class(kind):
            return self._instance(value)
        return value

    def _container(self, value: Any) -> Any:
        items = value.values() if isinstance(value, dict) else value
        if _ATOMS.issuperset(map(type, items)):  # quickly, as it may be long
            return value
        new = [self(x) for x in items]
        if all(a is b for a, b in zip(new, items, strict=True)):
            return value
        if isinstance(value, tuple):
            return tuple.__new__(type(value), new)
        filled = copy.copy(value)
        for key, item in zip(
            value if isinstance(value, dict) else range(len(new)), new, strict=True
        ):
            filled[key] = item
        return filled

    def _class(self, kind: type) -> type:
        members = {name: x for base in kind.__mro__[-2::-1] for name, x in vars(base).items()}
        own = {k: self(x) for k, x in members.items() if k == "__call__" or not k.startswith("__")}
        changed = {name: x for name, x in own.items() if x is not members[name]}
        return type(kind.__name__, (kind,), {**changed, "__slots__": ()}) if changed else kind

    def _instance(self, value: Any) -> Any:
        state: Any = object.__getstate__(value)  # its attributes, or those and its slots
        attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
        own = self._container(attributes)
        kind = self(type(value))
        if own is attributes and kind is type(value):
            return value
        new = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        for name, x in own.items():
            object.__setattr__(new, name, x)
        return new

    def _module(self, module: types.ModuleType, names: frozenset[str]) -> types.ModuleType:
        new = types.ModuleType(module.__name__)
        vars(new).update(vars(module))
        vars(new).update({x: self(vars(module)[x], names - {x}) for x in names & set(vars(module))})
        return new

    def _function(self, function: Any) -> Any:
        code = function.__code__
        names = frozenset(_names(code))
        space = dict(function.__globals__)
        cells = [types.CellType() for _ in code.co_freevars]
        new = types.FunctionType(code, space, closure=tuple(cells))
        self._copies[id(function)] = function, new  # it may call itself
        new.__dict__ = vars(function)
        new.__defaults__ = self(function.__defaults__)
        new.__kwdefaults__ = self(function.__kwdefaults__)
        space.update({name: self(space[name], names) for name in names & set(space)})
        for name, cell, old in zip(
            code.co_freevars, cells, function.__closure__ or (), strict=True
        ):
            if old != types.CellType():  # it has a value; and `super` needs the true class
                value = old.cell_contents
                cell.cell_contents = value if name == "__class__" else self(value, names)
        return new


def copied(function: Callable[..., Any], replace: Callable[[Any], Any]) -> Callable[..., Any]:
    """The copy; or the function itself, if it reads nothing that is replaced."""
    copier = Copier(replace)
    try:
        new: Callable[..., Any] = copier(function)
    except RecursionError:  # it reads a long chain of objects
        return function
    return new if copier.has_replaced else function
