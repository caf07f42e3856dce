"""The recursion of the moments about a moving centre, closed at some degree.

With ``v = s - centre`` and a step ``v <- v + R``, the moments ``m_k = E v^k`` obey exactly

    m_k <- sum over a <= k and b of  k! / (k - a)!  M[a, b]  m_(k - a + b),

where M[a, b] is the coefficient of ``v^b`` in ``E R^a / a!``. Higher moments are dropped.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from masterflow._numerics.arrays import Floats
from masterflow._numerics.series import polynomials as poly


def term_count(d: int, degree: int, derivatives: Sequence[int]) -> int:
    """The number of terms in the recursion."""
    return sum(
        poly.count(d - 1, g) * poly.count(d, min(highest, degree - g)) * poly.count(d - 1, a)
        for a, highest in enumerate(derivatives, 1)
        for g in range(degree - a + 1)
    )


class Closure:
    """For d components up to a degree, and jump moments with ``derivatives[a - 1]`` for power a."""

    def __init__(self, d: int, degree: int, derivatives: Sequence[int]) -> None:
        self.d = d
        self.size = poly.count(d, degree)
        self._powers = range(1, len(derivatives) + 1)
        widths = [poly.count(d, n) for n in derivatives]
        self._repeats = np.repeat(widths, [poly.count(d - 1, a) for a in self._powers])
        # The matrix of the recursion is linear in M, and `_assemble` is that sparse linear map.
        entries = []
        first = 0
        for a, width in enumerate(widths, 1):
            coefficient = first + np.arange(poly.count(d - 1, a) * width).reshape(-1, width)
            first += coefficient.size
            for g in range(degree - a + 1):  # the degree of k - a
                k = poly.products(d, g, a)
                factor = poly.factorials(d, g + a)[k] / poly.factorials(d, g)[:, None]
                row = (poly.span(d, g + a).start + k)[..., None]
                for b in range(min(derivatives[a - 1], degree - g) + 1):
                    column = (poly.span(d, g + b).start + poly.products(d, g, b))[:, None]
                    place = row * self.size + column
                    entry = factor[..., None], place, coefficient[:, poly.span(d, b)]
                    entries.append([x.ravel() for x in np.broadcast_arrays(*entry)])
        factors, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        shape = self.size**2, first
        self._assemble: Any = scipy.sparse.csr_array((factors, (rows, columns)), shape)

    @staticmethod
    def flatten(moments: Sequence[Floats]) -> Floats:
        """Jump moments as (point, coefficient)."""
        return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])) for x in moments])

    def changes(self, coefficients: Floats, gains: Floats) -> Floats:
        """The matrices that give the change of the moments in one step.

        ``coefficients`` is (step, ..., coefficient) for Q, and ``gains`` (step, component).
        """
        powers = [poly.monomial_values(gains, a) for a in self._powers]
        scale = np.repeat(np.hstack(powers), self._repeats, axis=1)
        scaled = coefficients * scale.reshape(len(scale), *[1] * (coefficients.ndim - 2), -1)
        flat = self._assemble @ scaled.reshape(-1, scaled.shape[-1]).T
        return np.asarray(flat.T.reshape(*coefficients.shape[:-1], self.size, self.size))
