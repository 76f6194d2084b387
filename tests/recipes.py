"""Small runs of every kind, for tests that cut an epoch short or share it among workers."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from orchestrator.run.recorder import Recorder
from tests.support import history, weights

EVERY_STEP = "checkpoint.every_minutes=1e-12"

SOURCE = """
import collections
import multiprocessing
import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    classes = 3

    def __init__(self, count, noise=0.0):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.noise * (torch.randn(4) + np.random.rand() + random.random())
        return x, int(self.x[index, :3].argmax())


class Stream(torch.utils.data.IterableDataset):
    classes = 3

    def __init__(self, count, noise=0.0):
        self.points = Points(count, noise)

    def __iter__(self):
        return (self.points[int(index)] for index in torch.randperm(len(self.points)))


class Net(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.used, self.unused, self.noise = nn.Linear(4, 3), nn.Linear(2, 2), noise

    def forward(self, x):
        if self.training:
            x = x + self.noise * (torch.randn_like(x) + np.random.rand() + random.random())
        return self.used(x)


class Saboteur(nn.Module):
    '''The second worker fails in its `step`th step, as long as there is a file to use up.'''

    def __init__(self, folder, step):
        super().__init__()
        self.folder, self.left = folder, step

    def forward(self, x):
        if self.training and torch.distributed.is_initialized() and torch.distributed.get_rank():
            self.left -= 1
            for name in os.listdir(self.folder) if not self.left else ():
                os.unlink(os.path.join(self.folder, name))
                if name == "raise":
                    raise ValueError("the second worker's fault")
                os.kill(os.getpid(), signal.SIGKILL)
        return x


class Seen:
    def __init__(self):
        self.by_class = collections.Counter()

    def update(self, output, target):
        self.by_class.update(target.tolist())

    def compute(self):
        total = torch.tensor(self.by_class.total())
        if torch.distributed.is_initialized():  # as torchmetrics does
            torch.distributed.all_reduce(total)
        return total


class Memory:
    '''The bytes that each target would keep alive.'''

    def update(self, output, target):
        self.each = target.untyped_storage().nbytes() / len(target)

    def compute(self):
        return self.each


class OlderCard(nn.Identity):
    '''Makes one worker choose fp16, as a GPU without bf16 does, and the others bf16.'''

    def __init__(self, claim):
        super().__init__()
        if sys.argv[0].endswith("default_worker.py"):
            from orchestrator.training import trainer

            try:
                os.mkdir(claim)
                trainer._compute_dtype = lambda *_: torch.float16
            except FileExistsError:
                trainer._compute_dtype = lambda *_: torch.bfloat16


class Median(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.reduce = [], torch.median

    def update(self, output, target):
        self.scores.append(output[:, 0])

    def compute(self):
        return self.reduce(torch.cat(self.scores))


class Wrapped:
    def __init__(self):
        self.inner, self.lock = Median(), multiprocessing.Lock()

    def update(self, output, target):
        self.inner.update(output, target)

    def compute(self):
        return self.inner.compute()


class Recent(Seen):
    def __init__(self):
        self.by_class = collections.deque(maxlen=3)

    def update(self, output, target):
        self.by_class.extend(target.tolist())


def margin(output, target):
    return output.gather(1, target[:, None]).mean()
"""


def own_parts():
    """Writes them into ./project, and returns the words that find them."""
    Path("project").mkdir(exist_ok=True)
    Path("project", "parts.py").write_text(SOURCE)
    return "--config-dir", "project"


def own_run(data, noise):
    """Every part is the user's. There are 41 examples to train on, and 9 to validate."""
    return (
        *own_parts(),
        *("+exp=digits", "train.batch_size=13", "train.eval_batch_size=7", "train.epochs=2"),
        f"data={{_target_:parts.{data},count:41,noise:{noise},val:{{count:9}}}}",
        f"model={{_target_:parts.Net,noise:{noise}}}",
        "optim={_target_:torch.optim.Adam,lr:0.05,weight_decay:0.1}",
        "task.loss={_target_:torch.nn.CrossEntropyLoss}",
        "task.metrics={seen:{_target_:parts.Seen},median:{_target_:parts.Wrapped},"
        "margin:{_target_:parts.margin}}",
    )


def language_run(layer):
    Path("corpus.txt").write_text("the quick fox jumps over the dog\n" * 7)
    return (
        *("+exp=char_rnn", "data.path=corpus.txt", "data.window=8", "task.reset_every=3"),
        *("train.batch_size=5", "train.epochs=2", "optim=sgd", "task.sample_length=5"),
        f"model.layers=[{{type:embedding,nop:6}},{layer},{{type:fc,nop:auto}}]",
    )


LEARNED_STATE = (
    "{type:recurrent,states:{h:{size:8,init:learned}},step:["
    "{from:[x,h],to:h,layers:[{type:join,dim:2},{type:fc,nop:8},{type:tanh}]}]}"
)


def regression_run():
    x = np.random.default_rng(0).normal(size=(70, 4))
    np.savez("line.npz", x=x, y=x[:, :2] * 3.5 + 1)
    return (
        *("+exp=digits", "data=arrays", "data.path=line.npz", "task=auto"),
        *("train.batch_size=20", "train.epochs=2", "optim.lr=0.01"),
    )


@contextmanager
def cuts(destination):
    """Copies the output folder after each save inside an epoch: what a kill there would leave."""
    states, save = [], Recorder.save_mid_epoch

    def save_and_copy(recorder, *arguments):
        save(recorder, *arguments)
        states.append(shutil.copytree(recorder.folder.output_dir, destination / str(len(states))))

    with mock.patch.object(Recorder, "save_mid_epoch", save_and_copy):
        yield states


def logged(run):
    path = Path(run["dir"], "steps.jsonl")
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [{key: value for key, value in line.items() if key != "time"} for line in lines]


def assert_close_run(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs))
    for lines in (history, logged):
        assert lines(ours) == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in lines(theirs)]
    for name in (name for name in theirs["metrics"] if name.startswith("test_")):
        assert ours["metrics"][name] == pytest.approx(theirs["metrics"][name], rel=1e-4)
