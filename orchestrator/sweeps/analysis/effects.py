"""Finds the swept keys that change nothing, which a misspelt or an unread one does."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

from orchestrator.config.space import Dimension, Point
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.store.runs import metrics_of
from orchestrator.sweeps.lineage import kept_its_values
from orchestrator.sweeps.points import PointChecker, identity
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import as_text

_TIMINGS = ("epoch_seconds", "samples_per_second")
# How many points, and how many of its values at each, a key is tried with.
_PROBES = 32


def repeats_foreseen(checker: PointChecker, grid: Sequence[CheckedConfig] | None) -> str | None:
    """Before training: the keys that never reach a config, and the points that repeat another."""
    idle = [d.key for d in checker.space.dimensions if _never_reaches_config(d, checker)]
    repeats = len(grid) - len({identity(c.config.to_tree()) for c in grid}) if grid else 0
    sentences = []
    if grid and repeats:
        sentences.append(f"{repeats} of {len(grid)} points equal another, and are left out.")
    if idle:
        sentences.append(f"Sweeping {', '.join(idle)} has no effect, since no setting reads it.")
    return " ".join(sentences) or None


def idle_keys(results: Sequence[tuple[Point, Hashable]]) -> list[str]:
    """The keys that vary, and whose result never changes when they alone do."""
    keys = dict.fromkeys(key for point, _ in results for key in point)
    varying = [key for key in keys if len({as_text(p[key]) for p, _ in results if key in p}) > 1]
    # Points drawn at random differ in every key at once.
    if len({result for _, result in results}) == 1:
        return varying
    return [key for key in varying if _never_matters(key, results)]


def keys_without_effect(trials: Iterable[StoredRun]) -> list[str]:
    """By what the trials that ran to their end recorded."""
    ended = [t for t in trials if t.history and not t.cut_short and kept_its_values(t.record)]
    # A point's seeds differ, so its first one speaks for it.
    firsts = {t.info.point: t for t in sorted(ended, key=lambda t: -t.info.number)}
    return idle_keys([(trial.info.params, _numbers(trial)) for trial in firsts.values()])


def _never_reaches_config(swept: Dimension, checker: PointChecker) -> bool:
    def trained(point: Point) -> str:
        redrawn = checker.space.draw(lambda d: point.get(d.key, d.extremes()[0]))
        try:
            return identity(checker.config(redrawn).to_tree())
        except BadInput:
            return repr(point)

    values = swept.extremes()[:_PROBES]
    points = list(islice((p for p in checker.space.probes() if swept.key in p), _PROBES))
    if len(set(map(as_text, values))) < 2 or not points:
        return False
    return all(
        trained(point | {swept.key: value}) == first
        for point in points
        for first in [trained(point)]
        for value in values
    )


def _never_matters(key: str, results: Sequence[tuple[Point, Hashable]]) -> bool:
    by_rest: dict[str, list[Hashable]] = {}
    for point, result in results:
        if key in point:
            rest = as_text({name: value for name, value in point.items() if name != key})
            by_rest.setdefault(rest, []).append(result)
    twins = [group for group in by_rest.values() if len(group) > 1]
    return bool(twins) and all(len(set(group)) == 1 for group in twins)


def _numbers(trial: StoredRun) -> str:
    lines = [*map(metrics_of, trial.history), trial.metrics]
    return repr([[item for item in line.items() if item[0] not in _TIMINGS] for line in lines])
