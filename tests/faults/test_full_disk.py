"""The disk fills during a save. The disk is a small tmpfs, in a mount namespace of its own."""

import subprocess
from pathlib import Path

import pytest

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.lookup import Store
from scripts.kills.audit import differences, mlflow_faults
from tests.faults.support import folder_of, suggested
from tests.support import QUICK, mlflow_client, mlflow_runs

_MOUNT = 'mount -t tmpfs -o size=3m tmpfs "$0" && echo mounted && exec cat'


class SmallDisk:
    def __init__(self, path, holder):
        self.path = path
        # Commands that begin with this have the disk mounted.
        self.prefix = ["nsenter", "--mount", f"--target={holder.pid}", f"--wd={path.parent}"]

    def enlarge(self):
        subprocess.run([*self.prefix, "mount", "-o", "remount,size=64m", self.path], check=True)

    def copy_to(self, destination):
        subprocess.run([*self.prefix, "cp", "-a", self.path, destination], check=True)
        return destination


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "outputs").mkdir()
    command = ["sh", "-c", 'exec unshare --mount sh -c "$0" "$1"', _MOUNT, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("it takes the right to make a mount namespace, and to mount a tmpfs in it")
        yield SmallDisk(path, holder)


@pytest.mark.parametrize(
    "words",
    [("train.epochs=40",), ("-m", "optim.lr=0.01,0.02,0.05,0.1", "train.epochs=12")],
    ids=["run", "sweep"],
)
def test_the_error_is_clear_and_the_last_checkpoint_whole(cli, shell, disk, tmp_path, words):
    words = (*QUICK, "checkpoint.keep_last=100", *words)

    done = shell(*words, "--json", prefix=disk.prefix)

    assert done.status == 1
    assert "No space left on device" in done.err
    assert "Traceback" not in done.err
    left = disk.copy_to(tmp_path / "left")
    saved = [Checkpoint.open(path) for path in left.glob("**/checkpoints/*")]
    assert len(saved) > 5
    for checkpoint in saved:
        checkpoint.verify()

    disk.enlarge()
    assert shell(*suggested(done.err, "resume"), prefix=disk.prefix).status == 0

    (resumed,) = Store(disk.copy_to(tmp_path / "resumed")).top_level()
    assert list(differences(resumed, folder_of(cli.ok(*words, "output_dir=whole")))) == []
    client = mlflow_client(Path("resumed"))
    assert list(mlflow_faults(client, mlflow_runs(client), [resumed])) == []
