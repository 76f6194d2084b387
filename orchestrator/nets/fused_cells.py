"""`rnn`, `gru` and `lstm`, on PyTorch's fused kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from orchestrator.nets.memory import recall, remember
from orchestrator.nets.scanning import Role, Scan, require_lengths
from orchestrator.nets.shapes import Shape
from orchestrator.nets.spec import LAYERS, Built, Site, Size
from orchestrator.schema import Count


class FusedCell(nn.Module):
    # PyTorch puts the levels first, whatever `batch_first` says.
    STATE_BATCH_AXIS = 1

    def __init__(self, kernel: nn.RNNBase) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, sequences: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        states, paired = recall(self), isinstance(self.kernel, nn.LSTM)
        initial = None if states is None else tuple(states) if paired else states[0]
        has_dropout = self.training and self.kernel.dropout and not sequences[0].is_cpu
        with _without_cudnn() if has_dropout else nullcontext():
            output, final = self._where_supported(sequences[0], initial)
        remember(self, final if paired else [final])
        return [output]

    def _where_supported(self, x: Tensor, initial: Any) -> Any:
        """Not every device has these kernels in half precision, and PyTorch does not fall back."""
        device = x.device.type
        supported = device == "cuda" and torch.get_autocast_dtype(device) == torch.float16
        if torch.is_autocast_enabled(device) and not supported:
            with torch.autocast(device, enabled=False):
                return self.kernel(x.float(), initial)
        return self.kernel(x, initial)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN keeps one state of dropout for the card, which trials would draw from in turn."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@LAYERS.register("gru", "lstm")
class Fused(Scan):
    nop: Size
    nip: Count | None = None
    bias: bool = True

    def kernel(self, nip: int, nop: int, **options: Any) -> nn.RNNBase:
        return (nn.LSTM if self.type == "lstm" else nn.GRU)(nip, nop, **options)

    def build(self, shape: Shape, site: Site) -> Built:
        roles: list[Role] = ["sequence"]
        if isinstance(shape, list) and len(shape) == 2:
            shape, lengths = site.tensors(shape)
            require_lengths(lengths, site)
            roles.append("lengths")
        steps, nip = site.tensor(shape, "T,C")
        site.agree(shape, nip=(self.nip, nip))
        nop = site.size(self.nop)
        output = self.widened((nop,))
        # A stack that runs in one direction is a single kernel call.
        levels, fused = (self.depth, 1) if self.direction == "both" else (1, self.depth)
        options = {"num_layers": fused, "dropout": self.dropout * (fused > 1), "bias": self.bias}
        cells: list[nn.Module] = [
            FusedCell(self.kernel(output[0] if level else nip, nop, batch_first=True, **options))
            for level in range(levels)
            for _ in self.reversals
        ]
        return self.assemble(cells, roles, steps, [output], site)


@LAYERS.register("rnn")
class Elman(Fused):
    activation: Literal["tanh", "relu"] = "tanh"

    def kernel(self, nip: int, nop: int, **options: Any) -> nn.RNNBase:
        return nn.RNN(nip, nop, nonlinearity=self.activation, **options)
