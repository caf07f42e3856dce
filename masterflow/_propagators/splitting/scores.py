"""The scores that lead to the exits, and those of the scouts that look for what they miss."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from masterflow._expression.graph import Node
from masterflow._expression.traced import Traced
from masterflow._numerics.arrays import Array, Floats
from masterflow._problem import Problem, Request
from masterflow._propagators.splitting.excursions import Score

_FEW_FACES, _FEW_COMPONENTS = 4, 4


class Route(NamedTuple):
    """A score, and which exits it answers for."""

    score: Score
    credited: Callable[[Floats], Array]


def any_exit(states: Floats) -> Array:
    """All count."""
    return np.ones(states.shape[1], bool)


def routes(problem: Problem, request: Request, well: Floats) -> list[list[Route]]:
    """Sets to try in turn. First one for each of a few bounds: a joint score follows just one.

    Then one for all, which serves a state that swings from side to side as it grows.
    """
    values = request.measure(well)
    faces = [
        (x.component, bound)
        for x in request.leaves
        for bound in (x.low, x.high)
        if np.isfinite(bound)
        and (
            x.component >= problem.size
            or problem.low[x.component] <= bound <= problem.high[x.component]
        )
    ]
    if not faces:
        return []
    components, bounds = (np.array(x) for x in zip(*faces, strict=True))
    centres = np.median(values[components], axis=1)
    gaps = bounds - centres

    def nearness(chosen: Array, inputs: list[Node]) -> Node:
        own: Any = np.stack(request.components(inputs, components[chosen]))
        return Traced(np.max((own - centres[chosen]) / gaps[chosen])).node

    def is_through(face: int, states: Floats) -> Array:
        return np.asarray(
            ((request.measure(states)[components].T - centres) / gaps).argmax(1) == face
        )

    order = np.argsort(-values[components].std(axis=1) / abs(gaps), kind="stable")
    apart = [
        Route(functools.partial(nearness, np.array([k])), functools.partial(is_through, k))
        for k in order
    ]
    joint = [Route(functools.partial(nearness, order), any_exit)]
    return [apart, joint] if 1 < len(order) <= _FEW_FACES else [joint]


def scouts(problem: Problem, well: Floats) -> Iterator[Score]:
    """Both ways along each axis, or along the widest two of many; and the distance."""
    states = well[: problem.size].T
    centre, spread = states.mean(axis=0), states.std(axis=0)
    directions = np.eye(problem.size) if problem.size <= _FEW_COMPONENTS else None
    if directions is None:
        directions = np.linalg.svd((states - centre)[:256], full_matrices=False)[2][:2]

    def offsets(inputs: list[Node]) -> Any:
        return (
            np.concatenate([Traced(x).reshape(-1) for x in inputs[: len(problem.state)]]) - centre
        )

    for direction in (*directions, *-directions):
        yield lambda inputs, along=direction: Traced(offsets(inputs) @ along).node  # type: ignore[misc]
    if problem.size > 1:
        weights = 1 / np.where(spread > 0, spread, np.inf)
        yield lambda inputs: Traced(np.sum((offsets(inputs) * weights) ** 2)).node
