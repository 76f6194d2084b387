"""Peers D and E, on the cifar network. Prints when each epoch began and ended.

D (`loader`): the usual DataLoader, which augments one image at a time.
E (`bare`): the limit, a channels-last loop over ready tensors, with orchestrator's allocator
settings.
"""

import json
import random
import sys
import time
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from orchestrator.api.request import Request
from orchestrator.api.training import validated
from orchestrator.training.hardware import claim


class Augmented(Dataset[tuple[Tensor, int]]):
    """What torchvision's RandomCrop, RandomHorizontalFlip, ToTensor and Normalize do."""

    def __init__(self, path: str) -> None:
        with np.load(path) as arrays:
            self.images, self.labels = arrays["x_train"], arrays["y_train"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.fromarray(np.pad(self.images[index], ((2, 2), (2, 2), (0, 0)), "reflect"))
        left, top = random.randint(0, 4), random.randint(0, 4)
        image = image.crop((left, top, left + 32, top + 32))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
        return (pixels - 0.47) / 0.25, int(self.labels[index])


def main(kind: str, path: str, epochs: int) -> None:
    config, data = validated(Request(["+exp=cifar"]).tree()), Augmented(path)
    model = config.model.build((3, 32, 32), 10).module
    batches: Iterable[tuple[Tensor, Tensor]] = DataLoader(data, 128, shuffle=True)
    if kind == "bare":
        claim(torch.get_num_threads(), gpu=False)
        model.to(memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    optimiser = config.optim.build(model.parameters(), torch.device("cpu"))
    spans = []
    for epoch in range(1, epochs + 1):
        began = time.time()
        for images, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            optimiser.step()
        spans.append((began, time.time()))
        print(f"epoch {epoch}/{epochs}", file=sys.stderr)
    print(json.dumps(spans))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
