"""From a config to a dataset, a network and an engine, refusing what does not fit."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orchestrator.config.run import ONLY_THE_TRAINER_KNOWS, RunConfig
from orchestrator.data.dataset import DataInfo, Dataset
from orchestrator.engines.engine import Setup
from orchestrator.engines.local import channels_last
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig, Network
from orchestrator.nets.norms import fewest_rows
from orchestrator.nets.slots import require_tables_fit
from orchestrator.optim.selection import matches, require_matches
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.tasks.auto import Auto
from orchestrator.trees import TARGET
from orchestrator.trial.code import activate_for_model
from orchestrator.trial.loop import Checked
from orchestrator.trial.reloading import (
    describe_reload,
    growing,
    load_for_checkpoint,
    reloaded,
    require_fit,
)
from orchestrator.usercode.importing import active_code, in_code_directory
from orchestrator.usercode.randomness import seed_everything
from orchestrator.usercode.tracebacks import user_errors

_REMEMBERED = 128


@dataclass(frozen=True)
class Built(Checked):
    config: RunConfig
    dataset: Dataset
    network: Network


def data_info(checkpoint: Checkpoint) -> DataInfo:
    return DataInfo.parse(checkpoint.manifest.data, f"{checkpoint.path}: data")


def load_dataset(
    config: RunConfig, start: Checkpoint | None, fingerprint: str | None = None
) -> Dataset:
    """A run that has begun gives the `fingerprint` that its data had then."""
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
    return dataset


def dataset_identity(config: RunConfig, start: Checkpoint | None) -> object:
    """All that `load_dataset` depends on, apart from the files and the user's code."""
    if start is None:
        return config.data.to_tree()
    saved = start.manifest
    origin = saved.model_dump(include={"data", "auto_size", "data_fingerprint", "code"})
    sections = [saved.config.get(section) for section in ("data", "task", "model")]
    return config.data.to_tree(), config.eval_only, config.task.name, origin, sections


def build_network(config: RunConfig, info: DataInfo) -> Network:
    seed = seed_everything if active_code() else torch.manual_seed
    seed(derive_seed(config.seed, "init"))
    network = config.model.build(info.shape, config.task.auto_size(info))
    try:
        config.task.check_output(network.output_shape, info)
    except BadInput as error:
        weighted = [row for row in network.rows if row.parameters]
        if config.reload and not config.eval_only and weighted and weighted[-1].type == "fc":
            advice = f"For a new last layer, add {weighted[-1].path}.nop=auto."
            raise BadInput(f"{error} {advice}") from None
        raise
    return network


def check_config(
    config: RunConfig, start: Checkpoint | None, memo: dict[str, Any] | None = None
) -> Built:
    """With a `memo`, loads each dataset and builds each network once, however many share it."""
    known, train, trainer = {} if memo is None else memo, config.train, config.trainer
    data_key = repr((config.data, config.reload, config.eval_only))
    shaping = (config.model, config.task, config.engine, train.batch_size, train.reinit)
    network_key = repr((data_key, shaping, trainer and trainer.target))
    if len(known) > _REMEMBERED:
        known.clear()
    if data_key not in known:
        known[data_key] = load_dataset(config, start)
    dataset = known[data_key]
    if network_key not in known:
        network = check_run(config, dataset, start)
        known[network_key] = network, describe_reload(network.module, start, config)
        if memo is not None:
            network.module.to("meta")  # Only its structure is needed from here on.
    network, partial_reload = known[network_key]
    check_settings(config, network, dataset)
    return Built(config, start, dataset.fingerprint, partial_reload, dataset, network)


def check_run(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> Network:
    """Refuses whatever would stop the run at its first step."""
    if isinstance(config.task, Auto):
        # The objective must be a metric of the task that the labels chose.
        RunConfig.parse(config.to_tree() | {"task": config.task.chosen(dataset.info).to_tree()})
    with in_code_directory():
        if config.trainer:
            config.trainer.model_copy(update={"arguments": {}}).bind("trainer", 2)
            return Network(nn.Identity(), dataset.info.shape, (), [])
        network = build_network(config, dataset.info)
        config.task.check_model(network.module, dataset.info)
        if active_code():
            _try_one_batch(config, network, dataset)
    if start:
        require_tables_fit(network.module, reloaded(network.module, start, config).weights)
    if not config.eval_only:
        dataset.train.steps(config.train.batch_size)  # Refuses data too short for one batch.
        config.engine.check(network, dataset, config.task)
        if not network.parameters and not growing(network.module):
            raise BadInput("model.layers: no layer has weights, so there is nothing to train.")
        if min(config.train.batch_size, len(dataset.train)) == 1:
            _refuse_batch_norm_of_one(network)
        check_settings(config, network, dataset)
    return network


def _try_one_batch(config: RunConfig, network: Network, dataset: Dataset) -> None:
    with user_errors("task: a first batch"), torch.no_grad():
        meter = config.task.for_data(dataset).start(network.module.eval(), training=False)
        meter.step(next(dataset.val.eval_batches(2, torch.device("cpu"))))
        if config.checkpoint.every_minutes and not config.eval_only:
            meter.carried()  # Refuses a loss or a metric that cannot be saved.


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
    keys = [*train.extensions, *["optim.groups"] * bool(optim.groups)]
    if config.trainer or config.eval_only or not (keys or active_code()):
        return
    if not config.engine.EXTENDED:
        key = keys[0] if keys else TARGET
        raise BadInput(f"{key}: engine={config.engine.name} does not support it. Use engine=local.")
    if growing(network.module) and (train.ema or train.accumulate > 1 or train.freeze):
        raise BadInput(f"{keys[0]}: a sparse table updates itself, so it would not apply there.")
    weights = dict(network.module.named_parameters(remove_duplicate=False))
    require_matches(weights, train.freeze, "train.freeze")
    for number, group in enumerate(optim.groups):
        require_matches(weights, group.match, f"optim.groups.{number}.match")
    if train.freeze and all(matches(name, train.freeze) for name in weights):
        raise BadInput("train.freeze: it matches every weight, so there is nothing to train.")
    optim.check()
    with user_errors("schedule: its first step"):
        config.schedule.rates(optim.lr, dataset.train.steps(train.batch_size), train.epochs)(0)


def _refuse_batch_norm_of_one(network: Network) -> None:
    for row in network.rows:
        if row.type in ("bn", "spatialbn") and row.output_shape[1:] in ((), (1, 1)):
            raise BadInput(
                f"train.batch_size: the batch norm at {row.path} cannot train on one example. "
                "Use batches of 2 or more."
            )


def build_setup(config: RunConfig, dataset: Dataset, device: torch.device) -> Setup:
    return Setup(
        model=build_network(config, dataset.info).module,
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
    if manifest.config.get("trainer"):
        raise BadInput(f"{checkpoint.path}: {ONLY_THE_TRAINER_KNOWS}")
    activate_for_model(checkpoint)
    spec = ModelConfig.parse(manifest.config.get("model"), f"{checkpoint.path}: model")
    with in_code_directory():
        network = spec.build(data_info(checkpoint).shape, manifest.auto_size)
    network.module.load_state_dict(require_fit(network.module, checkpoint))
    channels_last(network.module).eval()
    return network
