"""Normalisation layers."""

from pydantic import Field
from torch import nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Count, Positive


def fewest_rows(model: nn.Module) -> int:
    """That a worker can train on: batch norm needs two."""
    return 1 + any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in model.modules())


class Norm(Layer):
    nip: Count | None = None
    eps: Positive = 1e-5
    affine: bool = True


@LAYERS.register("bn", "spatialbn")
class BatchNorm(Norm):
    momentum: float = Field(default=0.1, ge=0, le=1)
    # Without it, only the shift is learnt.
    learn_scale: bool = True
    wi: Count | None = None
    hi: Count | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        spatial = self.type == "spatialbn"
        if not isinstance(shape, list) and len(shape) == (1 if spatial else 3):
            site.fail(
                f"{self.type} does not fit the input Nx{describe(shape)}. bn takes N,F and "
                "spatialbn takes N,C,H,W.",
                "type",
            )
        channels, height, width, *_ = *site.tensor(shape, "C,H,W" if spatial else "F"), 1, 1
        site.agree(shape, nip=(self.nip, channels), hi=(self.hi, height), wi=(self.wi, width))
        kind = nn.BatchNorm2d if spatial else nn.BatchNorm1d
        module = kind(channels, self.eps, self.momentum, self.affine)
        if self.affine:
            module.weight.requires_grad_(self.learn_scale)
        return module, shape


@LAYERS.register("layernorm")
class LayerNorm(Norm):
    def build(self, shape: Shape, site: Site) -> Built:
        dims = site.tensor(shape, "F", "T,F", "C,H,W")
        normalised = dims if len(dims) == 3 else dims[-1:]
        site.agree(shape, nip=(self.nip, normalised[0]))
        return nn.LayerNorm(list(normalised), self.eps, self.affine), shape


@LAYERS.register("groupnorm")
class GroupNorm(Norm):
    groups: Count

    def build(self, shape: Shape, site: Site) -> Built:
        channels = site.tensor(shape, "F", "C,H,W")[0]
        site.agree(shape, nip=(self.nip, channels))
        if channels % self.groups:
            site.fail(f"{self.groups} must divide the channels of {describe(shape)}.", "groups")
        return nn.GroupNorm(self.groups, channels, self.eps, self.affine), shape
