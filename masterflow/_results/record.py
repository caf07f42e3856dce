"""The record of how a result was made. Its diagnostics are stored, and warned of, here alone."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from masterflow._errors import AccuracyWarning, warn
from masterflow._problem import Diagnostic
from masterflow._version import __version__

SCHEMA = 1
RunEntry = dict[str, Any]  # one entry of the attribute `runs`
# One for each sweep that is under way, since sweeps may be nested.
_LOGS: ContextVar[tuple[list[RunEntry], ...]] = ContextVar("logs", default=())


def record(kind: str, diagnostics: Iterable[Diagnostic], /, **run: Any) -> dict[str, Any]:
    """The attributes of a result. Warns once of each diagnostic that is not quiet."""
    run = {"propagator": kind, **run, "diagnostics": []}
    for x in dict.fromkeys(diagnostics):
        run["diagnostics"].append({"code": x.code, "message": x.message, "quiet": x.is_quiet})
        if not x.is_quiet:
            warn(f"{x.message} [{run['propagator']}: {x.code}]", AccuracyWarning)
    for log in _LOGS.get():
        log.append(run)
    return {
        "masterflow_schema": SCHEMA,
        "masterflow_version": __version__,
        "kind": kind,
        "runs": json.dumps([run]),
    }


def runs_of(result: Any) -> list[RunEntry]:
    """Those behind a Dataset or a DataArray."""
    return list(json.loads(result.attrs.get("runs", "[]")))


def logged(
    function: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[Any, list[RunEntry]]:
    """What a call returns, and the runs that it made: a bare number holds no record of them."""
    log: list[RunEntry] = []
    token = _LOGS.set((*_LOGS.get(), log))
    try:
        return function(**arguments), log
    finally:
        _LOGS.reset(token)
