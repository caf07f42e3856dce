"""Update rules: the function Q(state, datum)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, overload

import attrs
import numpy as np
import scipy
from numpy.typing import ArrayLike

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.symbols import symbols_in
from masterflow._expression.traced import Traced
from masterflow._model import wrappers
from masterflow._model.distributions import as_distribution
from masterflow._model.functions import UserFunction
from masterflow._model.inputs import as_count, as_formulas, as_numbers, as_reals, has_gaps
from masterflow._model.labels import dimensions_of, square
from masterflow._model.measures import DataMeasure
from masterflow._model.sources import Chain, Cycle, Draws
from masterflow._model.values import Declared, brief, keywords

MAX_BATCH = 2**16


def one_part(part: str | None, parts: tuple[str, ...]) -> str:
    """The part that a method acts on; it may be left out if there is only one."""
    if part is None and len(parts) == 1:
        return parts[0]
    if part not in parts:
        raise ModelError(f"part must be one of {list(parts)}; got {part!r}.")
    return part


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class UpdateRule(Declared):
    """The function Q in ``s(n + 1) = s(n) + gain(n) * Q(s(n), x(n))``. Make one with `rule`.

    Wrappers apply left to right, and each returns a new rule. With several parts, each but
    `minibatch` needs ``part``.

    Parameters
    ----------
    function, state
        As for `rule`.

    Examples
    --------
    >>> mf.rules.lms.signed().random_coordinate()
    rule(lms).signed().random_coordinate()
    """

    function: Callable[..., Any]
    state: tuple[str, ...]
    parameters: Mapping[str, Any]
    _stages: tuple[wrappers.Wrapper | wrappers.Magnified | int, ...]  # an int is a minibatch

    def __init__(self, function: Callable[..., Any], *, state: Iterable[str] | None = None) -> None:
        arguments = UserFunction(function, "A rule").arguments()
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
        text = f"rule({brief(self.function)}{f', state={self.state}' * several})"
        text += f".bind({keywords(self.parameters)})" * bool(self.parameters)
        for stage in self._stages:
            if isinstance(stage, int):
                text += f".minibatch({stage})"
            elif isinstance(stage, wrappers.Magnified):
                text += f" at infinity in {', '.join(stage.parts)}"
            else:
                method, argument = stage.describe()
                given = filter(None, [argument, f"part={stage.part!r}" * several])
                text += f".{method}({', '.join(given)})"
        return text

    def _with(self, **changes: Any) -> UpdateRule:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def _wrap(self, kind: type[wrappers.Wrapper], part: str | None, *settings: Any) -> UpdateRule:
        return self._with(_stages=(*self._stages, kind(one_part(part, self.state), *settings)))

    @property
    def _user_function(self) -> UserFunction:
        return UserFunction(self.function, f"The rule {brief(self.function)}")

    def _defaults(self) -> dict[str, Any]:
        """Each parameter with its default, which is ``Parameter.empty`` if there is none."""
        arguments = self._user_function.arguments().items()
        return {name: x.default for name, x in arguments if x.kind is x.KEYWORD_ONLY}

    def bind(self, /, **parameters: Any) -> UpdateRule:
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

    def signed(self, *, part: str | None = None) -> UpdateRule:
        """Replace Q by its sign, with sign(0) = 0: Manhattan learning.

        Examples
        --------
        >>> mf.rules.lms.signed()
        rule(lms).signed()
        """
        return self._wrap(wrappers.Signed, part)

    def scaled(self, function: Callable[..., Any], *, part: str | None = None) -> UpdateRule:
        """Multiply Q by a number that depends on the state, the datum or the parameters.

        Examples
        --------
        >>> mf.rules.lms.scaled(lambda w: 1 / (1 + np.sum(w**2)))
        rule(lms).scaled(<lambda>)
        """
        return self._wrap(wrappers.Scaled, part, UserFunction(function, "The function of scaled"))

    def preconditioned(self, matrix: ArrayLike, *, part: str | None = None) -> UpdateRule:
        """Replace Q by ``matrix @ Q``: a matrix of gains.

        For a part that is itself a matrix, ``matrix`` acts on its rows or on all its components,
        whichever fits.

        Examples
        --------
        >>> mf.rules.lms.preconditioned([[2, 0], [0, 1]])
        rule(lms).preconditioned([[2.0, 0.0], [0.0, 1.0]])
        """
        matrix, axis = square(matrix, "matrix")
        gains = np.atleast_2d(as_reals(matrix, "matrix"))
        if gains.shape != (len(gains), len(gains)):
            raise ModelError(
                f"matrix must be square; got shape {np.shape(matrix)}. Use np.diag for a vector."
            )
        return self._wrap(wrappers.Preconditioned, part, gains, (axis,))

    def with_noise(self, distribution: Any, *, part: str | None = None) -> UpdateRule:
        """Add noise to Q. A scalar distribution is drawn for each component separately.

        Examples
        --------
        >>> mf.rules.lms.with_noise(mf.Normal(std=0.1))
        rule(lms).with_noise(Normal(mean=0.0, std=0.1))
        """
        return self._wrap(wrappers.WithNoise, part, as_distribution(distribution, "The noise"))

    def random_coordinate(self, *, part: str | None = None) -> UpdateRule:
        """Move only one coordinate, chosen uniformly at each step. Q is not rescaled.

        Examples
        --------
        >>> mf.rules.lms.random_coordinate()
        rule(lms).random_coordinate()
        """
        return self._wrap(wrappers.RandomCoordinate, part)

    def minibatch(self, size: int) -> UpdateRule:
        """Average Q over ``size`` independent data, each with its own noise from earlier wrappers.

        Examples
        --------
        >>> mf.rules.lms.minibatch(8)
        rule(lms).minibatch(8)
        """
        stages = (*self._stages, as_count(size, "size", least=1))
        if (count := math.prod(x for x in stages if isinstance(x, int))) > MAX_BATCH:
            raise UnsupportedError(
                f"A minibatch of {count:,} is past the limit of {MAX_BATCH:,}.",
                "FluidLimit gives the mean path, which is that of any large batch.",
            )
        return self._with(_stages=stages)

    def _magnified(self, part: str | None, factor: float) -> UpdateRule:
        parts = self.state if part is None else (one_part(part, self.state),)
        return self._with(_stages=(*self._stages, wrappers.Magnified(parts, factor)))

    def _unbatched(self) -> tuple[UpdateRule, int]:
        """A rule and a count, such that this rule is the mean of that many independent copies."""
        stages, size = list(self._stages), 1
        for k, stage in reversed(list(enumerate(stages))):
            if isinstance(stage, int):
                size *= stage
                del stages[k]
            elif not isinstance(stage, wrappers.Preconditioned):  # which commutes with a mean
                break
        return self._with(_stages=tuple(stages)), size

    def _increment(
        self, state: Mapping[str, Traced], data: DataMeasure, draws: Draws
    ) -> dict[str, Traced]:
        """Q for each part, as a function of the state and of sources."""
        if shared := [name for name in self.state if name in data.fields]:
            raise ModelError(
                f"{shared[0]!r} is both a part of the state and a data field; rename one."
            )
        arguments = self._user_function.arguments()
        parameters = {}
        for name, default in self._defaults().items():
            if name not in self.parameters and default is arguments[name].empty:
                raise ModelError(f"The parameter {name!r} has no value; use rule.bind({name}=...).")
            value = self.parameters.get(name, default)
            draws.axes.append((f"the parameter {name!r}", dimensions_of(value)))
            parameters[name] = (
                draws.constants(as_formulas(value, name)) if symbols_in(value) else value
            )

        def through(
            stages: int, state: Mapping[str, Traced]
        ) -> tuple[dict[str, Traced], dict[str, Any]]:
            """Q after that many stages, and the names that the next stage may use."""
            if not stages:
                offered = {**state, **data._draw(draws), **parameters}
                return self._as_parts(self._user_function.trace_all(offered), state), offered
            stage = self._stages[stages - 1]
            if isinstance(stage, wrappers.Wrapper):
                q, offered = through(stages - 1, state)
                return q | {stage.part: Traced(stage.apply(q[stage.part], offered, draws))}, offered
            if isinstance(stage, wrappers.Magnified):
                far = {part: Traced(state[part] * stage.factor) for part in stage.parts}
                q, offered = through(stages - 1, {**state, **far})
                near = {part: Traced(q[part] / stage.factor) for part in stage.parts}
                return q | near, {**offered, **state}
            batch = draws.repeated(stage, lambda: through(stages - 1, state)[0].values())
            if any(isinstance(source, Chain | Cycle) for source in draws.sources):
                raise ModelError(
                    f"minibatch needs independent data; got {data!r}. Use Empirical for the rows "
                    "of a table, or leave minibatch out."
                )
            mean = {k: q.sum(axis=0) / stage for k, q in zip(state, batch, strict=True)}
            return mean, {**state, **parameters}

        return through(len(self._stages), state)[0]

    def _as_parts(
        self, results: dict[str | None, Traced], state: Mapping[str, Traced]
    ) -> dict[str, Traced]:
        label = self._user_function.label
        if list(results) == [None] and len(state) == 1:
            results = {self.state[0]: results[None]}
        if set(results) != set(state):
            given = "no mapping" if None in results else f"the keys {list(results)}"
            raise ModelError(
                f"{label} must return {{part: Q}} for the parts {list(state)}; it returned {given}."
            )
        for part, value in state.items():
            if results[part].shape != value.shape:
                raise ModelError(
                    f"{label} returned a Q of shape {results[part].shape} for {part!r}, whose "
                    f"initial value has shape {value.shape}. The two must have the same shape."
                )
        return {k: results[k].astype(float) for k in state}


def _as_parameter(value: Any, name: str) -> Any:
    """Numbers checked, and arrays of them copied; anything else as it is."""
    if symbols_in(value):
        return as_formulas(value, name)
    if dimensions_of(value) or scipy.sparse.issparse(value):
        return value.copy()
    if has_gaps(value):
        raise ModelError(f"The parameter {name!r} has masked values. Fill them, with np.ma.filled.")
    try:
        is_numeric = not isinstance(value, tuple) and np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # ragged
        return value
    if not is_numeric or not isinstance(value, list | float | np.ndarray):
        return value
    numbers = as_numbers(value, f"The parameter {name!r}", infinite=True)
    return numbers if numbers.ndim else numbers.item()


@overload
def rule(function: Callable[..., Any], /, *, state: Iterable[str] | None = None) -> UpdateRule: ...
@overload
def rule(
    function: None = None, /, *, state: Iterable[str] | None = None
) -> Callable[[Callable[..., Any]], UpdateRule]: ...
def rule(
    function: Callable[..., Any] | None = None, /, *, state: Iterable[str] | None = None
) -> Any:
    """Declare Q, as plain NumPy for one member of the ensemble and one datum.

    Parameters
    ----------
    function
        Returns Q, or ``{part: Q}`` if the state has several parts. Its keyword-only arguments are
        parameters, and the others name parts of the state or data fields. It must be pure.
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
