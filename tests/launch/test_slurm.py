"""`launcher=slurm` on a real Slurm, whose jobs come late, are cancelled and are requeued."""

import os
import sys
from unittest import mock

import pytest

from orchestrator.api.request import Request
from orchestrator.api.stopping import stop
from orchestrator.api.training import validated
from orchestrator.launch.resources import Machine
from orchestrator.launch.slurm import commands
from orchestrator.store.lookup import Store
from tests.launch.puppet import meanwhile
from tests.launch.test_nodes import epochs_under_way
from tests.slurm import Slurm, obstacle
from tests.support import NOISY, assert_same_run, history, is_alive, wait_until

pytestmark = pytest.mark.usefixtures("without_charts")

# It saves each step, and waits at the steps that have a file in the folder `holds`.
SCRIPT = """
import os, sys, time
from pathlib import Path
x, saved = float(sys.argv[1]), Path(sys.argv[2], "step")
for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, 5):
    Path(f"at-{x:g}-{step}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    while Path(f"hold-{x:g}-{step}").exists():
        time.sleep(0.05)
    print(f"step {step} loss {x / step}")
    saved.write_text(str(step))
"""
COMMAND = ("--json", "--metric", r"loss=loss (\S+)", "--metric", r"step=step (\d+)")
COMMAND += ("--", sys.executable, "train.py", "{x}", "{dir}")
HELD = "cluster.slurm.options=--hold"


@pytest.fixture(scope="module")
def controller():
    if reason := obstacle():
        pytest.skip(reason)
    with Slurm() as slurm:
        yield slurm.start()


@pytest.fixture
def slurm(controller, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with mock.patch.dict(os.environ, controller.environment):
        yield controller
    controller.clear()


def config_of(*words):
    return validated(Request(["launcher=slurm", *words]).tree())


@pytest.mark.parametrize(
    ("words", "cpus", "gpus"),
    [
        ("", 1, 0),
        ("resources.gpus=auto resources.cpus=3", 3, 1),
        ("resources.gpus=0.25", 4, 1),
        ("resources.gpus=1 resources.workers=2 resources.cpus=2", 4, 2),
        ("cluster.slurm.gpus=a100:2", 2, 2),
        ("cluster.slurm.gpus=1 cluster.slurm.cpus=6", 6, 1),
    ],
)
def test_a_job_is_by_default_as_large_as_a_trial(words, cpus, gpus):
    assert commands.job_size(config_of(*words.split())) == Machine(cpus, gpus, in_cluster=True)


@pytest.mark.parametrize("options", ["[--qos=low,--comment=a b]", "--qos=low '--comment=a b'"])
def test_values_become_words(options):
    keys = ("partition=p", "account=007", "time=90", "mem=16G", "gpus=a100:2", f"options={options}")
    config = config_of(*(f"cluster.slurm.{key}" for key in keys))
    assert commands.request(config.cluster.slurm, commands.job_size(config)) == [
        *("--qos=low", "--comment=a b", "--partition=p", "--account=007", "--time=90"),
        *("--mem=16G", "--cpus-per-task=2", "--gpus-per-node=a100:2"),
    ]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cluster.slurm.cpus=2 resources.cpus=3", "raise cluster.slurm.cpus"),
        ("cluster.slurm.gpus=0 resources.gpus=1", "cluster.slurm.gpus"),
        ("cluster.slurm.gpus=many", "a100:2"),
        ("cluster.slurm.options=--gres=gpu:2", "set cluster.slurm.gpus"),
        ("cluster.slurm.options=--array=1-9", "--array=1-9 is for launcher=slurm"),
        ("cluster.slurm={time:14400}", "in quotes"),
        ("cluster.address=auto", "cluster.address=null"),
        ("", "Use a machine that submits to Slurm"),
    ],
)
def test_what_cannot_work_is_refused_without_slurm(cli, words, expected, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert expected in cli.refused("launcher=slurm", *words.split())


def test_a_refusal_by_sbatch_comes_before_any_run(cli, slurm, tmp_path):
    message = cli.refused("launcher=slurm", "x=1", "cluster.slurm.gpus=5", *COMMAND)
    assert "sbatch refused" in message and "node configuration is not available" in message
    assert list((tmp_path / "outputs").iterdir()) == []


def test_a_sweep_of_a_script_outlasts_its_jobs(cli, slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.launch.slurm.pool._IDLE_SECONDS", 1)
    monkeypatch.setattr("orchestrator.launch.slurm.pool.SQUEUE_SECONDS", 0)
    holds = [tmp_path / name for name in ("hold-1-2", "hold-1-3", "hold-2-2", "hold-3-4")]
    for hold in holds:
        hold.touch()
    comment = "$(touch injected); `touch injected`"

    def reached(x, step):
        return wait_until((tmp_path / f"at-{x}-{step}").exists, seconds=120)

    def disturb():
        try:
            wait_until(lambda: len(slurm.jobs()) == 2)
            first, late = slurm.jobs()
            assert comment in slurm("scontrol", "show", "job", first)
            slurm("scontrol", "release", first)
            reached(1, 2)
            slurm("scontrol", "release", late)
            reached(2, 2)
            cards = {(tmp_path / f"at-{x}-2").read_text() for x in (1, 2)}
            assert cards == {"0", "1"}
            slurm("scancel", late)
            slurm("scontrol", "requeue", first)
            wait_until(lambda: late not in slurm.jobs() and len(slurm.jobs("PD")) == 2)
            slurm("scontrol", "release", slurm.jobs()[-1])
            for hold in holds[:-1]:
                hold.unlink()
            reached(3, 4)
            # One trial is left, so the other job is given back.
            wait_until(lambda: len(slurm.jobs()) == 1, seconds=120)
        finally:
            for hold in holds:
                hold.unlink(missing_ok=True)

    words = ("-m", "x=1,2,3", "output_dir=it's 5%j")
    on_slurm = ("launcher=slurm", "cluster.slurm.gpus=1", "cluster.slurm.max_jobs=2")
    with meanwhile(disturb):
        sweep = cli(*words, *on_slurm, f"{HELD} '--comment={comment}'", *COMMAND).json
    local = cli(*words, "launcher=local", *COMMAND).json
    assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 3
    assert list(map(history, sweep["trials"])) == list(map(history, local["trials"]))
    assert not slurm.jobs("PD,R") and not (tmp_path / "injected").exists()


@pytest.mark.long
def test_a_sweep_of_the_built_in_loop_outlasts_its_jobs(cli, slurm, tmp_path):
    def freeze(job):
        for process in slurm.processes(job):
            if epochs_under_way(process) > 1:
                process.suspend()
                if epochs := epochs_under_way(process):
                    return epochs
                process.resume()
        return 0

    def disturb():
        try:
            wait_until(lambda: len(slurm.jobs()) == 2)
            first, late = slurm.jobs()
            slurm("scontrol", "release", first)
            wait_until(lambda: freeze(first))
            slurm("scontrol", "release", late)
            wait_until(lambda: freeze(late))
            slurm("scontrol", "requeue", first)
            slurm("scancel", late)
            wait_until(lambda: late not in slurm.jobs() and len(slurm.jobs("PD")) == 2)
        finally:
            slurm("scontrol", "release", ",".join(slurm.jobs()))

    words = ("-m", *NOISY, "optim.lr=0.01,0.05", "sweep.fuse=off", "train.epochs=40")
    words += ("data.limit=200", "resources.cpus=1")
    with meanwhile(disturb):
        done = cli(*words, "launcher=slurm", "cluster.slurm.max_jobs=2", HELD, "--json")
    assert done.status == 0 and done.err.count("died") >= 2, done.err
    local = cli.ok(*words, "launcher=local")
    for trial, expected in zip(done.json["trials"], local["trials"], strict=True):
        assert_same_run(trial, expected)


@pytest.mark.long
def test_a_pre_emption_is_not_held_against_a_trial(cli, slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.launch.slurm.pool.SQUEUE_SECONDS", 0)
    (hold := tmp_path / "hold-1-1").touch()

    def disturb():
        try:
            for how in (["scontrol", "requeue"], ["scancel"], ["scancel"]):
                wait_until((started := tmp_path / "at-1-1").exists, seconds=120)
                slurm(*how, job := slurm.jobs()[0])
                wait_until(lambda job=job: job not in slurm.jobs("R,CG"))
                started.unlink()
        finally:
            hold.unlink()

    with meanwhile(disturb):
        done = cli("launcher=slurm", "x=1", "cluster.max_restarts=1", *COMMAND)
    assert (done.json["status"], done.err.count("died")) == ("finished", 3)


def test_a_killed_driver_leaves_no_job(shell, slurm, tmp_path):
    (tmp_path / "hold-1-1").touch()
    driver = shell.start("-m", "x=1,2", "launcher=slurm", HELD, *COMMAND)
    wait_until(lambda: len(slurm.jobs()) == 2, driver)
    slurm("scontrol", "release", slurm.jobs()[0])
    wait_until((tmp_path / "at-1-1").exists, driver)
    processes = slurm.processes()
    driver.kill()
    wait_until(lambda: not slurm.jobs() and not any(map(is_alive, processes)))
    wait_until(lambda: not list(tmp_path.glob("outputs/.orchestrator-*")))


def test_a_sweep_that_waits_for_jobs_can_be_stopped(cli, slurm, tmp_path):
    def stop_it():
        wait_until(lambda: len(slurm.jobs()) == 2)
        stop(Store.at(str(tmp_path / "outputs")).find("last"))

    with meanwhile(stop_it):
        sweep = cli("-m", "x=1,2", "launcher=slurm", HELD, *COMMAND).json
    assert sweep["status"] == "stopped" and not slurm.jobs()
    resumed = cli.ok("resume", "last", "launcher=local")
    assert [trial["status"] for trial in resumed["trials"]] == ["finished"] * 2


@pytest.mark.long
def test_a_queued_driver_is_a_job_that_outlasts_a_kill(cli, slurm, tmp_path):
    (hold := tmp_path / "hold-1-2").touch()
    queued = cli("--queue", "launcher=slurm", "x=1", "output_dir=it's 5%j", *COMMAND).json
    assert queued["status"] == "queued"
    wait_until((tmp_path / "at-1-2").exists, seconds=120)
    (driver,) = {
        p
        for p in slurm.processes()
        if p.cmdline()[:2] == [sys.executable, "-P"] and "resume" in p.cmdline()
    }
    driver.kill()
    # Or else its worker could finish the run before it notices.
    wait_until(lambda: cli("logs", queued["dir"]).out.count("in Slurm jobs") == 2, seconds=200)
    hold.unlink()
    assert cli.ok("wait", queued["dir"])["status"] == "finished"
    wait_until(lambda: not slurm.jobs())


@pytest.mark.parametrize("how", ["stop", "scancel"])
@pytest.mark.long
def test_a_driver_that_waits_can_be_taken_back(cli, slurm, how, monkeypatch):
    monkeypatch.setattr(commands, "SQUEUE_SECONDS", 0)
    run = cli("--queue", "launcher=slurm", "x=1", HELD, *COMMAND).json["run"]
    assert cli.ok("runs")[0]["waits_for"].startswith("Slurm (JobHeld")
    if how == "stop":
        cli.ok("stop", run)
        assert cli.ok("wait", run)["status"] == "stopped"
    else:
        slurm("scancel", *slurm.jobs())
        assert cli.ok("runs")[0]["status"] == "interrupted"
        assert "its Slurm job has ended" in cli("wait", run).err
    assert not slurm.jobs()


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cluster.slurm.partition=short cluster.slurm.time=11", "would never start"),
        ("cluster.slurm.partition=short cluster.slurm.time=11 --queue", "never start the driver"),
        ("cluster.slurm.options=--output=/nowhere/log", "3 Slurm jobs in a row"),
    ],
)
def test_jobs_that_would_never_join_are_not_waited_for(cli, slurm, words, expected):
    done = cli("launcher=slurm", "x=1", *words.split(), *COMMAND)
    assert done.status and expected in done.err and not slurm.jobs("PD,R")
