"""The names of a result's variables and dimensions, and the labels along those."""

from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np
import pandas as pd

from masterflow._errors import ModelError
from masterflow._model.distributions import Distribution
from masterflow._model.inputs import as_inexact
from masterflow._model.labels import Dimension, Dimensions, aligned, dimensions_of, merged
from masterflow._model.layout import Layout
from masterflow._model.values import invalid
from masterflow._numerics.arrays import Array, read_only
from masterflow._problem import Request
from masterflow._results.arguments import as_mapping

# The variables of schema 1, with their long names. First those that each quantity has, which are
# named as in `Law`.
STATISTICS = {
    "mean": "mean of {}",
    "variance": "variance of {}",
    "mean_stderr": "standard error of the mean of {}",
    "paths": "{}",
    "quantiles": "quantile of {}",
    "autocovariance": "autocovariance of {}",
}
# Some have a further dimension.
ALONG = {"paths": "member", "quantiles": "quantile", "autocovariance": "lag"}
FIGURES = {
    "covariance": "covariance",
    "probability": "probability of the cell",
    "density": "probability density",
    "outside": "probability of no cell",
    "diverged": "share of members that are not finite",
    "leaked": "mass held at the edge of the window in a step",
    "passage_mean": "mean passage time",
    "passage_variance": "variance of the passage time",
    "passage_probability": "probability of leaving",
    "passage_mean_stderr": "standard error of the mean passage time",
    "survival": "probability of being inside still",
    "censored": "share still inside at the last step",
}
_COORDS = "step", "ode_time", "member", "component", "other_component", "propagator", "supported"


def variable(quantity: str, statistic: str) -> str:
    """The name of one of the `STATISTICS` in a result."""
    return f"{quantity}_{'quantile' if statistic == 'quantiles' else statistic}"


def labels_along(request: Request) -> dict[str, Any]:
    """The levels and the lags, if they are asked for."""
    labels = {"quantile": request.quantiles or None, "lag": request.lags}
    return {dim: x for dim, x in labels.items() if x is not None}


def as_dims(value: Any, name: str) -> tuple[str, ...]:
    """One name, or several."""
    dims = tuple(value) if np.iterable(value) and not isinstance(value, str) else (value,)
    if not all(isinstance(dim, str) and dim for dim in dims):
        raise invalid(name, "be names, such as ('row', 'column')", value)
    return dims


def as_coords(value: Any) -> Mapping[str, Array] | None:
    """Read-only labels by dimension, if there are any."""
    coords = as_mapping(value, "coords", "{'feature': ['age', 'height']}")
    labels = {dim: read_only(_as_labels(list(x))) for dim, x in coords.items()}
    return MappingProxyType(labels) if labels else None


def _as_labels(values: list[Any]) -> Array:
    """A tuple is one label. Floats are given the one width that pandas can index by."""
    if any(isinstance(x, tuple) for x in values):
        return np.fromiter(values, object)
    labels = np.array(values)
    return labels.astype(float) if labels.dtype.kind == "f" else labels


@attrs.frozen(eq=False)
class Naming:
    """The dimensions that the user named, by part, and their labels."""

    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, Array]

    def dims_of(self, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        """The dimensions of a quantity."""
        return self.dims.get(name, tuple(f"{name}_dim_{k}" for k in range(len(shape))))

    def arranged(self, part: str, start: Any) -> tuple[Any, Dimensions]:
        """A part's start, without labels but in the order of these; and the labels that it has."""
        dims = self.dims_of(part, start.shape) if self.dims or self.coords else ()
        indexes = {dim: pd.Index(list(labels)) for dim, labels in self.coords.items()}
        named = tuple(Dimension(dim, indexes.get(dim)) for dim in dims)
        if not dimensions_of(start):
            return start, merged(named, start._axes) if isinstance(start, Distribution) else named
        start = aligned(start, "initial", named, "coords")
        return as_inexact(start, "initial"), merged(named, dimensions_of(start))

    def check(
        self, quantities: Layout, binned: Iterable[str] = (), coords: Iterable[str] = ()
    ) -> None:
        """Raise unless these quantities can share one Dataset, which has these further coords."""
        lengths: dict[str, int] = {}
        for name, shape in quantities.whole_shapes.items():
            dims = self.dims_of(name, shape)
            if not len(set(dims)) == len(dims) == len(shape):
                raise ModelError(
                    f"{name!r} has shape {shape}, so it needs {len(shape)} different names in "
                    f"dims; got {dims}."
                )
            for dim, length in zip(dims, shape, strict=True):
                if lengths.setdefault(dim, length) != length:
                    raise ModelError(
                        f"The dimension {dim!r} has length {lengths[dim]} in one part and {length} "
                        f"in {name!r}. Give them different names."
                    )
        for dim, labels in self.coords.items():
            if labels.shape != (lengths.get(dim),):
                raise ModelError(
                    f"coords has labels of shape {labels.shape} for {dim!r}, but the dimensions "
                    f"and their lengths are {lengths}."
                )
        coords = [*_COORDS, *coords]
        statistics = [x for x in STATISTICS if x not in ALONG or ALONG[x] in coords]
        figures = [*FIGURES, *(variable(k, x) for k in quantities.whole_shapes for x in statistics)]
        names = [*coords, *lengths, *figures, *(f"{x}_uncertainty" for x in figures)]
        names += [name + suffix for name in binned for suffix in ("", "_lower", "_upper")]
        require_distinct(names, "the part, observable or dimension that it comes from")


def require_distinct(names: Iterable[str], origin: str) -> None:
    """Raise unless these can name the variables and dimensions of one Dataset."""
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ModelError(
            f"The name {name!r} would stand for two things in the result. Rename {origin}."
        )
