"""For the tests that run with the simulated GPU installed."""

from pathlib import Path

import numpy as np

from tests.support import ROOT, assert_same_run

EAGER = "train.graph=false"
# Four whole batches and a short one in each epoch, and three and a short one to validate.
SMALL = (
    *("+exp=digits", "launcher=local", "data.limit=70", "train.epochs=2"),
    *("train.batch_size=16", "train.eval_batch_size=20"),
)
# Everything that is random, or has state.
NOISY = (
    "model.layers=[{type:conv,nop:4,kw:3},{type:spatialbn},{type:relu},{type:dropout,ratio:0.2},"
    "{type:flatten},{type:fc,nop:auto}]",
    "data.augment={flip:true,crop:1,cutout:2}",
    "schedule=one_cycle",
)


def simulated(lanes=4, gpus=1):
    """The environment of a process, and of its Ray workers."""
    path = f"{Path(__file__).parent / 'site'}:{ROOT}"
    return {"PYTHONPATH": path, "SIMULATED_LANES": str(lanes), "SIMULATED_GPUS": str(gpus)}


def cifar_files(folder):
    """Noise, in the layout of CIFAR-10's binary files."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        records = random.integers(256, size=(40, 3073), dtype=np.uint8)
        records[:, 0] = np.arange(40) % 10
        records.tofile(folder / f"{name}.bin")
    return f"data.path={folder}"


def assert_same_sweep(ours, theirs):
    assert len(ours["trials"]) == len(theirs["trials"]) > 1
    for one, other in zip(ours["trials"], theirs["trials"], strict=True):
        assert (one["params"], one["status"]) == (other["params"], other["status"])
        assert_same_run(one, other)
