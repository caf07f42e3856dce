"""The names of dimensions and variables in a result, and the check that none collide."""

from collections import Counter
from collections.abc import Iterable, Mapping

import attrs

from masterflow._errors import ModelError
from masterflow._model.layout import Layout
from masterflow._numerics.arrays import Array

RESERVED = (
    *("step", "ode_time", "member", "component", "other_component", "propagator", "supported"),
    *("diverged", "covariance", "probability", "density", "outside", "leaked"),
    *("passage_mean", "passage_variance", "passage_probability", "passage_mean_stderr"),
    *("survival", "censored"),
    *(f"{x}_uncertainty" for x in ("diverged", "covariance", "probability", "density", "outside")),
    *(f"passage_{x}_uncertainty" for x in ("mean", "variance", "probability")),
    *("survival_uncertainty", "censored_uncertainty"),
)
_STATISTICS = (
    "mean",
    "variance",
    "mean_stderr",
    "paths",
    "mean_uncertainty",
    "variance_uncertainty",
)


@attrs.frozen(eq=False)
class Naming:
    """The dimensions that the user named, by part, and their labels."""

    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, Array]

    def dims_of(self, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        """The dimensions of a quantity."""
        return self.dims.get(name, tuple(f"{name}_dim_{k}" for k in range(len(shape))))

    def check(self, quantities: Layout, binned: Iterable[str] = ()) -> None:
        """Raise unless these quantities can share one Dataset."""
        lengths: dict[str, int] = {}
        for name, shape in quantities.shapes.items():
            dims = self.dims_of(name, shape)
            if len(set(dims)) != len(dims) or len(dims) != len(shape):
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
            if dim not in lengths or labels.shape != (lengths[dim],):
                raise ModelError(
                    f"coords has labels of shape {labels.shape} for {dim!r}, but the dimensions "
                    f"and their lengths are {lengths}."
                )
        names = Counter([*RESERVED, *lengths])
        names.update(
            f"{name}_{statistic}" for name in quantities.shapes for statistic in _STATISTICS
        )
        names.update(name + suffix for name in binned for suffix in ("", "_lower", "_upper"))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ModelError(
                f"The name {repeated[0]!r} would stand for two things in the result. Rename the "
                "part, observable or dimension that it comes from."
            )
