"""Peer F: the recipe of `+exp=cifar_fast` as one plain script, written only for speed.

It holds the network and all the images in fp16 on the GPU, and saves and validates nothing.
Usage: python -m peers.fast_cifar FOLDER_OF_BINARY_BATCHES EPOCHS BATCH_SIZE. It prints JSON.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read(files):
    rows = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, 3073) for file in files])
    rows = torch.from_numpy(rows).to(DEVICE)
    return rows[:, 1:].reshape(-1, 3, 32, 32).float(), rows[:, 0].long()


def conv(inputs, outputs):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer.half()


def norm(width):
    layer = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    layer.weight.requires_grad_(False)
    return [layer, nn.GELU()]


def network(images):
    patches = F.unfold(images[:5000].float(), 2).mT.flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
    first, head = nn.Conv2d(3, 24, 2).half(), nn.Linear(256, 10, bias=False).half()
    first.weight.requires_grad_(False).copy_(torch.cat([filters, -filters]))
    nn.init.zeros_(first.bias)
    nn.init.normal_(head.weight)
    layers = [first, nn.GELU()]
    for inputs, width in ((24, 64), (64, 256), (256, 256)):
        layers += [conv(inputs, width), nn.MaxPool2d(2), *norm(width)]
        layers += [conv(width, width), *norm(width)]
    model = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), head)
    return model.to(DEVICE, memory_format=torch.channels_last)


@torch.no_grad()
def muon_step(filters, velocities, rate):
    for weight, velocity in zip(filters, velocities, strict=True):
        x = weight.grad.add(velocity.mul_(0.6).add_(weight.grad), alpha=0.6).flatten(1).bfloat16()
        x = x / (x.norm() + 1e-7)
        for _ in range(3):
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
        weight.mul_(len(weight) ** 0.5 / weight.norm()).add_(x.view(weight.shape), alpha=-rate)


def shifted(padded):
    """A random 32x32 window of each image, in a random order."""
    order = torch.randperm(len(padded), device=DEVICE)
    down, across = torch.randint(5, (2, len(padded)), device=DEVICE)
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1)
    return windows[order, :, down, across].contiguous(memory_format=torch.channels_last), order


@torch.no_grad()
def accuracy(model, images, labels):
    def mirrored(x):
        return model(x) + model(x.flip(3))

    right = 0
    for x, y in zip(images.split(2000), labels.split(2000), strict=True):
        padded = F.pad(x, (1, 1, 1, 1), "reflect")
        scores = 2 * mirrored(x) + mirrored(padded[..., :32, :32]) + mirrored(padded[..., 2:, 2:])
        right += (scores.argmax(1) == y).sum().item()
    return 100 * right / len(labels)


def main(folder, epochs, batch_size):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    x, y = read(sorted(folder.rglob("data_batch_?.bin")))
    test_x, test_y = read(folder.rglob("test_batch.bin"))
    std, mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
    x, test_x = (((images - mean) / std).half() for images in (x, test_x))
    model = network(x)
    compiled = torch.compile(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    filters = [weight for weight in trained if weight.dim() == 4]
    velocities = [torch.zeros_like(weight) for weight in filters]
    biases = [weight for weight in trained if weight.dim() == 1]
    steps = len(x) // batch_size
    # Each group's weights, its first rate, and the epochs in which that falls to zero.
    groups = [(biases[:1], 0.053, 3), (biases[1:], 0.053, epochs), (trained[-1:], 0.67, epochs)]
    settings = [{"params": weights, "weight_decay": 0.004 / lr} for weights, lr, _ in groups]
    sgd = torch.optim.SGD(settings, momentum=0.85, nesterov=True, fused=True)
    x = torch.where(torch.rand(len(x), 1, 1, 1, device=DEVICE) < 0.5, x.flip(3), x)
    padded, seconds = F.pad(x, (2, 2, 2, 2), "reflect"), []
    for epoch in range(epochs):
        began = time.perf_counter()
        images, order = shifted(padded.flip(3) if epoch % 2 else padded)
        batches = zip(images.split(batch_size), y[order].split(batch_size), strict=True)
        for step, (inputs, labels) in enumerate(batches, epoch * steps):
            scores = compiled(inputs) / 256
            F.cross_entropy(scores, labels, label_smoothing=0.2, reduction="sum").backward()
            for group, (_, lr, length) in zip(sgd.param_groups, groups, strict=True):
                group["lr"] = lr * max(1 - step / (length * steps), 0)
            sgd.step()
            muon_step(filters, velocities, 0.24 * (1 - step / (epochs * steps)))
            model.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - began)
    speed = len(x) / float(np.median(seconds))
    print(json.dumps({"accuracy": accuracy(model.eval(), test_x, test_y), "speed": speed}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
