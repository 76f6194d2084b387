"""From a config to a dataset, a network and an engine, refusing what does not fit."""

import torch
from torch import nn

from orchestrator.config import RunConfig
from orchestrator.data.dataset import DataInfo, Dataset
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig, Network
from orchestrator.nets.shapes import describe
from orchestrator.seeds import derive_seed
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.training.engine import Setup
from orchestrator.training.local import channels_last


def data_info(checkpoint: Checkpoint) -> DataInfo:
    return DataInfo.parse(checkpoint.manifest.data, f"{checkpoint.path}: data")


def load_dataset(config: RunConfig, start: Checkpoint | None) -> Dataset:
    fitted = data_info(start) if start else None
    dataset = config.data.load(fitted)
    if fitted and config.eval_only:
        _require_same_kind(dataset.info, fitted)
    return dataset


def _require_same_kind(found: DataInfo, fitted: DataInfo) -> None:
    if found.shape != fitted.shape:
        raise BadInput(
            f"data: its examples are {describe(found.shape)}, but the model was made for "
            f"{describe(fitted.shape)}. Evaluate it on data of that shape."
        )
    if found.classes and fitted.classes and found.classes != fitted.classes:
        unknown = [name for name in found.classes if name not in fitted.classes]
        raise BadInput(
            f"data: the model does not know the class(es) {', '.join(unknown[:10])}. "
            f"Its own begin with {', '.join(fitted.classes[:10])}."
        )


def require_same_data(dataset: Dataset, fingerprint: str | None, config: RunConfig) -> None:
    if fingerprint and dataset.fingerprint != fingerprint:
        raise BadInput(
            f"data.path: the data in {config.data.path or config.data.name} has changed since the "
            f"run began (fingerprint {dataset.fingerprint[:12]}, was {fingerprint[:12]}). Put the "
            "original back, or start a new run from these weights with reload=RUN."
        )


def build_network(config: RunConfig, info: DataInfo) -> Network:
    torch.manual_seed(derive_seed(config.seed, "init"))
    network = config.model.build(info.shape, config.task.auto_size(info))
    config.task.check_output(network.output_shape, info)
    return network


def check_run(config: RunConfig, dataset: Dataset, start: Checkpoint | None) -> Network:
    """Refuses whatever would stop the run at its first step."""
    network = build_network(config, dataset.info)
    if start:
        require_fit(network.module, start)
    if not config.eval_only:
        config.engine.check(network, dataset, config.task)
        if not network.parameters and not _growing(network.module):
            raise BadInput("model.layers: no layer has weights, so there is nothing to train.")
        if min(config.train.batch_size, len(dataset.train)) == 1:
            _refuse_batch_norm_of_one(network)
    return network


def _refuse_batch_norm_of_one(network: Network) -> None:
    for row in network.rows:
        if row.type in ("bn", "spatialbn") and row.output_shape[1:] in ((), (1, 1)):
            raise BadInput(
                f"train.batch_size: the batch norm at {row.path} cannot train on one example. "
                "Use batches of 2 or more."
            )


def _growing(model: nn.Module) -> tuple[str, ...]:
    """The state-dict prefixes of modules, such as sparse tables, whose size is not fixed."""
    return tuple(
        f"{name}." for name, part in model.named_modules() if getattr(part, "grows", False)
    )


def require_fit(model: nn.Module, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The checkpoint's weights, if they are exactly the model's."""
    weights = checkpoint.weights()
    saved = {name: describe(tuple(tensor.shape)) for name, tensor in weights.items()}
    needed = {name: describe(tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
    differences = [
        f"  {name}: {saved.get(name, 'absent')} saved, {needed.get(name, 'absent')} here"
        for name in saved | needed
        if saved.get(name) != needed.get(name)
        and not (name in saved and name in needed and name.startswith(_growing(model)))
    ]
    if differences:
        raise BadInput(
            f"reload: the weights in {checkpoint.path} do not fit model.layers on this data:\n"
            + "\n".join(differences[:10])
        )
    return weights


def build_setup(config: RunConfig, dataset: Dataset, device: torch.device) -> Setup:
    return Setup(
        model=build_network(config, dataset.info).module,
        dataset=dataset,
        task=config.task,
        optim=config.optim,
        schedule=config.schedule,
        train=config.train,
        seed=config.seed,
        device=device,
    )


def load_network(checkpoint: Checkpoint) -> Network:
    """A checkpoint's model, on the CPU and in evaluation mode."""
    manifest = checkpoint.manifest
    spec = ModelConfig.parse(manifest.config.get("model"), f"{checkpoint.path}: model")
    network = spec.build(data_info(checkpoint).shape, manifest.auto_size)
    network.module.load_state_dict(require_fit(network.module, checkpoint))
    channels_last(network.module).eval()
    return network
