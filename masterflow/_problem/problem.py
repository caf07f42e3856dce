"""The recursion ``s(n + 1) = project(s(n) + gain(n) * Q(s(n), x(n)))``, with a flat state."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.arrays import constant, elementwise
from masterflow._expression.graph import Node, Program
from masterflow._expression.guards import enforced
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._expression.text import formula
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import PROBES, Probe
from masterflow._model.layout import Layout
from masterflow._model.momentum import Momentum, momentum_in
from masterflow._model.projection import wrapped
from masterflow._model.schedules import Changes, Schedule, constant_rate
from masterflow._model.trees import beside
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._problem.diagnostic import Diagnostic
from masterflow._sources import RandomGraph
from masterflow._sources.conditioned import conditioned
from masterflow._sources.long_run import recorded, weighted
from masterflow._sources.random_map import RandomMap
from masterflow._tasks import progress_bar

MAX_FOLLOWED = 10**10  # steps; at a microsecond each they take hours


def require_followed(steps: int) -> None:
    """For work that visits each step."""
    if steps > MAX_FOLLOWED:
        raise UnsupportedError(
            f"This follows every step, and {steps:,} are past the limit of {MAX_FOLLOWED:,}.",
            "Ask for fewer steps or, at a constant gain, use stationary.",
        )


def followed(steps: int, size: int, label: str) -> Iterator[slice]:
    """Pieces of the steps, for such work. A long wait shows its progress."""
    require_followed(steps)
    with progress_bar(label, "steps", None) as bar:
        bar.total = steps
        for piece in pieces(steps, size):
            yield piece
            bar.update(piece.stop - piece.start)


@attrs.frozen
class Average:
    """An average of a part, from a step on: Polyak and Ruppert's, or with a decay a moving one."""

    part: str
    start: int
    decay: float | None = None

    @property
    def name(self) -> str:
        """The name of the part that holds it."""
        return beside(self.part, "average")


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Problem:
    """A model, traced. Its parts are the user's, then those of optimisers, then averages.

    All are real: a complex part or field is there as its two halves.
    """

    layout: Layout
    schedules: tuple[Schedule, ...]  # one for each part
    averages: tuple[Average, ...]
    added: tuple[str, ...]  # by optimisers
    fields: dict[str, Any]  # the type of each
    datum_graph: Program  # parts, sources -> the fields; of a minibatch, its first
    lone_datum: Callable[[Iterable[str]], RandomGraph]  # some fields, outside any minibatch
    start_graph: RandomGraph  # sources -> s(0)
    increment_graph: RandomGraph  # parts, sources -> Q of each part
    summand_graph: RandomGraph  # Q is the mean of `batch` independent copies of this
    summand_datum: Program  # as `datum_graph`, from the inputs of that copy
    batch: int
    marked: Callable[[], RandomGraph]  # Q and then the fields, of one datum; see `Minibatch`
    low: Floats
    high: Floats
    phases: tuple[str, ...]  # the parts that wrap round from `high` to `low`; others have walls
    state: dict[str, Traced]  # inputs to trace further functions of the state on
    probes: tuple[Probe, ...]  # for the inputs of Q
    symbols: set[Any]  # SymPy's, for which the programs hold arbitrary numbers
    checks: tuple[Callable[[], str], ...]  # each complains if a derived field is out of date
    tolerance: float = 0.0  # the share of a drift or a noise that theory may miss, to save work

    @functools.cached_property
    def start(self) -> RandomMap:
        """s(0), written out entry by entry. Only theory needs that."""
        return RandomMap.of(self.start_graph)

    @functools.cached_property
    def increment(self) -> RandomMap:
        """Q for a whole step, written out entry by entry."""
        return RandomMap.of(self.averaged_graph)

    @functools.cached_property
    def averaged_graph(self) -> RandomGraph:
        """`increment_graph`, with sources that theory can average over."""
        return conditioned(self.increment_graph) or weighted(self.recorded_graph)

    @functools.cached_property
    def recorded_graph(self) -> RandomGraph:
        """`increment_graph`, with a long record in place of any signals."""
        return self.recorded(self.increment_graph)

    def recorded(self, graph: RandomGraph) -> RandomGraph:
        """That or a wider graph. A mean of reshuffled rows is the table's, and needs no record."""
        is_plain = self.batch > 1 and graph.needed.keys() == self.increment_graph.needed.keys()
        return graph if is_plain else recorded(graph)

    def datum(self) -> dict[str, Traced]:
        """The fields, to trace further functions on."""
        shapes = self.datum_graph.shapes
        inputs = [Node("input", (), *x) for x in zip(self.probes, shapes, strict=False)]
        nodes = zip(self.fields.items(), self.datum_graph.inline(inputs), strict=True)
        return {name: Traced(node, dtype) for (name, dtype), node in nodes}

    def formula(self, node: Node, inputs: list[Node]) -> str:
        """A function of inputs like those of Q, as text in the user's names."""
        fields = zip(self.fields, self.datum_graph.inline(inputs), strict=True)
        return formula(node, dict(zip(self.state, inputs, strict=False)) | dict(fields))

    def fields_program(self, names: Iterable[str]) -> Program:
        """`datum_graph` for some of the fields."""
        inputs = self.datum_graph.new_inputs()
        fields = dict(zip(self.fields, self.datum_graph.inline(inputs), strict=True))
        return Program.of(inputs, [enforced([fields[name]])[0] for name in names])

    @functools.cached_property
    def summand(self) -> RandomMap:
        """Q for one datum of a minibatch, written out entry by entry."""
        return RandomMap.of(self.summand_graph) if self.batch > 1 else self.increment

    @property
    def probed(self) -> Floats:
        """Samples of the inputs of Q, as (sample, scalar)."""
        return np.hstack([x.values.reshape(PROBES, -1) for x in self.probes])

    @functools.cached_property
    def typical_step(self) -> Floats:
        """Of each component, near the start."""
        sizes = abs(evaluate_rows(self.increment_graph.program, self.probed))
        largest = np.max(sizes, axis=0, where=np.isfinite(sizes), initial=0.0)
        largest = np.where(largest > 0, largest, largest[self.layout.partners])
        return self.gains_at(0) * np.where(largest > 0, largest, 1.0)

    def check(self) -> list[Diagnostic]:
        """The caveats of the model itself."""
        return [Diagnostic("stale_field", found) for check in self.checks if (found := check())]

    @property
    def size(self) -> int:
        """The number of components."""
        return self.layout.size

    @property
    def state_nodes(self) -> list[Node]:
        """The parts of `state`."""
        return [x.node for x in self.state.values()]

    @functools.cached_property
    def rates(self) -> list[float | None]:
        """The constant gain of each declared part, or None where it varies."""
        declared = len(self.schedules) - len(self.averages)
        return [constant_rate(x) for x in self.schedules[:declared]]

    @functools.cached_property
    def momentum(self) -> Momentum | None:
        """The velocity, if the parts that optimisers added are one; or else the `fast` ones."""
        names = self.added or list(itertools.compress(self.state, self.fast))
        if not names or len(names) == len(self.rates):
            return None
        is_named = np.isin(list(self.state), names)
        if np.isfinite([self.low, self.high])[:, is_named[self.layout.owners]].any():  # walls
            return None
        return momentum_in(self.increment_graph, np.flatnonzero(is_named).tolist())

    @property
    def velocities(self) -> list[str]:
        """The names of the parts of `momentum`."""
        return [list(self.state)[k] for k in self.momentum.parts] if self.momentum else []

    @property
    def is_velocity(self) -> Array:
        """Which components belong to those."""
        return np.isin(list(self.state), self.velocities)[self.layout.owners]

    @property
    def slow_layout(self) -> Layout:
        """That of the other parts."""
        shapes = {k: x for k, x in self.layout.shapes.items() if k not in self.velocities}
        return attrs.evolve(self.layout, shapes=shapes)

    def slow_states(self, read: Callable[[Layout], Floats]) -> Floats:
        """Those other parts of a user's states, who may have given the velocity or left it out."""
        try:
            return read(self.slow_layout)
        except ModelError:
            return read(self.layout)[..., ~self.is_velocity]

    @functools.cached_property
    def fast(self) -> list[bool]:
        """Which declared parts have the gain 1 beside others.

        If all have it, and optimisers added some, then only those are fast.
        """
        is_fast = [rate == 1 and len(self.rates) > 1 for rate in self.rates]
        if all(is_fast) and self.added:
            return [part in self.added for part in list(self.state)[: len(is_fast)]]
        return is_fast

    @property
    def lead(self) -> int:
        """The first part that is not fast. Its gain sets the time of the mean ODE."""
        return self.fast.index(False) if False in self.fast else 0

    @property
    def has_other_fast_parts(self) -> bool:
        """Whether any fast part is no velocity."""
        return sum(self.fast) > len(self.velocities)

    @property
    def is_steady(self) -> bool:
        """Whether all gains are constant, those of averages too."""
        return all(constant_rate(x) is not None for x in self.schedules)

    @functools.cached_property
    def slowest_gain(self) -> float:
        """The least first gain that is not 0. It sets the time to relax."""
        return float(min((x for x in self.gains(np.zeros(1, int))[0] if x), default=1.0))

    def gains(self, steps: Integers) -> Floats:
        """The gains, as (step, part)."""
        return np.stack([schedule._gains(steps) for schedule in self.schedules], axis=1)

    def gains_at(self, step: int) -> Floats:
        """The gain of each component at one step."""
        return np.asarray(self.gains(np.array([step]))[0, self.layout.owners])

    def stepped(self, state: Iterable[Node], gains: Iterable[Any], q: Iterable[Node]) -> list[Node]:
        """The graph of ``project(state + gains * q)``, for parts or for components."""
        new = []
        own = slice(0, 0)
        for s, gain, jump in zip(state, gains, q, strict=True):
            own = slice(own.stop, own.stop + s.size)
            moved = s + gain * jump
            low = self.low[own].reshape(s.shape)
            high = self.high[own].reshape(s.shape)
            if self.is_phase[own.start]:
                new.append(wrapped(Traced(moved), low, high).node)
                continue
            for name, walls in (("maximum", low), ("minimum", high)):
                if np.isfinite(walls).any():
                    moved = elementwise(name, moved, constant(walls))
            new.append(moved)
        return new

    @functools.cached_property
    def is_phase(self) -> Array:
        """Which components are periodic."""
        return np.isin(list(self.layout.shapes), self.phases)[self.layout.owners]

    def project(self, states: Floats) -> Floats:
        """States as (..., component), clipped or wrapped."""
        return np.clip(self.wrap(states), self.low, self.high)

    def wrap(self, states: Floats) -> Floats:
        """States as (..., component), with each phase on its circle."""
        if not self.phases:
            return states
        own = self.is_phase
        new = states.copy()
        new[..., own] = wrapped(states[..., own], self.low[own], self.high[own])
        return new

    def near(self, states: Floats, others: Floats) -> Floats:
        """States as (..., component, member), with each phase within half a turn of the others."""
        if not self.phases:
            return states
        period = np.where(self.is_phase, self.high - self.low, 1.0)[:, None]
        turns = np.where(self.is_phase[:, None], np.rint((states - others) / period), 0.0)
        return states - period * turns  # type: ignore[no-any-return]

    def projected(self, drift: Floats, states: Floats, held: Array | bool = False) -> Floats:
        """A drift, less what pushes into a wall that it `touches`, or that is ``held``."""
        is_blocked = np.where(drift < 0, *(self.touches(states) | held))
        return np.where(is_blocked & np.isfinite(drift), 0.0, drift)

    def in_units(self, units: Floats) -> "Problem":
        """For theory, the same recursion for ``state / units``."""
        by_part = [*map(constant, self.layout.split(units).values())]

        def rescaled(graph: RandomGraph) -> RandomGraph:
            inputs = graph.program.new_inputs()
            state = [x * unit for x, unit in zip(inputs[: graph.given], by_part, strict=False)]
            outputs = zip(graph.program.inline(state + inputs[graph.given :]), by_part, strict=True)
            return RandomGraph(Program.of(inputs, [x / unit for x, unit in outputs]), graph.sources)

        increment = rescaled(self.averaged_graph)
        scaled = attrs.evolve(
            self,
            start_graph=rescaled(self.start_graph),
            increment_graph=increment,
            summand_graph=rescaled(self.summand_graph) if self.batch > 1 else increment,
            low=self.low / units,
            high=self.high / units,
        )
        vars(scaled)["typical_step"] = self.typical_step / units
        return scaled

    def touches(self, states: Floats) -> Array:
        """Which components are on their lower wall, and which on their upper one."""
        return np.array([states <= self.low, states >= self.high])

    def clocks(self, last: int) -> Iterator[tuple[Integers, Floats]]:
        """The steps from 1 to ``last`` in pieces, with each part's summed gain before them."""
        total = np.zeros(len(self.schedules))
        for piece in followed(last, 2**16, "summing the gain"):
            steps = np.arange(piece.start, piece.stop)
            sums = total + np.cumsum(self.gains(steps), axis=0)
            yield steps + 1, sums
            total = sums[-1]

    @property
    def carried(self) -> list[Changes]:
        """The schedules of the last parts, if those hold gains."""
        return [x for x in self.schedules if isinstance(x, Changes)]

    def turns(self, last: int) -> Integers:
        """The first and last steps, and those by which such a gain has jumped or changed e-fold."""
        if not (self.carried and last):
            return np.unique([0, last])
        gains = np.array([x.values(np.arange(last + 1)) for x in self.carried])
        sizes = np.arcsinh(gains / (2e-3 * abs(gains).max(axis=1, keepdims=True) + 1e-300))
        jumps = abs(np.diff(gains)) > np.ptp(gains, axis=1, keepdims=True) / 4
        stages = np.floor(np.cumsum(np.maximum(abs(np.diff(sizes)), jumps).max(axis=0)))
        return np.union1d(np.flatnonzero(np.diff(stages, prepend=0)) + 1, [0, last])

    def ode_time(self, steps: Integers) -> Floats:
        """The summed gain of the `lead`, before each of the sorted steps."""
        lead = self.lead
        if (rate := self.rates[lead]) is not None:
            return np.asarray(rate * steps, float)
        time = np.zeros(len(steps))
        for reached, sums in self.clocks(steps[-1]):
            here = slice(*np.searchsorted(steps, [reached[0], reached[-1] + 1]))
            time[here] = sums[steps[here] - reached[0], lead]
        return time
