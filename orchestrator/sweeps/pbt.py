"""Population-based training, in step: every member pauses at the same epochs.

Tune's own PBT keeps its state in memory and, by default, moves a trial to its donor's epoch.
This one decides from the folders and a seed, so it resumes exactly and keeps a point per epoch.
"""

import math
import random
from collections.abc import Iterator

from orchestrator.config.space import Dimension, Point
from orchestrator.config.sweep import PbtConfig
from orchestrator.errors import BadInput
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import remove_folder
from orchestrator.store.runs import Adoption
from orchestrator.sweeps.points import Candidate
from orchestrator.sweeps.study import Study
from orchestrator.trial.summary import Trial

_FACTORS = (0.8, 1.2)
_TRIES = 20


def require_exchangeable(candidates: list[Candidate]) -> None:
    """Members pass on weights and optimiser state, which must therefore fit every member."""

    def frame(candidate: Candidate) -> object:
        config, state = candidate.config, candidate.network.module.state_dict()
        shapes = [(name, tensor.shape) for name, tensor in state.items()]
        data = config.data.model_dump(exclude={"augment"})
        return shapes, data, config.optim.name, config.train.epochs, config.reload

    if any(frame(candidate) != frame(candidates[0]) for candidate in candidates):
        raise BadInput(
            "sweep.scheduler=pbt: members pass on their weights, so they must share the network's "
            "shape, the data, the kind of optimiser and train.epochs. Take those out of the space."
        )


def evolve(study: Study, members: list[Trial], epoch: int) -> Iterator[Trial]:
    """The worst members adopt the best ones' state. Repeating it after a crash is harmless."""
    if _next_generation_began(study, members, epoch):
        return
    settings, score = study.config.sweep, study.config.objective.score
    ranked = sorted(members, key=lambda trial: (-score(trial.history[-1]), trial.info.number))
    count = min(math.ceil(len(ranked) * settings.pbt.quantile), len(ranked) // 2)
    for member in ranked[len(ranked) - count :]:
        if any(adoption.epoch >= epoch for adoption in member.info.adoptions):
            continue
        rng = random.Random(derive_seed(settings.seed, "pbt", epoch, member.info.number))
        donor = rng.choice(ranked[:count])
        taken = [trial.params_at(math.inf) for trial in ranked]
        for _ in range(_TRIES):
            params = _explore(study, donor.params_at(epoch), rng)
            if params not in taken and _adopt(study, member, donor, epoch, params):
                yield member
                break


def _next_generation_began(study: Study, members: list[Trial], epoch: int) -> bool:
    """Trials that had ended before an extension added these members are another population."""
    created = min(member.record.created for member in members)
    return any(
        len(trial.history) + trial.broken > epoch
        for trial in study.trials.values()
        if trial.outcome is None or trial.outcome.time > created
    )


def _explore(study: Study, params: Point, rng: random.Random) -> Point:
    config = study.config.sweep.pbt
    return study.checker.space.draw(lambda d: _perturbed(d, params.get(d.key), config, rng))


def _perturbed(
    dimension: Dimension, value: object, config: PbtConfig, rng: random.Random
) -> object:
    if value is None or rng.random() < config.resample:
        return dimension.sample(rng)
    if choices := dimension.choices:
        position = choices.index(value) + rng.choice((-1, 1))
        return choices[min(max(position, 0), len(choices) - 1)]
    assert isinstance(value, int | float)
    return dimension.clipped(value * rng.choice(_FACTORS))


def _adopt(study: Study, member: Trial, donor: Trial, epoch: int, params: Point) -> bool:
    try:
        config = study.checker.check(params).config.to_tree()
    except BadInput:
        return False
    folder = member.folder
    Checkpoint.open(donor.folder.epoch_path(epoch)).copy_to(folder.adopted_path(epoch))
    earlier = member.info.adoptions
    adoptions = [*earlier, Adoption(epoch=epoch, donor=donor.folder.id, params=params)]
    info = member.info.model_copy(update={"adoptions": adoptions})
    member.record = member.record.model_copy(update={"trial": info, "config": config})
    member.record.write(folder.path)
    for adoption in earlier:
        remove_folder(folder.adopted_path(adoption.epoch))
    return True
