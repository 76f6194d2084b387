"""`bins`: a first layer that spreads each number over the quantiles of its training values.

This is the piecewise linear encoding of Gorishniy, Rubachev and Babenko (2022).
"""

from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor

from orchestrator.nets.fitted import FittedLayer, require_first
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Layer, Site

_ROWS_TO_FIT_ON = 20_000


class Binning(FittedLayer):
    """Each output says how far a number has come through one bin, from -1/2 to 1/2."""

    middles: Tensor
    slopes: Tensor

    def __init__(self, features: int, bins: int) -> None:
        super().__init__()
        self.register_buffer("middles", torch.zeros(features, bins))
        self.register_buffer("slopes", torch.ones(features, bins))

    def forward(self, x: Tensor) -> Tensor:
        return ((x[..., None] - self.middles) * self.slopes).clamp(-0.5, 0.5).flatten(1)

    def fit(self, batches: Iterable[Tensor]) -> None:
        sample, rows = [], 0
        for batch in batches:
            sample.append(batch)
            if (rows := rows + len(batch)) >= _ROWS_TO_FIT_ON:
                break
        places = torch.linspace(0, rows - 1, self.middles.shape[1] + 1).round().long()
        edges = torch.cat(sample).float().sort(0).values[places].T
        widths = edges.diff()
        self.middles.copy_(edges[:, :-1] + widths / 2)
        # A column with few values, such as a category's, leaves most of its bins empty.
        self.slopes.copy_(torch.where(widths > 1e-6, 1 / widths, 0))


@LAYERS.register("bins")
class Bins(Layer):
    bins: int = Field(default=16, ge=1, le=256)

    def build(self, shape: Shape, site: Site) -> Built:
        (features,) = site.tensor(shape, "F")
        require_first(site, "bins")
        return Binning(features, self.bins), (features * self.bins,)
