"""From a config to a dataset, a network and an engine, refusing what does not fit."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from orchestrator.config.model import section_class
from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataConfig, DataInfo, Dataset
from orchestrator.data.own import OwnData
from orchestrator.errors import BadInput
from orchestrator.nets.fitted import FittedLayer
from orchestrator.nets.growing import growing
from orchestrator.nets.images import spare_narrow_shortcuts
from orchestrator.nets.network import Network
from orchestrator.nets.norms import fewest_rows
from orchestrator.optim.selection import require_matches, trained_weights
from orchestrator.run.code import activate_for_model
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.tasks.auto import Auto
from orchestrator.tasks.own import Supervised
from orchestrator.trainables import trainable_of
from orchestrator.trainables.builtin.first_batch import try_first_batch
from orchestrator.trainables.builtin.reloading import (
    describe_reload,
    load_for_checkpoint,
    reloaded,
    require_honest_scores,
)
from orchestrator.trainables.interface import CheckedConfig
from orchestrator.training.engine import Setup
from orchestrator.training.timeline import Timeline
from orchestrator.training.trainer import NO_CLOSURE_IN_FP16, channels_last
from orchestrator.trees import TARGET
from orchestrator.usercode.importing import active_code, in_code_directory
from orchestrator.usercode.randomness import seed_everything
from orchestrator.usercode.tracebacks import user_errors

_REMEMBERED = 128
_MOST_STEPS_TRIED = 200_000
_SPLITS = ("train", "val", "test")
_DENSE_ONLY = ("train.ema", "train.accumulate", "train.freeze", "train.trainable")


@dataclass(frozen=True, kw_only=True)
class CheckedNetwork(CheckedConfig):
    config: RunConfig
    dataset: Dataset
    network: Network

    @property
    def parameters(self) -> int | None:
        return self.network.parameters


def data_info(checkpoint: Checkpoint) -> DataInfo:
    return DataInfo.parse(checkpoint.manifest.data, f"{checkpoint.path}: data")


def load_dataset(
    config: RunConfig, start: Checkpoint | None, fingerprint: str | None = None
) -> Dataset:
    """A run that has begun gives the `fingerprint` that its data had then."""
    config = config.model_copy(update={"data": _data_for_task(config)})
    with in_code_directory():
        if start is None:
            dataset = config.data.load()
        else:
            dataset = load_for_checkpoint(config, start.manifest, data_info(start))
    if fingerprint and dataset.fingerprint != fingerprint:
        raise BadInput(
            f"data.path: the data in {config.data.path or config.data.name} has changed since the "
            f"run began (fingerprint {dataset.fingerprint[:12]}, was {fingerprint[:12]}). Put the "
            "original back, or start a new run from these weights with reload=RUN."
        )
    if not config.validates:
        return replace(dataset, train=dataset.train.joined(dataset.val))
    return dataset


def _data_for_task(config: RunConfig) -> DataConfig:
    """Whether labels such as 0.0 and 1.0 of the user's Dataset are classes depends on the task."""
    if isinstance(config.data, OwnData) and trainable_of(config).HAS_MODEL:
        return config.data.model_copy(update={"task": config.task.name})
    return config.data


def dataset_identity(config: RunConfig, start: Checkpoint | None) -> object:
    """All that `load_dataset` depends on, apart from the files and the user's code."""
    if start is None:
        return repr(_data_for_task(config)), config.validates
    saved = start.manifest
    origin = saved.model_dump(include={"data", "auto_size", "data_fingerprint", "code"})
    sections = [saved.config.get(section) for section in ("data", "task", "model")]
    return (
        config.data.to_tree(),
        config.eval_only,
        config.validates,
        config.task.name,
        origin,
        sections,
    )


def build_network(config: RunConfig, info: DataInfo, start: Checkpoint | None = None) -> Network:
    seed = seed_everything if active_code() else torch.manual_seed
    seed(derive_seed(config.seed, "init"))
    return config.model.network_to_run(config, info, start)


def remembered_dataset(
    config: RunConfig, start: Checkpoint | None, memo: dict[str, Any]
) -> tuple[str, Dataset]:
    """With its key in the `memo`."""
    if len(memo) > _REMEMBERED:
        memo.clear()
    key = repr((_data_for_task(config), config.reload, config.eval_only, config.validates))
    if key not in memo:
        dataset = load_dataset(config, start)
        with in_code_directory(), user_errors("data"):
            require_honest_scores(config, dataset, start)
        memo[key] = dataset
    return key, memo[key]


def check_config(
    config: RunConfig, start: Checkpoint | None, memo: dict[str, Any] | None = None
) -> CheckedNetwork:
    """With a `memo`, loads each dataset and builds each network once, however many share it."""
    known, train = {} if memo is None else memo, config.train
    data_key, dataset = remembered_dataset(config, start, known)
    shaping = (config.model, config.task, config.engine, train.batch_size, train.reinit)
    network_key = repr((data_key, shaping))
    if network_key not in known:
        network = check_run(config, dataset, start)
        known[network_key] = network, describe_reload(network.module, start, config)
        if memo is not None:
            network.module.to("meta")  # Only its structure is needed from here on.
    network, partial_reload = known[network_key]
    check_settings(config, network, dataset)
    return CheckedNetwork(
        config=_with_directions(config),
        start=start,
        fingerprint=dataset.fingerprint,
        partial_reload=partial_reload,
        dataset=dataset,
        network=network,
    )


def _with_directions(config: RunConfig) -> RunConfig:
    """Notes in the objective which way is better for each metric that says so itself."""
    with in_code_directory():
        said = config.task.declared_directions()
    declared = {f"{split}_{name}": said[name] for name in said for split in _SPLITS}
    objective = config.objective.model_copy(update={"declared": declared})
    return config.model_copy(update={"objective": objective})


def check_run(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> Network:
    """Refuses whatever would stop the run at its first step."""
    if isinstance(config.task, Auto):
        # The objective must be a metric of the task that the labels chose.
        RunConfig.parse(config.to_tree() | {"task": config.task.chosen(dataset.info).to_tree()})
    with in_code_directory():
        network = build_network(config, dataset.info, start)
        config.task.check_model(network.module, dataset.info)
        if active_code() or isinstance(config.task, Supervised):
            try_first_batch(config, network.module, dataset)
    if start:
        weights = reloaded(network.module, start, config).weights
        for prefix, module in growing(network.module).items():
            module.require_fit(weights, prefix)
    if not config.eval_only:
        config.task.check_learnable(dataset.info)
        dataset.train.steps(config.train.batch_size)  # Refuses data too short for one batch.
        config.engine.check(network, dataset, config.task)
        if not network.parameters and not growing(network.module):
            raise BadInput("model.layers: no layer has weights, so there is nothing to train.")
        if min(config.train.batch_size, len(dataset.train)) == 1:
            _refuse_batch_norm_of_one(network)
        check_settings(config, network, dataset)
    return network


def check_settings(config: RunConfig, network: Network, dataset: Dataset) -> None:
    """The part of `check_run` that can differ between runs which share a network."""
    train, optim = config.train, config.optim
    workers = config.resources.workers
    if (
        workers > 1
        and not config.eval_only
        and train.batch_size < workers * fewest_rows(network.module)
    ):
        raise BadInput(
            f"train.batch_size: batch norm needs 2 examples on each of the {workers} workers, and "
            f"they share a batch of {train.batch_size}. Use at least {2 * workers}."
        )
    keys = list(train.extensions)
    if optim.groups:
        keys.append("optim.groups")
    if config.schedule.name == "plateau":
        keys.append("schedule")
    if config.eval_only or not (keys or active_code()):
        return
    if not config.engine.EXTENDED:
        key = keys[0] if keys else TARGET
        raise BadInput(f"{key}: engine={config.engine.name} does not support it. Use engine=local.")
    optim.check()
    closure = optim.needs_closure()
    dense = [key for key in keys if key in _DENSE_ONLY] + (["optim"] if closure else [])
    if growing(network.module) and dense:
        raise BadInput(f"{dense[0]}: a sparse table updates itself, so it would not apply there.")
    if closure and train.precision == "fp16":
        raise BadInput(NO_CLOSURE_IN_FP16)
    weights = dict(network.module.named_parameters(remove_duplicate=False))
    require_matches(weights, train.trainable, "train.trainable")
    require_matches(weights, train.freeze, "train.freeze")
    for number, group in enumerate(optim.groups):
        require_matches(weights, group.match, f"optim.groups.{number}.match")
    if not (
        trained_weights(network.module, train.trainable, train.freeze) or growing(network.module)
    ):
        key = "train.freeze" if train.freeze else "model"
        raise BadInput(f"{key}: every weight is frozen, so there is nothing to train.")
    timeline = Timeline(train, dataset.train)
    with user_errors("schedule"):
        rates = config.schedule.rates(optim.lr, timeline.steps_per_pass, timeline.passes)
        # The last step shows a schedule that is too short.
        rates(0), rates(min(timeline.steps, _MOST_STEPS_TRIED) - 1)


def _refuse_batch_norm_of_one(network: Network) -> None:
    for row in network.rows:
        if row.type in ("bn", "spatialbn") and row.output_shape[1:] in ((), (1, 1)):
            raise BadInput(
                f"train.batch_size: the batch norm at {row.path} cannot train on one example. "
                "Use batches of 2 or more."
            )


def initial_network(
    config: RunConfig, dataset: Dataset, start: Checkpoint | None = None
) -> Network:
    """As training finds it, with a first layer that is fitted to the data."""
    network = build_network(config, dataset.info, start)
    first = next(network.module.children(), None)
    if isinstance(first, FittedLayer) and not config.eval_only:
        batches = dataset.train.train_batches(250, 0, torch.device("cpu"))
        first.fit(batch.inputs for batch in batches)
    return network


def build_setup(
    config: RunConfig, dataset: Dataset, device: torch.device, start: Checkpoint | None = None
) -> Setup:
    network = initial_network(config, dataset, start)
    if device.type == "cpu":
        spare_narrow_shortcuts(network.module)
    config = config.model.tuned(config, network)
    return Setup(
        model=network.module,
        dataset=dataset,
        task=config.task.for_data(dataset),
        optim=config.optim,
        schedule=config.schedule,
        train=config.train,
        seed=config.seed,
        device=device,
    )


def load_network(checkpoint: Checkpoint) -> Network:
    """A checkpoint's model, on the CPU and in evaluation mode."""
    manifest = checkpoint.manifest
    if not (trainable := trainable_of(manifest.config)).HAS_MODEL:
        raise BadInput(trainable.why_no_model(checkpoint.path))
    activate_for_model(checkpoint)
    given = manifest.config.get("model")
    section = section_class(given).parse(given, f"{checkpoint.path}: model")
    network = section.stored_network(data_info(checkpoint), checkpoint)
    channels_last(network.module).eval()
    return network
