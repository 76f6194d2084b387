"""`binned_fc`: a first layer that also sees where each number lies among its training values.

The bins are the piecewise linear encoding of Gorishniy, Rubachev and Babenko (2022).
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from orchestrator.nets.dense import FullyConnected
from orchestrator.nets.fitted import FittedLayer, require_first
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Site
from orchestrator.schema import Positive

_ROWS_TO_FIT_ON = 20_000
# Wide inputs get fewer bins each, so that the layer stays quick.
_MOST_BINS_IN_ALL = 4096
# The height of one bin's ramp. With higher ones, small tables overfit sooner.
_RISE = 0.5


class BinnedLinear(FittedLayer):
    """The bins' weights start at zero, so training begins with a plain linear layer."""

    middles: Tensor
    slopes: Tensor
    clip: Tensor

    def __init__(self, linear: nn.Linear, bins: int, clip: float) -> None:
        super().__init__()
        outputs, features = linear.weight.shape
        self.weight, self.bias = linear.weight, linear.bias
        self.bin_weight = nn.Parameter(torch.zeros(outputs, features * bins))
        self.register_buffer("middles", torch.zeros(features, bins))
        self.register_buffer("slopes", torch.zeros(features, bins))
        self.register_buffer("clip", torch.tensor(clip))

    def forward(self, x: Tensor) -> Tensor:
        ramps = ((x[..., None] - self.middles) * self.slopes).clamp(-_RISE / 2, _RISE / 2)
        direct = F.linear(x.clamp(-self.clip, self.clip), self.weight, self.bias)
        return direct + F.linear(ramps.flatten(-2), self.bin_weight)

    def fit(self, batches: Iterable[Tensor]) -> None:
        sample, rows = [], 0
        for batch in batches:
            sample.append(batch.flatten(0, -2))
            if (rows := rows + len(sample[-1])) >= _ROWS_TO_FIT_ON:
                break
        places = torch.linspace(0, rows - 1, self.middles.shape[1] + 1).round().long()
        edges = torch.cat(sample).float().sort(0).values[places].T
        widths = edges.diff()
        self.middles.copy_(edges[:, :-1] + widths / 2)
        # A column with few values, such as a category's, leaves most of its bins empty.
        self.slopes.copy_(torch.where(widths > 1e-6, _RISE / widths, 0))

    def neutral_state(self) -> dict[str, Tensor]:
        return {
            "bin_weight": torch.zeros_like(self.bin_weight),
            "middles": self.middles,
            "slopes": self.slopes,
            "clip": torch.full_like(self.clip, torch.finfo(self.clip.dtype).max),
        }


@LAYERS.register("binned_fc")
class BinnedFullyConnected(FullyConnected):
    bins: int = Field(default=16, ge=1, le=256)
    clip: Positive = 3.0

    def build(self, shape: Shape, site: Site) -> Built:
        require_first(site, "binned_fc")
        linear, output = super().build(shape, site)
        assert isinstance(linear, nn.Linear)
        bins = min(self.bins, max(_MOST_BINS_IN_ALL // linear.in_features, 1))
        return BinnedLinear(linear, bins, self.clip), output
