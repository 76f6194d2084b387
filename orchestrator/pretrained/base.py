"""A pretrained model with room for a new head. A process loads it once, and its trials share it."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from safetensors import safe_open
from torch import nn

from orchestrator.errors import BadInput
from orchestrator.pretrained.loading import load_config, reading, require_only_safetensors
from orchestrator.pretrained.source import weight_files
from orchestrator.pretrained.widening import in_fp32

Job: TypeAlias = Literal["text", "images", "language"]

_AUTO_CLASSES = {
    "text": "AutoModelForSequenceClassification",
    "images": "AutoModelForImageClassification",
    "language": "AutoModelForCausalLM",
}
_MOST_HEAD_LAYERS = 3


@dataclass(frozen=True)
class Head:
    job: Job
    # A language model keeps the head that it has.
    outputs: int | None = None
    pad_id: int | None = None


@dataclass(frozen=True)
class Base:
    model: Any
    # The parameters whose values came from its files, and so need not be saved.
    pretrained: frozenset[str] = frozenset()

    def twin(self) -> Any:
        """A model of its own modules and buffers, whose parameters lie in this one's memory."""
        shared = {id(weight): nn.Parameter(weight.data) for weight in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def load_base(folder: Path, name: str, head: Head, dtype: torch.dtype) -> Base:
    config, own_code = _configured(folder, name, head)
    # A trial's random numbers must not depend on whether it was the one to load the model.
    with reading(_cannot(name, head)) as transformers, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        require_only_safetensors(folder, name)
        model, report = getattr(transformers, _AUTO_CLASSES[head.job]).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=own_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    names, new = dict(model.named_parameters()).keys(), set[str]()
    if head.outputs:
        _require_plain_head(model, head.outputs, name)
        # A norm in the head is new too, unless the files have it.
        new = {*head_weights(model), *(n for n in absent if not n.startswith(_encoders(model)))}
    if lacking := sorted(names & absent - new):
        raise BadInput(
            f"{_cannot(name, head)}: its files lack {len(lacking)} weight(s), or have them in "
            f"another shape, such as {lacking[0]}."
        )
    base = Base(model, frozenset(names - new))
    _require_as_in_files(base, folder, name)
    return base


def _require_as_in_files(base: Base, folder: Path, name: str) -> None:
    """Those that transformers renames or fuses as it loads are vouched for by its report."""
    prefix = f"{base.model.base_model_prefix}."
    weights = {n.removeprefix(prefix): base.model.get_parameter(n) for n in base.pretrained}
    tables = (layer for layer in base.model.modules() if isinstance(layer, nn.Embedding))
    padding = {id(table.weight): table.padding_idx for table in tables}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                weight = weights.get(key.removeprefix(prefix))
                if weight is None or list(weight.shape) != file.get_slice(key).get_shape():
                    continue
                stored, row = file.get_tensor(key).to(weight.dtype), padding.get(id(weight))
                if row is not None and not weight[row].equal(stored[row]):
                    weight.data[row] = stored[row]  # Some architectures clear it after loading.
                if not weight.equal(stored):
                    raise BadInput(
                        f"model.hub: once {name} is loaded as {type(base.model).__name__}, its "
                        f"{key} is NaN or differs from the file's. Choose another model."
                    )


@lru_cache(maxsize=1)
def shared_base(sha256: str, folder: Path, name: str, head: Head, dtype: torch.dtype) -> Base:
    """Its weights must never be changed."""
    if dtype == torch.float32:
        folder = in_fp32(folder, sha256)
    return load_base(folder, name, head, dtype)


def untrained_base(folder: Path, name: str, head: Head, dtype: torch.dtype) -> Base:
    """The architecture alone, with weights from PyTorch's global RNG."""
    config, own_code = _configured(folder, name, head)
    with reading(_cannot(name, head)) as transformers:
        auto = getattr(transformers, _AUTO_CLASSES[head.job])
        model = auto.from_config(config, dtype=dtype, trust_remote_code=own_code)
    if head.outputs:
        _require_plain_head(model, head.outputs, name)
    return Base(model)


def load_exported(folder: Path, original: Any) -> Any:
    """Reads back what `original` was saved as."""
    with reading(f"--format hub: {type(original).__name__} cannot read the folder back"):
        return type(original).from_pretrained(folder, use_safetensors=True, local_files_only=True)


def _configured(folder: Path, name: str, head: Head) -> tuple[Any, bool]:
    config, own_code = load_config(folder, name)
    if head.job == "language" and getattr(config, "is_encoder_decoder", False):
        raise BadInput(f"{_cannot(name, head)}: it has an encoder. Choose a decoder-only model.")
    if head.outputs:
        config.id2label = {number: str(number) for number in range(head.outputs)}
        config.num_labels, config.label2id, config.problem_type = head.outputs, None, None
    # Of the several classes that some types have, transformers picks by this list.
    config.architectures = config.architectures or []
    if head.pad_id is not None:
        # A decoder finds a text's last token by it.
        config.pad_token_id = head.pad_id
    return config, own_code


def _cannot(name: str, head: Head) -> str:
    return f"model.hub: {name} cannot be loaded with {_AUTO_CLASSES[head.job]}"


def _encoders(model: Any) -> tuple[str, ...]:
    """How their weights' names begin. `base_model_prefix` alone names no part of a CLIP."""
    from transformers import PreTrainedModel

    children = model.named_children()
    inner = [name for name, child in children if isinstance(child, PreTrainedModel)]
    return tuple(f"{name}." for name in (model.base_model_prefix, *inner))


def head_layers(model: Any) -> dict[str, nn.Module]:
    """A classifier's layers after the encoder, and a BERT's pooler, which served another task."""
    encoders, pooler = _encoders(model), f"{model.base_model_prefix}.pooler"
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and (not name.startswith(encoders) or name in (pooler, f"{pooler}.dense"))
    }


def _require_plain_head(model: Any, outputs: int, name: str) -> None:
    """The head is reset, so whatever else is taken for it would be lost."""
    layers = head_layers(model).values()
    if len(layers) > _MOST_HEAD_LAYERS or all(layer.out_features != outputs for layer in layers):
        raise BadInput(
            f"model.hub: {name} is a {type(model).__name__}, whose head cannot be told from its "
            "pretrained layers. Choose another architecture."
        )


def head_weights(model: Any) -> list[str]:
    layers = head_layers(model).items()
    return [name for prefix, layer in layers for name, _ in layer.named_parameters(prefix)]


def last_layer(model: Any, outputs: int) -> tuple[str, Any]:
    layers = reversed(head_layers(model).items())
    return next((name, layer) for name, layer in layers if layer.out_features == outputs)


def reset_head(model: Any, outputs: int) -> None:
    """At first the last layer sees the encoder's features as they are, and scores them all alike.

    A pretrained or random layer in between would scramble them, and a short run would not recover.
    """
    _, last = last_layer(model, outputs)
    for layer in head_layers(model).values():
        for name, weight in layer.named_parameters():
            weight.data = torch.zeros(weight.shape)
            if name == "weight" and layer is not last:
                nn.init.eye_(weight)
