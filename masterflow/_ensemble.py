"""The model, and its three verbs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._accuracy import Auto, advising
from masterflow._averaging import agree
from masterflow._errors import ModelError, UnsupportedError, within_memory
from masterflow._model.distributions import Distribution
from masterflow._model.inputs import as_count, as_decay, as_flag, as_reals
from masterflow._model.labels import Dimension, Dimensions, aligned, dimensions_of, merged
from masterflow._model.measures import DataMeasure
from masterflow._model.projection import Box
from masterflow._model.rules import UpdateRule, one_part
from masterflow._model.schedules import Schedule, as_schedule
from masterflow._model.scipy_laws import as_distribution, is_distribution
from masterflow._model.types import PerPart, SciPyDistribution
from masterflow._model.values import Declared, brief, keywords, settings_of
from masterflow._numerics.arrays import read_only
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import (
    Average,
    Problem,
    Propagator,
    Request,
    Verb,
    trace_problem,
)
from masterflow._results.arguments import Observables, as_kept, as_mapping, as_steps, parse_request
from masterflow._results.bins import binned_law
from masterflow._results.dataset import to_dataset
from masterflow._results.naming import Naming
from masterflow._results.text import recursion
from masterflow._sources.sources import StepCount
from masterflow._tasks import watched

_AUTO = Auto()
_QUICK_TO_TRACE = 500  # components; a smaller model is traced first, and refused with all reasons


def _instance_of(kind: type, example: str) -> Callable[[Any, str], Any]:
    def check(value: Any, name: str) -> Any:
        if not isinstance(value, kind):
            raise ModelError(
                f"{name} must be a {kind.__name__}, such as {example}; got {brief(value)}."
            )
        return value

    return check


def _as_start(value: Any, name: str) -> Any:
    start = as_distribution(value, name) if is_distribution(value) else as_reals(value, name)
    if 0 in start.shape:
        raise ModelError(f"{name} must hold at least one number; got shape {start.shape}.")
    return value.copy() if dimensions_of(value) else start


def _as_dims(value: Any, name: str) -> tuple[str, ...]:
    dims = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(dim, str) and dim for dim in dims):
        raise ModelError(f"{name} must be names, such as ('row', 'column'); got {brief(value)}.")
    return dims


def _as_labels(values: list[Any]) -> Any:
    """A tuple is one label."""
    if any(isinstance(x, tuple) for x in values):
        return np.fromiter(values, object)
    return np.array(values, float) if np.array(values).dtype.kind == "f" else values


def _as_coords(value: Any) -> Any:
    coords = as_mapping(value, "coords", "{'feature': ['age', 'height']}")
    labels = {dim: read_only(_as_labels(list(x))) for dim, x in coords.items()}
    return MappingProxyType(labels) if labels else None


def _per_part(
    value: Any, name: str, each: Callable[[Any, str], Any], optional: bool = False
) -> Any:
    """Convert one value, or a mapping of them by part."""
    if not isinstance(value, Mapping):
        return None if optional and value is None else each(value, name)
    given = {part: x for part, x in value.items() if not (optional and x is None)}
    return MappingProxyType({part: each(x, f"{name}[{part!r}]") for part, x in given.items()})


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Ensemble(Declared):
    """The law of ``s(n + 1) = project(s(n) + gain(n) * Q(s(n), x(n)))``, with n from 0.

    ``schedule``, ``initial``, ``projection`` and ``dims`` each take one value, or a mapping by
    part. All parts are updated together.

    Parameters
    ----------
    rule
        Q.
    data
        The law of x.
    schedule
        The gain, or learning rate: a number, a function of the step n, an array that is indexed by
        n, or a `Schedule`.
    initial
        The state at step 0: an array, which sets the shape, or a distribution.
    projection
        A `Box`.
    dims
        Names for the dimensions of a part in results.
    coords
        Labels along those dimensions, as ``{dimension: labels}``.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal(std=2), y=mf.Normal())
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.025), initial=1.0)
    >>> model.evolve(mf.PerturbativeOU(order=2), steps=2).w_mean.values.round(6)
    array([1.  , 0.9 , 0.81])
    """

    rule: UpdateRule
    data: DataMeasure
    schedule: Any
    initial: Any = attrs.field(kw_only=True)
    projection: Any = attrs.field(default=None, kw_only=True)
    dims: Any = attrs.field(default=None, kw_only=True)
    coords: Any = attrs.field(default=None, kw_only=True, converter=_as_coords)
    _averages: tuple[Average, ...] = attrs.field(default=(), init=False, repr=False)
    _given_start: Any = attrs.field(default=None, init=False, repr=False)  # with its labels
    _sizes: dict[str, int] = attrs.field(factory=dict, init=False, repr=False)

    def __init__(
        self,
        rule: UpdateRule,
        data: DataMeasure,
        schedule: PerPart[Schedule | Callable[[int], float] | ArrayLike],
        *,
        initial: PerPart[ArrayLike | Distribution | SciPyDistribution],
        projection: PerPart[Box | None] = None,
        dims: PerPart[Iterable[str] | None] = None,
        coords: Mapping[str, Iterable[object]] | None = None,
    ) -> None:
        self.__attrs_init__(
            rule, data, schedule, initial=initial, projection=projection, dims=dims, coords=coords
        )

    @within_memory
    def __attrs_post_init__(self) -> None:
        _instance_of(UpdateRule, "mf.rule(lambda w, x: x - w)")(self.rule, "rule")
        _instance_of(DataMeasure, "Independent(x=Normal())")(self.data, "data")
        for name in ("schedule", "initial") * (len(self.rule.state) > 1):
            given = getattr(self, name)
            if isinstance(given, pd.Series) and set(given.index) == set(self.rule.state):
                vars(self)[name] = given.to_dict()
        self._convert(_per_part, "schedule", each=as_schedule)
        self._convert(_per_part, "initial", each=_as_start)
        self._convert(_per_part, "projection", each=_instance_of(Box, "Box(low=0)"), optional=True)
        self._convert(_per_part, "dims", each=_as_dims, optional=True)
        vars(self)["_given_start"] = self._given_start if self._averages else self.initial
        self._naming().check(layout := self._problem().layout)
        starts, is_one = self._starts()[0], not isinstance(self.initial, Mapping)
        initial = starts[self.rule.state[0]] if is_one else MappingProxyType(starts)
        sizes = {part: math.prod(shape) for part, shape in layout.shapes.items()}
        vars(self).update(initial=initial, _sizes=sizes)

    def _starts(self) -> tuple[dict[str, Any], dict[str, Dimensions]]:
        """Each part's start, in the order of `dims` and `coords`; and its labels, if it has any."""
        starts, axes, coords = self._by_part("_given_start", every=True), {}, self.coords or {}
        for part, start in starts.items():
            dims = self._naming().dims_of(part, start.shape) if self.dims or coords else ()
            named = tuple(
                Dimension(x, pd.Index(list(coords[x])) if x in coords else None) for x in dims
            )
            start = aligned(start, "initial", named, "coords")
            starts[part] = as_reals(start, "initial") if dimensions_of(starts[part]) else start
            axes[part] = merged(
                named, start._axes if isinstance(start, Distribution) else dimensions_of(start)
            )
        return starts, {part: x for part, x in axes.items() if x}

    def __repr__(self) -> str:
        averaged = (
            f".averaged({x.part!r}, start={x.start}{f', decay={x.decay}' * (x.decay is not None)})"
            for x in self._averages
        )
        return super().__repr__() + "".join(averaged)

    def __str__(self) -> str:
        initial = self._by_part("initial", every=True)
        return recursion(self._problem(), self.rule, self.data, initial)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _by_part(self, name: str, *, every: bool) -> dict[str, Any]:
        value, parts = getattr(self, name), self.rule.state
        if not isinstance(value, Mapping):
            return {} if value is None else dict.fromkeys(parts, value)
        if not set(value) <= set(parts) or (every and len(value) < len(parts)):
            raise ModelError(
                f"{'initial' if name == '_given_start' else name} has the keys {list(value)}, but "
                f"the parts of the state are {list(parts)}. A rule "
                "with several parts names them in rule(state=...)."
            )
        return {part: value[part] for part in parts if part in value}

    def _problem(self) -> Problem:
        """Traced afresh each time, so that it follows any global values that the rule reads."""
        schedules, (initial, axes) = self._by_part("schedule", every=True), self._starts()
        boxes = self._by_part("projection", every=False)
        return trace_problem(self.rule, self.data, schedules, initial, boxes, self._averages, axes)

    def _numeric_problem(self) -> Problem:
        if (problem := self._problem()).symbols:
            raise UnsupportedError(
                f"The model holds the symbols {', '.join(sorted(map(str, problem.symbols)))}.",
                "Give them numbers, or use masterflow.symbolic.",
            )
        return problem

    def _naming(self) -> Naming:
        dims = self._by_part("dims", every=False)
        alike = self.rule._added | {x.name: x.part for x in self._averages}
        dims |= {name: dims[part] for name, part in alike.items() if part in dims}
        return Naming(dims, self.coords or {})

    def _with_averages(self, averages: tuple[Average, ...]) -> Ensemble:
        """Set the averages of a model that nobody else has seen yet."""
        names = [*self.rule.state, *(average.name for average in averages)]
        for average in averages:
            one_part(average.part, self.rule.state)
            if names.count(average.name) > 1:
                raise ModelError(f"The state already has a part named {average.name!r}.")
        if averages:
            vars(self)["_averages"] = averages
            self.__attrs_post_init__()
        return self

    def replace(self, **changes: object) -> Ensemble:
        """A model with some arguments changed. Averaged parts stay.

        Examples
        --------
        >>> data = mf.Independent(x=mf.Normal())
        >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
        >>> model.replace(schedule=mf.PowerLaw(1.0)).schedule
        PowerLaw(rate=1.0, exponent=1.0, offset=1.0)
        """
        known = [field.name for field in attrs.fields(Ensemble) if field.init]
        if not set(changes) <= set(known):
            raise ModelError(
                f"replace takes the arguments {known}; got {keywords(changes)}. The gain, or "
                "learning rate, is `schedule`."
            )
        return self._unaveraged(**changes)._with_averages(self._averages)

    def _unaveraged(self, **changes: Any) -> Ensemble:
        """A new model without averaged parts."""
        return attrs.evolve(self, **{"initial": self._given_start, **changes})

    def averaged(
        self, part: str | None = None, *, start: int = 0, decay: float | None = None
    ) -> Ensemble:
        """Add an average of a part over time, as the part ``<part>_average``.

        At a step n past ``start`` it is Polyak and Ruppert's, the mean of w(start), ..., w(n - 1).
        Until then it follows the part, one step behind.

        Parameters
        ----------
        part
            It may be left out if there is only one.
        start
            The first step that counts.
        decay
            For an exponential moving average instead: ``m(n + 1) = decay m(n) + (1 - decay) w(n)``,
            which begins at w(start).

        Examples
        --------
        >>> model = mf.Ensemble(mf.rule(lambda w: 1.0), mf.Independent(), mf.Constant(1), initial=0)
        >>> model.averaged().evolve(mf.MonteCarlo(), steps=4).w_average_mean.values
        array([0. , 0. , 0.5, 1. , 1.5])
        """
        decay = None if decay is None else as_decay(decay, "decay")
        average = Average(one_part(part, self.rule.state), as_count(start, "start"), decay)
        return self._unaveraged()._with_averages((*self._averages, average))

    def at_infinity(self, part: str | None = None) -> Ensemble:
        """The model with Q replaced by the limit of ``Q(r s) / r`` for large r.

        Its `FluidLimit` is Borkar and Meyn's ODE at infinity. If that returns to the origin, the
        algorithm stays bounded under a decreasing gain. The limit is taken at ``r = 2**100``.

        Parameters
        ----------
        part
            The one part that is scaled. By default all are.

        Raises
        ------
        UnsupportedError
            If there is no limit.

        Examples
        --------
        >>> rule, data = mf.rule(lambda w, x: x + np.sin(w) - w), mf.Independent(x=mf.Normal())
        >>> far = mf.Ensemble(rule, data, mf.Constant(0.1), initial=1).at_infinity()
        >>> round(far.evolve(mf.FluidLimit(), steps=[10]).w_mean.item(), 6)  # exp(-1)
        0.367879
        """
        self._numeric_problem()
        walls = self._by_part("projection", every=False).items()
        boxes = {name: box._from_afar() if part in (None, name) else box for name, box in walls}
        rules = (self.rule._magnified(part, 2.0**k) for k in (80, 100))
        near, far = (self.replace(rule=rule, projection=boxes or None) for rule in rules)
        if not agree(near._problem().increment, far._problem().increment):
            raise UnsupportedError(
                "Q(r s) / r has no limit for large r: Q grows faster than the state, or keeps "
                "oscillating; or it overflows on the way, as log(1 + exp(w)) does.",
                "Tame it with rule.scaled, as in scaled(lambda w: 1 / (1 + np.sum(w**2))).",
            )
        return far

    def evolve(
        self,
        propagator: Propagator = _AUTO,
        *,
        steps: ArrayLike,
        observe: Observables | None = None,
        bins: Mapping[str, ArrayLike] | None = None,
        covariance: bool = False,
        keep: Iterable[str] | None = None,
    ) -> xr.Dataset:
        """The law at each step.

        Parameters
        ----------
        propagator
            The method. By default `Auto` chooses one.
        steps
            A count n, for the steps 0 to n; or a sequence, for just those, in increasing order.
        observe
            Further quantities, each a function of one member's parts and data fields, taken by
            name. At step n the datum is the one about to be used; of a minibatch, the first.
        bins
            For scalar quantities or components (``w_0``), a count of cells or their edges. With
            several names the law is the joint one.
        covariance
            Whether to add the covariance of the kept parts.
        keep
            The parts whose moments are recorded. By default all are, and ``()`` leaves only the
            observables. Bins, bounds and observables may still read every part.

        Returns
        -------
        xarray.Dataset
            For each part and observable q, ``q_mean``, ``q_variance`` and their uncertainties,
            along ``step``.

        Raises
        ------
        UnsupportedError
            If the method cannot treat the model. It gives every reason.

        Warns
        -----
        AccuracyWarning
            If members diverge, or a figure is uncertain. `analysis.diagnostics` lists the caveats.

        Examples
        --------
        >>> data = mf.Independent(x=mf.Normal(mean=1))
        >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.5), initial=0)
        >>> observe = {"error": lambda w: (w - 1) ** 2}
        >>> model.evolve(mf.PerturbativeOU(), steps=2, observe=observe).error_mean.values
        array([1.   , 0.5  , 0.375])
        """
        return self._answer(propagator, "evolve", observe, bins, covariance, keep, steps)

    def stationary(
        self,
        propagator: Propagator = _AUTO,
        *,
        observe: Observables | None = None,
        bins: Mapping[str, ArrayLike] | None = None,
        covariance: bool = True,
        keep: Iterable[str] | None = None,
        local: bool = False,
    ) -> xr.Dataset:
        """The invariant law that is reached from the start, under constant gains.

        For a periodic chain it is the average over time, and for a reducible one the mixture.
        It weighs all the wells that noise can reach, however long that takes. A method that sees
        only one of them has uncertainties that span the others.

        Parameters
        ----------
        propagator, observe, bins, covariance, keep
            As for `evolve`.
        local
            Whether to give the law in just the well that the start leads to. It holds until noise
            carries the state out.

        Returns
        -------
        xarray.Dataset
            As from `evolve`, without ``step``.

        Raises
        ------
        UnsupportedError
            If the method cannot treat the model. It gives every reason.
        ConvergenceError
            If there is no stationary law.

        Warns
        -----
        AccuracyWarning
            If members diverge, or a figure is uncertain. `analysis.diagnostics` lists the caveats.

        Examples
        --------
        >>> data = mf.Independent(x=mf.Normal(mean=3))
        >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
        >>> round(model.stationary(mf.FluidLimit()).w_mean.item(), 9)
        3.0
        """
        local = as_flag(local, "local")
        return self._answer(propagator, "stationary", observe, bins, covariance, keep, local=local)

    def first_passage(
        self,
        propagator: Propagator = _AUTO,
        *,
        leaves: Mapping[str, tuple[float, float]],
        steps: ArrayLike | None = None,
        observe: Observables | None = None,
        keep: Iterable[str] | None = None,
    ) -> xr.Dataset:
        """The law of the first step at which the state is outside an open box.

        The moments of the state and of observables are those at that step, given that it comes.

        Parameters
        ----------
        leaves
            For scalar quantities or components, ``(low, high)``. Either may be infinite.
        steps
            Where to give the survival curve. `MonteCarlo` needs it, and waits no longer.
        propagator, observe, keep
            As for `evolve`.

        Returns
        -------
        xarray.Dataset
            ``passage_mean`` with its uncertainty, ``passage_variance``, the moments at the exit,
            and ``survival`` at any steps.

        Raises
        ------
        UnsupportedError
            If the method cannot treat the model. It gives every reason.
        ConvergenceError
            If the exit cannot be reached.

        Warns
        -----
        AccuracyWarning
            If members diverge, or a figure is uncertain. `analysis.diagnostics` lists the caveats.

        Examples
        --------
        >>> climb = mf.rule(lambda w: 1.0)
        >>> model = mf.Ensemble(climb, mf.Independent(), mf.Constant(0.1), initial=-1)
        >>> leaves = {"w": (-np.inf, 0)}
        >>> model.first_passage(mf.MonteCarlo(), leaves=leaves, steps=100).passage_mean.item()
        10.0
        """
        return self._answer(propagator, "first_passage", observe, None, False, keep, steps, leaves)

    @watched
    @one_blas_thread()
    def _answer(
        self,
        propagator: Propagator,
        verb: Verb,
        observe: Any,
        bins: Any,
        covariance: bool,
        keep: Any,
        steps: Any = None,
        leaves: Any = None,
        *,
        local: bool = False,
    ) -> xr.Dataset:
        _instance_of(Propagator, "MonteCarlo()")(propagator, "propagator")
        steps = as_steps(steps) if steps is not None or verb == "evolve" else None
        rows = len(steps) if verb == "evolve" else 1
        kept = as_kept(keep, self._sizes)
        if (size := sum(self._sizes.values())) > _QUICK_TO_TRACE:
            recorded = sum(self._sizes[part] for part in kept)
            propagator._require_size(size, rows * recorded * (1 + recorded * bool(covariance)))
        problem, naming = self._numeric_problem(), self._naming()
        kept = propagator._reported(problem) if keep is None else kept
        request = parse_request(problem, verb, observe, covariance, steps, leaves, kept)
        request = attrs.evolve(request, names_parts=keep is not None, is_local=local)
        for schedule in problem.schedules:
            schedule._require(0 if request.steps is None else int(request.steps[-1]))
        bins = as_mapping(bins, "bins", "{'w': 80}")
        naming.check(request.quantities, bins)
        reasons = propagator._refusals(problem, request)
        if verb == "stationary" and (cause := _why_unsteady(problem, request)):
            raise UnsupportedError(
                [f"A model with {cause} has no stationary law.", *reasons],
                "Use evolve, with MonteCarlo for one.",
            )
        with advising(propagator, problem, request):
            if reasons:
                raise UnsupportedError(reasons)
            law, request = binned_law(propagator, problem, request, bins)
        name = type(propagator).__name__
        settings = {key: _plain(value) for key, value in settings_of(propagator).items()}
        run: dict[str, Any] = {"model": repr(self), "propagator": name, "settings": settings}
        run |= {"local": True} if local else {}
        return to_dataset(law, problem, request, naming, run)


def _why_unsteady(problem: Problem, request: Request) -> str:
    """What makes the step, or what is observed, depend on n for ever."""
    if not problem.is_steady:
        late = "an average that begins after step 0, or has no decay"
        return "a gain that varies" if None in problem.rates else f"an averaged part ({late})"
    graph = problem.increment_graph
    graphs = [graph, attrs.evolve(graph, program=request.fields or graph.program)]
    sources = (x for own in graphs for x in own.needed.values())
    return "a Clock" * any(isinstance(x, StepCount) and x.is_datum for x in sources)


def _plain(value: Any) -> Any:
    """A setting as JSON can hold it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else brief(value)
