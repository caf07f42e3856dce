"""Each member's mean of ``d(n + k) conj(d(n))`` over a long record, which comes in pieces.

The sums for all lags at once are a correlation, and so a product of Fourier transforms. Each piece
overlaps the one before by the longest lag, so memory does not grow with the record.
"""

import numpy as np
import scipy

from masterflow._cost import NUMPY_ENTRY
from masterflow._numerics.arrays import Floats, Integers
from masterflow._problem import Request
from masterflow._problem.lags import times_conjugate

TRANSFORMING = 16 * NUMPY_ENTRY  # seconds for each value
_SHORTEST = 64  # new steps in a piece
_COPIES = 5  # of a piece, with its transforms


def _piece_length(lags: Integers) -> int:
    return 3 * int(lags[-1]) + _SHORTEST


def held(request: Request) -> int:
    """The numbers for each member."""
    return 0 if request.lags is None else _COPIES * _piece_length(request.lags) * len(request.kept)


class LaggedProducts:
    """For deviations as (step, member, component), at consecutive steps."""

    def __init__(self, lags: Integers, partners: Integers, members: int) -> None:
        self._lags = lags
        self._partners = partners
        self._overlap = int(lags[-1])
        self._size = scipy.fft.next_fast_len(_piece_length(lags), real=True)
        self._piece = np.zeros((self._size, members, len(partners)))
        self._filled = self._overlap
        self._steps = 0
        self._spectrum = np.zeros((self._size // 2 + 1, *self._piece.shape[1:]), complex)

    def add(self, deviations: Floats) -> None:
        """The next steps."""
        self._steps += len(deviations)
        while len(deviations):
            new, deviations = np.split(deviations, [self._size - self._filled])
            self._piece[self._filled :][: len(new)] = new
            self._filled += len(new)
            if self._filled == self._size:
                self._correlate()

    def _correlate(self) -> None:
        piece = self._piece
        overlap = self._overlap
        piece[self._filled :] = 0.0
        earlier = scipy.fft.rfft(piece, axis=0).conj()
        last = piece[self._filled - overlap : self._filled].copy()
        piece[:overlap] = 0.0  # their own products are in the piece before
        later = scipy.fft.rfft(piece, axis=0)
        self._spectrum += times_conjugate(lambda k: later * earlier[..., k], self._partners)
        piece[:overlap] = last
        self._filled = overlap

    def means(self) -> Floats:
        """At lag 0 and then at each of the lags, as (lag, component, member)."""
        self._correlate()
        lags = np.append(0, self._lags)
        sums = scipy.fft.irfft(self._spectrum, self._size, axis=0)[lags]
        return np.asarray(sums / (self._steps - lags)[:, None, None]).mT
