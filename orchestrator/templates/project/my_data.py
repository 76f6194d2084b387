import math

import torch
from torch.utils.data import Dataset


class Spirals(Dataset[tuple[torch.Tensor, int]]):
    """Points on three interleaved arms. Read your own examples in `__getitem__`."""

    classes = ("first", "second", "third")

    def __init__(self, size: int, noise: float = 0.03) -> None:
        self.size, self.noise = size, noise

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        arm, radius = index % 3, (index + 1) / self.size
        angle = 2 * math.pi * arm / 3 + 4 * radius
        point = radius * torch.tensor([math.cos(angle), math.sin(angle)])
        return point + self.noise * torch.randn(2), arm
