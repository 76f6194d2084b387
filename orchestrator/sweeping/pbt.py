"""Population-based training, in step: every member pauses at the same epochs.

Tune's own PBT keeps its state in memory and, by default, moves a trial to its donor's epoch.
This one decides from the folders and a seed, so it resumes exactly and keeps a point per epoch.
"""

import math
import random
from collections.abc import Iterator

from orchestrator.errors import BadInput
from orchestrator.search.settings import PbtConfig
from orchestrator.search.space import Dimension, Point
from orchestrator.search.standings import Trial
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import remove_folder
from orchestrator.store.runs import Adoption
from orchestrator.sweeping.points import Candidate
from orchestrator.sweeping.roster import Roster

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


def evolve(roster: Roster, members: list[Trial], epoch: int) -> Iterator[Trial]:
    """The worst members adopt the best ones' state. Repeating it after a crash is harmless."""
    if _next_generation_began(roster, members, epoch):
        return
    settings, score = roster.config.sweep, roster.config.objective.score
    ranked = sorted(members, key=lambda trial: (-score(trial.history[-1]), trial.info.number))
    count = min(math.ceil(len(ranked) * settings.pbt.quantile), len(ranked) // 2)
    for member in ranked[len(ranked) - count :]:
        if any(adoption.epoch >= epoch for adoption in member.info.adoptions):
            continue
        rng = random.Random(derive_seed(settings.seed, "pbt", epoch, member.info.number))
        donor = rng.choice(ranked[:count])
        taken = [trial.params_at(math.inf) for trial in ranked]
        for _ in range(_TRIES):
            params = _explore(roster, donor.params_at(epoch), rng)
            if params not in taken and _adopt(roster, member, donor, epoch, params):
                yield member
                break


def _next_generation_began(roster: Roster, members: list[Trial], epoch: int) -> bool:
    """Trials that had ended before an extension added these members are another population."""
    created = min(member.record.created for member in members)
    return any(
        len(trial.history) + trial.broken > epoch
        for trial in roster.trials.values()
        if trial.outcome is None or trial.outcome.time > created
    )


def _explore(roster: Roster, params: Point, rng: random.Random) -> Point:
    config = roster.config.sweep.pbt
    return roster.checker.space.draw(lambda d: _perturbed(d, params.get(d.key), config, rng))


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


def _adopt(roster: Roster, member: Trial, donor: Trial, epoch: int, params: Point) -> bool:
    try:
        config = roster.checker.check(params).config.to_tree()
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
