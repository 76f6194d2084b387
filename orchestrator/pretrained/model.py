"""The `model` section for a pretrained model, and the module that it builds."""

import math
from collections.abc import Collection
from typing import Literal, Self

import torch
from pydantic import model_validator

from orchestrator.errors import BadInput
from orchestrator.pretrained.base import (
    Base,
    Head,
    head_layers,
    load_base,
    reset_head,
    shared_base,
    untrained_base,
)
from orchestrator.pretrained.files import Files, unpacked
from orchestrator.pretrained.language_model import LanguageModel
from orchestrator.pretrained.loading import load_config
from orchestrator.pretrained.lora import Lora
from orchestrator.pretrained.module import Pretrained, PretrainedForText
from orchestrator.pretrained.source import Source
from orchestrator.schema import Positive

_MOST_HEAD_LR_SCALE = 40.0


class HubModel(Source):
    lora: Lora | None = None
    # false takes only the architecture, to compare with training from scratch.
    pretrained: bool = True
    # Of the frozen weights. Those that train are always fp32.
    dtype: Literal["fp32", "bf16"] = "fp32"
    gradient_checkpointing: bool = False
    # The rate of a classifier's last layer, as a multiple of optim.lr.
    head_lr_scale: Positive | Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _half_needs_adapters(self) -> Self:
        if self.dtype == "bf16" and self.lora is None:
            raise ValueError(
                "dtype=bf16 is for the frozen weights under model.lora, since small updates would "
                "be rounded away. To compute in bf16, set train.precision=bf16."
            )
        return self

    def build(
        self, files: Files, head: Head, saved: Collection[str] = (), shared: bool = True
    ) -> Pretrained:
        """`saved` names the weights that a checkpoint is going to supply.

        A `shared` base stays in memory for the next trial.
        """
        base = self._base(files, head, saved, shared)
        if head.job != "images":
            from orchestrator.pretrained.cpu_linear import keep_few_kernels

            keep_few_kernels()
        model = base.twin()
        if head.outputs:
            reset_head(model, head.outputs)
        if self.lora:
            self.lora.adapt(model)
            for name, layer in head_layers(model).items() if head.outputs else ():
                layer.requires_grad_(".pooler" not in name)
        if self.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise BadInput(f"model.gradient_checkpointing: {self.hub} does not support it.")
            model.activation_checkpointing_enable()
        kind = {"text": PretrainedForText, "language": LanguageModel}.get(head.job, Pretrained)
        module = kind(model, base.pretrained, half=self.dtype == "bf16")
        module.own(saved)
        return module

    def head_rate(self, outputs: int) -> float:
        """The more classes there are, the further apart their scores must move."""
        if self.head_lr_scale == "auto":
            return min(4 * math.sqrt(outputs), _MOST_HEAD_LR_SCALE)
        return self.head_lr_scale

    def _base(self, files: Files, head: Head, saved: Collection[str], shared: bool) -> Base:
        dtype = torch.bfloat16 if self.dtype == "bf16" else torch.float32
        with unpacked(files) as copy:
            load_config(copy, self.hub)  # Asks for trust, even if the base is loaded already.
            whole = False
            if saved:
                with torch.device("meta"):
                    outline = untrained_base(copy, self.hub, head, dtype).model
                whole = dict(outline.named_parameters()).keys() <= set(saved)
            if whole or not self.pretrained:
                return untrained_base(copy, self.hub, head, dtype)
        if shared and self.sha256:
            return shared_base(self.sha256, self.folder(), self.hub, head, dtype)
        return load_base(self.folder(), self.hub, head, dtype)
