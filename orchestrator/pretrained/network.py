"""A pretrained model as a run's network, joined to what its data says about its inputs."""

from collections.abc import Collection

import torch

from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo
from orchestrator.errors import BadInput
from orchestrator.nets.network import Network
from orchestrator.nets.shapes import describe
from orchestrator.nets.spec import Row, count_parameters
from orchestrator.optim.optimisers import Group
from orchestrator.optim.selection import choose_trained, matches
from orchestrator.pretrained.base import last_layer
from orchestrator.pretrained.data.inputs import PretrainedInputs
from orchestrator.pretrained.loading import reading
from orchestrator.pretrained.model import HubModel
from orchestrator.pretrained.module import Pretrained
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.reloading import require_fit


def network_to_run(config: RunConfig, info: DataInfo, start: Checkpoint | None) -> Network:
    """It shares its frozen weights with the other trials of this process."""
    assert isinstance(config.model, HubModel)
    saved, outputs = start.weights().keys() if start else (), config.task.auto_size(info)
    if outputs != (labels := _label_count(info)):
        tasks = "classification or task=regression" if labels else "causal_lm"
        raise BadInput(f"task: {config.task.name} does not fit model.hub here. Use task={tasks}.")
    network, module = _built(config.model, info, outputs, saved, shared=True)
    if not config.eval_only:
        head, train = _head_name(network), with_new_head(config, network).train
        if head and not start and matches(f"{head}.weight", train.freeze):
            raise BadInput(f"train.freeze: {head} is new, so nothing is learnt unless it trains.")
        choose_trained(module, train.trainable, train.freeze)
        module.own([name for name, weight in module.all_weights().items() if weight.requires_grad])
    return network


def _label_count(info: DataInfo) -> int | None:
    label = info.preprocessing.label
    return len(label.names if label else info.classes or ()) or None


def stored_network(model: HubModel, info: DataInfo, checkpoint: Checkpoint) -> Network:
    """It shares nothing, and its state dict is whole."""
    outputs = checkpoint.manifest.auto_size
    network, module = _built(model, info, outputs, checkpoint.weights().keys(), shared=False)
    module.load_state_dict(require_fit(module, checkpoint))
    module.own(module.all_weights(), copy=False)
    return network


def _built(
    model: HubModel, info: DataInfo, outputs: int | None, saved: Collection[str], shared: bool
) -> tuple[Network, Pretrained]:
    inputs = info.preprocessing
    if not isinstance(inputs, PretrainedInputs):
        raise BadInput(f"model.hub: a pretrained model cannot take {inputs.name} inputs.")
    module = model.build(inputs.files, inputs.head(outputs), saved, shared)
    with (
        reading(f"model.hub: {model.hub} does not run on inputs of {describe(info.shape)}"),
        torch.no_grad(),
    ):
        scores = module(inputs.example(info.shape))
    shape = (*info.input_shape[: scores.dim() - 2], scores.shape[-1])
    row = Row("model", type(module.wrapped).__name__, 0, shape, count_parameters(module))
    return Network(module, info.shape, shape, [row]), module


def with_new_head(config: RunConfig, network: Network) -> RunConfig:
    """A classifier's last layer starts at zero, so it trains whatever else does, and faster.

    One of the user's groups that has it comes first, and wins.
    """
    if not (isinstance(config.model, HubModel) and (name := _head_name(network))):
        return config
    optim, train, (outputs,) = config.optim, config.train, network.output_shape
    assert isinstance(outputs, int)
    head = Group(match=[name], lr_scale=config.model.head_rate(outputs))
    optim = optim.model_copy(update={"groups": [*optim.groups, head]})
    train = train.model_copy(update={"trainable": train.trainable and [*train.trainable, name]})
    return config.model_copy(update={"optim": optim, "train": train})


def _head_name(network: Network) -> str | None:
    """None for a language model, which keeps its own."""
    module, shape = network.module, network.output_shape
    assert isinstance(module, Pretrained) and isinstance(shape, tuple)
    return last_layer(module.wrapped, shape[0])[0] if len(shape) == 1 else None
