"""Whose checkpoints may go. `gc` and `sweep.max_disk_gb` both follow this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from orchestrator.config.objective import Objective
from orchestrator.config.sweep import SweepConfig
from orchestrator.run.stored import StoredRun
from orchestrator.store.tags import tags_of
from orchestrator.sweeps.analysis.leaderboard import was_pruned
from orchestrator.sweeps.analysis.ranking import RankedConfig, rank
from orchestrator.sweeps.searchers import Result
from orchestrator.sweeps.standings import ByDominance, Ladder


def expendable(
    leaderboard: Sequence[RankedConfig], settings: SweepConfig
) -> Iterator[RankedConfig]:
    """Worst first. The caller also spares the files that another run's config names."""
    for ranked in reversed(leaderboard[max(settings.keep_top, settings.confirm) :]):
        if not ranked.on_front and _may_go(ranked.trials):
            yield ranked


class Expendable:
    """The same for a sweep that is running, without ranking all of its trials again."""

    def __init__(
        self, by_point: Mapping[int, list[StoredRun]], objective: Objective, settings: SweepConfig
    ) -> None:
        self._by_point, self._objective, self._settings = by_point, objective, settings
        # The points whose trials have changed since the last call.
        self.changed: set[int] = set()
        # Best first. The second lacks those that were looked at, and have not changed since.
        self._all, self._unseen = Ladder(), Ladder()
        self._front = ByDominance(len(objective.each))

    def worst_first(self, is_settled: Callable[[StoredRun], bool]) -> Iterator[list[StoredRun]]:
        """Of the configurations whose trials are all settled."""

        def counts(point: int) -> bool:
            return all(map(is_settled, self._by_point[point]))

        while self.changed:
            self._rank(self.changed.pop())
        settled = filter(counts, (point for _, point in self._all.entries))
        leaders = set(islice(settled, max(self._settings.keep_top, self._settings.confirm)))
        for position in reversed(range(len(self._unseen.entries))):
            point = self._unseen.entries[position][1]
            if point not in leaders and not self._front.is_on_front(point):
                # One that is under way comes back with the change that settles it.
                if counts(point) and _may_go(self._by_point[point]):
                    yield self._by_point[point]
                self._unseen.put(point, None)

    def _rank(self, point: int) -> None:
        (ranked,) = rank(self._by_point[point], self._objective)
        first, *others = worths = ranked.worths(self._objective)
        # The place of one that lacks some seeds depends on all the others, so it is spared.
        seeds = len(ranked.search.values) if ranked.search else 0
        is_partial = ranked.can_win and seeds < self._settings.repeats
        key = None if is_partial else (not ranked.can_win, [-worth for worth in worths])
        self._all.put(point, key)
        self._unseen.put(point, key)
        if others:
            competes = ranked.on_front and not is_partial
            self._front.update({point: Result(True, first, tuple(others)) if competes else None})


def _may_go(trials: list[StoredRun]) -> bool:
    has_files = any(trial.folder.has_checkpoints() for trial in trials)
    return has_files and not any(map(_is_wanted, trials))


def _is_wanted(trial: StoredRun) -> bool:
    # A resume of its sweep may take it up.
    goes_on = trial.outcome is not None and (
        trial.outcome.status == "failed" or (trial.cut_short and not was_pruned(trial))
    )
    config = trial.record.config  # Its tags are those of the whole sweep.
    own_tags = set(tags_of(trial.folder, config)) - set(config.get("tags", ()))
    return goes_on or trial.info.evolves or bool(own_tags)
