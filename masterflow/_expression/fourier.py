"""The transforms of `numpy.fft`, as products with small matrices (Cooley and Tukey, 1965).

For a length n = p m, write j = m j1 + j2 and k = k1 + p k2. With ``w_n = exp(-2 pi i / n)``,

    X[k] = sum over j2 of w_m**(j2 k2) w_n**(j2 k1) (sum over j1 of w_p**(j1 k1) x[j]).
"""

from typing import Any

import numpy as np

from masterflow._expression.products import by_name
from masterflow._expression.refusal import refuse
from masterflow._expression.traced import as_traced

_RADIX = 8  # the largest p, unless n has no such factor; by trial
_WHOLE = 16  # a length up to this is one product; by trial
_LARGEST_PRIME = 1_024  # past this, NumPy's own transform is quicker, even uncompiled


def _roots(n: int, rows: int, columns: int, sign: int) -> Any:
    """``exp(sign 2 pi i j k / n)``. NumPy's own table is exact at the quarter turns."""
    turn = np.fft.fft(np.arange(n) == 1 % n)
    return turn[-sign * np.outer(np.arange(rows), np.arange(columns)) % n]


def _transform(x: Any, sign: int) -> Any:
    """Along the last axis, without any factor."""
    *stack, n = x.shape
    factors = [p for p in range(2, min(n, _LARGEST_PRIME) + 1) if not n % p]
    if n > _LARGEST_PRIME and not factors:
        refuse(f"a Fourier transform whose length has a prime factor past {_LARGEST_PRIME:,}")
    if n <= _WHOLE or factors[0] == n:
        return x @ _roots(n, n, n, sign)
    p = max((p for p in factors if p <= _RADIX), default=factors[0])
    inner = as_traced(_roots(p, p, p, sign)) @ x.reshape(*stack, p, n // p)
    return _transform(inner * _roots(n, p, n // p, sign), sign).mT.reshape(*stack, n)


def _fitted(a: Any, n: int | None, axis: int) -> Any:
    """With that axis last, and cut or padded to the length n."""
    x = np.moveaxis(a, axis, -1)[..., :n]
    lacking = (n or x.shape[-1]) - x.shape[-1]
    return np.concatenate([x, np.zeros((*x.shape[:-1], lacking))], -1)


def _normed(a: Any, n: int | None, axis: int, norm: str | None, sign: int) -> Any:
    x = _transform(_fitted(a, n, axis), sign)
    power = {"ortho": 0.5, "forward": sign < 0}.get(norm or "", sign > 0)
    return np.moveaxis(x * x.shape[-1] ** -float(power) if power else x, -1, axis)


def _fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    return _normed(a, n, axis, norm, -1)


def _ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    return _normed(a, n, axis, norm, 1)


def _rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    x = np.moveaxis(_fft(a, n, axis, norm), axis, -1)
    return np.moveaxis(x[..., : x.shape[-1] // 2 + 1], -1, axis)


def _irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    """Each frequency stands for its negative too, except 0 and n / 2."""
    n = n or 2 * (a.shape[axis] - 1)
    k = np.arange(n // 2 + 1)
    x = _fitted(a, len(k), axis) * np.where(2 * k % n, 2.0, 1.0)
    return np.moveaxis(_ifft(x, n, norm=norm).real, -1, axis)


FOURIER = by_name(np.fft, _fft, _ifft, _rfft, _irfft)
