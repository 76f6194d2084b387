"""Ray on real cards."""

import pytest

from orchestrator import nvml
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("ray_installed", "without_charts")

HALVES = """
import time, psutil, torch
from pathlib import Path

def train(config, context):
    held = torch.ones(1 << 20, device=context.device)
    # Each trial is a fork, and Ray's worker is the ancestor that the raylet has started.
    line = [psutil.Process(), *psutil.Process().parents()]
    worker = next(child for child, parent in zip(line, line[1:]) if parent.name() == "raylet")
    folder, deadline = Path(config["trainer"]["folder"]), time.monotonic() + 60
    (folder / f"on-{worker.pid}").touch()
    while len(list(folder.glob("on-*"))) < 2:
        assert time.monotonic() < deadline, "no other trial runs"
        time.sleep(0.05)
    assert not held.is_cpu
    context.report({"val_loss": getattr(torch, held.device.type).get_per_process_memory_fraction()})
"""

HUNGRY = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, scratch):
        super().__init__(64, 10)
        self.scratch = scratch

    def forward(self, x):
        if not x.is_cpu:
            torch.empty(self.scratch, dtype=torch.uint8, device=x.device)
        return super().forward(x.flatten(1))
"""


def test_two_halves_train_at_once_on_reused_workers(cli, tmp_path):
    (tmp_path / "halves.py").write_text(HALVES)
    words = ("--config-dir", tmp_path, "trainer._target_=halves.train", "train.epochs=1")
    words += (f"trainer.folder='{tmp_path}'", "resources.gpus=0.5", "resources.cpus=0.5")
    sweep = cli.ok("-m", *words, "seed=range(4)", "sweep.max_concurrent=2")
    assert [trial["metrics"]["val_loss"] for trial in sweep["trials"]] == [0.5] * 4
    assert len(list(tmp_path.glob("on-*"))) == 2


@pytest.mark.parametrize("part", [0, 0.3], ids=["small", "large"])
def test_the_user_s_own_module_shares_a_card_and_never_fails_for_it(
    real_card, cli, card, tmp_path, part
):
    (tmp_path / "hungry.py").write_text(HUNGRY)
    model = f"model={{_target_:hungry.Net,scratch:{int(part * card.mem_get_info()[0])}}}"
    words = "-m", *QUICK, "--config-dir", tmp_path, model, "launcher=ray", "train.epochs=1"
    done = cli(*words, "resources.cpus=0.5", "seed=1,2,3", "--json")
    assert [trial["status"] for trial in done.json["trials"]] == ["finished"] * 3, done.err
    assert "up to 3 at a time" in done.err


def test_nvml_watches_the_card_that_cuda_means(real_card, card):
    names = nvml.visible_cards(card.device_count())
    uuids = [f"GPU-{card.get_device_properties(index).uuid}" for index in range(len(names))]
    if not any(name.startswith("MIG-") for name in names):
        assert [nvml.pynvml.nvmlDeviceGetUUID(nvml._handle(name)) for name in names] == uuids
        assert set(uuids) <= set(nvml._cuda_order())


def test_a_trial_without_a_gpu_sees_no_card(real_card, cli, tmp_path):
    source = "def train(config, context):\n    context.report({'val_loss': cuda.device_count()})"
    (tmp_path / "blind.py").write_text(f"from torch import cuda\n{source}")
    run = cli.ok("--config-dir", tmp_path, "trainer._target_=blind.train", "resources.gpus=0")
    assert run["metrics"]["val_loss"] == 0
