"""`orchestrator.find` and `orchestrator.runs`: stored results, without training anything."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api.listing import selected, top_level, with_tagged_trials
from orchestrator.api.request import Request
from orchestrator.api.results import RunResult, SweepResult, result_of
from orchestrator.errors import BadInput
from orchestrator.store.lookup import Store, stored_at
from orchestrator.store.paths import parse_path


def find(
    run: "str | os.PathLike[str]", *overrides: str | Mapping[str, Any]
) -> RunResult | SweepResult:
    """The run or sweep with this id, name or folder, or `last`."""
    return result_of(store_for("find", overrides).find_stored(str(run)))


def runs(
    *overrides: str | Mapping[str, Any],
    where: str | Sequence[str] = (),
    tag: str | Sequence[str] = (),
) -> list[RunResult | SweepResult]:
    """Runs and sweeps, newest first. `where` and `tag` are as the flags of `orchestrator runs`."""
    conditions, tags = ([given] if isinstance(given, str) else given for given in (where, tag))
    listed = top_level(store_for("runs", overrides), logging.getLogger("orchestrator").warning)
    listed = selected(with_tagged_trials(listed) if tags else listed, conditions, tags)
    return [result_of(stored_at(parse_path(item.summary["dir"]))) for item in listed]


def store_for(verb: str, overrides: Sequence[object]) -> Store:
    if wrong := [given for given in overrides if not isinstance(given, str | Mapping)]:
        raise BadInput(f"An override is a 'KEY=VALUE' string or a dict, found {wrong[0]!r}.")
    given: list[Any] = [
        {key: str(value) for key, value in item.items()} if isinstance(item, Mapping) else item
        for item in overrides
    ]
    request = Request(given)
    request.require_only_location(verb)
    return request.store()
