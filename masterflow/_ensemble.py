"""The model, and its three verbs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import xarray as xr
from numpy.typing import ArrayLike

from masterflow._accuracy import Auto, advising
from masterflow._assembly import trace_problem
from masterflow._averaging import agree
from masterflow._errors import ModelError, UnsupportedError, within_memory
from masterflow._model.distributions import Distribution
from masterflow._model.inputs import as_count, as_decay, as_flag
from masterflow._model.labels import Dimensions
from masterflow._model.measures import DataMeasure
from masterflow._model.projection import Box, Periodic, Projection
from masterflow._model.rules import Names, UpdateRule, as_names
from masterflow._model.schedules import Schedule, as_schedule
from masterflow._model.trees import in_order, path_of, paths_by_name, under
from masterflow._model.types import PerPart, SciPyDistribution
from masterflow._model.values import Declared, keywords, settings_of
from masterflow._numerics.blas import one_blas_thread
from masterflow._problem import Average, Problem, Propagator, Request, Verb
from masterflow._results.arguments import (
    Observables,
    as_instance,
    as_kept,
    as_levels,
    as_mapping,
    as_steps,
    parse_request,
    require_support,
)
from masterflow._results.bins import binned_law
from masterflow._results.dataset import run_entry, to_dataset
from masterflow._results.naming import Naming, as_coords, as_dims, labels_along
from masterflow._results.parts import (
    as_given,
    as_projection,
    as_start,
    by_leaf,
    per_part,
    starts_of,
)
from masterflow._results.text import recursion
from masterflow._tasks import watched

_AUTO = Auto()
# Components. Past this, a refusal by size comes at once, with no search for further reasons.
_QUICK_TO_SURVEY = 500


@attrs.frozen(slots=False, eq=False, repr=False, init=False)
class Ensemble(Declared):
    """The law of ``s(n + 1) = project(s(n) + gain(n) * Q(s(n), x(n)))``, with n from 0.

    ``schedule``, ``initial``, ``projection`` and ``dims`` each take one value, or a mapping by
    part. All parts are updated together. For a tree, the other mappings may also name its branches
    and leaves, or be nested as it is.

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
        The state at step 0: an array, which sets the shape, or a distribution. A nested mapping of
        those makes a part a tree. With one part, ``initial`` may be that mapping itself. A real
        start becomes complex if Q is.
    projection
        A `Box`, or `Periodic` for a phase.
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
    initial: Any
    projection: Any
    dims: Any
    coords: Any
    _given_start: Any  # with its labels, which `initial` has lost
    _starts: dict[str, Any]  # by leaf; an array that is a whole part is one too
    _start_axes: dict[str, Dimensions]  # of the parts that have labels
    _averages: tuple[Average, ...] = ()

    @within_memory
    def __init__(
        self,
        rule: UpdateRule,
        data: DataMeasure,
        schedule: PerPart[Schedule | Callable[[int], float] | ArrayLike],
        *,
        initial: PerPart[ArrayLike | Distribution | SciPyDistribution],
        projection: PerPart[Box | Periodic | None] = None,
        dims: PerPart[Iterable[str] | None] = None,
        coords: Mapping[str, Iterable[object]] | None = None,
    ) -> None:
        parts = as_instance(rule, "rule", UpdateRule, "mf.rule(lambda w, x: x - w)").state
        data = as_instance(data, "data", DataMeasure, "Independent(x=Normal())")
        given = per_part(initial, "initial", as_start, parts)
        leaves = starts_of(given, parts, rule._user_function.arguments.keys() - data.fields)
        dims = per_part(dims, "dims", as_dims, parts, optional=True)
        labels = as_coords(coords)
        naming = Naming(by_leaf(dims, "dims", leaves, optional=True), labels or {})
        starts = {}
        axes = {}
        for part, start in leaves.items():
            starts[part], axes[part] = naming.arranged(part, start)
        self.__attrs_init__(
            rule,
            data,
            per_part(schedule, "schedule", as_schedule, parts),
            as_given(starts, given),
            per_part(projection, "projection", as_projection, parts, optional=True),
            dims,
            labels,
            given,
            starts,
            {part: x for part, x in axes.items() if x},
        )
        self._naming().check(self._problem().layout)

    def __repr__(self) -> str:
        text = super().__repr__()
        for x in self._averages:
            decay = "" if x.decay is None else f", decay={x.decay}"
            text += f".averaged({x.part!r}, start={x.start}{decay})"
        return text

    def __str__(self) -> str:
        return recursion(self._problem(), self.rule, self.data, self._starts)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _problem(self) -> Problem:
        """Traced afresh each time, so that it follows any global values that the rule reads."""
        pieces = self._schedules, self._starts, self._projections, self._leaf_averages
        return trace_problem(self.rule, self.data, *pieces, self._start_axes)

    @property
    def _schedules(self) -> dict[str, Schedule]:
        return by_leaf(self.schedule, "schedule", self._starts)

    @property
    def _projections(self) -> dict[str, Projection]:
        return by_leaf(self.projection, "projection", self._starts, optional=True)

    @property
    def _leaf_averages(self) -> tuple[Average, ...]:
        each = [attrs.evolve(x, part=k) for x in self._averages for k in self._leaves(x.part)]
        names = in_order({x.name: x.part for x in each}, self._starts)
        return tuple(sorted(each, key=lambda x: names.index(x.name)))

    def _leaves(self, part: Names) -> list[str]:
        """Those that an argument ``part`` names."""
        return under(as_names(part, self.rule.state), self._starts, "part")

    def _numeric_problem(self) -> Problem:
        problem = self._problem()
        if problem.symbols:
            raise UnsupportedError(
                f"The model holds the symbols {', '.join(sorted(map(str, problem.symbols)))}.",
                "Give them numbers, or use masterflow.symbolic.",
            )
        return problem

    def _naming(self) -> Naming:
        """An average has the dimensions of its part, and so has a memory that starts at a number.

        One that starts at a function may have other axes, even of the same lengths.
        """
        dims = by_leaf(self.dims, "dims", self._starts, optional=True)
        memories = self.rule._added(self._starts).items()
        added = {name: part for name, (part, start) in memories if not callable(start)}
        added |= {x.name: x.part for x in self._leaf_averages}
        dims |= {name: dims[part] for name, part in added.items() if part in dims}
        return Naming(dims, self.coords or {})

    def _unaveraged(self, **changes: Any) -> Ensemble:
        """A new model without averaged parts."""
        return type(self)(**settings_of(self) | {"initial": self._given_start} | changes)

    def _with_averages(self, averages: tuple[Average, ...]) -> Ensemble:
        """Set the averages of a model that nobody else has seen yet."""
        object.__setattr__(self, "_averages", averages)  # they are no argument of the class
        added = [x.name for x in self._leaf_averages]
        names = [*self._starts, *self.rule._added(self._starts), *added]
        for name in added:
            if names.count(name) > 1 or path_of(name)[0] in self.rule.state:
                raise ModelError(f"The state already has a part named {name!r}.")
        paths_by_name(names)
        if averages:
            self._naming().check(self._problem().layout)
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
        known = list(settings_of(self))
        if not set(changes) <= set(known):
            raise ModelError(
                f"replace takes the arguments {known}; got {keywords(changes)}. The gain, or "
                "learning rate, is `schedule`."
            )
        return self._unaveraged(**changes)._with_averages(self._averages)

    def averaged(
        self, part: Names = None, *, start: int = 0, decay: float | None = None
    ) -> Ensemble:
        """Add an average of each part over time, as the part ``<part>_average``.

        At a step n past ``start`` it is Polyak and Ruppert's, the mean of w(start), ..., w(n - 1).
        Until then it follows the part, one step behind.

        Parameters
        ----------
        part
            A name or a list of names, of parts, branches or leaves. By default, all.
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
        names = as_names(part, self.rule.state) or self.rule.state
        new = (Average(name, as_count(start, "start"), decay) for name in names)
        return self._unaveraged()._with_averages((*self._averages, *new))

    def at_infinity(self, part: Names = None) -> Ensemble:
        """The model with Q replaced by the limit of ``Q(r s) / r`` for large r.

        Its `FluidLimit` is the ODE at infinity (Borkar and Meyn, 2000). If that returns to the
        origin, the algorithm stays bounded under a decreasing gain. The limit is taken at
        ``r = 2**100``, and must agree with the value at ``2**80``.

        Parameters
        ----------
        part
            What is scaled, as for `averaged`.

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
        parts = self._leaves(part)
        boxes = {k: x._from_afar() if k in parts else x for k, x in self._projections.items()}
        magnified = functools.partial(self.rule._magnified, parts, self._starts)
        far = self.replace(rule=magnified(2.0**100), projection=boxes or None)
        near = far.replace(rule=magnified(2.0**80))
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
        quantiles: ArrayLike | None = None,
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
            The parts, branches or leaves whose moments are recorded. By default all are, and ``()``
            leaves only the observables. Bins, bounds and observables may still read every part.
        quantiles
            Levels between 0 and 1. Each observable and kept part q then has ``q_quantile``: the
            least value at which its distribution function reaches the level.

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
        return self._answer(
            propagator,
            "evolve",
            observe,
            bins,
            covariance,
            keep,
            steps,
            quantiles=as_levels(quantiles),
        )

    def stationary(
        self,
        propagator: Propagator = _AUTO,
        *,
        observe: Observables | None = None,
        bins: Mapping[str, ArrayLike] | None = None,
        covariance: bool = True,
        keep: Iterable[str] | None = None,
        local: bool = False,
        quantiles: ArrayLike | None = None,
        lags: ArrayLike | None = None,
    ) -> xr.Dataset:
        """The invariant law that is reached from the start, under constant gains.

        For a periodic chain it is the average over time, and for a reducible one the mixture.
        It weighs all the wells that noise can reach, however long that takes. A method that sees
        only one of them has uncertainties that span the others.

        Parameters
        ----------
        propagator, observe, bins, covariance, keep, quantiles
            As for `evolve`.
        local
            Whether to give the law in just the well that the start leads to. It holds until noise
            carries the state out.
        lags
            A count or a sequence, as ``steps`` is. Each observable and kept part q then has
            ``q_autocovariance``: the mean of ``(q(n + lag) - mean) conj(q(n) - mean)``.
            `analysis.power_spectrum` takes it further.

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
        settings = {
            "is_local": as_flag(local, "local"),
            "quantiles": as_levels(quantiles),
            "lags": None if lags is None else as_steps(lags, "lags"),
        }
        return self._answer(propagator, "stationary", observe, bins, covariance, keep, **settings)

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
        **settings: Any,
    ) -> xr.Dataset:
        question = verb, observe, keep, covariance, steps, leaves
        problem, request = self._posed(propagator, *question, **settings)
        bins = as_mapping(bins, "bins", "{'w': 80}")
        naming = self._naming()
        naming.check(request.quantities, bins, labels_along(request))
        require_support(propagator, problem, request)
        with advising(propagator, problem, request):
            law, request = binned_law(propagator, problem, request, bins)
        run = run_entry(self, propagator) | ({"local": True} if request.is_local else {})
        return to_dataset(law, problem, request, naming, run)

    def _posed(
        self,
        propagator: Propagator,
        verb: Verb,
        observe: Any,
        keep: Any,
        covariance: bool = False,
        steps: Any = None,
        leaves: Any = None,
        **settings: Any,
    ) -> tuple[Problem, Request]:
        """The model and the question, traced afresh. ``settings`` are fields of the request."""
        as_instance(propagator, "propagator", Propagator, "MonteCarlo()")
        if steps is not None or verb == "evolve":
            steps = as_steps(steps)
        problem = self._numeric_problem()
        if problem.size > _QUICK_TO_SURVEY:
            propagator._require_size(problem.size)
        kept = propagator._reported(problem) if keep is None else as_kept(keep, list(problem.state))
        request = parse_request(
            problem,
            verb,
            observe,
            leaves,
            kept,
            steps=steps,
            covariance=bool(covariance and kept),
            names_parts=keep is not None,
            **settings,
        )
        for schedule in problem.schedules:
            schedule._require(request.last_step)
        return problem, request
