"""The Slurm script against stand-ins for Slurm and Ray, and the RayJob's script on its own."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import yaml

from tests.support import ROOT, saved_epochs, wait_until

SCRIPTS = ROOT / "scripts" / "cluster"
STAND_INS = {
    "orchestrator": f'exec {shlex.quote(sys.executable)} -m orchestrator "$@"',
    "scontrol": """case "$1 $2" in
        "show node") echo "   NodeAddr=127.0.0.1 NodeHostName=a" ;;
        "show hostnames") printf 'a\\nbroken\\nb\\n' ;;
        *) echo "$*" >>"$CALLS/scontrol" ;;
    esac""",
    "srun": """case "$*" in *--nodelist=broken*) exit 1 ;; esac
    [ -z "$SLURM_GPUS" ] || exit 1
    while [ "$1" != bash ]; do shift; done; exec "$@" """,
    "scancel": 'echo "$*" >"$CALLS/cancelled-$SLURM_RESTART_COUNT"',
    "ray": """echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN $*" >>"$CALLS/ray"
    echo "Ray runtime started."
    until [ -e "$CALLS/cancelled-$SLURM_RESTART_COUNT" ]; do sleep 0.1; done""",
}


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(tmp_path)}


@pytest.mark.long
def test_a_requeued_slurm_job_resumes_its_run(environment, puppet, tmp_path):
    root = tmp_path / "it's é"
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,broken,b", "SLURMD_NODENAME": "a"}
    job |= {"SLURM_CPUS_ON_NODE": "3", "OUTPUT_ROOT": str(root)}
    job |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}

    def start(restarts, *more):
        return subprocess.Popen(
            [SCRIPTS / "slurm.sbatch", *puppet.words, "launcher=local", "--json", *more],
            cwd=tmp_path,
            env=environment | job | {"SLURM_RESTART_COUNT": str(restarts)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    assert "this script sets output_dir" in start(0, "output_dir=x").communicate()[1]
    first = start(0, "trainer.hold=2")
    try:
        wait_until(lambda: saved_epochs(root / "slurm-7"), first)
        first.send_signal(signal.SIGUSR1)
        out, err = first.communicate(timeout=200)
    finally:
        puppet.let_go()
    assert json.loads(out)["status"] == "interrupted" and "did not start on broken" in err
    calls = [line.split(" ", 2) for line in (tmp_path / "ray").read_text().splitlines()]
    ((mode, token),) = {(mode, token) for mode, token, _ in calls}
    assert (mode, len(token)) == ("token", 64) and token not in err + "".join(c[2] for c in calls)
    assert ["--num-cpus=3" in words for _, _, words in calls] == [False, True, True]

    second = start(1, "trainer.hold=2")
    resumed = json.loads(second.communicate(timeout=200)[0])
    assert (second.returncode, resumed["run"]) == (0, json.loads(out)["run"])
    assert [start["from"] for start in puppet.starts()] == [0, 1]
    assert (tmp_path / "scontrol").read_text() == "requeue 7_2\n"
    assert (tmp_path / "cancelled-0").read_text() == "--signal=TERM 7_2\n"


def test_the_slurm_script_leaves_a_command_its_words(environment, tmp_path):
    (tmp_path / "bin" / "orchestrator").write_text(
        '#!/bin/sh\nif [ "$1" = runs ]; then echo "$RUNS"; else printf "%s\\n" "$@"; fi\n'
    )
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURMD_NODENAME": "a"}
    job |= {"SLURM_CPUS_ON_NODE": "3", "OUTPUT_ROOT": "/shared", "SLURM_GPUS": "8"}
    command, where = ["--", "train", "output_dir=own", "--json"], "output_dir='/shared/slurm-7'"
    for restarts, runs, expected in (
        ("0", "[]", ["-m", "--trust-code", where, *command]),
        ("1", "[{}]", ["resume", "last", where, "--trust-code"]),
    ):
        words = subprocess.check_output(
            [SCRIPTS / "slurm.sbatch", "-m", "--trust-code", *command],
            env=environment | job | {"SLURM_RESTART_COUNT": restarts, "RUNS": runs},
            text=True,
        )
        assert words.splitlines() == expected


def test_a_retried_rayjob_resumes_the_users_code_on_a_fresh_pod(cli, environment, puppet, tmp_path):
    files, job = yaml.safe_load_all((SCRIPTS / "rayjob.yaml").read_text())
    assert job["spec"]["entrypoint"].endswith("/job.sh")
    script = files["data"]["job.sh"].replace("/shared/outputs/first-sweep", "outputs")
    run = cli.ok(*puppet.words, "launcher=local")
    # What a kill just before the end leaves.
    os.remove(f"{run['dir']}/outcome.json")

    fresh = {"ORCHESTRATOR_CACHE": str(tmp_path / "fresh")}
    subprocess.run(["sh", "-c", script], env=environment | fresh, check=True)
    assert [(each["run"], each["status"]) for each in cli.ok("runs")] == [(run["run"], "finished")]
