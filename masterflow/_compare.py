"""One question, put to several propagators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import xarray as xr

from masterflow._ensemble import Ensemble
from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.values import brief, keywords, settings_of
from masterflow._problem import Propagator
from masterflow._results.bins import Drafts, SharedBins
from masterflow._results.joining import blanks_of, edges_of, join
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
        raise ModelError(f"unsupported must be 'raise' or 'skip'; got {unsupported!r}.")
    if not callable(method):
        raise ModelError(f"method must be a verb, such as model.evolve; got {brief(method)}.")
    labelled = _labelled(propagators)
    # A function other than a verb might put another question to each propagator.
    is_verb = isinstance(getattr(method, "__self__", None), Ensemble)
    drafts = Drafts(tuple(labelled.values()), is_reusable=is_verb)
    if isinstance(bins := request.get("bins"), Mapping):
        request["bins"] = {name: SharedBins(x, drafts) for name, x in bins.items()}
    results: dict[str, xr.Dataset] = {}
    reasons: list[str] = []
    for label, propagator in labelled.items():
        try:
            results[label] = method(propagator, **request)
        except UnsupportedError as refusal:
            if unsupported == "raise":
                raise
            reasons += refusal.reasons
        else:
            if request.get("bins"):
                edges = edges_of(results[label]).items()
                request["bins"] = {name: SharedBins(x, drafts) for name, x in edges}
    if not results:
        raise UnsupportedError(dict.fromkeys(reasons), "None of these propagators can answer.")
    joined: xr.Dataset = join(list(results.values()), "propagator", list(results))
    supported = [label in results for label in labelled]
    joined = joined.reindex(propagator=list(labelled), fill_value=blanks_of(joined))
    return storable(joined.assign_coords(supported=("propagator", supported)))


def _labelled(propagators: Any) -> dict[str, Propagator]:
    given = propagators.values() if isinstance(propagators, Mapping) else propagators
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or not all(isinstance(x, Propagator) for x in listed):
        raise ModelError(
            "propagators must be a list or a mapping, such as [MonteCarlo(), FluidLimit()]; "
            f"got {brief(listed or propagators)}."
        )
    is_mapping = isinstance(propagators, Mapping)
    labels = map(str, propagators) if is_mapping else (_label(x, listed) for x in listed)
    labelled: dict[str, Propagator] = {}
    for label, propagator in zip(labels, listed, strict=True):
        labelled[f"{label} {len(labelled)}" if label in labelled else label] = propagator
    return labelled


def _label(propagator: Propagator, others: list[Propagator]) -> str:
    kin = [settings_of(other) for other in others if type(other) is type(propagator)]
    own = settings_of(propagator).items()
    differing = {k: x for k, x in own if any(brief(other.get(k)) != brief(x) for other in kin)}
    return type(propagator).__name__ + (f"({keywords(differing)})" if differing else "")
