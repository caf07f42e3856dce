"""NumPy's functions that put numbers in order, or find their place in an order."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from masterflow._expression.dtypes import INTEGER
from masterflow._expression.graph import Node
from masterflow._expression.products import by_name
from masterflow._expression.traced import Traced, as_traced

FEW_RIVALS = 32  # so many are compared one by one, which theory can follow; more would be slow


def _along_rows(name: str, a: Traced, axis: int | None, payload: Any, dtype: Any) -> Traced:
    rows = a.ravel() if axis is None else a.swapaxes(axis, -1)
    node = Node(name, (rows.node,), payload, rows.shape) if a.size else rows.node
    return Traced(node, dtype).swapaxes(axis or 0, -1)  # type: ignore[no-any-return]


def _sort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _along_rows("sort", a, axis, None, a.dtype)


def _argsort(a: Traced, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Equal entries keep their order. The payload is the kind that a direct call uses."""
    own = "stable" if stable else kind or "quicksort"
    return _along_rows("argsort", a, axis, ("stable", own), INTEGER)


def _median(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [k for k in range(a.ndim) if k not in axes]
    rows = _sort(a.transpose([*kept, *axes]).reshape([*(a.shape[k] for k in kept), -1]))
    n = rows.shape[-1]
    middle = rows[..., (n - 1) // 2 : n // 2 + 1].mean(-1)
    if n > 2:  # a NaN is sorted last, and spoils the median
        middle = np.minimum(middle, rows[..., -1])
    return np.expand_dims(middle, axes) if keepdims else middle


def _passed(x: Any, knots: Any, is_before: Any) -> Any:
    """The number of knots that x is not before; among many, by bisection."""
    n = len(knots)
    if n <= FEW_RIVALS:
        return n - is_before(x[..., None], knots).sum(-1)
    count: Any = Traced(np.zeros(x.shape, int))
    for power in reversed(range(n.bit_length())):
        further = np.minimum(count + 2**power, n)
        count = np.where(is_before(x, knots[further - 1]), count, further)
    return count


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    """At a knot, the slope is the mean of those on both sides."""
    x, knots, values = (as_traced(own).astype(float) for own in (x, xp, fp))
    widths: Any = np.diff(knots)  # 0 at a jump
    slopes: Any = np.diff(values) / (widths + (widths == 0)) if len(widths) else Traced([0.0])
    slopes = np.concatenate([slopes[:1], slopes, slopes[-1:]])  # before each knot, and at the end
    below = _passed(x, knots, np.less_equal)
    reached = _passed(x, knots, np.less)
    last = np.maximum(reached - 1, 0)
    line = values[last] + (slopes[below] + slopes[reached]) / 2 * (x - knots[last])
    line = np.where(x < knots[0], values[0] if left is None else left, line)
    return np.where(x > knots[-1], values[-1] if right is None else right, line)


SORTING = by_name(np, _sort, _argsort, _median, _interp)
