"""`+exp=cifar` as a plain eager loop, with the images on the card, bf16 and fused SGD.

Usage: FOLDER EPOCHS BATCH_SIZE. It prints each epoch's metrics as JSON, with when it was saved.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peers.fast_cifar import DEVICE, read, shifted


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
    last = Residual(nn.Conv2d(128, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU())
    model = nn.Sequential(*layers, last, nn.Flatten(), nn.Linear(2048, 10))
    return model.to(DEVICE, memory_format=torch.channels_last)


@cache
def load(folder: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Padded images to train on, a tenth to validate with, and the labels of each."""
    x, y = read(sorted(folder.rglob("data_batch_?.bin")))
    std, mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
    x, held = x.sub_(mean).div_(std).bfloat16(), len(x) // 10
    val = x[:held].contiguous(memory_format=torch.channels_last)
    return F.pad(x[held:], (2, 2, 2, 2), "reflect"), y[held:], val, y[:held]


def train(folder: Path, epochs: int, batch_size: int, lr: float) -> Iterator[tuple[dict, tuple]]:
    """Yields each epoch's metrics, and what to save."""
    torch.backends.cudnn.benchmark = True
    (padded, y, val_x, val_y), model = load(folder), network()
    sgd = torch.optim.SGD(model.parameters(), lr, 0.9, 0, 1e-3, nesterov=True, fused=True)
    steps = epochs * math.ceil(len(y) / batch_size)
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        sgd, lr, steps, pct_start=0.25, cycle_momentum=False
    )
    for _ in range(epochs):
        images, order = shifted(padded)
        images[::2] = images[::2].flip(3)
        total = torch.zeros((), device=DEVICE)
        model.train()
        for x, labels in zip(images.split(batch_size), y[order].split(batch_size), strict=True):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = F.cross_entropy(model(x), labels, label_smoothing=0.1)
            loss.backward()
            sgd.step()
            sgd.zero_grad()
            cycle.step()
            total += loss.detach()
        model.eval()
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            scores = torch.cat([model(x) for x in val_x.split(256)]).float()
        metrics = {
            "train_loss": total.item() * epochs / steps,
            "val_loss": F.cross_entropy(scores, val_y).item(),
            "val_err1": 100 * (scores.argmax(1) != val_y).float().mean().item(),
        }
        yield metrics, (model.state_dict(), sgd.state_dict())


if __name__ == "__main__":
    lines = []
    for metrics, state in train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), 0.1):
        torch.save(state, "state.pt")
        lines.append(metrics | {"time": time.time()})
    print(json.dumps(lines))
