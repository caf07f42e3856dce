"""A random map f(s, x): a function of given numbers s and of sources x, as theory reads it.

Inputs are scalars, and a source is known by its position among them.
"""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import attrs
import numpy as np

from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate, evaluate_rows
from masterflow._expression.operations import Form
from masterflow._expression.scalars import in_scalars, whole_of
from masterflow._expression.structure import (
    degree,
    dependencies,
    form_of,
    inputs_through,
    mask_of,
    non_polynomial_inputs,
    used_inputs,
)
from masterflow._expression.switches import in_sign_form
from masterflow._expression.taylor import expand
from masterflow._numerics.arrays import Floats, Integers
from masterflow._numerics.series.taylor_arithmetic import monomials
from masterflow._sources import Continuous, Finite, RandomGraph, Source
from masterflow._sources.outliers import outliers

_LONG = 20  # entries in the average array, past which NumPy is faster on whole arrays
_TESTED_OPERANDS = {Form.JUMP: 2, Form.SELECTION: 1}  # the first so many decide the branch


class Reads(NamedTuple):
    """Whether one test in a rule depends on the state, and on continuous data."""

    state: bool
    data: bool


@attrs.frozen(eq=False, slots=False)
class RandomMap:
    """A program whose inputs are ``given`` numbers, followed by one for each source."""

    program: Program
    sources: tuple[Source, ...]
    fixed: int = attrs.field(default=0, kw_only=True)  # the last given inputs, which are labels

    @classmethod
    def of(cls, graph: RandomGraph) -> "RandomMap":
        """Written out, unless it is too large for that."""
        return cls(in_scalars(graph.program), graph.flat_sources)

    @property
    def given(self) -> int:
        """The number of inputs that are not random."""
        return self.program.inputs - len(self.sources)

    @property
    def variables(self) -> int:
        """The number of given inputs in which derivatives are taken."""
        return self.given - self.fixed

    @functools.cached_property
    def outliers(self) -> dict[int, Integers]:
        """The outlying atoms of those finite sources that have any."""
        tables = [self.program.arrays] if self.program.arrays else []
        rows = functools.cache(lambda source: outliers(tables, source.probabilities))
        return {k: rows(x) for k, x in self.finite.items() if len(rows(x))}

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

    @functools.cached_property
    def curved(self) -> dict[int, Continuous]:
        """The continuous sources in which the outputs may be no polynomials."""
        return {k: x for k, x in self.continuous.items() if k in self.non_polynomial}

    @functools.cached_property
    def polynomial(self) -> dict[int, Continuous]:
        """The other continuous sources."""
        return {k: x for k, x in self.continuous.items() if k not in self.curved}

    @functools.cached_property
    def arrays(self) -> Program | None:
        """The array program behind it, where that is the better one to run."""
        origin = self.program.arrays
        is_long = origin and len(self.program.instructions) > _LONG * len(origin.instructions)
        return origin if is_long else whole_of(self.program)

    @functools.cached_property
    def owners(self) -> list[int]:
        """For each input, the one of `arrays` that holds it."""
        assert self.arrays
        shapes = self.arrays.shapes[: self.arrays.inputs]
        return [k for k, shape in enumerate(shapes) for _ in range(math.prod(shape))]

    @functools.cached_property
    def non_polynomial(self) -> set[int]:
        """The inputs in which the outputs may be no polynomials."""
        if whole := whole_of(self.program):
            found = non_polynomial_inputs(whole)
            return {k for k, owner in enumerate(self.owners) if owner in found}
        return non_polynomial_inputs(self.program)

    def degree(self, inputs: Collection[int]) -> int:
        """An upper bound on the outputs' total degree in some of the other inputs."""
        if self.arrays and (len(inputs) == 1 or whole_of(self.program)):
            return degree(self.arrays, {self.owners[k] for k in inputs})
        return degree(self.program, inputs)

    @functools.cached_property
    def tests(self) -> set[Reads]:
        """The kinds of test by which the outputs jump or select a branch."""
        state = set(range(self.variables))
        data = set(self.continuous)
        if program := whole_of(self.program):
            state = {self.owners[k] for k in state}
            data = {self.owners[k] for k in data}
        else:
            program = in_sign_form(self.program, data)
        moving = dependencies(program, through_jumps=False)
        masks = mask_of(state), mask_of(data)
        found = set()
        for _, instruction in program.body():
            form = form_of(instruction)
            if form in _TESTED_OPERANDS and instruction.name != "isnan":
                tested = instruction.operands[: _TESTED_OPERANDS[form]]
                found.add(Reads(*(any(moving[k] & mask for k in tested) for mask in masks)))
        return found

    def values(self, points: Floats, nodes: Floats) -> Floats:
        """The outputs as (output, point, node), for (point, input) and (source, node)."""
        shape = len(points), nodes.shape[1]
        if self.arrays:
            rows = np.hstack([points.repeat(shape[1], axis=0), np.tile(nodes.T, (shape[0], 1))])
            return evaluate_rows(self.arrays, rows).T.reshape(-1, *shape)
        return evaluate(self.program, [*points.T[:, :, None], *nodes[:, None, :]], shape)

    @functools.cached_property
    def is_opaque(self) -> bool:
        """Whether a given input passes through a function that was not traced."""
        if whole_of(self.program):
            return self.variables > 0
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
        terms = expand(self.program, inputs, basis, math.prod(shape), direction)
        return terms.reshape(len(terms), -1, *shape)
