"""The checks of scripts/random-kills can fail. Several tests beside this one rely on them too."""

import subprocess
import sys
from unittest import mock

import pytest

from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.runs import RunFolder
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.target import Target
from scripts.kills.audit import differences, lost_epochs, mlflow_faults
from tests.faults.support import folder_of
from tests.support import QUICK, ROOT, mlflow_client, mlflow_runs

pytestmark = pytest.mark.usefixtures("without_pictures")


def test_it_sees_other_weights_and_lost_or_doubled_epochs(cli):
    run, twin = (folder_of(cli.ok(*QUICK)) for _ in range(2))
    lines = run.history()
    assert list(differences(run, twin)) == list(lost_epochs({run: lines})) == []

    last = Checkpoint.open(run.epoch_path(3))
    Checkpoint.save(last.path, last.manifest, {k: v * 1.000001 for k, v in last.weights().items()})
    assert "weights" in next(differences(run, twin))
    for wrong in (lines[1:], [lines[0], *lines]):
        run.rewrite_history(wrong)
        assert "epochs" in next(differences(run, twin))
    run.rewrite_history(twin.history())
    assert "lost" in next(lost_epochs({run: lines}))


def test_it_sees_what_is_missing_or_doubled_in_mlflow(cli, tmp_path):
    run = folder_of(cli.ok(*QUICK))
    lines, target = run.history(), Target(tmp_path / "outputs")
    mirror, client = Mirror(target, print), mlflow_client(target.output_dir)

    def faults():
        return " ".join(mlflow_faults(client, mlflow_runs(client), [run]))

    assert "0 times" in faults()
    with mock.patch.object(RunFolder, "history", return_value=lines[:2]):
        mirror.sync(run, live=False)
    assert "points of val_loss are not the folder's" in faults()
    mirror.sync(run, live=False)
    assert faults() == ""
    client.log_metric(run.mlflow_run, "lr", lines[0]["lr"], step=1)
    assert "a point of lr twice" in faults()
    client.update_run(run.mlflow_run, "RUNNING")
    assert "RUNNING" in faults()
    client.create_run("0", tags={"orchestrator.id": run.id})
    assert "2 times" in faults()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to an ancestor")
def test_it_sees_a_process_whose_parent_is_gone():
    code = (
        "import os; from scripts.kills.processes import Strays, adopt_orphans\n"
        "adopt_orphans(); os.system('sleep 500 &'); print(*Strays(0.2).wait_for_all())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output == "a process was left: sleep 500\n"
