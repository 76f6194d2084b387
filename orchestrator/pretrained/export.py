"""`export` of a pretrained model. `--format hub` is a folder that `transformers` loads alone."""

import json
from pathlib import Path

import torch

from orchestrator.data.dataset import DataInfo
from orchestrator.data.preprocessing import LabelScale
from orchestrator.errors import BadInput
from orchestrator.pretrained.base import last_layer, load_exported
from orchestrator.pretrained.data.inputs import PretrainedInputs
from orchestrator.pretrained.data.raw_text import RawTextInputs
from orchestrator.pretrained.loading import reading
from orchestrator.pretrained.lora import merge_adapters
from orchestrator.pretrained.module import Pretrained
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.files import staged_on_disk
from orchestrator.surgery.agreement import outputs_of, require_agreement
from orchestrator.trainables.builtin.build import data_info, load_network


def export(
    checkpoint: Checkpoint, output: Path, format: str, surgery: list[str], tolerance: float
) -> dict[str, float] | None:
    """See `ModelSection.export`."""
    if surgery:
        raise BadInput(
            f"{surgery[0]}: a model from model.hub keeps its architecture. Leave it out."
        )
    if format == "hub":
        return {format: _write_hub_folder(checkpoint, output, tolerance)}
    if format == "checkpoint":
        # With the base's weights too, it needs nothing else.
        Checkpoint.save(output, checkpoint.manifest, load_network(checkpoint).module.state_dict())
        return {}
    if isinstance(data_info(checkpoint).preprocessing, RawTextInputs):
        raise BadInput(f"--format {format}: it has no room for a tokenizer. Use --format hub.")
    return None


def _write_hub_folder(checkpoint: Checkpoint, output: Path, tolerance: float) -> float:
    """Returns the largest difference between the run's outputs and those of the written model."""
    info = data_info(checkpoint)
    inputs, module = info.preprocessing, load_network(checkpoint).module
    assert isinstance(inputs, PretrainedInputs) and isinstance(module, Pretrained)
    # Added to weights in bf16, much of an adapter would be rounded away.
    module.to_fp32()
    example, model = inputs.example(info.shape), module.wrapped
    expected = outputs_of(module, (example,))
    if inputs.label:
        expected = inputs.label.restore(expected)
        _undo_scale(module, inputs.label)
    merge_adapters(model)
    _name_outputs(module, info)
    with staged_on_disk(output) as aside:
        with reading(f"--output: the model could not be written to {output}"):
            model.to(memory_format=torch.contiguous_format).save_pretrained(aside)
            inputs.processor().save_pretrained(aside)
        if generation := inputs.generation_settings():
            (aside / "generation_config.json").write_text(json.dumps(generation, indent=2))
        written = Pretrained(load_exported(aside, model), (), half=False)
        found = outputs_of(written, (example,))
        return require_agreement(expected, found, "Export as hub", tolerance)


@torch.no_grad()
def _undo_scale(module: Pretrained, label: LabelScale) -> None:
    """The model learnt standardised labels, and is to give them in their own units."""
    _, last = last_layer(module.wrapped, len(label.mean))
    if last.bias is None:
        raise BadInput(
            "--format hub: this architecture's last layer has no bias, so it cannot give the "
            "label in its own units. Export a checkpoint, or use an encoder such as BERT."
        )
    last.weight.mul_(torch.tensor(label.std)[:, None])
    last.bias.copy_(label.restore(last.bias))


def _name_outputs(module: Pretrained, info: DataInfo) -> None:
    config, label = module.wrapped.config, info.preprocessing.label
    if names := label.names if label else info.classes:
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        kind = "multi" if info.preprocessing.has_label_sets else "single"
        config.problem_type = "regression" if label else f"{kind}_label_classification"
