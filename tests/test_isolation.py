"""With local data, the product connects to nothing but loopback and listens on nothing else."""

import re
import shutil
import subprocess

import pytest

from tests.support import (
    is_alive,
    logged_steps,
    mlflow_client,
    mlflow_runs,
    saved_epochs,
    wait_until,
)

# A namespace with only loopback, so that a fault here shows in the trace and reaches no one.
SEALED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def can_run(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def test_a_sweep_on_ray_stays_on_loopback_and_leaves_no_process(shell, tmp_path):
    if not can_run(*SEALED, "strace", "-o", "/dev/null", "true"):
        pytest.skip("it takes strace, and the right to make a network namespace")
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmmsg",
        "-o",
        trace,
    ]
    words = ("-m", "+exp=digits", "optim.lr=0.01,0.1", "--json")

    # Nothing may be imported from the folder where the command is typed.
    (tmp_path / "safetensors.py").write_text("raise SystemExit('imported')")

    driver = shell.start(*words, prefix=[*SEALED, *strace], env={"PYTHONSAFEPATH": "1"})
    wait_until(lambda: saved_epochs(tmp_path / "outputs"), driver)
    family = driver.children(recursive=True)
    assert any("JobWorker" in " ".join(p.cmdline()) for p in family if is_alive(p))
    # strace ends only when every process that it follows has.
    done = shell.finish(driver)

    assert done.status == 0, done.err
    calls = re.findall(
        r'(\w+)\(\d+, .*?AF_INET6?,.*?port=htons\((\d+)\).*?"([^"]+)"', trace.read_text()
    )
    assert {"connect", "bind"} <= {call for call, _, _ in calls}
    assert {address for _, _, address in calls} <= LOOPBACK
    assert "53" not in {port for _, port, _ in calls}

    sweep = done.json
    assert [trial["params"] for trial in sweep["trials"]] == [{"optim.lr": 0.01}, {"optim.lr": 0.1}]
    client = mlflow_client(tmp_path / "outputs")
    runs = {run.info.run_id: run for run in mlflow_runs(client)}
    parent = runs.pop(sweep["mlflow_run"])
    assert parent.data.tags["orchestrator.best"] == sweep["best"]
    assert parent.data.params["space.optim.lr"] == "choice(0.01, 0.1)"
    assert "best_neg_loss" in parent.data.metrics
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]
    names = {run.info.run_name for run in runs.values()}
    assert names == {f"optim.lr={t['params']['optim.lr']} {t['run']}" for t in sweep["trials"]}
    for run_id, run in runs.items():
        assert (run.data.tags["mlflow.parentRunId"], run.info.status) == (
            sweep["mlflow_run"],
            "FINISHED",
        )
        assert logged_steps(client, run_id) == list(range(1, 11))
