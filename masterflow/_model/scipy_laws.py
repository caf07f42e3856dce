"""The laws of `scipy.stats` as distributions, each sampled and averaged in bounded time.

Where SciPy has no formula for the quantiles it solves for them one at a time, which takes
milliseconds or, in a heavy discrete tail, for ever. Those are tabulated once from the density.
"""

import contextlib
import functools
import math
import pickle
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Discrete, Distribution, Normal, Uniform
from masterflow._model.draws import Draws
from masterflow._model.labels import dimensions_of, merged, require_one_order
from masterflow._model.values import brief, packed
from masterflow._numerics.arrays import Floats
from masterflow._numerics.inversion import Inverse
from masterflow._sources.sources import Continuous, Finite

_WINDOWS = (2**5, 2**9, 2**13, 2**16)  # atoms on each side of the centre, tried in turn
_NEGLIGIBLE = 1e-34  # the chance of an atom that is left out
_MASS_TOLERANCE = 1e-6  # SciPy's own densities are often no better
_EXACT_MASS = 1e-10  # any more that is missing may lie in a far mode, so that is sought
_QUARTILES = np.array([0.25, 0.5, 0.75])
# These have a method for the quantiles, but it is a root finder: slow, or wild in the far tails.
_SOLVED = {"invgauss", "ksone", "kstwo", "ncf", "nct", "ncx2", "skewnorm", "wald"}
_SOLVED |= {"binom", "nbinom", "poisson"}
_SLOW = {"ksone", "kstwo", "levy_stable", "studentized_range"}  # a density takes milliseconds
_NEW_NAMES = {"ppf": "icdf", "isf": "iccdf", "sf": "ccdf", "var": "variance"}


@functools.cache
def _zipfian() -> Any:
    """SciPy's adds up all n terms of its normalisation for each atom, if a is at most 1."""

    def total(a: float, n: float) -> float:
        first = min(n, _WINDOWS[-1]) + 0.5
        span = math.log((n + 0.5) / first)
        rest = first ** (1 - a) * span * scipy.special.exprel((1 - a) * span)  # as an integral
        return float(np.sum(np.arange(1.0, first) ** -a) + rest)

    class Zipfian(type(scipy.stats.zipfian)):  # type: ignore[misc]
        def _pmf(self, k: Floats, a: Floats, n: Floats) -> Floats:
            return np.asarray(k ** -a.astype(float) / total(a.flat[0], n.flat[0]))

    return Zipfian(a=1, name="zipfian")


@attrs.frozen(eq=False)
class _Entry:
    """One component of a SciPy variable, of either interface, with the classic methods."""

    variable: Any
    shape: tuple[int, ...]
    index: tuple[int, ...]

    @functools.cached_property
    def parameters(self) -> tuple[list[Any], dict[str, Any]]:
        """Of a classic one: so a call costs the same, however many components there are."""
        variable = self.variable
        if not self.shape:
            return variable.args, variable.kwds

        def own(x: Any) -> Any:
            is_listed = self.family == "poisson_binom" and np.ndim(x) > len(self.shape)
            return np.broadcast_to(x, self.shape + np.shape(x)[-1:] * is_listed)[self.index]

        return [own(x) for x in variable.args], {k: own(x) for k, x in variable.kwds.items()}

    @property
    def family(self) -> str:
        """Its name, if it is a classic one."""
        return self.variable.dist.name if hasattr(self.variable, "dist") else ""

    def __call__(self, name: str, *points: Any) -> Any:
        if hasattr(self.variable, "dist"):
            args, kwds = self.parameters
            family = _zipfian() if self.family == "zipfian" else self.variable.dist
            return np.asarray(getattr(family, name)(*points, *args, **kwds), float)
        spread = (np.asarray(x)[..., *[None] * len(self.shape)] for x in points)
        values = getattr(self.variable, _NEW_NAMES.get(name, name))(*spread)
        place: Any = (..., *self.index)
        return np.asarray(values, float)[place]

    def source(self, *, has_density: bool) -> Continuous:
        """With SciPy's own functions."""
        own = pickle.loads(packed(self))  # the user may change theirs
        ppf, isf, cdf, sf = (functools.partial(own, x) for x in ("ppf", "isf", "cdf", "sf"))
        return Continuous(ppf, isf, cdf, sf, has_density)


@attrs.frozen(eq=False)
class _LongTail:
    """Atoms one apart: a list of the first, and after them a density that is rounded."""

    first: float
    chances: Floats  # the last is that of the whole tail
    tail: Inverse

    def _from(self, place: Any, share_beyond: Floats) -> Floats:
        """The atom at a place in the list; or in the tail, with that chance above it."""
        values = self.first + np.asarray(place, float)
        is_far = place >= len(self.chances) - 1
        share = np.minimum(share_beyond[is_far] / self.chances[-1], 1)
        values[is_far] = self.first + np.ceil(self.tail.upper_quantile(share) - 0.5)
        return np.asarray(values)

    @functools.cached_property
    def _below(self) -> Floats:
        return np.cumsum(self.chances)

    @functools.cached_property
    def _above(self) -> Floats:
        return np.cumsum(self.chances[::-1])[::-1][1:]

    def quantile(self, u: Floats) -> Floats:
        return self._from(np.searchsorted(self._below, u), 1 - u)

    def upper_quantile(self, u: Floats) -> Floats:
        return self._from(np.searchsorted(-self._above, -u), u)

    def above(self, x: Floats) -> Floats:
        place = np.floor(x - self.first)
        listed = np.interp(place, np.arange(len(self._above)), self._above, left=1)
        return np.asarray(listed * self.tail.above(place + 0.5))

    def below(self, x: Floats) -> Floats:
        return 1 - self.above(x)


def _has_formula(variable: Any) -> bool:
    """For its quantiles."""
    if hasattr(variable, "dist"):
        generic = scipy.stats.rv_continuous._ppf, scipy.stats.rv_discrete._ppf
        return type(variable.dist)._ppf not in generic and variable.dist.name not in _SOLVED
    try:
        variable.icdf(0.5, method="formula")
    except NotImplementedError:
        return False
    return True


def _require_unit(mass: float) -> None:
    if not abs(mass - 1) <= _MASS_TOLERANCE:
        raise FloatingPointError


def _continuous(entry: _Entry) -> Continuous:
    if _has_formula(entry.variable):
        return entry.source(has_density=True)
    low, high = entry("support")
    quartiles = entry("ppf", _QUARTILES)
    if entry.family == "vonmises":
        low, high = entry("ppf", np.array([1e-300, 1 - 1e-16]))  # its density repeats for ever
    build = functools.partial(Inverse, functools.partial(entry, "logpdf"), low, high, quartiles)
    table = None
    with contextlib.suppress(FloatingPointError):
        table = build()
    if entry.family not in _SLOW and not (table and abs(table.mass - 1) <= _EXACT_MASS):
        table = build(is_rough=True)
    if table is None:
        raise FloatingPointError
    _require_unit(table.mass)
    return Continuous(table.quantile, table.upper_quantile, table.below, table.above)


def _discrete(entry: _Entry) -> Discrete | Continuous:
    """As a list of atoms, if all but a negligible share fits in one."""
    low, high = entry("support")
    family: Any = getattr(entry.variable, "dist", None)
    if hasattr(family, "xk"):  # from rv_discrete(values=)
        return Discrete(family.xk + _whole(low - family.xk[0]), probabilities=family.pk)
    origin = low  # any point of its lattice
    if math.isinf(low):
        args, kwds = entry.parameters if family else ([], {"loc": 0})
        origin = kwds["loc"] if "loc" in kwds else [*args, 0][family.numargs]
    centre = origin
    if entry("pmf", origin) <= _NEGLIGIBLE:  # only then, since some means are long sums
        centre = origin + np.round(entry("mean") - origin)
    # SciPy's own laws have one mode, so whatever a window then lacks is their rounding.
    has_one_mode = type(family).__module__.startswith("scipy")
    for reach in _WINDOWS:
        atoms = centre + np.arange(max(-reach, low - centre), min(reach, high - centre) + 1)
        chances = entry("pmf", atoms)
        edges = chances[[0, -1]][atoms[[0, -1]] != [low, high]]
        tolerance = _MASS_TOLERANCE if has_one_mode or not len(edges) else _EXACT_MASS
        if (edges <= _NEGLIGIBLE).all() and abs(chances.sum() - 1) <= tolerance:
            kept = chances > _NEGLIGIBLE
            return Discrete(_whole(atoms[kept]), probabilities=chances[kept] / chances.sum())
    if _has_formula(entry.variable):
        if not np.isfinite(entry("ppf", _QUARTILES)).all():
            raise FloatingPointError
        return entry.source(has_density=False)
    law = _long_tail(entry, low, high, centre - low)
    return Continuous(law.quantile, law.upper_quantile, law.below, law.above, has_density=False)


def _whole(values: Any) -> Any:
    return values if np.any(values % 1) else np.asarray(values).astype(np.int64)


def _long_tail(entry: _Entry, low: float, high: float, centre: float) -> _LongTail:
    """``centre`` is the distance from the first atom to the bulk."""
    count = _WINDOWS[-1]
    if math.isinf(low):
        raise FloatingPointError

    def log_density(x: Floats) -> Floats:
        """Between two atoms, it is a straight line."""
        left = np.minimum(np.floor(x), high - low - 1)
        first, second = np.log(entry("pmf", low + left + [[0], [1]]))
        return np.asarray(first + (x - left) * (second - first))

    bulk = count + min(count, (high - low - count) / 4) * np.array([0.5, 1, 3])
    if centre and count < centre - (spread := np.sqrt(entry("var"))):  # a bell, far out
        bulk = centre + min(spread, high - low - centre) * np.array([-0.5, 0, 0.5])
    tail = Inverse(log_density, count - 0.5, high - low + 0.5, bulk)
    chances = np.append(entry("pmf", low + np.arange(count)), tail.mass)
    _require_unit(chances.sum())
    return _LongTail(low, chances / chances.sum(), tail)


@attrs.frozen(slots=False, eq=False, repr=False)
class _FromScipy(Distribution):
    """A SciPy distribution. Each component is a list of atoms, or a source."""

    text: str
    components: tuple[Discrete | Continuous, ...]
    _shape: tuple[int, ...]
    is_whole: bool

    def __repr__(self) -> str:
        return self.text

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def _draw(self, draws: Draws) -> Traced:
        samples = [x._draw(draws) if isinstance(x, Discrete) else draws(x) for x in self.components]
        return Traced(Traced(samples).reshape(self.shape), np.int64 if self.is_whole else float)


@attrs.frozen(slots=False, eq=False)
class _Mixture(Distribution):
    """One of several scalar distributions, chosen at random."""

    components: tuple[Distribution, ...]
    weights: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def _draw(self, draws: Draws) -> Traced:
        chosen = draws(Finite(len(self.weights), self.weights))
        return Traced([x._draw(draws) for x in self.components])[chosen]


def _text(variable: Any) -> str:
    if not hasattr(variable, "dist"):
        return " ".join(str(variable).split())
    given = [*map(brief, variable.args)]
    given += [f"{name}={brief(value)}" for name, value in variable.kwds.items()]
    return f"scipy.stats.{variable.dist.name}({', '.join(given)})"


def is_distribution(value: Any) -> bool:
    """Whether a value is one of our distributions or one of SciPy's."""
    return isinstance(value, Distribution) or hasattr(value, "ppf") or hasattr(value, "icdf")


@np.errstate(all="ignore")
def as_distribution(value: Any, name: str) -> Distribution:
    """Our own distribution as it is, or SciPy's in the form that serves theory best."""
    if isinstance(value, Distribution):
        return value
    if not is_distribution(value) or isinstance(value, type):
        raise ModelError(
            f"{name} must be a distribution, such as Normal(std=2), Discrete([1.5]), "
            f"MultivariateNormal, or a univariate one from scipy.stats; got {brief(value)}."
        )
    try:
        if isinstance(value, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
            value = value()
    except TypeError as error:
        raise ModelError(f"{name} lacks its parameters; write scipy.stats.t(3), say.") from error
    given = [*getattr(value, "args", ()), *getattr(value, "kwds", {}).values()]
    if any(map(np.ma.is_masked, given)):
        raise ModelError(f"{name} has a masked parameter. Fill it, or leave that entry out.")
    if np.isnan(value.support()).any():
        raise ModelError(f"{name} has parameters that SciPy does not allow: {_text(value)}.")
    require_one_order((f"a parameter of {name}", dimensions_of(x)) for x in given)
    try:
        converted = _converted(value, name)
    except (ArithmeticError, ValueError) as error:
        raise UnsupportedError(
            f"{name} is {_text(value)}, whose quantiles SciPy cannot give in bounded time, and "
            f"whose density does not sum to 1 within {_MASS_TOLERANCE:g} in a table.",
            "Use a sample of it, as in Empirical({'x': law.rvs(10**6)}).",
        ) from error
    vars(converted)["_axes"] = merged(*map(dimensions_of, given))
    return converted


def _converted(variable: Any, name: str) -> Distribution:
    stats, family = scipy.stats, getattr(variable, "dist", variable)
    if isinstance(variable, stats.Normal):
        return Normal(mean=variable.mean(), std=variable.standard_deviation())
    if isinstance(family, type(stats.norm)):
        return Normal(mean=variable.mean(), std=variable.std())
    if isinstance(family, type(stats.uniform) | stats.Uniform):
        low, high = variable.support()
        return Uniform(low=low, high=high)
    if isinstance(variable, stats.Mixture):
        is_used = np.flatnonzero(variable.weights)
        parts = tuple(as_distribution(variable.components[k], name) for k in is_used)
        return _Mixture(parts, variable.weights[is_used])
    is_discrete = isinstance(family, stats.rv_discrete) or any(
        base.__name__ == "DiscreteDistribution" for base in type(variable).__mro__
    )
    shape = np.shape(variable.support()[0])
    convert = _discrete if is_discrete else _continuous
    components = tuple(convert(_Entry(variable, shape, index)) for index in np.ndindex(shape))
    if not shape and isinstance(components[0], Discrete):
        return components[0]
    atoms = (x.values if isinstance(x, Discrete) else x.quantile(_QUARTILES) for x in components)
    is_whole = is_discrete and not any(np.any(x % 1) for x in atoms)
    return _FromScipy(_text(variable), components, shape, is_whole)
