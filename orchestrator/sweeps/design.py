"""From a request to a sweep's space and settings, checked before anything runs."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from orchestrator.config.composer import OPERATIONAL_KEYS, Composer, require_declared
from orchestrator.config.interpolation import escaped, resolve, with_environment_frozen
from orchestrator.config.overrides import Override
from orchestrator.config.space import Dimension, Point, Space, Template, Variant, conditions_last
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.paths import parse_path
from orchestrator.store.sweeps import SweepRecord
from orchestrator.sweeps.effects import repeats_foreseen
from orchestrator.sweeps.points import PointChecker
from orchestrator.sweeps.schedulers import SCHEDULERS
from orchestrator.sweeps.searchers import SEARCHERS, Observation, Search
from orchestrator.tracking.target import chosen_uri
from orchestrator.trees import ABSENT, TARGET, Tree, lookup, merged
from orchestrator.trial.code import activate_for_new
from orchestrator.trial.loop import Checked
from orchestrator.usercode.bundle import Code

_DEFAULT_TRIALS = 20
_MOST_VARIANTS = 256


class Request(Protocol):
    """What the user asked for."""

    @property
    def composer(self) -> Composer: ...
    @property
    def overrides(self) -> list[Override]: ...
    def tree(self, extra: Sequence[Override] = ()) -> Tree: ...


@dataclass(frozen=True)
class Design:
    space: Space
    # The valid ones among the points that were checked.
    candidates: list[Checked]
    # Names the others, where sweep.skip_invalid lets the sweep go on.
    faults: str | None
    code: Code | None
    # Names the keys that change nothing, and counts the points that they make equal.
    repeats: str | None = None

    @property
    def notices(self) -> list[str]:
        """What the user should know before it starts."""
        return list(
            filter(
                None, [self.config.objective.warning(), self.candidates[0].warning, self.repeats]
            )
        )

    @property
    def config(self) -> TrialConfig:
        """Any point has the sweep's shared settings. This one's reservation fits the others."""
        configs = (candidate.config for candidate in self.candidates)
        return max(configs, key=lambda config: sum(config.actors))

    def first_configs(self) -> list[TrialConfig]:
        """Those of the valid points that the searcher proposes while it has no result."""
        settings, checker = self.config.sweep, PointChecker(self.space)
        searcher = SEARCHERS.named(settings.search, "sweep.search")()
        if searcher.EXHAUSTIVE:
            return [candidate.config for candidate in self.candidates][: settings.trials]
        search, configs = Search(self.space, settings.seed), []
        for _ in range(1 if searcher.LEARNS else settings.trials or _DEFAULT_TRIALS):
            seen = [observation.params for observation in search.observations]
            if (
                point := next((p for p in searcher.propose(search) if p not in seen), None)
            ) is None:
                break
            search.observations.append(Observation(point, []))
            with suppress(BadInput):
                configs.append(checker.config(point))
        return configs


def design_sweep(request: Request) -> Design:
    dimensions, settings = _dimensions_and_settings(request)
    variants = _variants(request, dimensions, settings)
    space = Space(dimensions, Template(variants=variants, directory=os.getcwd()))
    exhaustive = SEARCHERS.named(settings.search, "sweep.search").EXHAUSTIVE
    points = space.grid() if exhaustive else space.probes()
    points = list(points) if dimensions else [{}]
    code = _activate_code(space, points)
    checker = PointChecker(space)
    candidates, faults, invalid = checker.check_all(points)
    if not candidates or (invalid and not settings.skip_invalid):
        raise BadInput(f"{faults}\nMend the space, or let them fail alone: sweep.skip_invalid=true")
    if SCHEDULERS.named(settings.scheduler, "sweep.scheduler").EVOLVES:
        _require_exchangeable(candidates)
    if scripts := [candidate.scripts for candidate in candidates if candidate.scripts]:
        modules = {name: sources for each in scripts for name, sources in each.modules.items()}
        code = scripts[0].model_copy(update={"modules": modules})
    repeats = repeats_foreseen(checker, candidates if exhaustive else None)
    return Design(space, candidates, faults, code, repeats)


def changed_space(record: SweepRecord, settings: SweepConfig, changes: Tree) -> Space:
    """The stored space, with what a resume changes."""
    SCHEDULERS.named(settings.scheduler, "sweep.scheduler").check(settings)
    dimensions = [Dimension.parse(dimension) for dimension in record.space]
    _refuse_unsweepable(dimensions, settings)
    for d in dimensions:
        if not d.is_group and lookup(changes, d.key) is not ABSENT:
            raise BadInput(f"{d.key}: the sweep varies it, so a resume cannot set it.")
    variants = [
        v | {"tree": merged(v["tree"], escaped(changes))} for v in record.template["variants"]
    ]
    return Space(dimensions, Template.parse(record.template | {"variants": variants}))


def _require_exchangeable(candidates: list[Checked]) -> None:
    """Members pass on weights and optimiser state, which must therefore fit every member."""
    from orchestrator.trial.build import Built

    def frame(candidate: Checked) -> object:
        assert isinstance(candidate, Built)
        config, state = candidate.config, candidate.network.module.state_dict()
        shapes = [(name, tensor.shape) for name, tensor in state.items()]
        data = config.data.model_dump(exclude={"augment"})
        return shapes, data, config.optim.name, (config.epochs, config.steps), config.reload

    if any(frame(candidate) != frame(candidates[0]) for candidate in candidates):
        raise BadInput(
            f"sweep.scheduler={candidates[0].config.sweep.scheduler}: members pass on their "
            "weights, so they must share the network's shape, the data, the kind of optimiser and "
            "the length. Take those out of the space."
        )


def _activate_code(space: Space, points: list[Point]) -> Code | None:
    """One copy of the user's modules serves all the points."""
    if TARGET not in repr((space.template, space.dimensions)):
        return None
    configs = []
    for point in points:
        with suppress(BadInput):  # The checker names it.
            configs.append(resolve(space.tree(point)))
    reloads = sorted({str(config["reload"]) for config in configs if config.get("reload")})
    return activate_for_new(configs, [Checkpoint.open(parse_path(path)) for path in reloads])


def _dimensions_and_settings(request: Request) -> tuple[list[Dimension], SweepConfig]:
    swept = {o.key: o.dimension for o in request.overrides if o.dimension}
    first = [_choice(d, d.extremes()[0]) for d in swept.values() if d.selects_files]
    given = resolve(request.tree(first), ["sweep"]).get("sweep") or {}
    settings = SweepConfig.parse(given, "sweep")
    if not swept and not settings.space and settings.suggested:
        explicit = {key: value for key, value in given.items() if value not in (None, {})}
        settings = SweepConfig.parse(settings.suggested | explicit, "sweep")
    # A single value on the command line pins a key that the YAML sweeps.
    pinned = {override.key for override in request.overrides if not override.dimension}
    declared = {
        d.key: d for d in request.composer.parse_space(settings.space) if d.key not in pinned
    }
    dimensions = conditions_last(list((declared | swept).values()))
    _refuse_unsweepable(dimensions, settings)
    return dimensions, _with_defaults(settings, dimensions)


def _refuse_unsweepable(dimensions: list[Dimension], settings: SweepConfig) -> None:
    for dimension in dimensions:
        if dimension.key.split(".")[0] in (*OPERATIONAL_KEYS, "objective"):
            raise BadInput(f"{dimension.key}: a sweep's trials share it, so it cannot be swept.")
        if dimension.key == "seed" and (settings.seeds > 1 or settings.confirm):
            raise BadInput("seed: sweep.seeds and sweep.confirm choose the seeds. Give just one.")


def _with_defaults(settings: SweepConfig, dimensions: list[Dimension]) -> SweepConfig:
    only_lists = all(dimension.choices is not None for dimension in dimensions)
    search = settings.search or ("grid" if only_lists else "random")
    scheduler = settings.scheduler or "none"
    rule, trials = SCHEDULERS.named(scheduler, "sweep.scheduler"), settings.trials
    if trials is None and not SEARCHERS.named(search, "sweep.search").EXHAUSTIVE:
        # A time budget alone says when to stop.
        trials = rule.POPULATION or (None if settings.max_minutes else _DEFAULT_TRIALS)
    decided = {"search": search, "scheduler": scheduler, "trials": trials}
    settings = settings.model_copy(update=decided | {"space": {}, "suggested": None})
    rule.check(settings)
    return settings


def _choice(dimension: Dimension, value: object) -> Override:
    return Override(dimension.key, value, is_group=dimension.is_group)


def _variants(
    request: Request, dimensions: list[Dimension], settings: SweepConfig
) -> list[Variant]:
    selectors = [dimension for dimension in dimensions if dimension.selects_files]
    # None stands for a condition that fails, which leaves the group at its default.
    options = [[*dimension.extremes(), *[None] * bool(dimension.when)] for dimension in selectors]
    combinations = list(itertools.islice(itertools.product(*options), _MOST_VARIANTS + 1))
    if len(combinations) > _MOST_VARIANTS:
        raise BadInput(f"The swept config groups make more than {_MOST_VARIANTS} combinations.")
    variants: list[Variant] = []
    # A section gets its `_target_` before the arguments that are given with it.
    # And swept epochs, like typed ones, displace an inherited train.steps.
    early = [d for d in dimensions if d.key.endswith(TARGET) or d.key == "train.epochs"]
    code = [(d, d.extremes()[0]) for d in early if not d.when]
    for values in combinations:
        chosen = [
            (d, value) for d, value in zip(selectors, values, strict=True) if value is not None
        ]
        tree = request.tree([_choice(dimension, value) for dimension, value in chosen + code])
        tree = with_environment_frozen(tree)
        for override in request.overrides:
            if override.dimension:
                require_declared(tree, override)
        shared = variants[0].tree if variants else _shared_sections(tree, settings)
        tree |= {key: shared[key] for key in (*OPERATIONAL_KEYS, "objective") if key in shared}
        variants.append(Variant(choices={d.key: value for d, value in chosen}, tree=tree))
    return variants


def _shared_sections(tree: Tree, settings: SweepConfig) -> Tree:
    shared = resolve(tree, (*OPERATIONAL_KEYS, "objective")) | {"sweep": settings.to_tree()}
    tracking = shared.get("tracking")
    if isinstance(tracking, dict) and isinstance(tracking.get("uri"), str | None):
        tracking["uri"] = chosen_uri(tracking.get("uri"))
    return shared
