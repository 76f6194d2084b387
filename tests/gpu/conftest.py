"""Tests in bare/ also run without tests/conftest.py, Ray, MLflow and Hydra.

To try the tests themselves without a card, put tests/second_device/site and the repository's root
on PYTHONPATH. Those that do not ask for `real_card` then run on the simulated one.
"""

import os
from pathlib import Path

import pytest
import torch

from orchestrator.cuda import api, is_cuda
from orchestrator.training import gpus

HERE, PYTHONPATH = Path(__file__).parent, os.environ.get("PYTHONPATH")


def pytest_collection_modifyitems(items):
    """GPU_TESTS_SHARE=2/10 keeps every tenth test, from the third on. It needs no plugin."""
    if share := os.environ.get("GPU_TESTS_SHARE"):
        number, count = map(int, share.split("/"))
        # Should PyTorch not get over a failed capture, no other test is blamed.
        items[:] = sorted(items[number::count], key=lambda item: "failed_capture" in item.name)


@pytest.fixture(scope="session")
def real_card():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device; scripts/test-gpu runs this where there is one")


@pytest.fixture(scope="session", autouse=True)
def card(request):
    """The module of its calls, which is `torch.cuda` unless it is simulated."""
    device = torch.device(gpus.gpu_type() or "cpu")
    if not is_cuda(device):
        request.getfixturevalue("real_card")
    return api(device)


@pytest.fixture(autouse=True)
def same_for_workers(card, monkeypatch):
    """They need the simulated card too, or libraries that are only on PYTHONPATH."""
    if PYTHONPATH:
        monkeypatch.setenv("PYTHONPATH", f"{HERE.parent.parent}{os.pathsep}{PYTHONPATH}")


@pytest.fixture
def replays(card, monkeypatch):
    """The graphs that this process has replayed. A graph's first replay is only its proof."""
    replayed, replay = [], card.CUDAGraph.replay

    def noting(graph):
        if hasattr(graph, "is_proven"):
            replayed.append(id(graph))
        graph.is_proven = True
        replay(graph)

    monkeypatch.setattr(card.CUDAGraph, "replay", noting)
    return replayed


@pytest.fixture
def twins(cli, replays):
    """Runs a command, which must be replayed and must equal its eager twin. Gives its result."""
    from tests.support import assert_same_run

    def run(*words):
        done = cli(*words, "--json")
        assert done.status == 0 and "not replayed" not in done.err, done.err
        assert "no deterministic kernel" not in done.err, done.err
        assert replays
        replays.clear()
        assert_same_run(done.json, cli.ok(*words, "train.graph=false"))
        assert not replays
        return done.json

    return run


@pytest.fixture
def as_alone(cli, replays, monkeypatch):
    """Runs a sweep in up to four lanes. Each trial must equal its eager, solitary twin."""
    from orchestrator.launch.lanes import Lanes
    from orchestrator.launch.width import Width
    from tests.second_device.support import assert_same_sweep

    company, turn = set(), Lanes.turn
    # These trials are over before the card's speed has been measured.
    monkeypatch.setattr(Width, "lanes", 4)
    monkeypatch.setattr(Lanes, "turn", lambda it: (company.add(len(it._trials)), turn(it))[1])

    def run(*words):
        done = cli("-m", *words, "--json")
        assert done.status == 0 and "not replayed" not in done.err, done.err
        assert replays and max(company) == min(len(done.json["trials"]), 4)
        assert_same_sweep(done.json, cli.ok("-m", *words, "resources.gpus=1", "train.graph=false"))

    return run


@pytest.fixture(scope="module")
def ray_installed():
    pytest.importorskip("ray", reason="Ray is not installed")
