"""Search spaces in Hydra's grammar, from the command line or from `sweep.space`."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from hydra._internal.grammar import grammar_functions
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import (
    ChoiceSweep,
    IntervalSweep,
    Override,
    RangeSweep,
    Transformer,
)
from hydra.errors import HydraException

from orchestrator.config.space import MAX_GRID_POINTS, Dimension
from orchestrator.errors import BadInput


def overrides_parser(loader: ConfigLoader) -> OverridesParser:
    """Hydra's, whose `choice` also takes null, as `null,1` does."""

    def choice(*args: Any) -> ChoiceSweep:
        return grammar_functions.choice(*args)

    functions = create_functions()
    del functions.definitions["choice"]
    functions.register("choice", choice)
    return OverridesParser(functions, loader)


def dimension_of(override: Override, is_group: bool) -> Dimension:
    try:
        return _dimension_of(override, is_group)
    except (ArithmeticError, ValueError, HydraException) as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{override.input_line}: this gives no values ({reason}).") from None


def _dimension_of(override: Override, is_group: bool) -> Dimension:
    key = override.key_or_group
    if not override.is_sweep_override():
        return Dimension(key=key, choices=[override.value()], is_group=is_group)
    if isinstance(sweep := override.value(), IntervalSweep):
        log, low, high = "log" in sweep.tags, sweep.start or 0, sweep.end or 0
        if is_group or not -math.inf < low < high < math.inf or (log and low <= 0):
            raise BadInput(
                f"{key}: an interval needs a numeric key and a start below its finite end, and "
                f"above 0 with tag(log, ...). Found {low} to {high}."
            )
        whole = isinstance(sweep.start, int)
        return Dimension(key=key, low=low, high=high, log=log, integer=whole)
    # Counted first, since Hydra writes a range out in order to shuffle it.
    listed = sweep.range() if isinstance(sweep, RangeSweep) else override.sweep_iterator()
    if not 0 < sum(1 for _ in islice(listed, MAX_GRID_POINTS + 1)) <= MAX_GRID_POINTS:
        raise BadInput(f"{key}: give between 1 and {MAX_GRID_POINTS:,} values, or an interval().")
    values = override.sweep_iterator(transformer=Transformer.identity)
    choices = [Override._convert_value(value) for value in values]
    ordered = isinstance(sweep, RangeSweep) and not sweep.shuffle
    return Dimension(key=key, choices=choices, is_group=is_group, ordered=ordered)


def parse_space(
    space: dict[str, Any], loader: ConfigLoader, groups: set[str], prefix: str = ""
) -> Iterator[Dimension]:
    """An entry is a sweep in Hydra's grammar, a list, or `{values: ..., when: {KEY: VALUE}}`."""
    for name, entry in space.items():
        key = prefix + str(name).lstrip("+")
        if isinstance(entry, dict) and "values" not in entry:
            if "when" in entry:
                raise BadInput(f"sweep.space.{key}: `when` needs `values` beside it.")
            yield from parse_space(entry, loader, groups, f"{key}.")
        elif entry is not None:
            values, when = _values_and_condition(key, entry)
            dimension = _dimension(key, values, loader, key in groups)
            yield dimension.model_copy(update={"when": when})


def _values_and_condition(key: str, entry: Any) -> tuple[Any, dict[str, list[Any]]]:
    if not isinstance(entry, dict):
        return entry, {}
    when = entry.get("when", {})
    if entry.keys() - {"values", "when"} or not isinstance(when, dict):
        raise BadInput(f"sweep.space.{key}: write {{values: ..., when: {{KEY: VALUE}}}}.")
    return entry["values"], {k: v if isinstance(v, list) else [v] for k, v in when.items()}


def _dimension(key: str, values: Any, loader: ConfigLoader, is_group: bool) -> Dimension:
    if not isinstance(values, str):
        choices = values if isinstance(values, list) else [values]
        if not choices:
            raise BadInput(f"sweep.space.{key}: the list of values is empty.")
        return Dimension(key=key, choices=choices, is_group=is_group)
    try:
        parsed = overrides_parser(loader).parse_overrides([f"{key}={values}"])[0]
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"sweep.space.{key}: cannot read '{values}' ({reason}).") from None
    return dimension_of(parsed, is_group)
