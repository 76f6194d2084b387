"""`embedding`: a learned vector for each token."""

import torch
from torch import Tensor, nn

from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Layer, Site, Size
from orchestrator.schema import Count


class EmbeddingModule(nn.Embedding):
    def __init__(self, tokens: int, features: int, path: str) -> None:
        super().__init__(tokens, features)
        self.path = path

    def forward(self, input: Tensor) -> Tensor:
        # Arrays arrive as floats, and rounding standardised ones would go unnoticed.
        if input.is_floating_point() and not torch.compiler.is_compiling():
            wrong = input[(input != input.floor()) | (input < 0) | (input >= self.num_embeddings)]
            if len(wrong):
                raise BadInput(
                    f"{self.path}: needs whole numbers from 0 to {self.num_embeddings - 1}, but "
                    f"{float(wrong[0]):g} came in. Set nip to the number of tokens, and "
                    "data.standardise=false."
                )
        return super().forward(input.long())


@LAYERS.register("embedding")
class Embedding(Layer):
    nop: Count
    # The number of tokens.
    nip: Size = "auto"

    def build(self, shape: Shape, site: Site) -> Built:
        (steps,) = site.tensor(shape, "T")
        return EmbeddingModule(site.size(self.nip, "nip"), self.nop, site.path), (steps, self.nop)
