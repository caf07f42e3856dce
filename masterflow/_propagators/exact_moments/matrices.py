"""The answer from the equations for a mean and a covariance matrix."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._dynamics.mean_field import start_point
from masterflow._errors import UnsupportedError
from masterflow._expression.affine import HUGE, affine_map
from masterflow._expression.graph import Node
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._moments.affine_rule import AffineRule
from masterflow._moments.atoms import SCRAMBLES, Atoms, Moves, Nodes
from masterflow._moments.equations import Equations, Moments
from masterflow._moments.gaussian import GaussianEquations, GaussianRule, rotated
from masterflow._moments.gaussian_data import as_gaussian
from masterflow._moments.observables import Observables
from masterflow._moments.relaxation import NEUTRAL, Relaxation
from masterflow._moments.table import TableEquations
from masterflow._numerics.arrays import Array, Floats
from masterflow._numerics.matrices import product
from masterflow._problem import Law, Problem, Request, Uncertainty, followed
from masterflow._propagators.exact_moments.long_run import settle, unbounded, unknown_rest
from masterflow._propagators.exact_moments.readout import AMPLIFIED, Readout, with_quadrature_errors

_STUDENT = 3.2  # the two-sided 5% point, for the scatter of four scrambles
_CHEAP = 200  # components whose whole covariance is carried for the variance of an observable
_TRACED_BACK = 40  # components among which the stable ones are told from the others


def by_matrices(rule: AffineRule, moves: Moves, request: Request) -> Law:
    """Sampled averages are repeated on their independent parts, whose scatter gives the error."""
    near, gaussian = start_point(rule.problem), GaussianRule.of(rule)
    atoms = None if gaussian else Atoms.of(rule, moves, rule.q, 2, near)
    is_lopsided = False

    def solve(part: int | None, nudge: Floats | float = 1.0) -> tuple[Law, list[Nodes]]:
        nonlocal is_lopsided
        observables = Observables(rule, moves, near, part)
        averages = [gaussian.teacher if gaussian else atoms, *(x.atoms for x in observables.items)]
        used = [x.nodes for x in averages if x]
        if gaussian:
            basis, slopes = gaussian.basis, observables.slopes
            forms = [
                x[:, :-1] if basis is None else rotated(x[:, :-1], basis, basis) for x in slopes
            ]
            is_whole = request.covariance or (
                basis is not None and (request.kept < len(near)).any()
            )
            is_whole |= bool(observables.gradients) and len(near) <= _CHEAP
            equations: Equations = GaussianEquations(gaussian, None if is_whole else forms)
        else:
            assert atoms
            equations = TableEquations(rule, attrs.evolve(atoms, nodes=atoms.nodes.part(part)))
            forms = [x[:, :-1] for x in observables.slopes]
        slope = equations.slope
        is_lopsided = (
            len(near) <= _TRACED_BACK and abs(slope - slope.T).max() > 1e-9 * abs(slope).max()
        )
        readout = Readout(equations, observables, forms, request)
        start = _start(rule.problem, equations, used)
        if request.steps is None:
            return _stationary(nudge * rule.problem.gains_at(0), equations, start, readout), used
        return readout.law(
            _evolve(rule.problem, equations, start, request, nudge), request.steps
        ), used

    law, used = solve(None)
    if is_lopsided:  # only such a slope amplifies rounding, which gains moved in the last bit show
        nudge = 1 + 2.0**-51 * np.resize([1, -1, 2], len(near))
        law = law.uncertain_by(AMPLIFIED * Uncertainty.between(law, solve(None, nudge)[0]))
    if any(x.is_sampled for x in used):
        gaps = [Uncertainty.between(law, solve(k)[0]) for k in range(SCRAMBLES)]
        means, variances = (
            np.hypot.reduce(x) for x in zip(*((x.mean, x.variance) for x in gaps), strict=True)
        )
        law = law.uncertain_by(
            _STUDENT / np.sqrt(SCRAMBLES * (SCRAMBLES - 1)) * Uncertainty(means, variances)
        )
    return with_quadrature_errors(law, used)


def _start(problem: Problem, equations: Equations, used: list[Nodes]) -> Moments:
    graph, inputs = problem.start_graph, problem.start_graph.program.nodes()[0]
    outputs = graph.program.inline(inputs)
    sources: dict[Node, Any] = dict(zip(inputs, graph.sources, strict=True))
    if found := as_gaussian(outputs, sources, 1):
        matrix = affine_map(found[0], found[1] or [Node("input")])
        mean, left = matrix[:, [-1]].toarray()[:, 0], matrix[:, :-1]
        right = left
    else:
        nodes = Nodes.of(outputs, sources, 2)
        used.append(attrs.evolve(nodes, is_sampled=False))
        values = evaluate_rows(graph.program, nodes.values)
        left = (values - (mean := nodes.weights @ values)).T
        right = left * nodes.weights
    if (basis := equations.basis) is not None:
        mean, left, right = basis.T @ mean, product(basis.T, left), product(basis.T, right)
    shares, second = equations.moves.initial, equations.entries.of(product(left, right.T))
    return Moments(mean, shares, np.zeros((len(shares), len(mean))), np.outer(shares, second))


def _evolve(
    problem: Problem, equations: Equations, now: Moments, request: Request, nudge: Floats | float
) -> Iterator[Moments]:
    assert request.steps is not None
    wanted, held = set(request.steps.tolist()), None
    if 0 in wanted:
        yield now
    for piece in followed(int(request.steps[-1]), 16, "ExactMoments"):
        for step, own in enumerate(
            problem.gains(np.arange(piece.start, piece.stop)).tolist(), piece.start + 1
        ):
            if own != held:
                held, gains = own, nudge * np.take(own, problem.layout.owners)
            now = equations.step(now, gains)
            if step in wanted:
                yield now


def _stable_components(equations: Equations, gains: Floats) -> Array:
    """Of an unstable model: those that read only components which are stable on their own."""
    size, entries = len(gains), equations.entries
    is_stable = np.zeros(size, bool)
    if size > _TRACED_BACK or equations.basis is not None:
        return is_stable
    sources = (np.outer(equations.moves.long_run, entries.of(np.diag(x))) for x in np.eye(size))
    feeds = [entries.diagonal(equations.spread(x, HUGE * gains)).any(axis=0) for x in sources]
    reads = np.isfinite(scipy.sparse.csgraph.shortest_path(np.transpose(feeds).copy()))
    for own in np.unique(reads, axis=0):
        if not own.all() and Relaxation(equations, gains * own).square_growth() < 0:
            is_stable |= own
    return is_stable


def _stationary(gains: Floats, equations: Equations, start: Moments, readout: Readout) -> Law:
    moves, entries = equations.moves, equations.entries
    whole = Relaxation(equations, gains)
    if whole.has_neutral and not np.allclose(moves.initial, moves.long_run, 0, 1e-14):
        raise unknown_rest()

    def read(now: Moments) -> tuple[Floats, Floats]:
        return now.mean, entries.diagonal(now.second).sum(axis=0)

    is_free = abs(whole.change).sum(axis=1) == 0
    is_stable = (
        np.full(len(gains), True)
        if whole.square_growth() < 0
        else _stable_components(equations, gains)
    )
    last, before, is_growing = settle(
        Relaxation(equations, gains * is_stable).towards_rest(start, True),
        read,
        is_free,
        whole.rounding,
    )
    is_lost, has_mean = is_growing | ~is_stable, bool(is_stable.all())
    if not has_mean:
        with contextlib.suppress(UnsupportedError):
            has_mean = whole.mean_growth() < NEUTRAL
        means = last, before
        if has_mean:
            # The noise of one step is the scale beside which a change of the mean is only rounding.
            scaled = start._replace(second=equations.step(start, gains).second)
            means = settle(whole.towards_rest(scaled, False), read, is_free)[:2]
        last, before = (
            x._replace(second=own.second) for x, own in zip(means, (last, before), strict=True)
        )
    both = readout.law([last, before], np.ones(2))
    law = both.rows(slice(0, 1))
    change = Uncertainty.between(law, both.rows(slice(1, 2)))
    law = attrs.evolve(law, uncertainty=None).uncertain_by(change)
    law = readout.with_rounding(law, np.ones(1) / whole.rate)
    law = attrs.evolve(law, resolution=min(30 * whole.rounding**0.5, 1e-3))
    if not is_lost.any():
        return law
    seen = change if is_stable.all() else None  # unstable components were left where they began
    return readout.without(law, is_lost, has_mean, seen).noting(unbounded(has_mean))
