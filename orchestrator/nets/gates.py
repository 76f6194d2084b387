"""The products and differences that gated cells are written with."""

from torch import Tensor, nn

from orchestrator.nets.lists import AddTable
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Site


class MultiplyModule(nn.Module):
    def forward(self, inputs: list[Tensor]) -> Tensor:
        product = inputs[0]
        for factor in inputs[1:]:
            product = product * factor
        return product


class SubtractModule(nn.Module):
    def forward(self, inputs: list[Tensor]) -> Tensor:
        difference = inputs[0]
        for term in inputs[1:]:
            difference = difference - term
        return difference


@LAYERS.register("multable", "subtable")
class Gate(AddTable):
    def build(self, shape: Shape, site: Site) -> Built:
        _, output = super().build(shape, site)
        return MultiplyModule() if self.type == "multable" else SubtractModule(), output
