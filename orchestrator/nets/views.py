"""`model.views`: outside training, a model averages over mirrored and shifted images."""

import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.errors import BadInput
from orchestrator.nets.shapes import Shape, describe


class Mirrored(nn.Sequential):
    """Two views: the image and its mirror image."""

    def forward(self, input: Tensor) -> Tensor:
        return self._once(input) if self.training else self.averaged(input)

    def averaged(self, images: Tensor) -> Tensor:
        return (self._once(images) + self._once(images.flip(3))) / 2

    def _once(self, images: Tensor) -> Tensor:
        scores: Tensor = nn.Sequential.forward(self, images)  # type: ignore[no-untyped-call]
        return scores


class MirroredAndShifted(Mirrored):
    """Six views. The four that are shifted by a pixel count half as much as the others."""

    def averaged(self, images: Tensor) -> Tensor:
        padded = F.pad(images, (1, 1, 1, 1), "reflect")
        one_way, other_way = padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]
        shifted = super().averaged(one_way) + super().averaged(other_way)
        return super().averaged(images) / 2 + shifted / 4


def with_views(layers: nn.Sequential, views: int, source: Shape, output: Shape) -> nn.Module:
    """The weights keep their names, so that a trained model can be given views."""
    if views == 1:
        return layers
    takes_images = isinstance(source, tuple) and len(source) == 3 and min(source[1:]) > 1
    if not (takes_images and isinstance(output, tuple) and len(output) == 1):
        raise BadInput(
            "model.views: it needs a network from images to a row of scores, and this one goes "
            f"from {describe(source)} to {describe(output)}."
        )
    if isinstance([*layers.modules()][-1], nn.Softmax | nn.LogSoftmax):
        raise BadInput("model.views: it averages plain scores. Remove the final softmax.")
    return (Mirrored if views == 2 else MirroredAndShifted)(*layers)
