"""The `model` section of a config, and the network that it builds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_serializer, model_validator
from torch import nn

from orchestrator.nets.limits import require_shallow, within_memory
from orchestrator.nets.own import OwnModel
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import Row, Site, Spec, count_parameters
from orchestrator.nets.views import with_views
from orchestrator.schema import Config
from orchestrator.trees import TARGET


@dataclass(frozen=True)
class Network:
    module: nn.Module
    input_shape: Shape
    output_shape: Shape
    rows: list[Row]

    @property
    def parameters(self) -> int:
        return count_parameters(self.module)


class ModelConfig(Config):
    layers: list[Spec] = Field(min_length=1)
    views: Literal[1, 2, 6] = Field(default=1, exclude_if=lambda views: views == 1)

    @model_validator(mode="before")
    @classmethod
    def _own_or_shallow(cls, given: Any) -> Any:
        if isinstance(given, dict):
            if TARGET in given:
                return {"layers": [OwnModel.model_validate(given)]}
            require_shallow(given.get("layers"))
        return given

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Any], Any]) -> Any:
        return self.layers[0].to_tree() if isinstance(self.layers[0], OwnModel) else dump(self)

    def build(self, input_shape: Shape, auto_size: int | None = None) -> Network:
        """`auto_size` is what `nop: auto` stands for. Weights come from PyTorch's global RNG."""
        return within_memory(lambda: self._build(input_shape, auto_size))

    def _build(self, input_shape: Shape, auto_size: int | None) -> Network:
        if isinstance(own := self.layers[0], OwnModel):
            whole, shape = own.build(input_shape, Site("model", auto_size))
            row = Row("model", own.type, 0, shape, count_parameters(whole))
            return Network(whole, input_shape, shape, [row])
        site = Site("model.layers", auto_size)
        layers, output_shape = site.chain(self.layers, input_shape)
        module = with_views(layers, self.views, input_shape, output_shape)
        return Network(module, input_shape, output_shape, site.rows)
