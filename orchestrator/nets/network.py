"""The `model` section of a config, and the network that it builds."""

from dataclasses import dataclass

from pydantic import Field
from torch import nn

from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import Row, Site, Spec, count_parameters
from orchestrator.schema import Config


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

    def build(self, input_shape: Shape, auto_size: int | None = None) -> Network:
        """`auto_size` is what `nop: auto` stands for. Weights come from PyTorch's global RNG."""
        site = Site("model.layers", auto_size)
        module, output_shape = site.chain(self.layers, input_shape)
        return Network(module, input_shape, output_shape, site.rows)
