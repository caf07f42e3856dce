"""The laws of `scipy.stats` as distributions, each sampled and averaged in bounded time.

A law is read in the first of these forms that fits it:

1. one of ours, if it is normal or uniform;
2. a list of atoms, if it is discrete and not too wide;
3. SciPy's formula for its quantiles;
4. a table of quantiles, built once from the density. Where SciPy has no formula it solves for them
   one at a time, which takes milliseconds or, in a heavy discrete tail, for ever.

SciPy has two interfaces: the classic one of ``gamma(2)``, and the new one of ``Normal(mu=1)``.
Here a *variable* is of either, and may be an array. A *law* is one of its components, and has the
classic methods. A FloatingPointError means that a law fits none of the forms.
"""

import contextlib
import copy
import functools
import math
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np
import scipy

from masterflow._errors import ModelError, UnsupportedError
from masterflow._expression.graph import Shape
from masterflow._expression.traced import Traced
from masterflow._model.distributions import Discrete, Distribution, Normal, Uniform
from masterflow._model.draws import Draws
from masterflow._model.labels import Dimensions, dimensions_of, merged, require_one_order
from masterflow._model.values import brief, invalid, packed
from masterflow._numerics.arrays import Floats
from masterflow._numerics.inversion import Inverse
from masterflow._sources import Continuous, Finite

_Draw = Callable[[Draws], Traced]

_LISTED = 2**16  # atoms that are listed on each side of the centre, at most; a choice
_WINDOWS = (2**5, 2**9, 2**13, _LISTED)  # such numbers of atoms, tried in turn
_NEGLIGIBLE = 1e-34  # the chance of an atom that is left out of a list; a choice
_MASS_TOLERANCE = 1e-6  # SciPy's own densities are often no better
_EXACT_MASS = 1e-10  # any more that is missing may lie in a far mode, so that is sought
_QUARTILES = np.array([0.25, 0.5, 0.75])
# These have a method for the quantiles, but it is a root finder: slow, or wild in the far tails.
_SOLVED = {"invgauss", "ksone", "kstwo", "ncf", "nct", "ncx2", "skewnorm", "wald"}
_SOLVED |= {"binom", "nbinom", "poisson"}
_SLOW = {"ksone", "kstwo", "levy_stable", "studentized_range"}  # a density takes milliseconds
_NEW_NAMES = {
    "support": "support",
    "logpdf": "logpdf",
    "pmf": "pmf",
    "cdf": "cdf",
    "sf": "ccdf",
    "ppf": "icdf",
    "isf": "iccdf",
    "mean": "mean",
    "var": "variance",
}


@attrs.frozen(slots=False, eq=False, repr=False)
class _FromScipy(Distribution):
    """A SciPy variable, which prints as the call that made it."""

    call: str
    draw: _Draw
    _shape: Shape
    _axes: Dimensions

    def __repr__(self) -> str:
        return self.call

    @property
    def shape(self) -> Shape:
        return self._shape

    def _draw(self, draws: Draws) -> Traced:
        return self.draw(draws)


def is_distribution(value: Any) -> bool:
    """Whether a value is one of our distributions or one of SciPy's."""
    return isinstance(value, Distribution) or hasattr(value, "ppf") or hasattr(value, "icdf")


@np.errstate(all="ignore")
def as_distribution(value: Any, name: str) -> Distribution:
    """Our own distribution as it is, or SciPy's in the form that serves theory best."""
    if isinstance(value, Distribution):
        return value
    if not is_distribution(value) or isinstance(value, type):
        raise invalid(
            name,
            "be a distribution, such as Normal(std=2), Discrete([1.5]), MultivariateNormal, or a "
            "univariate one from scipy.stats",
            value,
        )
    if isinstance(value, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
        try:
            value = value()
        except TypeError as error:
            raise ModelError(
                f"{name} lacks its parameters; write scipy.stats.t(3), say."
            ) from error
    parameters = [*getattr(value, "args", ()), *getattr(value, "kwds", {}).values()]
    if any(map(np.ma.is_masked, parameters)):
        raise ModelError(f"{name} has a masked parameter. Fill it, or leave that entry out.")
    call = _call_of(value)
    low, _ = value.support()
    if np.isnan(low).any():
        raise ModelError(f"{name} has parameters that SciPy does not allow: {call}.")
    axes = [dimensions_of(x) for x in parameters]
    require_one_order((f"a parameter of {name}", x) for x in axes)
    try:
        return _FromScipy(call, _draw_of(value, np.shape(low)), np.shape(low), merged(*axes))
    except (ArithmeticError, ValueError) as error:
        raise UnsupportedError(
            f"{name} is {call}, whose quantiles SciPy cannot give in bounded time, and whose "
            f"density does not sum to 1 within {_MASS_TOLERANCE:g} in a table.",
            "Use a sample of it, as in Empirical({'x': law.rvs(10**6)}).",
        ) from error


def _call_of(variable: Any) -> str:
    """The call that made a variable, on one line."""
    if not hasattr(variable, "dist"):
        return " ".join(str(variable).split())
    family = variable.dist.name
    if hasattr(variable.dist, "xk"):
        family = f"rv_discrete(values=({brief(variable.dist.xk)}, {brief(variable.dist.pk)}))"
    given = [*map(brief, variable.args), *(f"{k}={brief(x)}" for k, x in variable.kwds.items())]
    return f"scipy.stats.{family}({', '.join(given)})"


def _draw_of(variable: Any, shape: Shape) -> _Draw:
    """How one sample is made from sources."""
    stats = scipy.stats
    family = getattr(variable, "dist", variable)
    if isinstance(family, stats.Normal):
        return Normal(mean=variable.mean(), std=variable.standard_deviation())._draw
    if isinstance(family, type(stats.norm)):
        return Normal(mean=variable.mean(), std=variable.std())._draw
    if isinstance(family, type(stats.uniform) | stats.Uniform):
        low, high = variable.support()
        return Uniform(low=low, high=high)._draw
    if isinstance(family, stats.Mixture):
        used = np.flatnonzero(variable.weights)
        parts = [_draw_of(variable.components[k], ()) for k in used]
        choice = Finite(len(used), variable.weights[used])
        return lambda draws: Traced([draw(draws) for draw in parts])[draws(choice)]
    # The base class of the new discrete variables is private.
    bases = {x.__name__ for x in type(family).__mro__}
    convert = _discrete if bases & {"rv_discrete", "DiscreteDistribution"} else _continuous
    law_of = _classic_law if hasattr(variable, "dist") else _new_law
    has_formula = _has_formula(variable)
    parts = [convert(law_of(variable, shape, index), has_formula) for index in np.ndindex(shape)]
    if not shape:
        return parts[0]
    return lambda draws: Traced([draw(draws) for draw in parts]).reshape(shape)


def _has_formula(variable: Any) -> bool:
    """Whether SciPy has one for the quantiles."""
    if hasattr(variable, "dist"):
        generic = scipy.stats.rv_continuous._ppf, scipy.stats.rv_discrete._ppf
        return type(variable.dist)._ppf not in generic and variable.dist.name not in _SOLVED
    try:
        variable.icdf(0.5, method="formula")
    except NotImplementedError:
        return False
    return True


def _classic_law(variable: Any, shape: Shape, index: Shape) -> Any:
    """A copy with one component's parameters, so a call costs the same however many there are."""

    def own(parameter: Any) -> Any:
        listed = np.shape(parameter)[len(shape) :]  # poisson_binom has a list for each component
        return np.broadcast_to(parameter, shape + listed)[index]

    law = copy.copy(variable)
    law.args = tuple(map(own, variable.args))
    law.kwds = {name: own(x) for name, x in variable.kwds.items()}
    law.name = variable.dist.name
    law.loc = law.kwds.get("loc", (*law.args[law.dist.numargs :], 0)[0])  # it follows the shapes
    if law.name == "zipfian":
        law.pmf = _zipfian_pmf(*law.args, **law.kwds)
    return law


def _new_law(variable: Any, shape: Shape, index: Shape) -> Any:
    """Each call evaluates all components, and returns one."""

    def call(method: str, *points: Any) -> Any:
        spread = (np.reshape(x, np.shape(x) + (1,) * len(shape)) for x in points)
        values: Any = np.asarray(getattr(variable, method)(*spread), float)
        return values[..., *index]

    methods = {classic: functools.partial(call, new) for classic, new in _NEW_NAMES.items()}
    return SimpleNamespace(name="", dist=None, loc=0, **methods)


def _zipfian_pmf(a: float, n: float, loc: float = 0) -> Callable[[Floats], Floats]:
    """``k**-a / sum(j**-a for j in 1..n)``. If a <= 1, SciPy adds up all n terms for each k.

    Past the first terms the sum is an integral, by the midpoint rule.
    """
    edge = min(n, _LISTED) + 0.5
    span = math.log((n + 0.5) / edge)
    integral = edge ** (1 - a) * span * scipy.special.exprel((1 - a) * span)
    total = np.sum(np.arange(1.0, edge) ** -a) + integral
    return lambda k: np.float_power(k - loc, -a) / total


def _by_formula(law: Any, *, has_density: bool) -> Continuous:
    own = pickle.loads(packed(law))  # the user may change theirs
    return Continuous(own.ppf, own.isf, own.cdf, own.sf, has_density)


def _continuous(law: Any, has_formula: bool) -> _Draw:
    source = _by_formula(law, has_density=True) if has_formula else _by_table(law)
    return lambda draws: draws(source)


def _by_table(law: Any) -> Continuous:
    """As a smooth density if that holds all the mass, and otherwise as a rough one."""
    low, high = law.support()
    if law.name == "vonmises":  # its density repeats for ever
        low, high = law.ppf([1e-300, 1 - 1e-16])
    quartiles = law.ppf(_QUARTILES)
    attempts = [(False, _EXACT_MASS), (True, _MASS_TOLERANCE)]
    if law.name in _SLOW:
        attempts = [(False, _MASS_TOLERANCE)]
    for is_rough, tolerance in attempts:
        with contextlib.suppress(FloatingPointError):
            table = Inverse(law.logpdf, low, high, quartiles, is_rough=is_rough)
            if abs(table.mass - 1) <= tolerance:
                return Continuous(table.quantile, table.upper_quantile, table.below, table.above)
    raise FloatingPointError


def _discrete(law: Any, has_formula: bool) -> _Draw:
    """As a list of atoms, if all but a negligible share fits in one."""
    low, high = np.array(law.support(), float)
    if hasattr(law.dist, "xk"):  # from rv_discrete(values=)
        atoms = law.dist.xk + _narrowed(low - law.dist.xk[0])
        return Discrete(atoms, probabilities=law.dist.pk)._draw
    centre = low if math.isfinite(low) else law.loc  # a point of its lattice
    if law.pmf(centre) <= _NEGLIGIBLE:  # only then, since some means are long sums
        centre += np.round(law.mean() - centre)
    # SciPy's own laws have one mode, so whatever a window then lacks is their rounding.
    has_one_mode = type(law.dist).__module__.startswith("scipy")
    for reach in _WINDOWS:
        atoms = centre + np.arange(max(-reach, low - centre), min(reach, high - centre) + 1)
        chances = law.pmf(atoms)
        at_cuts = chances[[0, -1]][atoms[[0, -1]] != [low, high]]
        tolerance = _MASS_TOLERANCE if has_one_mode or not len(at_cuts) else _EXACT_MASS
        if (at_cuts <= _NEGLIGIBLE).all() and abs(chances.sum() - 1) <= tolerance:
            kept = chances > _NEGLIGIBLE
            return Discrete(
                _narrowed(atoms[kept]), probabilities=chances[kept] / chances.sum()
            )._draw
    if has_formula:
        source = _by_formula(law, has_density=False)
    else:
        source = _by_list_and_table(law, low, high, centre)
    quartiles = source.quantile(_QUARTILES)
    if not np.isfinite(quartiles).all():
        raise FloatingPointError
    dtype = _narrowed(quartiles).dtype
    return lambda draws: Traced(draws(source), dtype)


def _narrowed(values: Any) -> Any:
    """As integers, if they all are."""
    return values if np.any(values % 1) else values.astype(np.int64)


def _by_list_and_table(law: Any, low: float, high: float, centre: float) -> Continuous:
    """A wide discrete law: a list of its first atoms, and after them a density that is rounded.

    Places are counted from the first atom, and ``centre`` is an atom in the bulk.
    """
    if math.isinf(low):
        raise FloatingPointError
    last = high - low
    middle = centre - low

    def log_density(place: Floats) -> Any:
        """Between two atoms, it is a straight line."""
        left = np.minimum(np.floor(place), last - 1)
        first, second = np.log(law.pmf(low + left + [[0], [1]]))
        return first + (place - left) * (second - first)

    # Three points that stand for the quartiles of the tail. They only set the table's scale.
    bulk = _LISTED + min(_LISTED, (last - _LISTED) / 4) * np.array([0.5, 1, 3])
    if middle:
        spread = np.sqrt(law.var())
        if middle - spread > _LISTED:  # a bell, far out
            bulk = middle + min(spread, last - middle) * np.array([-0.5, 0, 0.5])
    tail = Inverse(log_density, _LISTED - 0.5, last + 0.5, bulk)
    chances = np.append(law.pmf(low + np.arange(_LISTED)), tail.mass)
    if not abs(chances.sum() - 1) <= _MASS_TOLERANCE:
        raise FloatingPointError
    survival = np.cumsum(chances[::-1])[::-1][1:] / chances.sum()  # past each listed atom

    def upper_quantile(u: Floats) -> Any:
        place = np.searchsorted(-survival, -u).astype(float)
        is_far = place == _LISTED
        place[is_far] = np.ceil(tail.upper_quantile(u[is_far] / survival[-1]) - 0.5)
        return low + place

    def above(x: Floats) -> Any:
        place = np.floor(x - low)
        return np.interp(place, np.arange(_LISTED), survival, left=1) * tail.above(place + 0.5)

    return Continuous(
        quantile=lambda u: upper_quantile(1 - u),
        upper_quantile=upper_quantile,
        below=lambda x: 1 - above(x),
        above=above,
        has_density=False,
    )
