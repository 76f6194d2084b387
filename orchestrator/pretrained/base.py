"""A pretrained model with room for a new head. A process loads it once, and its trials share it."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from orchestrator.errors import BadInput
from orchestrator.pretrained.loading import load_config, reading, require_only_safetensors

Job: TypeAlias = Literal["text", "images", "language"]

_AUTO_CLASSES = {
    "text": "AutoModelForSequenceClassification",
    "images": "AutoModelForImageClassification",
    "language": "AutoModelForCausalLM",
}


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
    new = set(head_weights(model)) if head.outputs else set()
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    names = dict(model.named_parameters()).keys()
    if lacking := sorted(names & absent - new):
        raise BadInput(
            f"{_cannot(name, head)}: its files lack {len(lacking)} weight(s), or have them in "
            f"another shape, such as {lacking[0]}."
        )
    return Base(model, frozenset(names - new))


@lru_cache(maxsize=1)
def shared_base(sha256: str, folder: Path, name: str, head: Head, dtype: torch.dtype) -> Base:
    """Its weights must never be changed."""
    return load_base(folder, name, head, dtype)


def untrained_base(folder: Path, name: str, head: Head, dtype: torch.dtype) -> Base:
    """The architecture alone, with weights from PyTorch's global RNG."""
    config, own_code = _configured(folder, name, head)
    with reading(_cannot(name, head)) as transformers:
        auto = getattr(transformers, _AUTO_CLASSES[head.job])
        return Base(auto.from_config(config, dtype=dtype, trust_remote_code=own_code))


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
        config.label2id, config.problem_type = None, None
    if head.pad_id is not None:
        # A decoder finds a text's last token by it.
        config.pad_token_id = head.pad_id
    return config, own_code


def _cannot(name: str, head: Head) -> str:
    return f"model.hub: {name} cannot be loaded with {_AUTO_CLASSES[head.job]}"


def head_layers(model: Any) -> dict[str, nn.Module]:
    """A classifier's layers after the encoder, and a BERT's pooler, which served another task."""
    inside = f"{model.base_model_prefix}."
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and (not name.startswith(inside) or name.startswith(f"{inside}pooler"))
    }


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
