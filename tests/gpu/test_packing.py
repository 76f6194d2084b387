"""Ray on real cards."""

import math
import re

import pytest
import torch

from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("ray_installed", "without_charts")

SOURCE = """
import os, time, torch
from pathlib import Path

def train(config, context):
    held = torch.ones(1 << 20, device=context.device)
    folder = Path(config["trainer"]["folder"])
    (folder / f"on-{held.device.type}-{os.getpid()}").touch()
    while len(list(folder.glob("on-*"))) < 2:
        time.sleep(0.05)
    context.report({"val_loss": torch.cuda.get_per_process_memory_fraction()})
"""


def test_two_halves_train_at_once_on_reused_workers(cli, tmp_path):
    (tmp_path / "halves.py").write_text(SOURCE)
    words = ("--config-dir", tmp_path, "trainer._target_=halves.train", "train.epochs=1")
    words += (f"trainer.folder='{tmp_path}'", "resources.gpus=0.5", "resources.cpus=0.5")
    sweep = cli.ok("-m", *words, "seed=range(4)", "sweep.max_concurrent=2")
    assert [trial["metrics"]["val_loss"] for trial in sweep["trials"]] == [0.5] * 4
    assert len(list(tmp_path.glob("on-cuda-*"))) == 2


def test_auto_packs_small_trials_and_gives_a_large_one_more(cli):
    def share(*words):
        words = ("-m", *QUICK, "launcher=ray", "train.epochs=1", "sweep.fuse=off", *words)
        done = cli(*words, "resources.gpus=auto", "resources.cpus=0.5", "seed=1,2,3", "--json")
        assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 3, done.err
        return float(re.search(r"each trial gets ([\d.]+) of a GPU", done.err)[1])

    assert share() == 0.3333
    # Its activations alone, in fp32, take a quarter of what is free.
    side = math.isqrt(torch.cuda.mem_get_info()[0] // 4 // 4 // 180) // 8
    layers = f"[{{type:usample,factor:{side}}},{{type:global_avgp}},{{type:fc,nop:auto}}]"
    assert share(f"model.layers={layers}", "train.batch_size=180") >= 0.5


def test_a_trial_without_a_gpu_sees_no_card(cli, tmp_path):
    source = "def train(config, context):\n    context.report({'val_loss': cuda.device_count()})"
    (tmp_path / "blind.py").write_text(f"from torch import cuda\n{source}")
    run = cli.ok("--config-dir", tmp_path, "trainer._target_=blind.train", "resources.gpus=0")
    assert run["metrics"]["val_loss"] == 0
