"""The baseline: the point of a sweep that trains what the user had before it."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from orchestrator.config.interpolation import resolve
from orchestrator.config.objective import Objective
from orchestrator.config.parameters import value_at
from orchestrator.config.space import Point, Space, Variant, label
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.sweeps.analysis.ranking import RankedConfig
from orchestrator.sweeps.first import first_points, values_outside
from orchestrator.sweeps.points import PointChecker, identity
from orchestrator.trees import ABSENT, Tree


def baseline_in(
    space: Space, own: Callable[[], Tree], settings: SweepConfig
) -> tuple[Point | None, str | None]:
    """The baseline, or else what keeps the user's settings from being one.

    `own` gives the config without the sweep. Where it lacks a key, sweep.first stands for it.
    """
    firsts = first_points(settings, space)
    with suppress(BadInput):  # It may make sense only with the swept keys.
        for point in _twins(space, own()):
            if point in firsts or not (outside := values_outside(point, space)):
                return point, None
            return None, (
                f"There is no baseline, since your own {label(outside)} lies outside the space. "
                f"To train it all the same, add {_as_first(point)}"
            )
    if not firsts:
        return None, None
    if drawn := [key for key in firsts[0] if key not in settings.first[0]]:
        return None, f"There is no baseline, since sweep.first gives no {', '.join(drawn)}."
    return firsts[0], None


def _as_first(point: Point) -> str:
    values = ",".join(f"{key}:{json.dumps(value)}" for key, value in point.items())
    return shlex.quote(f"sweep.first=[{{{values}}}]")


def grown_baseline(old: Space, new: Space) -> Point | None:
    """With the values that it had for the keys that a resume adds."""
    if (baseline := old.template.baseline) is None:
        return None
    with suppress(BadInput):
        return next(_twins(new, old.tree(baseline)), baseline)
    return baseline


def _twins(space: Space, own: Tree) -> Iterator[Point]:
    """The points whose config equals that one. A config does not say which files made it."""
    alone = space.template.model_copy(update={"variants": [Variant(choices={}, tree=own)]})
    written, config = resolve(own), PointChecker(Space([], alone)).config({}).to_tree()
    # As they were written, like the space's, and otherwise their defaults.
    values = {
        d.key: value
        for tree in (config, written)
        for d in space.dimensions
        if not d.selects_files and (value := value_at(tree, d.key)) is not ABSENT
    }
    for variant in space.template.variants:
        given = values | variant.choices
        with suppress(BadInput):
            point = space.completed(given, seed=0)
            trains = PointChecker(space).config(point).to_tree()
            if point.keys() <= given.keys() and identity(trains) == identity(config):
                yield point


def with_baseline(space: Space, baseline: Point | None) -> Space:
    return replace(space, template=space.template.model_copy(update={"baseline": baseline}))


def baseline_place(leaderboard: list[RankedConfig], baseline: Point | None) -> int | None:
    """A member of a population that has changed its values no longer stands for it."""
    found = (n for n, ranked in enumerate(leaderboard) if ranked.trials[0].params == baseline)
    return next(found, None)


def against_baseline(
    leaderboard: list[RankedConfig], place: int | None, objective: Objective
) -> Iterator[str]:
    if place is None or len(leaderboard) < 2 or not leaderboard[0].can_win:
        return
    leader, baseline = leaderboard[0], leaderboard[place]
    name = "The baseline (your own settings)"
    if baseline is leader:
        yield f"{name} ranks first."
    elif baseline.search is None:
        yield f"{name} has no result."
    else:
        fresh = bool(leader.confirmed and baseline.confirmed)
        own, best = (s.confirmed if fresh else s.search for s in (baseline, leader))
        cut_short = any(t.cut_short for t in baseline.trials if t.info.confirms == fresh)
        remark = " It did not train to its end." if cut_short else ""
        figures = f"{objective.metric} {own} against the leader's {best}"
        yield f"{name} is number {place + 1}, with {figures}.{remark}"
