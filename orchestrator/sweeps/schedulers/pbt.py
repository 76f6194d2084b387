"""`sweep.scheduler=pbt`: population-based training, with all members pausing at the same epochs.

Tune's own PBT keeps its state in memory and, by default, moves a trial to its donor's epoch.
This one decides from the folders and a seed, so it resumes exactly and keeps a point per epoch.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.config.space import MAX_GRID_POINTS, Dimension, Point, point_key
from orchestrator.config.sweep import PbtConfig, SweepConfig
from orchestrator.errors import BadInput
from orchestrator.run.stored import StoredRun
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import remove_folder
from orchestrator.store.runs import Exploit
from orchestrator.sweeps.schedulers import SCHEDULERS, NextTrials, Scheduler
from orchestrator.sweeps.searchers.choosing import searcher_of
from orchestrator.trainables import trainable_of
from orchestrator.trainables.interface import CheckedConfig

if TYPE_CHECKING:
    from orchestrator.sweeps.study import Study

_FACTORS = (0.8, 1.2)
_TRIES = 20


@SCHEDULERS.register("pbt")
class Pbt(Scheduler):
    EVOLVES = SYNCHRONOUS = True
    DEFAULT_TRIALS = 8
    # A population is drawn all at once.
    AUTO_SEARCH = "random"

    # Members exchange checkpoints, so their curves are not enough.
    study: "Study"

    @classmethod
    def check(cls, settings: SweepConfig, objectives: int) -> None:
        if searcher_of(settings).LEARNS:
            raise BadInput(
                f"sweep: search={settings.search} cannot be combined with scheduler=pbt: a "
                "population is drawn all at once, so the search would have nothing to learn from. "
                "Use sweep.search=random."
            )
        if settings.repeats > 1 or settings.confirm:
            raise BadInput(
                "sweep: scheduler=pbt changes its trials as they train, so there is no one setting "
                "to repeat. Leave out sweep.seeds, sweep.folds and sweep.confirm."
            )
        if objectives > 1:
            raise BadInput(
                "sweep: scheduler=pbt copies its best members over the others, and several "
                "objectives have no single best. Give one, or use sweep.scheduler=promote."
            )
        if (settings.trials or 0) > MAX_GRID_POINTS:
            raise BadInput(f"sweep.trials: a population has at most {MAX_GRID_POINTS:,} members.")

    @classmethod
    def check_trials(cls, candidates: Sequence[CheckedConfig]) -> None:
        """Members pass on weights and optimiser state, which must therefore fit every member."""
        if not (trainable := trainable_of(candidates[0].config)).SAVES_CHECKPOINTS:
            raise BadInput(
                f"sweep.scheduler=pbt passes weights between trials, and only {trainable.NOUN} "
                "itself can read its own. Use sweep.scheduler=asha."
            )
        first, *others = (trainable_of(c.config).state_layout(c) for c in candidates)
        if any(layout != first for layout in others):
            raise BadInput(
                "sweep.scheduler=pbt: members pass on their weights, so they must share the "
                "network's shape, the data, the kind of optimiser and the length. Take those out "
                "of the space."
            )

    @classmethod
    def check_growth(cls, key: str, sweep: str) -> None:
        raise BadInput(
            f"{key}: the members of a population change their values as they train, so its space "
            f"cannot change. Start a new sweep with sweep.warm_start={sweep}."
        )

    def next_trials(self) -> NextTrials | None:
        study = self.study
        while study.add_point():
            pass
        if study.running() or not (members := study.waiting()):
            return None
        every, epoch = study.settings.pbt.every, min(curve.epochs for curve in members)
        if epoch % every == 0 and 0 < epoch < (study.config.epochs or 0) and not study.closed:
            _evolve(study, [study.trial_of[curve] for curve in members], epoch)
        return NextTrials(members, until=(epoch // every + 1) * every)


def _evolve(study: "Study", members: list[StoredRun], epoch: int) -> None:
    """The worst members exploit the best ones. Repeating it after a crash is harmless."""
    if _next_generation_began(study, members, epoch):
        return
    settings, score = study.config.sweep, study.config.objective.score
    ranked = sorted(members, key=lambda trial: (-score(trial.history[-1]), trial.info.number))
    count = min(math.ceil(len(ranked) * settings.pbt.quantile), len(ranked) // 2)
    donors, taken = (
        ranked[:count],
        Counter(point_key(trial.params_at(math.inf)) for trial in ranked),
    )
    for member in ranked[len(ranked) - count :]:
        if any(exploit.epoch >= epoch for exploit in member.info.exploits):
            continue
        rng = random.Random(derive_seed(settings.seed, "pbt", epoch, member.info.number))
        donor = rng.choice(donors)
        before = point_key(member.params_at(math.inf))
        perturb = partial(_perturbed, donor.params_at(epoch), settings.pbt, rng)
        for _ in range(_TRIES):
            params = study.search.space.draw(perturb)
            if not taken[point_key(params)] and _exploit(study, member, donor, epoch, params):
                taken.update({before: -1, point_key(params): 1})
                study.on_changed(member.folder, False)
                break


def _next_generation_began(study: "Study", members: list[StoredRun], epoch: int) -> bool:
    """Trials that had ended before an extension added these members are another population."""
    created = min(member.record.created for member in members)
    return any(
        len(trial.history) + trial.broken > epoch
        for trial in study.trials.values()
        if trial.outcome is None or trial.outcome.time > created
    )


def _perturbed(params: Point, config: PbtConfig, rng: random.Random, dimension: Dimension) -> Any:
    if (value := params.get(dimension.key)) is None or rng.random() < config.resample:
        return dimension.sample(rng)
    if not dimension.holds(value):  # It came from sweep.first.
        return dimension.sample(rng)
    if choices := dimension.choices:
        position = choices.index(value) + rng.choice((-1, 1))
        return choices[min(max(position, 0), len(choices) - 1)]
    return dimension.clipped(value * rng.choice(_FACTORS))


def _exploit(
    study: "Study", member: StoredRun, donor: StoredRun, epoch: int, params: Point
) -> bool:
    try:
        config = study.checker.check(params).config.to_tree()
    except BadInput:
        return False
    folder = member.folder
    Checkpoint.open(donor.folder.epoch_path(epoch)).copy_to(folder.exploit_path(epoch))
    earlier = member.info.exploits
    exploits = [*earlier, Exploit(epoch=epoch, donor=donor.folder.id, params=params)]
    info = member.info.model_copy(update={"exploits": exploits})
    member.record = member.record.model_copy(update={"trial": info, "config": config})
    member.record.write(folder.path)
    for exploit in earlier:
        remove_folder(folder.exploit_path(exploit.epoch))
    return True
