"""Means and sums of squared deviations that merge without cancellation."""

from __future__ import annotations

import attrs
import numpy as np

from masterflow._numerics.arrays import Floats


@attrs.frozen(eq=False)
class Moments:
    """The first two moments of ``count`` samples.

    ``products`` holds the cross terms among the first few entries on the last axis of ``mean``.
    """

    count: int
    mean: Floats
    squares: Floats
    products: Floats

    @classmethod
    def of(cls, samples: Floats, crossed: int = 0) -> Moments:
        """From samples as (..., entry, sample), with cross terms among ``crossed`` entries."""
        # Deviations from one of the samples are as small as the spread, wherever the mean lies.
        count, shifted = samples.shape[-1], samples - samples[..., :1]
        shift = shifted.sum(axis=-1) / count
        squares = np.einsum("...n,...n->...", shifted, shifted) - count * shift**2
        head = shifted[..., :crossed, :] - shift[..., :crossed, None]
        return cls(count, samples[..., 0] + shift, np.maximum(squares, 0.0), head @ head.mT)

    def __add__(self, other: Moments) -> Moments:
        """The moments of both sets of samples, by Chan, Golub and LeVeque's formula."""
        count, gap = self.count + other.count, other.mean - self.mean
        weight, head = self.count * other.count / count, gap[..., : self.products.shape[-1]]
        return Moments(
            count,
            self.mean + gap * (other.count / count),
            self.squares + other.squares + weight * gap**2,
            self.products + other.products + weight * head[..., :, None] * head[..., None, :],
        )

    @property
    def _degrees_of_freedom(self) -> float:
        return self.count - 1 or np.nan

    @property
    def variance(self) -> Floats:
        """The unbiased estimate; NaN for one sample."""
        return self.squares / self._degrees_of_freedom

    @property
    def covariance(self) -> Floats:
        """The unbiased estimate; NaN for one sample."""
        return self.products / self._degrees_of_freedom

    @property
    def stderr(self) -> Floats:
        """The standard error of the mean, if the samples are independent."""
        return np.sqrt(self.variance / self.count)
