"""How named arrays lie in one flat vector."""

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from masterflow._errors import ModelError
from masterflow._model.labels import Dimensions
from masterflow._model.trees import Half, whole_of
from masterflow._numerics.arrays import Array, Integers

_MOST_OFFERED = 12  # labels in a message: about one line


def _label(name: str, at: Iterable[object]) -> str:
    side = [name.side] if isinstance(name, Half) else []
    return "_".join(map(str, (whole_of(name), *at, *side)))


@attrs.frozen(eq=False, slots=False)
class Layout:
    """Named arrays, flattened one after another. Their scalars are called components.

    A million `labels` take a second to make, so the other methods do without them if they can.
    """

    shapes: dict[str, tuple[int, ...]]
    axes: Mapping[str, Dimensions] = attrs.Factory(dict)  # of the arrays that have labels
    others: tuple[tuple[str, Dimensions], ...] = ()  # labelled arrays that a rule also sees

    def __attrs_post_init__(self) -> None:
        own = self.whole_shapes
        if not any(re.match(re.escape(a) + r"_(\d|real|imag)", b) for a in own for b in own):
            return  # no name begins like a label
        names = Counter([*self.labels, *(k for k in own if own[k] or k not in self.shapes)])
        ((name, count),) = names.most_common(1)
        if count > 1:
            raise ModelError(
                f"{name!r} names both a quantity and a component of another; rename one."
            )

    @functools.cached_property
    def whole_shapes(self) -> dict[str, tuple[int, ...]]:
        """As the user sees them, to whom the two halves of a complex array are one."""
        return {whole_of(name): shape for name, shape in self.shapes.items()}

    @functools.cached_property
    def partners(self) -> Integers:
        """For each component, the other half of its complex number; or itself."""
        partners = np.arange(self.size)
        for name, own in self.slices.items():
            if isinstance(name, Half):
                partners[own] += (own.stop - own.start) * (1 if name.side == "real" else -1)
        return partners

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        """Where each array lies."""
        stops = np.cumsum([math.prod(shape) for shape in self.shapes.values()]).tolist()
        return dict(zip(self.shapes, map(slice, [0, *stops], stops), strict=False))

    @functools.cached_property
    def labels(self) -> list[str]:
        """The name of each component: ``w``, ``w_0``, ``M_3_1`` or ``w_0_real``."""
        return [_label(name, at) for name, shape in self.shapes.items() for at in np.ndindex(shape)]

    @functools.cached_property
    def owners(self) -> Integers:
        """For each component, the number of its array."""
        return np.repeat(np.arange(len(self.shapes)), [*map(math.prod, self.shapes.values())])

    @functools.cached_property
    def size(self) -> int:
        """The number of components."""
        return sum(map(math.prod, self.shapes.values()))

    def split(self, flat: Array) -> dict[str, Array]:
        """The named arrays, from an array whose last axis runs over the components."""
        return {
            name: flat[..., self.slices[name]].reshape(flat.shape[:-1] + shape)
            for name, shape in self.shapes.items()
        }

    def label(self, position: int) -> str:
        """One of `labels`."""
        name = list(self.shapes)[self.owners[position]]
        at = np.unravel_index(position - self.slices[name].start, self.shapes[name])
        return _label(name, at)

    def position(self, label: str, purpose: str) -> int:
        """Where a component lies."""
        for name, shape in self.shapes.items():
            side = f"_{name.side}" if isinstance(name, Half) else ""
            pattern = re.escape(whole_of(name)) + "_(0|[1-9][0-9]*)" * len(shape) + side
            found = re.fullmatch(pattern, str(label))
            if found:
                at = tuple(map(int, found.groups()))
                if all(map(operator.lt, at, shape)):
                    return int(self.slices[name].start + np.ravel_multi_index(at, shape))
        some = [self.label(k) for k in range(min(self.size, _MOST_OFFERED))]
        rest = " and others" if self.size > _MOST_OFFERED else ""
        raise ModelError(
            f"The keys of {purpose} must name scalar quantities or components; got {label!r}. "
            f"Choose from {', '.join(map(repr, some))}{rest}."
        )
