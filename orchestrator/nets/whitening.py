"""`whiten`: a first layer that decorrelates small patches of the training images."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.nets.fitted import FittedLayer, require_first
from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Count, Positive

_IMAGES_TO_FIT_ON = 5000
_MOST_PATCH_VALUES = 1024


class Whitening(FittedLayer):
    """Each filter comes with its negative, so that an activation after it loses nothing."""

    filters: Tensor

    def __init__(self, channels: int, side: int, stride: int, eps: float) -> None:
        super().__init__()
        self.side, self.stride, self.eps = side, stride, eps
        plain = torch.eye(channels * side**2).view(-1, channels, side, side)
        self.register_buffer("filters", torch.cat([plain, -plain]))
        self.bias = nn.Parameter(torch.zeros(len(self.filters)))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters, self.bias, self.stride)

    def fit(self, batches: Iterable[Tensor]) -> None:
        moments, images = [], 0
        for batch in batches:
            patches = F.unfold(batch.double(), self.side, stride=self.side).mT.flatten(0, 1)
            moments.append(patches.T @ patches * (len(batch) / len(patches)))
            if (images := images + len(batch)) >= _IMAGES_TO_FIT_ON:
                break
        variances, directions = torch.linalg.eigh(sum(moments) / images)
        rows = (directions / (variances.clamp(min=0) + self.eps).sqrt()).T
        self.filters.copy_(torch.cat([rows, -rows]).reshape_as(self.filters))


@LAYERS.register("whiten")
class Whiten(Layer):
    kw: Count = 2
    dw: Count = 1
    # Added to each variance, so that directions in which images hardly vary are not blown up.
    eps: Positive = 5e-4

    def build(self, shape: Shape, site: Site) -> Built:
        channels, *sides = site.tensor(shape, "C,H,W")
        require_first(site, "whiten")
        if self.kw > min(sides) or channels * self.kw**2 > _MOST_PATCH_VALUES:
            site.fail(
                f"a patch must fit in the input {describe(shape)}, and hold at most "
                f"{_MOST_PATCH_VALUES:,} values. Use a smaller one.",
                "kw",
            )
        module = Whitening(channels, self.kw, self.dw, self.eps)
        return module, (len(module.filters), *((side - self.kw) // self.dw + 1 for side in sides))
