"""A user's own losses, metrics, models and data, which tests name by `_target_`."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

TAGS = 4


def weighted(output, target, weight: torch.Tensor):
    return F.cross_entropy(output, target, weight=weight)


def masked(output, target):
    """Class 0 is padding."""
    counts = target != 0
    losses = F.cross_entropy(output.movedim(-1, 1), target, reduction="none")
    return (losses * counts).sum() / counts.sum().clamp(min=1)


def dice(output, target):
    """No mean of anything."""
    chances, true = output.softmax(-1), F.one_hot(target.clamp(min=0), output.shape[-1])
    return 1 - (2 * (chances * true).sum(0) / (chances.sum(0) + true.sum(0))).mean()


def f1(output, target):
    said = output.argmax(-1) == 1
    return 2 * (said & (target == 1)).sum() / (said.sum() + (target == 1).sum()).clamp(min=1)


def both_classes(output, target):
    assert len(target.unique()) == 2
    return 1.0


def both_heads(output, target):
    heads = output if isinstance(output, tuple) else (output,)
    return sum(F.cross_entropy(head, target) for head in heads)


class Spread:
    higher_is_better = False

    def __call__(self, output, target):
        return output.std()


class Points(Dataset):
    """One in five is positive, and the examples are sorted by class."""

    def __init__(self, n=50, seed=0, form="pair"):
        random = np.random.default_rng(seed)
        self.y = np.sort(np.arange(n) % 5 == 0).astype(int)
        self.x = (random.normal(size=(n, 4)) + self.y[:, None] * 1.2).astype("float32")
        self.form = form

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        x, y = self.x[i], self.y[i]
        return {
            "pair": (x, y),
            "dict": {"id": i, "file": "a.png", "x": x, "label": y},
            "named": (x, y, f"example-{i}"),
            "numbered": (x, y, i),
            "float": (x, float(y)),
            "column": (x, np.array([y])),
            "one_hot": (x, np.eye(2)[y]),
            "signed": (x, 2 * y - 1),
            "last": (x, 0.5, y),
            "bytes": (np.full((3, 8, 8), 100 * y, np.uint8), y),
        }[self.form]


def loaders():
    points = Points(80)
    return {
        "train": DataLoader(points, 7, sampler=SubsetRandomSampler(range(0, 80, 2))),
        "validation": DataLoader(points, 7, sampler=range(1, 20, 2)),
    }


def conv():
    return nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())


class Named(Dataset):
    """Numbers the classes that its own split has, as ImageFolder does."""

    def __init__(self, names):
        self.classes = list(names)

    def __len__(self):
        return 60

    def __getitem__(self, i):
        label = i % len(self.classes)
        return torch.eye(4)["abcd".index(self.classes[label])], label


def named_subset(names):
    return Subset(Named(names), range(30))


def sentences(n=30, seed=0, form="pair"):
    """Of unlike lengths. Every token has a tag, and every sentence a class."""
    random = np.random.default_rng(seed)
    rows = [torch.from_numpy(random.integers(1, 9, random.integers(2, 9))) for _ in range(n)]
    if form == "pair":
        return [(row, row % (TAGS - 1) + 1) for row in rows]
    masks = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in rows]
    if form == "classes":
        return [row | {"label": row["input_ids"][0] % 2} for row in masks]
    return [row | {"labels": row["input_ids"]} for row in masks]


class Stream(IterableDataset):
    def __init__(self, n=30, seed=0):
        self.rows = sentences(n, seed)

    def __iter__(self):
        return iter(self.rows)


def pad(examples):
    return tuple(pad_sequence(column, batch_first=True) for column in zip(*examples, strict=True))


def pad_with_lengths(examples):
    tokens, tags = pad(examples)
    return tokens, torch.tensor([len(row) for row, _ in examples]), tags[:, 0] - 1


class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(9, TAGS)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 4), nn.GRU(4, TAGS - 1, batch_first=True)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, True, False)
        return self.gru(packed)[1][0]


class NextToken(nn.Module):
    """Takes and gives what a causal model of `transformers` does."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 9)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits, loss = self.embed(input_ids), None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return SimpleNamespace(loss=loss, logits=logits)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(x.flatten(1))


class Softmaxed(Plain):
    def forward(self, x):
        return F.softmax(super().forward(x), 1)


class InADict(Plain):
    def forward(self, x):
        return {"features": x, "logits": super().forward(x)}


class TwoHeads(Plain):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(64, 10)

    def forward(self, x):
        scores = super().forward(x)
        return (scores, self.side(x.flatten(1))) if self.training else scores


class Noted(Plain):
    """Its extra state grows, and decides its output."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        if self.training:
            self.sizes.append(len(x))
        return super().forward(x) * (1 + len(self.sizes) / 10)

    def get_extra_state(self):
        return {"sizes": self.sizes, "last": torch.ones(2)}

    def set_extra_state(self, state):
        self.sizes = state["sizes"]


class Unsaveable(Noted):
    def get_extra_state(self):
        return object()


class BreaksInBackward(Plain):
    def forward(self, x):
        return super().forward(x).sigmoid().mul_(2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.second.weight = self.first.weight
        self.out = nn.Linear(64, 10)

    def forward(self, x):
        return self.out(self.second(self.first(x.flatten(1)).relu()))


def spectral():
    inner = [m for _ in range(4) for m in (nn.utils.spectral_norm(nn.Linear(64, 64)), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *inner, nn.Linear(64, 10))


def wide(classes, width, bias=True):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, classes, bias))


def linear(classes, bias=True):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes, bias))


class Twice(torch.optim.SGD):
    """Like SAM, it insists on a closure although its signature does not."""

    def step(self, closure=None):
        assert closure is not None
        closure()
        closure()
        super().step()
