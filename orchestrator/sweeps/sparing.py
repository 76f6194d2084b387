"""Whose checkpoints may go. `gc` and `sweep.max_disk_gb` both follow this."""

from collections.abc import Iterator, Sequence

from orchestrator.config.sweep import SweepConfig
from orchestrator.run.stored import StoredRun
from orchestrator.store.tags import tags_of
from orchestrator.sweeps.analysis.leaderboard import was_pruned
from orchestrator.sweeps.analysis.ranking import RankedConfig


def expendable(
    leaderboard: Sequence[RankedConfig], settings: SweepConfig
) -> Iterator[RankedConfig]:
    """Worst first. The caller also spares the files that another run's config names."""
    for ranked in reversed(leaderboard[max(settings.keep_top, settings.confirm) :]):
        has_files = any(trial.folder.has_checkpoints() for trial in ranked.trials)
        if has_files and not (ranked.on_front or any(map(_is_wanted, ranked.trials))):
            yield ranked


def _is_wanted(trial: StoredRun) -> bool:
    # A resume of its sweep may take it up.
    goes_on = trial.outcome is not None and (
        trial.outcome.status == "failed" or (trial.cut_short and not was_pruned(trial))
    )
    config = trial.record.config  # Its tags are those of the whole sweep.
    own_tags = set(tags_of(trial.folder, config)) - set(config.get("tags", ()))
    return goes_on or trial.info.evolves or bool(own_tags)
