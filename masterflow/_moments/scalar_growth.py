"""How a step ``v <- (1 + gain A(x)) v`` of one component makes any real moment of v grow.

With independent data, ``E |v|**k`` is multiplied by ``E |1 + gain A|**k``. On a chain, that mean
for each transition weights the transition matrix, whose spectral radius is then the factor.
"""

import functools

import attrs
import numpy as np

from masterflow._averaging import Driver, Outcomes, Samples, differences, sobol_nodes
from masterflow._expression.graph import Node, Program, apply, new_inputs
from masterflow._moments.growth import log_radius_on_chain, require_unknowns
from masterflow._numerics.arrays import Floats
from masterflow._problem import Problem
from masterflow._sources import Finite
from masterflow._sources.random_map import RandomMap

_PROBES = 64  # samples that show which sources the slope reads
_PROBES_OF_AN_ATOM = 4  # at least, for each transition and each atom of a finite source
_MOST_LEVELS = 8  # of ever finer quadratures


@attrs.frozen(eq=False)
class _Slope:
    """The payload of a node that gives ``A = dQ/dw`` from some of the sources."""

    function: RandomMap
    point: Floats  # (1, 1)
    read: list[int]
    others: Floats  # any values of all sources, as a column

    def at(self, nodes: Floats) -> Floats:
        """For values of all sources, as (source, sample)."""
        if self.function.is_opaque:
            values = functools.partial(self.function.values, nodes=nodes)
            return differences(values, self.point, 1, abs(values(self.point))).ravel()
        return self.function.series(self.point, nodes, 1)[:, 1].ravel()

    def on_rows(self, rows: Floats) -> Floats:
        """For values of those that it reads, as (sample, source)."""
        nodes = self.others.repeat(len(rows), axis=1)
        nodes[self.read] = rows.T
        return self.at(nodes)[:, None]


def _slope_of(driver: Driver, point: Floats) -> _Slope:
    """The transition is its source 0. It leaves out sources that only add noise."""
    function = driver.function
    count = len(function.sources)
    samples = sobol_nodes(function, _PROBES).nodes if function.used else np.zeros((count, 2))
    # A source may enter the slope on one transition only, or beside one rare atom. So all are met.
    sizes = {0: driver.chain.size} | {k - 1: x.size for k, x in function.finite.items()}
    columns = np.arange(max(_PROBES, _PROBES_OF_AN_ATOM * max(sizes.values())))
    samples = np.vstack([columns, samples.take(columns, axis=1, mode="wrap")])
    rng = np.random.default_rng(0)
    for k, size in sizes.items():
        samples[k] = rng.permutation(columns) % size
    by_sample = RandomMap(function.program, (Finite(1), *function.sources))
    slope = _Slope(by_sample, point[None], [0], samples[:, :1])
    before = slope.at(samples)
    for k in range(1, count + 1):
        moved = samples.copy()
        moved[k] = np.roll(moved[k], 1)
        if k in sizes or not np.allclose(slope.at(moved), before, 1e-9, 0):
            slope.read.append(k)
    return slope


class ScalarGrowth:
    """Its quadratures split where ``1 + gain A`` changes sign. ``levels`` are the two finest."""

    def __init__(self, problem: Problem, point: Floats) -> None:
        self._driver = Driver.of(problem.increment)
        require_unknowns(self._driver.states)
        slope = _slope_of(self._driver, point)
        inputs = new_inputs(self._driver.function.program.inputs)
        gain, *random = inputs
        call = Node("call", tuple(random[k] for k in slope.read), slope)
        factor = apply("absolute", 1.0 + gain * Node("item", (call,), 0))
        program = Program.of(inputs, [factor])
        self._outcomes = Outcomes(attrs.evolve(self._driver.function, program=program))
        self.levels = range(min(self._outcomes.levels, _MOST_LEVELS))[-2:]
        self._factors = functools.lru_cache(maxsize=2)(self._sample)

    def _sample(self, gain: float, level: int) -> Samples:
        found = self._outcomes.at(self._driver.paired(np.array([[gain]])), level)
        return Samples.join([x._replace(owner=x.owner + rows.start) for rows, x in found])

    @np.errstate(divide="ignore", invalid="ignore")
    def __call__(self, gain: float, moment: float, level: int) -> float:
        """The logarithm of the growth of ``E |v|**moment``; at 0, Lyapunov's exponent."""
        transitions, (factors,), weights = self._factors(gain, level)
        logs = np.log(np.maximum(factors, 1e-300))
        if not moment:
            return float(self._driver.chain.probabilities[transitions] * weights @ logs)
        terms = moment * logs + np.log(weights)
        largest = float(terms.max())  # is taken out, or a high moment would overflow
        sums = np.bincount(transitions, np.exp(terms - largest)).astype(float)
        return largest + log_radius_on_chain(self._driver, sums[:, None, None])
