import subprocess
import sys

import pytest
import torch
from safetensors.torch import save

from orchestrator.errors import BadInput
from orchestrator.store import tensor_files
from orchestrator.store.checkpoints import Checkpoint, Manifest


@pytest.mark.parametrize("piece", [16, 100, 1 << 20])
def test_the_file_is_byte_for_byte_the_library_s(monkeypatch, tmp_path, piece):
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", piece)
    shared = torch.randn(5, 3, 4, 2).contiguous(memory_format=torch.channels_last)
    types = [getattr(torch, name) for name in tensor_files._TYPES]
    tensors = {str(dtype): (torch.rand(7) * 9).to(dtype) for dtype in types} | {
        "größe": shared,
        "tied": shared,
        "column": shared[:, 1, 2, 0],
        "one of a column": shared[:1, 1, 2, 0],
        "expanded": torch.ones(1).expand(40),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
        "learning": torch.ones(2, requires_grad=True),
    }
    plain = {n: t.detach().clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    saved = Checkpoint.save(tmp_path / "saved", Manifest(config={}, data={}), tensors)
    assert (saved.path / "model.safetensors").read_bytes() == save(plain)
    assert save(saved.weights()) == save(plain)


def test_what_is_no_dense_tensor_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match="'table' cannot be saved"):
        manifest = Manifest(config={}, data={})
        Checkpoint.save(tmp_path / "saved", manifest, {"table": torch.eye(2).to_sparse()})
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_saving_and_verifying_add_less_than_a_tenth_to_the_peak(tmp_path):
    script = """
import re, sys, torch
from pathlib import Path
from orchestrator.store.checkpoints import Checkpoint, Manifest

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

weight = torch.ones(256, 1024, 16, 16, device="meta").to(memory_format=torch.channels_last)
weight = torch.ones_like(weight, device="cpu")
before = peak()
Checkpoint.save(Path(sys.argv[1]), Manifest(config={}, data={}), {"w": weight}).verify()
print((peak() - before) / weight.nbytes)
"""
    command = [sys.executable, "-c", script, tmp_path / "saved"]
    assert float(subprocess.check_output(command)) < 0.1
