"""`transformer`: pre-norm blocks of self-attention, with rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.nets.shapes import Shape, describe
from orchestrator.nets.spec import LAYERS, Built, Layer, Site
from orchestrator.schema import Count, Fraction

_LONGEST_WAVE = 10_000.0


class TransformerBlock(nn.Module):
    def __init__(self, features: int, layer: "Transformer") -> None:
        super().__init__()
        self.heads, self.causal = layer.heads, layer.causal
        hidden = layer.hidden or 4 * features
        self.norm = nn.LayerNorm(features)
        self.qkv = nn.Linear(features, 3 * features)
        self.mix = nn.Linear(features, features)
        self.mlp = nn.Sequential(
            nn.LayerNorm(features),
            nn.Linear(features, hidden),
            nn.GELU(),
            nn.Linear(hidden, features),
        )
        self.dropout = nn.Dropout(layer.dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        queries, keys = _rotated(qkv[:2])
        attended = F.scaled_dot_product_attention(queries, keys, qkv[2], is_causal=self.causal)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        output: Tensor = x + self.dropout(self.mlp(x))
        return output


def _rotated(x: Tensor) -> Tensor:
    """Turns pairs of features by angles that grow with time, so that attention sees distances."""
    steps, pairs = x.shape[-2], x.shape[-1] // 2
    speeds = _LONGEST_WAVE ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = torch.arange(steps, device=x.device)[:, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


@LAYERS.register("transformer")
class Transformer(Layer):
    heads: Count = 4
    # The width of the feed-forward part. By default, four times the input's.
    hidden: Count | None = None
    depth: Count = 1
    dropout: Fraction = 0.0
    causal: bool = True
    nip: Count | None = None

    def build(self, shape: Shape, site: Site) -> Built:
        _, features = site.tensor(shape, "T,C")
        site.agree(shape, nip=(self.nip, features))
        if features % (2 * self.heads):
            site.fail(
                f"{self.heads} head(s) need a multiple of {2 * self.heads} features, but "
                f"{describe(shape)} came in.",
                "heads",
            )
        return nn.Sequential(*(TransformerBlock(features, self) for _ in range(self.depth))), shape
