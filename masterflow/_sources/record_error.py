"""How well a record stands for its data. It may miss rare events, and a slow chain's states."""

import math

import numpy as np

from masterflow._backend.kernel import work_of
from masterflow._errors import UnsupportedError
from masterflow._expression.graph import Program
from masterflow._expression.numpy_reader import evaluate_rows
from masterflow._numerics.arrays import Floats
from masterflow._numerics.cubature.quadratures import Quadrature, atoms, tanh_sinh
from masterflow._sources import Chain, Continuous, Cycle, Finite, RandomGraph, Signal
from masterflow._sources.outliers import outliers

_MOST_MISSED = 0.5  # of a variance; chance alone leaves that of a light tail within a few percent
_NODES = 100  # that stand for a continuous law, tails included
_ADDITIONS = 2**25  # that the check of one source may take
_PYTHON_CALL = 2**14  # additions that take as long
STRETCHES = 16  # independent ones in a record
STUDENT = 2.13  # Student's 95% point for so many


def _effects(graph: RandomGraph, program: Program, k: int, values: Floats) -> Floats:
    """The outputs as (value, output), where source k takes these values and all else is held."""
    rng = np.random.default_rng(0)
    held = [rng.uniform(0.2, 0.8, math.prod(x)) for x in program.shapes[: program.inputs]]
    for j, source in enumerate(graph.sources, graph.given):
        held[j] = held[j] if isinstance(source, Signal) else source.quantile(held[j])
    held = [np.tile(x, (values.size, 1)) for x in held]
    held[graph.given + k][:] = values.reshape(-1, 1)
    return evaluate_rows(program, np.hstack(held))


def _is_defined(graph: RandomGraph, program: Program, k: int, drawn: Floats) -> bool:
    """An untraced function may fail at the state that is held, where no run need ever come."""
    try:
        return not program.calls or _effects(graph, program, k, drawn[:, 0]) is not None
    except Exception:
        return False


def _scatter(effects: Floats) -> float:
    """For (stretch, step, output): the largest error of a mean or mean square, over the spread."""
    errors = [0.0]
    for x in (effects, effects**2):
        spread = x.std(axis=(0, 1))
        means = x.mean(axis=1)
        varies = spread > 1e-9 * abs(means).max(axis=0)
        errors += [*means.std(axis=0, ddof=1)[varies] / spread[varies]]
    return STUDENT * max(errors) / math.sqrt(len(effects))


def _missed(law: Quadrature, effects: Floats, drawn: Floats) -> float:
    """The largest share of a variance that the draws lack."""
    (nodes,), weights = law
    order = np.argsort(nodes)
    nearest = np.interp(drawn.ravel(), nodes[order], np.arange(len(order))).round().astype(int)
    seen = np.bincount(order[nearest], minlength=len(order)) / drawn.size
    true = weights @ (effects - weights @ effects) ** 2
    own = seen @ (effects - seen @ effects) ** 2
    varies = (true > 1e-18 * (weights @ effects) ** 2) & np.isfinite(own)
    return float(np.max(1 - own / true, where=varies, initial=0.0))


@np.errstate(all="ignore")
def record_error(graph: RandomGraph, k: int, drawn: Floats) -> float:
    """The relative error that the draws of source k bring, given as (stretch, step)."""
    source = graph.sources[k]
    inputs = graph.program.new_inputs()
    scatter = 0.0
    readers = [x for x in (graph.program, *graph.feeds.values()) if _is_defined(graph, x, k, drawn)]
    program = Program.of(inputs, [output for x in readers for output in x.inline(inputs)])
    most = int(
        _ADDITIONS / (work_of(program) + program.sizes[0] + _PYTHON_CALL * len(program.calls))
    )
    if isinstance(source, Chain | Cycle):  # how long these remember is not known
        steps = np.random.default_rng(0).permutation(drawn.shape[1])[: max(most // len(drawn), 64)]
        effects = _effects(graph, program, k, drawn[:, steps])
        scatter = _scatter(effects.reshape(len(drawn), len(steps), program.sizes[1]))
    if isinstance(source, Continuous):
        law = tanh_sinh(source.quantile, source.upper_quantile, _NODES)
    else:
        assert isinstance(source, Finite)
        law = atoms(source.probabilities)
    share = 0.0
    traced = [x for x in readers if not x.calls]
    if len(law.weights) <= most and not isinstance(source, Cycle):
        share = _missed(law, _effects(graph, program, k, law.nodes), drawn)
    elif type(source) is Finite and len(rows := outliers(traced, source.probabilities)):
        seen = _effects(graph, program, k, drawn.ravel()[: max(most, _NODES)])
        odd = (_effects(graph, program, k, rows.astype(float)) - np.median(seen, axis=0)) ** 2
        excess = source.probabilities[rows] - np.mean(drawn.ravel() == rows[:, None], axis=1)
        wrong = abs(excess @ odd)
        share = np.max(wrong / (wrong + seen.var(axis=0)), where=wrong > 0, initial=0.0)
    if share > _MOST_MISSED:
        raise UnsupportedError(
            f"Theory averages these data over a record of {drawn.size:,} steps, which lacks "
            f"{share:.0%} of their variance: they have rare events, a heavy tail or a slow chain."
        )
    return max(scatter, share)
