"""The searcher that a sweep's settings name: a registered one, or the user's own."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestrator.config.space import Point, point_key
from orchestrator.config.sweep import SweepConfig
from orchestrator.errors import BadInput
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search, Searcher
from orchestrator.sweeps.searchers.random import Random
from orchestrator.sweeps.searchers.tpe import as_trial, as_values, ask, new_study
from orchestrator.trees import Tree
from orchestrator.usercode.importing import in_code_directory
from orchestrator.usercode.targets import Call
from orchestrator.usercode.tracebacks import user_errors

_KEY = "sweep.search"
_SAMPLER_TRIES = 20
_MOST_REPEATS = 100_000


def searcher_of(settings: SweepConfig) -> Searcher:
    if isinstance(settings.search, dict):
        return Own(settings.search, settings.seed)
    return SEARCHERS.named(settings.search, "sweep.search")()


class Own(Searcher):
    """`sweep.search={_target_: ...}`: any Optuna sampler, or a class with `propose`."""

    def __init__(self, given: Tree, seed: int) -> None:
        self._call, self._seed = Call.parse(given, _KEY), seed
        self._searcher: Any = None

    def check(self) -> None:
        from optuna.samplers import BaseSampler

        seeded = "seed" in self._call.parameters(_KEY) and "seed" not in self._call.arguments
        with in_code_directory():
            made = self._call.call(_KEY, **{"seed": self._seed % 2**32} if seeded else {})
        if not isinstance(made, BaseSampler) and not hasattr(made, "propose"):
            raise BadInput(
                f"{_KEY}: {self._call.target} is neither an Optuna sampler nor a class with a "
                "method propose(search)."
            )
        self._searcher = _Sampler(made) if isinstance(made, BaseSampler) else made

    def propose(self, search: Search) -> Iterator[Point]:
        if self._searcher is None:
            self.check()
        for point in islice(self._proposals(search), _MOST_REPEATS):
            keys = {dimension.key for dimension in search.space.dimensions}
            needed = {d.key for d in search.space.dimensions if not d.when}
            if not isinstance(point, dict) or not needed <= point.keys() <= keys:
                raise BadInput(
                    f"{_KEY}: {self._call.target} proposed {point!r:.200}. A point is a dict with "
                    f"a value for each of {', '.join(sorted(keys))}."
                )
            plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in point.items()}
            yield search.space.completed(plain, self._seed)

    def _proposals(self, search: Search) -> Iterator[Any]:
        with user_errors(f"{_KEY}: {self._call.target}"):
            yield from self._searcher.propose(search)


class _Sampler(Searcher):
    """Many samplers keep a state, so a resume asks for each earlier point again, in order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._study: Any = None
        # The configurations that the study knows, and its trial for each that is still pending.
        self._count = 0
        self._known: dict[str, Observation] = {}
        self._open: dict[Observation, Any] = {}
        self._offer: tuple[Any, Point] | None = None

    def propose(self, search: Search) -> Iterator[Point]:
        self._study = self._study or new_study(self._sampler, search)
        for seen in search.observations[self._count :]:
            trial, point = self._offer or self._ask(search)
            self._offer = None
            if point != seen.params:  # It came from elsewhere, such as sweep.first.
                self._withdraw(trial)
                self._study.add_trial(as_trial(seen.params, None, search, self._sampler))
                trial = len(self._study.get_trials(deepcopy=False)) - 1
            self._count += 1
            self._known.setdefault(point_key(seen.params), seen)
            self._open[seen] = trial
        self._offer = self._offer or self._ask(search)
        yield self._offer[1]
        yield from Random().propose(search)

    def _ask(self, search: Search) -> tuple[Any, Point]:
        for seen in [seen for seen in self._open if not seen.pending]:
            self._tell(self._open.pop(seen), seen, search)
        for tries_left in reversed(range(_SAMPLER_TRIES)):
            point = ask(trial := self._study.ask(), search.space)
            twin = self._known.get(point_key(point))
            if twin is None or not tries_left:
                break
            self._tell(trial, twin, search)
        return trial, point

    def _tell(self, trial: Any, seen: Observation, search: Search) -> None:
        """A sampler takes one result for each trial, so a paused one gives its first."""
        self._finish(trial, values=as_values(seen.result(search.first_rung), search))

    def _withdraw(self, trial: Any) -> None:
        from optuna.trial import TrialState

        self._finish(trial, state=TrialState.FAIL)

    def _finish(self, trial: Any, **how: Any) -> None:
        # Exhaustive samplers stop the study at their end, which only `optimize` allows.
        self._study.stop = lambda: None
        self._study.tell(trial, **how)
