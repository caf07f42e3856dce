"""The stationary cumulants of ``v <- v + Q(v, x)``, order by order in the size of Q.

Let ``K(s) = log E exp(s.v) = K_0 + K_1 + ...``, and let ``M[a, b]`` be the coefficient of ``v^b``
in ``E Q^a / a!``. With ``B_b = exp(-K) (d/ds)^b exp(K)``, stationarity reads

    sum over a > 0 and b of  M[a, b] s^a B_b = 0,

where a term counts as order ``|a| + |b| - 2``. At order j only ``s' J grad K_j`` holds K_j. That
operator keeps the degree, and is invertible for every stable J, so no eigenvectors are needed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from masterflow._numerics.arrays import Array
from masterflow._numerics.series import polynomials as poly
from masterflow._numerics.series.polynomials import Polynomial

Factoriser = Callable[[Array], Callable[[Array], Array]]  # a matrix -> the solver of its systems


def derivatives_needed(order: int, degree: int) -> list[int]:
    """For the powers 1, 2, ... of Q, the derivatives that cumulants up to ``degree`` need."""
    needed = (min(order, degree + order - power) + 2 - power for power in range(1, order + 3))
    return [highest for highest in needed if highest >= 0]


def cumulant_terms(
    moments: Sequence[Array], order: int, degree: int, factorise: Factoriser
) -> list[Polynomial]:
    """K_0 to K_order, complete up to ``degree``.

    ``moments[k - 1]`` is M for the powers k, as (a, b), where b runs over all degrees in turn.
    Powers and derivatives that it lacks count as 0.
    """
    d = len(moments[0])
    series: list[Polynomial] = []
    one: Any = moments[0][:1, :1] * 0 + 1  # of the moments' own type, which may be exact

    @functools.cache
    def solver(n: int) -> Callable[[Array], Array]:
        """Inverts ``s' J grad`` on the forms of degree n."""
        source, factor = poly.slopes(d, n)
        operator = np.zeros((len(poly.terms(d, n)),) * 2, one.dtype)
        for row, jacobian in zip(source, moments[0][:, 1 : d + 1], strict=True):
            np.add.at(operator, (row, source), jacobian[:, None] * factor)
        return factorise(operator)

    @functools.cache
    def gradient(m: int) -> Polynomial:
        """That of K_m, with a first axis of variables."""
        tables = {n: poly.slopes(d, n) for n in series[m]}
        return {n - 1: series[m][n][source] * factor for n, (source, factor) in tables.items()}

    @functools.cache
    def bell(b: int, m: int) -> Polynomial:
        """Order m of all B of degree b, by ``B_(b + e_i) = dB_b/ds_i + B_b dK/ds_i``."""
        if b == 0:
            return {} if m else {0: one}
        parent, last = poly.parents(d, b)
        highest = degree + order - m - b  # no higher degree reaches the answer
        forms = []
        for n, form in bell(b - 1, m).items():
            if 0 < n <= highest + 1:
                source, factor = poly.slopes(d, n)
                forms.append((n - 1, form[parent[:, None], source[last]] * factor[last]))
        for i in range(m + 1):
            left = {n: form[parent] for n, form in bell(b - 1, m - i).items()}
            right = {n: form[last] for n, form in gradient(i).items()}
            forms += poly.multiply(left, right, d, highest).items()
        return poly.total(forms)

    for j in range(order + 1):
        known = poly.total(
            (a + n, poly.collect(coefficients[:, poly.span(d, b)] @ form, d, a, n))
            for a, coefficients in enumerate(moments, 1)
            for b in range(j + 3 - a)
            if a + b >= 2 and (a, b) != (1, 1) and poly.count(d, b) <= coefficients.shape[1]
            for n, form in bell(b, j - (a + b - 2)).items()
            if a + n <= degree + order - j
        )
        series.append({n: solver(n)(-form) for n, form in known.items()})
    return series
