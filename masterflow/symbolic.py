"""The stationary series as formulas. Needs SymPy: ``pip install "masterflow[symbolic]"``.

SymPy symbols may stand in a rule's parameters, in `Constant`, and in the parameters of `Normal`,
`MultivariateNormal`, `Uniform` and `Discrete`. The formulas assume that the fixed point is stable.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

try:
    import sympy
    from sympy.polys.matrices import DomainMatrix
    from sympy.polys.rings import PolyElement
except ImportError as error:
    raise ImportError('Formulas need SymPy: pip install "masterflow[symbolic]".') from error

from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError, UnsupportedError
from masterflow._expansion.formulas import exact_jump_moments, normal_form
from masterflow._model.inputs import as_count
from masterflow._model.types import States
from masterflow._numerics.arrays import Array
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.hierarchy import cumulant_terms

__all__ = ["cumulant_series", "density_series"]


def _over_field(field: Any, array: Array) -> Any:
    return DomainMatrix([[*map(field.convert, row)] for row in array], array.shape, field)


def _solver(field: Any, matrix: Array) -> Callable[[Array], Array]:
    inverse = _over_field(field, matrix).inv()
    return lambda side: np.array(
        (inverse * _over_field(field, side[:, None])).to_list_flat(), object
    )


class _Series:
    """The cumulant generating function ``K = sum of gain^(j/2) K_j`` of xi, as ``terms``.

    Here xi is the deviation from the fixed point, divided by the root of the gain. Each K_j is a
    polynomial, given by the coefficients of each degree.
    """

    def __init__(self, model: Ensemble, order: int, about: Any) -> None:
        order = as_count(order, "order")
        problem = model._problem()
        self.labels, self.gain, self.point, moments = exact_jump_moments(problem, order, about)
        # The moments become elements of the smallest field that holds them, where algebra is quick.
        entries = [x for block in moments for x in block.flat]
        kind = "composite" if any(x.free_symbols for x in entries) else "extension"
        self.field, elements = sympy.construct_domain(entries, field=True, **{kind: True})
        source = iter(elements)
        blocks = [*map(np.frompyfunc(lambda _: next(source), 1, 1), moments)]
        solver = functools.partial(_solver, self.field)
        self.terms = cumulant_terms(blocks, order, order + 2, solver)

    def formula(self, element: Any) -> Any:
        """An element of the field as a factored expression."""
        return sympy.factor(normal_form(self.field.to_sympy(self.field.convert(element))))


def cumulant_series(
    model: Ensemble, *, order: int, about: States | None = None
) -> dict[tuple[str, ...], sympy.Expr]:
    """The stationary cumulants, as `PerturbativeOU` has them at this order.

    Parameters
    ----------
    model
        With one constant gain and independent data. The rule must be smooth in the state, and a
        polynomial in its continuous data.
    order
        As for `PerturbativeOU`. Cumulants up to degree ``order + 2`` appear.
    about
        The fixed point, as numbers or expressions. It is needed if there are several.

    Returns
    -------
    dict
        SymPy expressions, by the labels of their components: ``("w",)`` for a mean and
        ``("w_0", "w_1")`` for a covariance.

    Examples
    --------
    >>> import sympy
    >>> a, s = sympy.symbols("a s", positive=True)
    >>> data = mf.Independent(x=mf.Normal(std=s))
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(a), initial=0)
    >>> mf.symbolic.cumulant_series(model, order=2)["w", "w"]
    a**2*s**2/4 + a*s**2/2
    """
    series = _Series(model, order, about)
    d = len(series.labels)
    cumulants = {}
    for n in range(1, len(series.terms) + 2):
        for k, factors in enumerate(poly.terms(d, n)):
            factorial = math.prod(map(math.factorial, poly.exponents(d, n)[k]))
            terms = (
                series.gain ** ((n + j) // 2) * series.formula(term[n][k] * factorial)
                for j, term in enumerate(series.terms)
                if n in term
            )
            centre = series.point[factors[0]] if n == 1 else 0
            cumulants[tuple(series.labels[i] for i in factors)] = sympy.Add(centre, *terms)
    return cumulants


def density_series(model: Ensemble, *, order: int, about: States | None = None) -> sympy.Expr:
    """The stationary density: a Gaussian times a series of Hermite polynomials.

    It is the Edgeworth series ``exp(K(-d/dxi) - K_0(-d/dxi)) G(xi)``, where K generates the
    cumulants of ``xi = (state - fixed point) / sqrt(gain)``, and G is the Gaussian of its leading
    term K_0.

    Parameters
    ----------
    model, order, about
        As for `cumulant_series`.

    Returns
    -------
    sympy.Expr
        In the model's symbols and, for each component, ``sympy.Symbol(label)``.

    Examples
    --------
    >>> import sympy
    >>> data = mf.Independent(x=mf.Normal())
    >>> gain = mf.Constant(sympy.Symbol("a", positive=True))
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, gain, initial=0)
    >>> mf.symbolic.density_series(model, order=0)
    exp(-w**2/a)/(sqrt(pi)*sqrt(a))
    """
    series = _Series(model, order, about)
    clash = {x.name for x in model._problem().symbols} & set(series.labels)
    if clash:
        raise ModelError(f"{min(clash)!r} names both a symbol and a component; rename one.")
    d = len(series.labels)
    field = series.field
    root = sympy.sqrt(series.gain)
    covariance = _over_field(field, poly.hessian(series.terms[0][2], d))
    determinant = series.formula(covariance.det())
    if determinant == 0:
        raise UnsupportedError(
            "The noise does not reach every direction, so there is no density.",
            "Use cumulant_series.",
        )
    ring, *xi = sympy.ring(sympy.symbols(f"xi:{d}", cls=sympy.Dummy), field)
    # The gradient of the quadratic form ``xi' C^-1 xi / 2``.
    slope = [sum(map(PolyElement.mul_ground, xi, row)) for row in covariance.inv().to_list()]

    @functools.cache
    def hermite(factors: tuple[int, ...]) -> Any:
        """``(-d/dxi)^k`` of the Gaussian, over the Gaussian."""
        if not factors:
            return ring.one
        lower = hermite(factors[:-1])
        i = factors[-1]
        return slope[i] * lower - lower.diff(xi[i])

    pairs = zip(series.labels, series.point, strict=True)
    scaled = [(sympy.Symbol(label) - centre) / root for label, centre in pairs]

    def in_state(polynomial: Any) -> Any:
        terms = ring(polynomial).terms()
        return sympy.Add(*(series.formula(x) * math.prod(map(pow, scaled, n)) for n, x in terms))

    corrections = []
    for j, term in enumerate(poly.exponential(series.terms[1:], d), 1):
        polynomial = sum(
            hermite(tuple(factors)).mul_ground(field.convert(coefficient))
            for n, form in term.items()
            for coefficient, factors in zip(form, poly.terms(d, n).tolist(), strict=True)
        )
        corrections.append(root**j * in_state(polynomial))
    exponent = -in_state(sum(map(operator.mul, xi, slope))) / 2
    norm = sympy.sqrt((2 * sympy.pi * series.gain) ** d * determinant)
    return sympy.exp(exponent) / norm * sympy.Add(1, *corrections)
