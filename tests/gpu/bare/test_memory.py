"""A worker's share of a card. Needs neither Ray, MLflow nor Hydra."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestrator.errors import is_out_of_memory
from orchestrator.training.hardware import claimed

pytestmark = pytest.mark.usefixtures("real_card")

ROOT = Path(__file__).resolve().parents[3]
# The first layer's weights alone.
WIDTH, WEIGHT_BYTES = 200_000, 200_000 * 64 * 4


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Trains in this process, as a reused worker does. Returns how the run ended."""
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    random = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=random.random((200, 64), np.float32), y=np.arange(200) % 4)
    main = runpy.run_path(str(ROOT / "scripts" / "train_bare.py"))["main"]

    def run(gpus):
        config = {
            "output_dir": str(tmp_path / "outputs"),
            "data": {"name": "arrays", "path": str(tmp_path / "data.npz")},
            "model": {"layers": [{"type": "fc", "nop": WIDTH}, {"type": "fc", "nop": "auto"}]},
            "task": {"name": "classification"},
            "optim": {"name": "sgd", "lr": 0.001, "momentum": 0.9},
            "schedule": {"name": "constant"},
            "train": {"epochs": 1, "batch_size": 50},
            "engine": {"name": "local"},
            "resources": {"gpus": gpus},
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        main(tmp_path / "config.yaml")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def card_bytes():
    return torch.cuda.mem_get_info()[1]


def bytes_ever_taken():
    """A trial resets the peak, as it measures its step."""
    return torch.cuda.memory_stats()["allocated_bytes.all.allocated"]


def test_a_trial_takes_the_gpu_by_default_and_gives_its_memory_back(train):
    train(gpus=None)  # Libraries keep their workspaces from here on.
    before, taken = torch.cuda.memory_reserved(), bytes_ever_taken()
    assert train(gpus=None)["status"] == "finished"
    assert bytes_ever_taken() > taken + 2 * WEIGHT_BYTES
    assert torch.cuda.memory_reserved() < before + WEIGHT_BYTES


def test_a_trial_beyond_its_fraction_fails_and_the_next_one_trains(train):
    failed = train(gpus=WEIGHT_BYTES / card_bytes())
    assert failed["status"] == "failed" and failed["reason"].startswith("Out of memory")
    assert train(gpus=1)["status"] == "finished"


def test_a_fraction_caps_the_allocator_only_while_it_is_claimed():
    size = card_bytes() // 50
    with claimed(1, 0.01) as device, pytest.raises(RuntimeError) as caught:
        torch.empty(size, dtype=torch.uint8, device=device)
    assert is_out_of_memory(caught.value)
    assert torch.empty(size, dtype=torch.uint8, device=device).numel() == size


def test_a_process_whose_kernel_failed_takes_no_further_trial():
    script = """
import contextlib, torch
from orchestrator.training.hardware import claimed
with claimed(1, 1) as device, contextlib.suppress(RuntimeError):
    torch.zeros(2, device=device)[torch.tensor([5], device=device)].item()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "can no longer use its GPU" in done.stderr
