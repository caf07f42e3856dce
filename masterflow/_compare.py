"""One question, put to several propagators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import UnsupportedError
from masterflow._model.values import brief, invalid, keywords, settings_of
from masterflow._problem import Propagator
from masterflow._results.bins import SharedBins
from masterflow._results.joining import edges_of, join
from masterflow._storing import storable


def compare(
    method: Callable[..., xr.Dataset],
    propagators: Iterable[Propagator] | Mapping[str, Propagator],
    /,
    *,
    unsupported: str = "raise",
    **request: object,
) -> xr.Dataset:
    """Run one verb of a model with several propagators, on the same bins.

    Parameters
    ----------
    method
        ``model.evolve``, ``model.stationary`` or ``model.first_passage``.
    propagators
        A list, or ``{label: propagator}``. In a list the labels are the class names, followed by
        the settings that tell two of one class apart.
    unsupported
        With ``"skip"``, a propagator that refuses gets NaN, and False in ``supported``.
    **request
        The arguments of ``method``.

    Returns
    -------
    xarray.Dataset
        The results along the dimension ``propagator``. What only some give is NaN for the others.

    Examples
    --------
    >>> data = mf.Independent(x=mf.Normal())
    >>> model = mf.Ensemble(mf.rule(lambda w, x: x - w), data, mf.Constant(0.1), initial=0)
    >>> laws = mf.compare(model.stationary, [mf.FluidLimit(), mf.PerturbativeOU()])
    >>> laws.w_variance.values.round(9)
    array([0.  , 0.05])
    """
    if unsupported not in ("raise", "skip"):
        raise invalid("unsupported", "be 'raise' or 'skip'", unsupported)
    if not callable(method):
        raise invalid("method", "be a verb, such as model.evolve", method)
    labelled = _labelled(propagators)
    bins = request.get("bins")
    if isinstance(bins, Mapping):
        # A function other than a verb might put another question to each propagator.
        is_verb = isinstance(getattr(method, "__self__", None), Ensemble)
        bins = SharedBins(bins, list(labelled.values()), is_verb)
        request["bins"] = bins
    results = {}
    reasons: list[str] = []
    for k, propagator in enumerate(labelled.values()):
        try:
            results[k] = method(propagator, **request)
        except UnsupportedError as refusal:
            if unsupported == "raise":
                raise
            reasons += refusal.reasons
        else:
            if isinstance(bins, SharedBins):
                bins.update(edges_of(results[k]))
    if not results:
        raise UnsupportedError(dict.fromkeys(reasons), "None of these propagators can answer.")
    joined: xr.Dataset = join(results, "propagator", list(labelled))
    supported = [k in results for k in range(len(labelled))]
    return storable(joined.assign_coords(supported=("propagator", supported)))


def _labelled(propagators: Any) -> dict[str, Propagator]:
    given = propagators.values() if isinstance(propagators, Mapping) else propagators
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or not all(isinstance(x, Propagator) for x in listed):
        raise invalid(
            "propagators",
            "be a list or a mapping, such as [MonteCarlo(), FluidLimit()]",
            listed or propagators,
        )
    labels = (
        propagators if isinstance(propagators, Mapping) else [_label(x, listed) for x in listed]
    )
    labelled = {}
    for k, label in enumerate(map(str, labels)):
        labelled[f"{label} {k}" if label in labelled else label] = listed[k]
    return labelled


def _label(propagator: Propagator, everyone: list[Propagator]) -> str:
    """Its class, with the settings in which others of that class differ from it."""
    kind = type(propagator)
    others = [settings_of(x) for x in everyone if type(x) is kind]
    differing = {
        name: value
        for name, value in settings_of(propagator).items()
        if any(brief(other.get(name)) != brief(value) for other in others)
    }
    return f"{kind.__name__}({keywords(differing)})" if differing else kind.__name__
