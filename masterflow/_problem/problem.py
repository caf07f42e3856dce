"""The recursion ``s(n + 1) = clip(s(n) + gain(n) * Q(s(n), x(n)))``, with a flat state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.batch import evaluate
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._expression.structure import inputs_through, used_inputs
from masterflow._expression.symbols import symbols_in
from masterflow._expression.taylor import expand
from masterflow._expression.traced import Traced
from masterflow._expression.tracing import PROBES, new_input, probe
from masterflow._model.distributions import Distribution
from masterflow._model.labels import Dimensions, require_one_order
from masterflow._model.layout import Layout
from masterflow._model.measures import DataMeasure
from masterflow._model.projection import Box
from masterflow._model.rules import UpdateRule
from masterflow._model.schedules import Averaging, Schedule, constant_rate
from masterflow._model.sources import Continuous, Draws, Finite, Source
from masterflow._numerics.arrays import Array, Floats, Integers, pieces
from masterflow._numerics.series.taylor_arithmetic import monomials
from masterflow._problem.diagnostic import Diagnostic
from masterflow._tasks import progress_bar

MAX_FOLLOWED = 10**10  # steps; at a microsecond each they take hours


@attrs.frozen(eq=False, slots=False)
class RandomMap:
    """A program whose inputs are ``given`` numbers, followed by one for each source."""

    program: Program
    sources: tuple[Source, ...]
    fixed: int = attrs.field(default=0, kw_only=True)  # the last given inputs, which are labels

    @property
    def given(self) -> int:
        """The number of inputs that are not random."""
        return self.program.inputs - len(self.sources)

    @property
    def variables(self) -> int:
        """The number of given inputs in which derivatives are taken."""
        return self.given - self.fixed

    @functools.cached_property
    def used(self) -> dict[int, Source]:
        """The sources that matter, by their position among the inputs."""
        inputs = used_inputs(self.program)
        return {k: x for k, x in enumerate(self.sources, self.given) if k in inputs}

    @functools.cached_property
    def finite(self) -> dict[int, Finite]:
        """Those of the used sources that are finite."""
        return {k: x for k, x in self.used.items() if isinstance(x, Finite)}

    @functools.cached_property
    def continuous(self) -> dict[int, Continuous]:
        """The other used sources."""
        return {k: x for k, x in self.used.items() if isinstance(x, Continuous)}

    def values(self, points: Floats, nodes: Floats) -> Floats:
        """The outputs as (output, point, node), for (point, input) and (source, node)."""
        inputs = [*points.T[:, :, None], *nodes[:, None, :]]
        return evaluate(self.program, inputs, (len(points), nodes.shape[1]))

    @functools.cached_property
    def is_opaque(self) -> bool:
        """Whether a given input passes through a function that was not traced."""
        return any(k < self.variables for k in inputs_through(self.program, None))

    def series(
        self, points: Floats, nodes: Floats, order: int, direction: Floats | None = None
    ) -> Floats:
        """Taylor coefficients, as (output, term, point, node); in one ``direction``, if given."""
        if not order:
            return self.values(points, nodes)[:, None]
        shape = len(points), nodes.shape[1]
        inputs = [*np.repeat(points.T, shape[1], axis=1), *np.tile(nodes, shape[0])]
        basis = monomials(self.variables if direction is None else 1, order)
        terms = expand(self.program, inputs, basis, shape[0] * shape[1], direction)
        return terms.reshape(len(terms), -1, *shape)


def followed(steps: int, size: int, label: str) -> Iterator[slice]:
    """Pieces of the steps, for work that visits each one. A long wait shows its progress."""
    if steps > MAX_FOLLOWED:
        raise UnsupportedError(
            f"This follows every step, and {steps:,} are past the limit of {MAX_FOLLOWED:,}.",
            "Ask for fewer steps or, at a constant gain, use stationary.",
        )
    with progress_bar(label, "steps", None) as bar:
        bar.total = steps
        for piece in pieces(steps, size):
            yield piece
            bar.update(piece.stop - piece.start)


@attrs.frozen
class Average:
    """A Polyak-Ruppert average of a part, from a step on."""

    part: str
    start: int

    @property
    def name(self) -> str:
        """The name of the part that holds it."""
        return f"{self.part}_average"


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Problem:
    """A model, traced. Averages come last among the parts."""

    layout: Layout
    schedules: tuple[Schedule, ...]  # one for each part
    averages: tuple[Average, ...]
    start: RandomMap  # sources -> s(0)
    increment: RandomMap  # state, sources -> Q
    summand: RandomMap  # Q is the mean of `batch` independent copies of this
    batch: int
    low: Floats
    high: Floats
    state: dict[str, Traced]  # inputs to trace further functions of the state on
    typical_step: Floats  # of each component, near the start
    symbols: set[Any]  # SymPy's, for which the programs hold arbitrary numbers
    checks: tuple[Callable[[], str], ...]  # each complains if a derived field is out of date

    def check(self) -> list[Diagnostic]:
        """The caveats of the model itself."""
        return [Diagnostic("stale_field", found) for check in self.checks if (found := check())]

    @property
    def size(self) -> int:
        """The number of components."""
        return self.layout.size

    @property
    def state_nodes(self) -> list[Node]:
        """The components of `state`."""
        return _flatten(self.state)

    @functools.cached_property
    def rates(self) -> list[float | None]:
        """The constant gain of each declared part, or None where it varies."""
        declared = len(self.schedules) - len(self.averages)
        return [constant_rate(x) for x in self.schedules[:declared]]

    @property
    def fast(self) -> list[bool]:
        """Which declared parts have gain 1 beside other parts."""
        return [rate == 1 and len(self.rates) > 1 for rate in self.rates]

    def gains(self, steps: Integers) -> Floats:
        """The gains, as (step, part)."""
        return np.stack([schedule._gains(steps) for schedule in self.schedules], axis=1)

    def gains_at(self, step: int) -> Floats:
        """The gain of each component at one step."""
        return np.asarray(self.gains(np.array([step]))[0, self.layout.owners])

    def stepped(self, state: Iterable[Node], gains: Iterable[Any], q: Iterable[Node]) -> list[Node]:
        """The graph of ``clip(state + gains * q)``."""
        new = [s + gain * jump for s, gain, jump in zip(state, gains, q, strict=True)]
        for name, walls in (("maximum", self.low), ("minimum", self.high)):
            pairs = zip(new, walls, strict=True)
            new = [apply(name, s, wall) if np.isfinite(wall) else s for s, wall in pairs]
        return new

    def projected(self, drift: Floats, states: Floats, held: Array | bool = False) -> Floats:
        """A drift, less what pushes into a wall that it `touches`, or that is ``held``."""
        is_blocked = np.where(drift < 0, *(self.touches(states) | held))
        return np.where(is_blocked & np.isfinite(drift), 0.0, drift)

    def in_units(self, units: Floats) -> "Problem":
        """The same recursion for ``state / units``."""

        def rescaled(function: RandomMap) -> RandomMap:
            inputs, given = new_inputs(function.program.inputs), function.given
            state = [x * unit for x, unit in zip(inputs[:given], units, strict=False)]
            outputs = function.program.inline(state + inputs[given:])
            program = Program.of(inputs, [x / unit for x, unit in zip(outputs, units, strict=True)])
            return attrs.evolve(function, program=program)

        maps: Any = {x: rescaled(getattr(self, x)) for x in ("start", "increment", "summand")}
        sizes: Any = {x: getattr(self, x) / units for x in ("low", "high", "typical_step")}
        return attrs.evolve(self, **maps, **sizes)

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

    def ode_time(self, steps: Integers) -> Floats:
        """The summed gain of the first part that is not fast, before each of the sorted steps."""
        lead = self.fast.index(False) if False in self.fast else 0
        if (rate := self.rates[lead]) is not None:
            return np.asarray(rate * steps, float)
        time = np.zeros(len(steps))
        for reached, sums in self.clocks(steps[-1]):
            here = slice(*np.searchsorted(steps, [reached[0], reached[-1] + 1]))
            time[here] = sums[steps[here] - reached[0], lead]
        return time


def _flatten(parts: Mapping[str, Traced]) -> list[Node]:
    return [node for part in parts.values() for node in part.flat]


def _state_inputs(start: Traced, rng: np.random.Generator) -> Traced:
    """Inputs whose samples are starts, and points near them: w = 0 alone would check little."""
    samples = probe(start.flat)
    moved = samples[:, PROBES // 2 :]
    moved += rng.normal(size=moved.shape) * np.where(moved, abs(moved) / 4, 1.0)
    nodes = [new_input(row, is_state=True) for row in samples]
    return Traced(np.array(nodes, object).reshape(start.shape))


def _walls(layout: Layout, boxes: Mapping[str, Box]) -> tuple[Floats, Floats]:
    low, high = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
    for part, box in boxes.items():
        own = box._aligned(layout.axes.get(part, ()))
        try:
            layout.split(low)[part][...], layout.split(high)[part][...] = own.low, own.high
        except ValueError:
            raise ModelError(
                f"{box!r} does not fit {part!r}, which has shape {layout.shapes[part]}. Give "
                "bounds of that shape, or numbers."
            ) from None
    return low, high


def trace_problem(
    rule: UpdateRule,
    data: DataMeasure,
    schedules: Mapping[str, Schedule],
    initial: Mapping[str, Floats | Distribution],
    boxes: Mapping[str, Box],
    averages: tuple[Average, ...],
    axes: Mapping[str, Dimensions],
) -> Problem:
    """Trace a model, and so check that its pieces fit."""
    start_draws, rng = Draws(), np.random.default_rng(0)
    start = {
        part: x._draw(start_draws) * 1.0 if isinstance(x, Distribution) else Traced(x)
        for part, x in initial.items()
    }
    start |= {average.name: start[average.part] for average in averages}
    state = {part: _state_inputs(value, rng) for part, value in start.items()}
    labelled = [(f"the part {part!r}", x) for part, x in axes.items()]
    labelled += [
        (f"the start of {k!r}", x._axes) for k, x in initial.items() if isinstance(x, Distribution)
    ]
    checks: dict[object, Callable[[], str]] = {}
    symbols = start_draws.symbols | symbols_in([getattr(x, "rate", 0) for x in schedules.values()])

    def trace(rule: UpdateRule) -> tuple[RandomMap, list[Node]]:
        q = rule._increment({part: state[part] for part in rule.state}, data, draws := Draws())
        q |= {average.name: state[average.part] - state[average.name] for average in averages}
        program = Program.of(_flatten(state) + draws.nodes, _flatten(q))
        symbols.update(draws.symbols)
        labelled.extend(draws.axes)
        checks.update(draws.checks)
        return RandomMap(program, tuple(draws.sources)), _flatten(q)

    increment, q = trace(rule)
    require_one_order(labelled)
    layout = Layout({part: value.shape for part, value in state.items()}, axes, tuple(labelled))
    single, batch = rule._unbatched()
    all_schedules = (*schedules.values(), *(Averaging(average.start) for average in averages))
    first_gains = np.array([x._gains(np.zeros(1, int))[0] for x in all_schedules])[layout.owners]
    sizes = abs(probe(q))
    largest = np.max(sizes, axis=1, where=np.isfinite(sizes), initial=0.0)
    low, high = _walls(layout, boxes)
    return Problem(
        layout=layout,
        schedules=all_schedules,
        averages=averages,
        start=RandomMap(Program.of(start_draws.nodes, _flatten(start)), tuple(start_draws.sources)),
        increment=increment,
        summand=trace(single)[0] if batch > 1 else increment,
        batch=batch,
        low=low,
        high=high,
        state=state,
        symbols=symbols,
        checks=tuple(checks.values()),
        typical_step=first_gains * np.where(largest > 0, largest, 1.0),
    )
