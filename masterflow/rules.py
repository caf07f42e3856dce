"""Ready update rules."""

from typing import Any

import numpy as np

from masterflow._model.rules import rule

__all__ = ["lms", "nlms"]


@rule
def lms(w: Any, x: Any, y: Any) -> Any:
    """Widrow and Hoff's least mean squares: ``Q = (y - w.x) x``.

    Examples
    --------
    >>> data = mf.Empirical({"x": [1.0, 2.0], "y": [3.0, 6.0]})
    >>> model = mf.Ensemble(mf.rules.lms, data, mf.Constant(0.1), initial=0)
    >>> round(model.stationary(mf.FluidLimit()).w_mean.item(), 9)
    3.0
    """
    return (y - np.dot(w, x)) * x


@rule
def nlms(w: Any, x: Any, y: Any) -> Any:
    """Normalised LMS: ``Q = (y - w.x) x / x.x``. An input of 0 gives NaN.

    Examples
    --------
    >>> data = mf.Empirical({"x": [1.0, 2.0], "y": [3.0, 6.0]})
    >>> model = mf.Ensemble(mf.rules.nlms, data, mf.Constant(1), initial=0)
    >>> model.evolve(mf.MonteCarlo(), steps=[1]).w_mean.item()
    3.0
    """
    return (y - np.dot(w, x)) * x / np.dot(x, x)
