"""Sweeps that fuse, and their unfused twins, for tests on any device."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import QUICK, history, weights

SWEEP = ("-m", *QUICK, "data.limit=70", "train.batch_size=16", "train.epochs=2")
DENSE = (
    "model.layers=[{type:flatten},{type:fc,nop:16,bias:false},{type:bn},{type:tanh},{type:dropout},"
    "{type:residual,layers:[{type:fc,nop:8},{type:gelu}]},{type:fc,nop:auto},{type:logsoftmax}]"
)
CONVOLUTIONAL = (
    "model.layers=[{type:conv,nop:4,kw:3,bias:false},{type:spatialbn},{type:relu},{type:dropout},"
    "{type:maxp,kw:2},{type:conv,nop:6,kw:3},{type:elu},{type:avgp,kw:2},{type:flatten},"
    "{type:dropout,ratio:0.1},{type:fc,nop:auto}]"
)
SGD = ("optim.momentum=0,0.9", "optim.nesterov=false,true", "optim.weight_decay=0.01")
ADAMW = ("optim=adamw", "optim.momentum=0.5,0.9", "optim.lr=0.01,0.001")
EXTRAS = ("schedule=cosine", "train.clip_norm=1", "task.label_smoothing=0.1", "data.augment.crop=1")

SOURCE = """
import random

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.calls, self.projection = quirk, 0, torch.randn(8)
        self.first, self.norm, self.last = nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 10)
        self.one, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.one.weight
        self.gain, self.wide = nn.Parameter(torch.tensor(0.5)), nn.Upsample(scale_factor=20)
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        if self.quirk == "wide":
            x = self.wide(x)[:, :, ::20, ::20]
        x = F.dropout(self.norm(self.first(x.flatten(1))), 0.2, self.training)
        x = x + self.gain * self.tied(self.one(x).tanh())
        if self.quirk == "counts":
            self.calls += 1
        if self.quirk == "draws" and random.random() > 2:
            x = -x
        if self.quirk == "noisy":
            x = x + torch.randn_like(x)
        if self.quirk == "branches" and x.mean() > 0:
            x = -x
        return self.last(x * self.projection if self.quirk == "projects" else x)
"""


def own_model(quirk="plain"):
    Path("project").mkdir(exist_ok=True)
    Path("project", "quirks.py").write_text(SOURCE)
    return "--config-dir", "project", f"model={{_target_:quirks.Net,quirk:{quirk}}}"


def table(label):
    rows = np.random.default_rng(0).normal(size=(90, 3))
    lines = [f"{a:.3f},{'xyz'[int(b > 0)]},{3 * a + c:.3f},{a > b}" for a, b, c in rows]
    Path("rows.csv").write_text("\n".join(["size,kind,price,sold", *lines]))
    return "+exp=table", "data.path=rows.csv", f"data.label={label}"


WORK = {
    "table": lambda: table("sold"),
    "regression": lambda: table("price"),
    "own module": lambda: (*own_model(), "train.clip_norm=1"),
    "untested layers": lambda: (
        "model.layers=[{type:whiten},{type:groupnorm,groups:2},{type:mish},{type:flatten},"
        "{type:fc,nop:auto},{type:scale,factor:0.1}]",
        "data.augment.flip=alternate",
    ),
}


def sweep_words(*words):
    """An experiment among the words takes the place of the digits."""
    has_own = any(word.startswith("+exp=") for word in words)
    return [*(word for word in SWEEP if not (has_own and word.startswith("+exp="))), *words]


def fused_sweep(cli, *words):
    done = cli(*sweep_words(*words), "--json")
    assert done.status == 0, done.err
    assert done.json["fusion"]["width"] > 1, done.json["fusion"]
    assert "one by one" not in done.err
    return done.json


def assert_twins(member, twin):
    assert (member["params"], member["status"]) == (twin["params"], twin["status"])
    for ours, theirs in zip(history(member), history(twin), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    torch.testing.assert_close(weights(member), weights(twin), atol=1e-4, rtol=0)
    states = [load_file(t["checkpoints"]["last"] + "/state.safetensors") for t in (member, twin)]
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def assert_all_twins(cli, *words):
    fused, alone = fused_sweep(cli, *words), cli.ok(*sweep_words(*words), "sweep.fuse=off")
    for member, twin in zip(fused["trials"], alone["trials"], strict=True):
        assert_twins(member, twin)
