"""The searcher that a sweep's settings name."""

from orchestrator.config.sweep import SweepConfig
from orchestrator.sweeps.searchers import SEARCHERS, Searcher
from orchestrator.sweeps.searchers.own import Own


def searcher_of(settings: SweepConfig) -> Searcher:
    if isinstance(settings.search, dict):
        return Own(settings.search, settings.seed)
    return SEARCHERS.named(settings.search, "sweep.search")()
