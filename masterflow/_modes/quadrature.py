"""Nodes for one datum: its few Gaussian fields, and its labels and noises.

What enters as a polynomial, or takes few values, gets an exact rule. The rest shares a lattice.
A noise u that is compared with a function of the fields, as in ``u < expit(h)``, is split at that
threshold, so that the jump costs no accuracy.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._expression.graph import Node, Program, inputs_of, kinds_of, walk
from masterflow._expression.numpy_reader import evaluate
from masterflow._expression.structure import degrees
from masterflow._moments.atoms import EXACT, law_of
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature import quadratures
from masterflow._numerics.cubature.quadratures import Quadrature
from masterflow._problem import Diagnostic
from masterflow._sources import Continuous, Finite

_FEWEST = 32  # nodes of a lattice; each of its first four dimensions doubles them
_MOST_EXACT = 32  # nodes for the labels and noises together
_MOST_HERMITE = 2_000  # nodes of a product rule for the fields


class DatumNodes:
    """For some functions of the ``given`` inputs, which begin with the fields, and of sources."""

    def __init__(
        self,
        functions: Sequence[Node],
        fields: Sequence[Node],
        given: Sequence[Node],
        sources: Mapping[Node, Any],
    ) -> None:
        self._sources = sources
        self._fields = len(fields)
        self.diagnostics: list[Diagnostic] = []
        self._split, tests, arguments = _thresholds(functions, sources)
        self._thresholds = Program.of([*given, *sources], arguments)
        self._exact: dict[Node, Quadrature] = {}
        for node, source in sources.items():
            if node is self._split and node not in inputs_of(functions, tests):
                self._exact[node] = Quadrature(np.full((1, 1), 0.5), np.ones(1))
            elif rule := self._exact_rule(node, source, _degree(functions, [node])):
                self._exact[node] = rule
        self._sampled = [x for x in sources if x not in self._exact]

        # H needs two more powers of z.
        count = (_degree(functions, fields) + 2) / 2 + 1
        self._hermite = []
        if not self._sampled and self._split is None and count ** len(fields) <= _MOST_HERMITE:
            self._hermite = [quadratures.gauss_hermite(int(count))] * len(fields)
        self.is_exact = not self._sampled and len(self._hermite) == len(fields)
        self._rules = functools.cache(self._stacked)

    def _exact_rule(self, node: Node, source: Any, degree: float) -> Quadrature | None:
        rule = None
        if isinstance(source, Finite):
            rule = quadratures.atoms(source.probabilities)
        elif math.isfinite(degree):
            law = law_of([node], {node: source}, max(int(degree), 1))
            self.diagnostics += law.diagnostics
            rule = Quadrature(law.values.T, law.weights) if law.error <= EXACT else None
        size = math.prod(len(x.weights) for x in self._exact.values())
        return rule if rule and size * len(rule.weights) <= _MOST_EXACT else None

    def count(self, level: int) -> int:
        """The number of nodes. It doubles with the level, unless they are exact."""
        exact = math.prod(len(x.weights) for x in self._exact.values())
        return self._lattice(level) * exact * (len(self._thresholds.outputs) + 1)

    def _lattice(self, level: int) -> int:
        return _FEWEST << (min(self._fields + len(self._sampled), 4) + level)

    def _rule(self, level: int, member: int) -> Quadrature:
        """For z, then the sampled sources as normal numbers, then the others."""
        if self.is_exact:
            return quadratures.tensor([*self._hermite, *self._exact.values()])
        dimension = self._fields + len(self._sampled)
        lattice = quadratures.normal_lattice(dimension, self._lattice(level), member)
        return quadratures.tensor([lattice, *self._exact.values()])

    def _stacked(self, level: int, members: int) -> tuple[Floats, dict[Node, Floats], Floats]:
        """The z as (member, field, node); each source and the weights as (member, 1, node)."""
        rules = (self._rule(level, k) for k in range(members))
        nodes, weights = map(np.array, zip(*rules, strict=True))
        rows = nodes[:, self._fields :, None].swapaxes(0, 1)
        values = dict(zip([*self._sampled, *self._exact], rows, strict=True))
        for node in self._sampled:
            u = scipy.special.ndtr(values[node]).clip(1e-16, 1 - 1e-16)
            values[node] = u if node is self._split else self._sources[node].quantile(u)
        cells = len(self._thresholds.outputs) + 1
        values = {node: np.tile(values[node], cells) for node in self._sources}
        return np.tile(nodes[:, : self._fields], cells), values, np.tile(weights[:, None], cells)

    def at(self, factors: Floats, numbers: Floats, level: int) -> tuple[Floats, list[Any], Floats]:
        """The z; and the inputs of the functions and their weights, as (member, point, node).

        The factors L of B and the other given numbers are (member, point, ...).
        """
        z, values, weights = self._rules(level, len(factors))
        given = [*np.moveaxis(factors @ z[:, None], 2, 0), *np.moveaxis(numbers, 2, 0)[..., None]]
        shape = (*factors.shape[:2], z.shape[-1])
        if self._split is None:
            return z, [*given, *values.values()], np.broadcast_to(weights, shape)
        # The tests are affine in u, so two values of each give its root.
        source = self._sources[self._split]
        cells = len(self._thresholds.outputs) + 1
        first = z.shape[-1] // cells
        ends = values | {self._split: np.arange(2.0).reshape(2, 1, 1, 1)}
        inputs = [x[..., :first] for x in [*given, *ends.values()]]
        low, high = evaluate(self._thresholds, inputs, (2, *shape[:2], first)).swapaxes(0, 1)
        chances = np.sort(source.below(np.nan_to_num(low / (low - high))), axis=0)
        edges = np.concatenate([0 * chances[:1], chances, 0 * chances[:1] + 1])
        start, width = (np.concatenate(x, axis=-1) for x in (edges[:-1], np.diff(edges, axis=0)))
        u = source.quantile((start + width * values[self._split]).clip(1e-16, 1 - 1e-16))
        return z, [*given, *(values | {self._split: u}).values()], weights * width


def _degree(functions: Sequence[Node], variables: Sequence[Node]) -> float:
    found = degrees(functions, variables)
    return max((found[x] for x in functions), default=0)


def _thresholds(
    functions: Sequence[Node], sources: Mapping[Node, Any]
) -> tuple[Node | None, set[Node], list[Node]]:
    """The first continuous source in which some tests are affine; those; and their arguments."""
    for node, source in sources.items():
        degree = degrees(functions, [node])
        tests = {
            x: x.operands[0] if x.name == "sign" else x.operands[0] - x.operands[1]
            for x in walk(functions)
            if x.name in ("less", "less_equal", "sign")
            if max(degree[operand] for operand in x.operands) == 1
        }
        kinds = kinds_of(tests.values())
        if tests and isinstance(source, Continuous) and source.has_density:
            return node, set(tests), list({kinds[x]: x for x in tests.values()}.values())
    return None, set(), []
