"""Update rules: the function Q(state, datum)."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, overload

import attrs
import numpy as np
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.copying import copied
from masterflow._expression.direct import flattened
from masterflow._expression.rebinding import rebound
from masterflow._expression.symbols import symbols_in
from masterflow._expression.traced import Traced
from masterflow._model import optimisers, wrappers
from masterflow._model.distributions import Distribution
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import (
    as_count,
    as_decay,
    as_flag,
    as_formulas,
    as_inexact,
    as_numbers,
    as_real,
    has_gaps,
)
from masterflow._model.labels import dimensions_of, square
from masterflow._model.losses import descent_at
from masterflow._model.scipy_laws import as_distribution
from masterflow._model.transforms import Transform, as_memory
from masterflow._model.trees import in_order, path_of, paths_by_name
from masterflow._model.types import Formula, SciPyDistribution, States
from masterflow._model.values import Declared, brief, keywords

MAX_BATCH = 2**16  # data; each has its own random numbers, in every member


Names = str | Iterable[str] | None  # of parts, branches or leaves; None for all


def as_names(part: Any, parts: Collection[str]) -> tuple[str, ...] | None:
    """The argument ``part``. Only a start can tell which branches and leaves there are."""
    if part is None:
        return None
    names = tuple(part) if isinstance(part, Iterable) and not isinstance(part, str) else (part,)
    stems = tuple(f"{x}_" for x in parts)
    if not (names and all(isinstance(x, str) and f"{x}_".startswith(stems) for x in names)):
        raise ModelError(
            f"part must be one of {list(parts)}, a branch or a leaf as '{stems[0]}<key>', or a "
            f"list of those; got {part!r}."
        )
    return names


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class UpdateRule(Declared):
    """The function Q in ``s(n + 1) = s(n) + gain(n) * Q(s(n), x(n))``. Make one with `rule`.

    Wrappers apply left to right, and each returns a new rule. They act on all parts. Except in
    `minibatch` and `clipped`, ``part`` narrows that to a name or a list of names: of parts, or of
    the branches (``p_hidden``) and leaves (``p_hidden_w``) of a tree.

    Parameters
    ----------
    function, state
        As for `rule`.

    Examples
    --------
    >>> mf.rules.lms.signed().random_coordinate()
    rule(lms).signed().random_coordinate()
    """

    function: Formula
    state: tuple[str, ...]
    parameters: Mapping[str, Any]
    # An int is a minibatch.
    _stages: tuple[wrappers.Wrapper | wrappers.Magnified | int, ...]
    _is_loss = False  # then Q is minus the gradient of `function`

    def __init__(self, function: Formula, *, state: Iterable[str] | None = None) -> None:
        arguments = UserFunction(function, "A rule").arguments
        names = [name for name, x in arguments.items() if x.kind is not x.KEYWORD_ONLY]
        parts = tuple(names[:1] if state is None else [state] if isinstance(state, str) else state)
        if not parts or len(set(parts)) < len(parts) or not set(parts) <= set(names):
            raise ModelError(
                f"state must name one or more of the rule's arguments, {names}, each once; "
                f"got {list(parts)}."
            )
        self.__attrs_init__(function, parts, MappingProxyType({}), ())
        vars(self)["__doc__"] = function.__doc__

    def __repr__(self) -> str:
        several = len(self.state) > 1
        maker = "gradient_descent" if self._is_loss else "rule"
        state = f", state={self.state}" if several else ""
        text = f"{maker}({brief(self.function)}{state})"
        if self.parameters:
            text += f".bind({keywords(self.parameters)})"
        for stage in self._stages:
            if isinstance(stage, int):
                text += f".minibatch({stage})"
            elif isinstance(stage, wrappers.Magnified):
                text += f" at infinity in {', '.join(stage.parts)}"
            else:
                text += f".{stage}"
        return text

    def __call__(self, /, **arguments: object) -> States:
        """Q for one sample, before any wrapper, with the bound parameters.

        Parameters
        ----------
        **arguments
            The parts and the data fields, by name. A parameter may be given too.

        Examples
        --------
        >>> mf.rules.lms(w=np.zeros(2), x=np.array([1.0, 2.0]), y=3.0)
        array([3., 6.])
        """
        function = self._user_function
        names = self._defaults()
        parameters = self._with(parameters={**self.parameters, **arguments})._bound()
        given = function.select(parameters | arguments)
        given |= {name: _with_arrays(x) for name, x in given.items() if name not in names}
        if self._is_loss:
            return descent_at(function, given, self.state, names)
        call = functools.partial(self.function, **given)
        is_in_another_rule = any(isinstance(x, Traced) for x in flattened(given).values())
        q: States = (rebound if is_in_another_rule else copied)(call)()
        return q

    def _with(self, **changes: Any) -> UpdateRule:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def _wrap(
        self, kind: type[Any], method: str, shown: Iterable[str], part: Names, *settings: Any
    ) -> UpdateRule:
        stage = kind(method, tuple(shown), as_names(part, self.state), *settings)
        rule = self._with(_stages=(*self._stages, stage))
        if all(name in self.state for x in rule._wrappers for name in x.part or ()):
            rule._added(self.state)  # whatever the trees, a clash of names shows at once
        return rule

    @functools.cached_property
    def _user_function(self) -> UserFunction:
        kind = "loss" if self._is_loss else "rule"
        return UserFunction(self.function, f"The {kind} {brief(self.function)}")

    def _defaults(self) -> dict[str, Any]:
        """Each parameter with its default, which is ``Parameter.empty`` if there is none."""
        arguments = self._user_function.arguments.items()
        return {name: x.default for name, x in arguments if x.kind is x.KEYWORD_ONLY}

    def bind(self, /, **parameters: object) -> UpdateRule:
        """Give values to the rule's keyword-only arguments.

        Parameters
        ----------
        **parameters
            Any values. An array of numbers is copied, and a datum may index it.

        Examples
        --------
        >>> leaky = mf.rule(lambda w, x, *, leak: x - leak * w)
        >>> leaky.bind(leak=0.5)
        rule(<lambda>).bind(leak=0.5)
        """
        known = list(self._defaults())
        if unknown := [name for name in parameters if name not in known]:
            raise ModelError(
                f"{self._user_function.label} has no parameter {unknown[0]!r}. Its parameters are "
                f"its keyword-only arguments, those after the *: {known}."
            )
        given = {name: _as_parameter(value, name) for name, value in parameters.items()}
        return self._with(parameters=MappingProxyType({**self.parameters, **given}))

    def transformed(
        self, function: Callable[..., Any], part: Names = None, **memories: object
    ) -> UpdateRule:
        """Pass Q through a step of your own, on each array of the state by itself.

        Parameters
        ----------
        function
            Takes Q first. By name it may take ``state`` (that array), ``step`` (n) and the
            memories. It returns the new Q; or, with memories, that and a mapping of their next
            values. It must be pure.
        part
            What it acts on. By default, all parts.
        **memories
            The start of each: a number, which fills the shape of the array, or a function of the
            array's start. For a part w, the memory m becomes the part ``w_m``.

        Examples
        --------
        >>> def lion(q, m):  # Chen et al. (2023)
        ...     return np.sign(0.9 * m + 0.1 * q), {"m": 0.99 * m + 0.01 * q}
        >>> mf.rules.lms.minibatch(32).transformed(lion, m=0)
        rule(lms).minibatch(32).transformed(lion, m=0.0)
        """
        starts = {name: as_memory(x, name) for name, x in memories.items()}
        shown = [brief(function), *(f"{name}={brief(x)}" for name, x in starts.items())]
        return self._wrap(Transform, "transformed", shown, part, function, starts, False)

    def with_weight_decay(self, rate: float, part: Names = None) -> UpdateRule:
        """Replace Q by ``Q - rate * w``.

        Before `adam` that is the penalty ``rate * |w|**2 / 2``. After it, it is the AdamW of
        Loshchilov and Hutter (2019).

        Examples
        --------
        >>> mf.rules.lms.adam().with_weight_decay(0.01)
        rule(lms).adam(0.9, 0.999, epsilon=1e-08).with_weight_decay(0.01)
        """
        rate = as_real(rate, "rate")
        step = functools.partial(optimisers.decayed, rate=rate)
        return self._wrap(Transform, "with_weight_decay", [f"{rate}"], part, step, {})

    def signed(self, *, part: Names = None) -> UpdateRule:
        """Replace Q by its sign, with sign(0) = 0; a complex Q by ``sign(Re) + i sign(Im)``.

        Examples
        --------
        >>> mf.rules.lms.signed()
        rule(lms).signed()
        """
        return self._wrap(Transform, "signed", [], part, np.sign, {})

    def scaled(self, function: Formula, *, part: Names = None) -> UpdateRule:
        """Multiply Q by a number that depends on the state, the datum or the parameters.

        Examples
        --------
        >>> mf.rules.lms.scaled(lambda w: 1 / (1 + np.sum(w**2)))
        rule(lms).scaled(<lambda>)
        """
        factor = UserFunction(function, "The function of scaled")
        return self._wrap(wrappers.Scaled, "scaled", [brief(function)], part, factor)

    def preconditioned(self, matrix: ArrayLike, *, part: Names = None) -> UpdateRule:
        """Replace Q by ``matrix @ Q``: a matrix of gains.

        For a part that is itself a matrix, ``matrix`` acts on its rows or on all its components,
        whichever fits. For several arrays it acts on all their components together if it has that
        size, and else on each array.

        Examples
        --------
        >>> mf.rules.lms.preconditioned([[2, 0], [0, 1]])
        rule(lms).preconditioned([[2.0, 0.0], [0.0, 1.0]])
        """
        matrix, axis = square(matrix, "matrix")
        gains = np.atleast_2d(as_inexact(matrix, "matrix"))
        if gains.shape != (len(gains), len(gains)):
            raise ModelError(
                f"matrix must be square; got shape {np.shape(matrix)}. Use np.diag for a vector."
            )
        return self._wrap(
            wrappers.Preconditioned, "preconditioned", [brief(gains)], part, gains, (axis,)
        )

    def with_noise(
        self, distribution: Distribution | SciPyDistribution, *, part: Names = None
    ) -> UpdateRule:
        """Add noise to Q. A scalar distribution is drawn for each component separately.

        Examples
        --------
        >>> mf.rules.lms.with_noise(mf.Normal(std=0.1))
        rule(lms).with_noise(Normal(mean=0.0, std=0.1))
        """
        noise = as_distribution(distribution, "The noise")
        return self._wrap(wrappers.WithNoise, "with_noise", [repr(noise)], part, noise)

    def random_coordinate(self, *, part: Names = None) -> UpdateRule:
        """Move one coordinate of all the arrays, chosen uniformly at each step. Q is not rescaled.

        Examples
        --------
        >>> mf.rules.lms.random_coordinate()
        rule(lms).random_coordinate()
        """
        return self._wrap(wrappers.RandomCoordinate, "random_coordinate", [], part)

    def minibatch(self, size: int) -> UpdateRule:
        """Average Q over the next ``size`` data, each with its own noise from earlier wrappers.

        Examples
        --------
        >>> mf.rules.lms.minibatch(8)
        rule(lms).minibatch(8)
        """
        stages = (*self._stages, as_count(size, "size", least=1))
        if remembering := [x for x in self._wrappers if x.memories]:
            call = remembering[0]
            raise ModelError(
                f"minibatch after {call} would average that optimiser's updates, not the "
                f"gradients. Write .minibatch({size}).{call}."
            )
        count = math.prod(x for x in stages if isinstance(x, int))
        if count > MAX_BATCH:
            raise UnsupportedError(
                f"A minibatch of {count:,} is past the limit of {MAX_BATCH:,}.",
                "FluidLimit gives the mean path, which is that of any large batch.",
            )
        return self._with(_stages=stages)

    def clipped(self, norm: float) -> UpdateRule:
        """Replace Q by ``Q * min(1, norm / |Q|)``, where the length is that of all parts together.

        Before `minibatch` it clips each sample, and after it their mean.

        Examples
        --------
        >>> mf.rules.lms.clipped(1).minibatch(8)
        rule(lms).clipped(1.0).minibatch(8)
        """
        norm = as_real(norm, "norm", positive=True)
        return self._wrap(wrappers.Clipped, "clipped", [f"{norm}"], None, norm)

    def with_momentum(
        self, decay: float = 0.9, *, nesterov: bool = False, part: Names = None
    ) -> UpdateRule:
        """Polyak's heavy ball: ``v' = decay * v + Q``, and the state moves by ``gain * v'``.

        For each part w, v is the part ``w_velocity``. It starts at 0.

        Parameters
        ----------
        decay
            At least 0, and below 1.
        nesterov
            Whether to move by ``gain * (Q + decay * v')`` instead, as in Sutskever et al. (2013).
        part
            What it acts on. By default, all parts.

        Examples
        --------
        >>> mf.rules.lms.minibatch(8).with_momentum(0.5)
        rule(lms).minibatch(8).with_momentum(0.5)
        """
        decay = as_decay(decay, "decay")
        nesterov = as_flag(nesterov, "nesterov")
        step = functools.partial(optimisers.heavy_ball, decay=decay, nesterov=nesterov)
        shown = [f"{decay}", "nesterov=True"] if nesterov else [f"{decay}"]
        return self._wrap(Transform, "with_momentum", shown, part, step, {"velocity": 0.0})

    def rmsprop(
        self, square_decay: float = 0.9, *, epsilon: float = 1e-8, part: Names = None
    ) -> UpdateRule:
        """Tieleman and Hinton's RMSProp: move by ``gain * Q / (sqrt(s') + epsilon)``.

        Here ``s' = square_decay * s + (1 - square_decay) * Q**2``, entry by entry. For each part w,
        s is the part ``w_square``. It starts at 0.

        Examples
        --------
        >>> mf.rules.lms.rmsprop(0.99)
        rule(lms).rmsprop(0.99, epsilon=1e-08)
        """
        square_decay = as_decay(square_decay, "square_decay")
        epsilon = as_real(epsilon, "epsilon")
        step = functools.partial(optimisers.rmsprop, square_decay=square_decay, epsilon=epsilon)
        shown = f"{square_decay}", f"epsilon={epsilon}"
        return self._wrap(Transform, "rmsprop", shown, part, step, {"square": 0.0})

    def adam(
        self,
        decay: float = 0.9,
        square_decay: float = 0.999,
        *,
        epsilon: float = 1e-8,
        part: Names = None,
    ) -> UpdateRule:
        """Kingma and Ba's Adam: move by ``gain * v / (sqrt(s) + epsilon)``.

        Here v and s are moving averages of Q and of its square, each divided by ``1 - d**(n + 1)``
        for its own decay d. For each part w, the parts ``w_velocity`` and ``w_square`` hold them
        before that division. They start at 0.

        Examples
        --------
        >>> mf.rules.lms.minibatch(32).adam()
        rule(lms).minibatch(32).adam(0.9, 0.999, epsilon=1e-08)
        """
        decays = as_decay(decay, "decay"), as_decay(square_decay, "square_decay")
        epsilon = as_real(epsilon, "epsilon")
        step = functools.partial(optimisers.adam, decays=decays, epsilon=epsilon)
        shown = *map(str, decays), f"epsilon={epsilon}"
        return self._wrap(Transform, "adam", shown, part, step, {"velocity": 0.0, "square": 0.0})

    def _magnified(self, parts: list[str], leaves: Collection[str], factor: float) -> UpdateRule:
        memories = (name for name, (own, _) in self._added(leaves).items() if own in parts)
        return self._with(_stages=(*self._stages, wrappers.Magnified((*parts, *memories), factor)))

    def _unbatched(self) -> UpdateRule:
        """With one datum in the last minibatch that has several."""
        last = max(k for k, x in enumerate(self._stages) if isinstance(x, int) and x > 1)
        return self._with(_stages=(*self._stages[:last], 1, *self._stages[last + 1 :]))

    @property
    def _wrappers(self) -> list[wrappers.Wrapper]:
        return [x for x in self._stages if isinstance(x, wrappers.Wrapper)]

    def _own(self, leaves: Iterable[str]) -> list[str]:
        """Those that are the user's."""
        return [x for x in leaves if path_of(x)[0] in self.state]

    def _added(self, leaves: Collection[str]) -> dict[str, tuple[str, Any]]:
        """The memories of the user's leaves, each with its leaf and its start."""
        added: dict[str, tuple[str, Any]] = {}
        for stage in self._wrappers:
            own = stage.added(leaves)
            for name in own:
                if name in added or path_of(name)[0] in self.state:
                    raise ModelError(
                        f"{stage} adds the part {name!r}, which the state already has. Use each "
                        "optimiser once on an array, and give each part and memory its own name."
                    )
            added |= own
        paths_by_name([*leaves, *added])
        owners = {name: leaf for name, (leaf, _) in added.items()}
        return {name: added[name] for name in in_order(owners, leaves)}

    def _bound(self) -> dict[str, Any]:
        """The value of each parameter."""
        values = self._defaults() | dict(self.parameters)
        for name, value in values.items():
            if value is inspect.Parameter.empty:
                raise ModelError(f"The parameter {name!r} has no value; use rule.bind({name}=...).")
        return values


def _with_arrays(value: Any) -> Any:
    """Arrays in place of lists, in a tree too."""
    if isinstance(value, Mapping):
        return {key: _with_arrays(x) for key, x in value.items()}
    return np.array(value) if type(value) is list else value


def _as_parameter(value: Any, name: str) -> Any:
    """Numbers checked, and arrays of them copied; anything else as it is."""
    if symbols_in(value):
        return as_formulas(value, name)
    if dimensions_of(value) or scipy.sparse.issparse(value):
        return value.copy()
    if has_gaps(value):
        raise ModelError(f"The parameter {name!r} has masked values. Fill them, with np.ma.filled.")
    try:
        is_numeric = not isinstance(value, tuple) and np.asarray(value).dtype.kind in "biufc"
    except ValueError:  # ragged
        return value
    if not is_numeric or not isinstance(value, list | float | complex | np.ndarray):
        return value
    numbers = as_numbers(value, f"The parameter {name!r}", infinite=True, real=False)
    return numbers if numbers.ndim else numbers.item()


@overload
def rule(function: Formula, /, *, state: Iterable[str] | None = None) -> UpdateRule: ...
@overload
def rule(
    function: None = None, /, *, state: Iterable[str] | None = None
) -> Callable[[Formula], UpdateRule]: ...
def rule(
    function: Formula | None = None, /, *, state: Iterable[str] | None = None
) -> UpdateRule | Callable[[Formula], UpdateRule]:
    """Declare Q, as plain NumPy for one member of the ensemble and one datum.

    Parameters
    ----------
    function
        Returns Q, or ``{part: Q}`` if the state has several parts. Its keyword-only arguments are
        parameters, and the others name parts of the state or data fields. It must be pure. A part
        may be a tree, which is a nested mapping of arrays; its Q is then a tree of the same form.
    state
        The arguments that are parts of the state. By default, the first.

    Examples
    --------
    >>> @mf.rule(state=("w", "v"))
    ... def heavy_ball(w, v, x, *, momentum=0.9):
    ...     velocity = momentum * v - (w - x)
    ...     return {"w": velocity, "v": velocity - v}
    >>> heavy_ball.state
    ('w', 'v')
    """
    if function is None:
        return functools.partial(UpdateRule, state=state)
    return UpdateRule(function, state=state)


@overload
def gradient_descent(loss: Formula, /, *, state: Iterable[str] | None = None) -> UpdateRule: ...
@overload
def gradient_descent(
    loss: None = None, /, *, state: Iterable[str] | None = None
) -> Callable[[Formula], UpdateRule]: ...
def gradient_descent(
    loss: Formula | None = None, /, *, state: Iterable[str] | None = None
) -> UpdateRule | Callable[[Formula], UpdateRule]:
    """Declare ``Q = -d loss / d state``, from a loss in plain NumPy for one member and one datum.

    The derivative is exact. At a corner, as of ``abs`` or ``maximum``, both sides count equally.
    For a complex part w, Q is ``-(d loss / d Re w + i d loss / d Im w)``. A real part stays real.

    Parameters
    ----------
    loss
        Returns one real number. Its arguments are as for `rule`. It must use only operations that
        compile; any other is a `ModelError` that names it.
    state
        The arguments that are parts of the state. By default, the first.

    Examples
    --------
    >>> @mf.gradient_descent
    ... def squared_error(w, x, y):
    ...     return (y - w @ x) ** 2 / 2
    >>> squared_error(w=[0, 0], x=[1, 2], y=3)
    array([3., 6.])
    """
    if loss is None:
        return functools.partial(gradient_descent, state=state)
    return UpdateRule(loss, state=state)._with(_is_loss=True)
