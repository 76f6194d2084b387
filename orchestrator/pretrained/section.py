"""`model.hub` as a run's model: its network, joined to what its data says about its inputs."""

import importlib
import os
from collections.abc import Collection
from pathlib import Path

import torch

from orchestrator.config.model import ModelSection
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
from orchestrator.pretrained.export import export
from orchestrator.pretrained.loading import reading
from orchestrator.pretrained.model import HubModel
from orchestrator.pretrained.module import Pretrained
from orchestrator.pretrained.pinning import pinned
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.reloading import require_fit
from orchestrator.trees import Tree

_LIBRARIES = ("transformers.models.auto.tokenization_auto", "peft")


class HubSection(HubModel, ModelSection):
    @classmethod
    def names_path(cls, name: object, base: str) -> bool:
        if type(name) not in (str, int) or name == "":
            return False
        return str(name).startswith((".", "~")) or os.path.exists(os.path.join(base, str(name)))

    @classmethod
    def pinned(cls, tree: Tree) -> Tree:
        return pinned(tree)

    @classmethod
    def import_libraries(cls) -> None:
        with reading("model.hub: transformers cannot be imported"):
            for name in _LIBRARIES:
                importlib.import_module(name)

    def check(self, run: RunConfig) -> None:
        if not run.engine.EXTENDED:
            raise ValueError(f"engine={run.engine.name} cannot train model.hub. Use engine=local.")

    def network_to_run(self, run: RunConfig, info: DataInfo, start: Checkpoint | None) -> Network:
        """It shares its frozen weights with the other trials of this process."""
        saved, outputs = start.weights().keys() if start else (), run.task.auto_size(info)
        if outputs != (labels := _label_count(info)):
            tasks = "classification or task=regression" if labels else "causal_lm"
            raise BadInput(f"task: {run.task.name} does not fit model.hub here. Use task={tasks}.")
        network, module = _built(self, info, outputs, saved, shared=True)
        module.try_short_cuts()
        if not run.eval_only:
            head, train = _head_name(network), self.tuned(run, network).train
            if head and not start and matches(f"{head}.weight", train.freeze):
                raise BadInput(
                    f"train.freeze: {head} is new, so nothing is learnt unless it trains."
                )
            choose_trained(module, train.trainable, train.freeze)
            module.own(
                [name for name, weight in module.all_weights().items() if weight.requires_grad]
            )
        return network

    def tuned(self, run: RunConfig, network: Network) -> RunConfig:
        """A classifier's last layer starts at zero, so it trains whatever else does, and faster.

        One of the user's groups that has it comes first, and wins.
        """
        if not (name := _head_name(network)):
            return run
        optim, train, (outputs,) = run.optim, run.train, network.output_shape
        assert isinstance(outputs, int)
        head = Group(match=[name], lr_scale=self.head_rate(outputs))
        optim = optim.model_copy(update={"groups": [*optim.groups, head]})
        train = train.model_copy(update={"trainable": train.trainable and [*train.trainable, name]})
        return run.model_copy(update={"optim": optim, "train": train})

    def stored_network(self, info: DataInfo, checkpoint: Checkpoint) -> Network:
        """It shares nothing, and its state dict is whole."""
        outputs = checkpoint.manifest.auto_size
        network, module = _built(self, info, outputs, checkpoint.weights().keys(), shared=False)
        module.load_state_dict(require_fit(module, checkpoint))
        module.own(module.all_weights(), copy=False)
        return network

    @classmethod
    def export(
        cls, checkpoint: Checkpoint, output: Path, format: str, surgery: list[str], limit: float
    ) -> dict[str, float] | None:
        return export(checkpoint, output, format, surgery, limit)


def _label_count(info: DataInfo) -> int | None:
    label = info.preprocessing.label
    return len(label.names if label else info.classes or ()) or None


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


def _head_name(network: Network) -> str | None:
    """None for a language model, which keeps its own."""
    module, shape = network.module, network.output_shape
    assert isinstance(module, Pretrained) and isinstance(shape, tuple)
    return last_layer(module.wrapped, shape[0])[0] if len(shape) == 1 else None
