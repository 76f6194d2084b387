"""`model.lora`: low-rank adapters (Hu et al., 2021) train in place of the pretrained weights."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from orchestrator.errors import BadInput, suggest
from orchestrator.pretrained.base import head_layers
from orchestrator.pretrained.loading import reading
from orchestrator.schema import Config, Count, Fraction, Positive, Text

Names = Annotated[list[Text], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class Lora(Config):
    rank: Count = 8
    # By default twice the rank, so that a sweep over the rank keeps the adapters' scale.
    alpha: Positive | None = None
    dropout: Fraction = 0.0
    # The ends of the adapted layers' names, or `all`. By default peft's choice for the model.
    targets: Names = []

    def adapt(self, model: Any) -> None:
        """Leaves only the adapters trainable."""
        with reading("model.lora: the model cannot be adapted"):
            import peft

            config = peft.LoraConfig(
                r=self.rank,
                lora_alpha=self.alpha or 2 * self.rank,  # type: ignore[arg-type]
                lora_dropout=self.dropout,
                target_modules=self._layers(model),
            )
            # It warns as it corrects its own setting for GPT-2's transposed weights.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                peft.inject_adapter_in_model(config, model)
        # peft gives them the type of the base, and bf16 would round their updates away.
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def _layers(self, model: Any) -> list[str]:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL
        from torch.nn import Linear
        from transformers.pytorch_utils import Conv1D

        head = head_layers(model)
        layers = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, Linear | Conv1D) and name not in head
        ]
        if not layers:
            raise BadInput("model.lora: this model has no linear layers. Set model.lora=null.")

        def named(ends: Sequence[str]) -> list[str]:
            return [name for name in layers if any(f".{name}".endswith(f".{e}") for e in ends)]

        if self.targets == ["all"]:
            return layers
        for end in self.targets:
            if not named([end]):
                choices = {"all", *(name.rpartition(".")[2] for name in layers)}
                raise BadInput(
                    f"model.lora.targets: no linear layer is named '{end}'. {suggest(end, choices)}"
                )
        return named(self.targets or USUAL.get(model.config.model_type, [])) or layers


def merge_adapters(model: Any) -> None:
    """Adds each adapter to the weights of its layer, and takes it out."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge(safe_merge=True)
            model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)
