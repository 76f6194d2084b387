"""From a request to a sweep's space and settings, checked before anything runs."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from orchestrator.config.composer import OPERATIONAL_KEYS, Composer, require_declared
from orchestrator.config.interpolation import resolve, with_environment_frozen
from orchestrator.config.overrides import Override
from orchestrator.config.space import Dimension, Point, Space, Template, Variant, conditions_last
from orchestrator.config.sweep import SPENDING_KEYS, SweepConfig
from orchestrator.config.tracking_uri import chosen_uri
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput
from orchestrator.launch.template import foresee
from orchestrator.run.code import activate_for_new
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.lookup import Store
from orchestrator.store.paths import parse_path
from orchestrator.store.sweeps import SweepFolder, WarmStart
from orchestrator.sweeps.analysis.effects import repeats_foreseen
from orchestrator.sweeps.baseline import baseline_in, grown_baseline, with_baseline
from orchestrator.sweeps.first import by_swept_key, first_points, outside_the_space
from orchestrator.sweeps.growth import grown
from orchestrator.sweeps.measure import require_one_measure
from orchestrator.sweeps.points import PointChecker
from orchestrator.sweeps.repeats import refuse_sweeping
from orchestrator.sweeps.rounding import shortened
from orchestrator.sweeps.schedulers import SCHEDULERS
from orchestrator.sweeps.searchers import Observation, Search
from orchestrator.sweeps.searchers.choosing import searcher_of
from orchestrator.sweeps.searchers.starts import starting_points
from orchestrator.sweeps.warm_start import read_warm_start
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.trees import ABSENT, TARGET, Tree, escaped, flatten, lookup, merged
from orchestrator.usercode.bundle import Code

_DEFAULT_TRIALS, _DEFAULT_DIGITS = 20, 4
_MOST_VARIANTS = 256


class Request(Protocol):
    """What the user asked for."""

    @property
    def composer(self) -> Composer: ...
    @property
    def overrides(self) -> list[Override]: ...
    @property
    def code(self) -> Code | None: ...
    def tree(self, extra: Sequence[Override] = ()) -> Tree: ...
    def store(self) -> Store: ...


@dataclass(frozen=True)
class Design:
    space: Space
    # The valid ones among the points that were checked.
    candidates: list[CheckedConfig]
    # Names the others, where sweep.skip_invalid lets the sweep go on.
    faults: str | None
    code: Code | None
    # Names the keys that change nothing, and counts the points that they make equal.
    repeats: str | None = None
    warm_start: WarmStart | None = None
    # Says why a searcher that starts from the baseline has none.
    no_baseline: str | None = None

    @property
    def notices(self) -> list[str]:
        """What the user should know before it starts."""
        outside = outside_the_space(self.config.sweep.first, self.space)
        warnings = [self.config.objective.warning(), self.candidates[0].warning]
        return list(filter(None, [*warnings, self.repeats, outside, self.no_baseline]))

    @property
    def config(self) -> TrialConfig:
        """Any point has the sweep's shared settings. This one's reservation fits the others."""
        configs = (candidate.config for candidate in self.candidates)
        return max(configs, key=lambda config: sum(config.actors))

    def first_configs(self) -> list[TrialConfig]:
        """Those of the valid points that the searcher proposes while it has no result."""
        settings, checker = self.config.sweep, PointChecker(self.space)
        searcher = searcher_of(settings)
        if searcher.EXHAUSTIVE:
            return [candidate.config for candidate in self.candidates][: settings.trials]
        search, configs = Search(self.space, settings.seed), []
        given = list(starting_points(search, settings.first, searcher))
        count = len(given) or 1 if searcher.LEARNS else settings.trials or _DEFAULT_TRIALS

        def is_new(point: Point) -> bool:
            return all(point != observation.params for observation in search.observations)

        for _ in range(count):
            offered = itertools.chain(given, searcher.propose(search))
            if (point := next(filter(is_new, offered), None)) is None:
                break
            if point not in given:
                point = shortened(point, self.space, settings, is_new)
            search.observations.append(Observation(point, []))
            with suppress(BadInput):
                configs.append(checker.config(point))
        return configs


def design_sweep(request: Request) -> Design:
    dimensions, settings = _dimensions_and_settings(request)
    variants = _variants(request, dimensions, settings)
    space = Space(dimensions, Template(variants=variants, directory=os.getcwd()))
    points = _points_to_check(space, settings)
    foresee(variants[0].tree)
    code = _activate_code(space, points, settings, request.code)
    (searcher := searcher_of(settings)).check()
    checker = PointChecker(space)
    candidates, faults = _checked(checker, points, settings)
    config, rule = candidates[0].config, SCHEDULERS.named(settings.scheduler, "sweep.scheduler")
    rule.check(settings, len(config.objective.each))
    if not all(candidate.config.validates for candidate in candidates):
        raise BadInput(
            "train.all_data: a sweep ranks by the validation split, so it cannot train on it. "
            "Sweep without it, and then run: orchestrator retrain SWEEP --all-data"
        )
    rule.check_trials(candidates)
    _require_enough_budget(settings, candidates)
    if own := [candidate.code for candidate in candidates if candidate.code]:
        modules = {name: sources for each in own for name, sources in each.modules.items()}
        code = request.code or own[0].model_copy(update={"modules": modules})
    repeats = repeats_foreseen(checker, candidates if searcher.EXHAUSTIVE else None)
    earlier = None
    if settings.warm_start:
        earlier = read_warm_start(settings.warm_start, request.store(), space, config.objective)
    no_baseline = None
    if settings.baseline and dimensions:
        baseline, no_baseline = baseline_in(space, request.tree, settings)
        space = with_baseline(space, baseline)
    no_baseline = no_baseline if searcher.FROM_BASELINE else None
    design = Design(space, candidates, faults, code, repeats, earlier, no_baseline)
    fitted = rule.fitted(settings, design.config.epochs)
    return design if fitted == settings else _with_settings(design, fitted)


def _with_settings(design: Design, settings: SweepConfig) -> Design:
    template, section = design.space.template, {"sweep": settings.to_tree()}
    variants = [v.model_copy(update={"tree": v.tree | section}) for v in template.variants]
    space = replace(design.space, template=template.model_copy(update={"variants": variants}))
    candidates = [
        replace(candidate, config=candidate.config.model_copy(update={"sweep": settings}))
        for candidate in design.candidates
    ]
    return replace(design, space=space, candidates=candidates)


def _points_to_check(space: Space, settings: SweepConfig) -> list[Point]:
    if not space.dimensions:
        return [{}]
    points = space.grid() if searcher_of(settings).EXHAUSTIVE else space.probes()
    return [*points, *first_points(settings, space)]


def _checked(
    checker: PointChecker, points: list[Point], settings: SweepConfig
) -> tuple[list[CheckedConfig], str | None]:
    candidates, faults, invalid = checker.check_all(points)
    if not candidates or (invalid and not settings.skip_invalid):
        raise BadInput(f"{faults}\nMend the space, or let them fail alone: sweep.skip_invalid=true")
    require_one_measure(candidates)
    return candidates, faults


def _require_enough_budget(settings: SweepConfig, candidates: list[CheckedConfig]) -> None:
    length = min(candidate.config.epochs or 1 for candidate in candidates)
    needed = length * (settings.repeats + settings.confirmations)
    if settings.budget_epochs and settings.budget_epochs < needed:
        confirming = " and confirming" if settings.confirm else ""
        raise BadInput(
            f"sweep.budget_epochs={settings.budget_epochs} counts the epochs of all trials, and "
            f"training one configuration to its end{confirming} "
            f"takes {needed}. Give at least that, and better ten times as many."
        )


def changed_space(
    folder: SweepFolder, config: TrialConfig, changes: Tree, swept: Sequence[Override]
) -> Space:
    """The stored space, with what a resume changes and the keys that it sweeps anew."""
    record, settings = folder.record(), config.sweep
    rule = SCHEDULERS.named(settings.scheduler, "sweep.scheduler")
    rule.check(settings, len(config.objective.each))
    dimensions = [Dimension.parse(dimension) for dimension in record.space]
    anew = [override.dimension for override in swept if override.dimension]
    _refuse_unsweepable([*dimensions, *anew], settings)
    for d in dimensions:
        if not d.is_group and lookup(changes, d.key) is not ABSENT:
            raise BadInput(f"{d.key}: the sweep varies it, so a resume cannot set it.")
    variants = [
        v | {"tree": merged(v["tree"], escaped(changes))} for v in record.template["variants"]
    ]
    space = Space(dimensions, Template.parse(record.template | {"variants": variants}))
    if anew:
        rule.check_growth(anew[0].key, folder.id)
    if anew or lookup(changes, "sweep.search") is not ABSENT:
        for override in swept:
            require_declared(space.template.variants[0].tree, override)
        larger = grown(space, anew)
        space = with_baseline(larger, grown_baseline(space, larger))
        _checked(
            PointChecker(space, folder.start_path), _points_to_check(space, settings), settings
        )
    limits = (settings.trials, settings.budget_epochs, settings.max_minutes)
    if not (any(limits) or searcher_of(settings).EXHAUSTIVE or space.finite):
        raise BadInput("sweep.trials: this search would never end. Give the total to stop at.")
    return space


def _activate_code(
    space: Space, points: list[Point], settings: SweepConfig, repeated: Code | None
) -> Code | None:
    """One copy of the user's modules serves all the points, and the searcher."""
    if TARGET not in repr((space.template, space.dimensions)):
        return None
    configs: list[Tree] = [{"search": settings.search}]
    for point in points:
        with suppress(BadInput):  # The checker names it.
            configs.append(resolve(space.tree(point)))
    reloads = sorted({str(config["reload"]) for config in configs if config.get("reload")})
    starts = [Checkpoint.open(parse_path(path)) for path in reloads]
    return activate_for_new(configs, starts, repeated)


def _dimensions_and_settings(request: Request) -> tuple[list[Dimension], SweepConfig]:
    swept = {o.key: o.dimension for o in request.overrides if o.dimension}
    first = [_choice(d, d.extremes()[0]) for d in swept.values() if d.selects_files]
    given = resolve(request.tree(first), ["sweep"]).get("sweep") or {}
    settings = SweepConfig.parse(given, "sweep")
    if not (swept or settings.space or _only_repeats(request, settings)) and settings.suggested:
        explicit = {key: value for key, value in given.items() if value not in (None, {})}
        # The user's budget takes the place of the suggested number of trials.
        unlimited = {"trials": None} if settings.budget_epochs else {}
        settings = SweepConfig.parse(settings.suggested | unlimited | explicit, "sweep")
    # A single value on the command line pins a key that the YAML sweeps.
    pinned = {override.key for override in request.overrides if not override.dimension}
    declared = {
        d.key: d for d in request.composer.parse_space(settings.space) if d.key not in pinned
    }
    dimensions = conditions_last(list((declared | swept).values()))
    _refuse_unsweepable(dimensions, settings)
    settings = _with_defaults(settings, dimensions)
    return dimensions, settings.model_copy(update={"first": by_swept_key(settings, dimensions)})


def _only_repeats(request: Request, settings: SweepConfig) -> bool:
    """To ask only for seeds or folds is to ask for that one config, and no search."""
    searches = settings.search or any(getattr(settings, key) for key in SPENDING_KEYS)
    typed = {key for o in request.overrides for key in flatten(o.value, o.key)}
    return bool(typed & {"sweep.seeds", "sweep.folds"}) and settings.repeats > 1 and not searches


def _refuse_unsweepable(dimensions: list[Dimension], settings: SweepConfig) -> None:
    for dimension in dimensions:
        if dimension.key.split(".")[0] in (*OPERATIONAL_KEYS, "objective"):
            raise BadInput(
                f"{dimension.key}: a sweep's trials share it, so it cannot be swept. A list is "
                "written [a,b]."
            )
        refuse_sweeping(dimension.key, settings)


def _with_defaults(settings: SweepConfig, dimensions: list[Dimension]) -> SweepConfig:
    only_lists = all(dimension.choices is not None for dimension in dimensions)
    search = settings.search or ("grid" if only_lists else "random")
    searcher = searcher_of(settings.model_copy(update={"search": search}))
    scheduler = settings.scheduler or searcher.SCHEDULER
    rule, trials = SCHEDULERS.named(scheduler, "sweep.scheduler"), settings.trials
    if search == "auto":
        search = rule.AUTO_SEARCH
    if trials is None and not searcher.EXHAUSTIVE:
        # A budget alone says when to stop.
        budgeted = settings.max_minutes or settings.budget_epochs
        trials = rule.DEFAULT_TRIALS or (None if budgeted else _DEFAULT_TRIALS)
    decided = {"search": search, "scheduler": scheduler, "trials": trials}
    decided["digits"] = settings.digits or _DEFAULT_DIGITS
    settings = settings.model_copy(update=decided | {"space": {}, "suggested": None})
    rule.check(settings, objectives=1)
    return settings


def _choice(dimension: Dimension, value: object) -> Override:
    return Override(dimension.key, value, is_group=dimension.is_group)


def _variants(
    request: Request, dimensions: list[Dimension], settings: SweepConfig
) -> list[Variant]:
    selectors = [dimension for dimension in dimensions if dimension.selects_files]
    # None stands for a condition that fails, which leaves the group at its default.
    options = [[*d.extremes(), None] if d.when else d.extremes() for d in selectors]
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
