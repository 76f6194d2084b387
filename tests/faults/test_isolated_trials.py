"""Nothing that one trial does to its process changes or ends another."""

import os
from pathlib import Path

import psutil
import pytest
import torch

from orchestrator.launch.preload import THREAD_VARIABLES
from tests.faults.support import assert_all_end
from tests.support import QUICK, assert_same_run, is_alive, wait_until

pytestmark = pytest.mark.usefixtures("without_charts")

SOURCE = """
import os, signal, subprocess, sys, time
import torch

kept = []

def act(mode):
    if mode == "meddle":
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        os.environ["MEDDLED"] = "1"
        os.chdir("/")
        kept.append(bytes(1 << 20))
    if mode == "exit":
        sys.exit(3)
    if mode == "leave":
        os._exit(3)
    if mode == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if mode == "hang":
        time.sleep(1e6)
    if mode == "deaf":
        child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        open("child", "w").write(str(child.pid))
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        sum(range(1 << 60))

def train(config, context):
    with open("calls", "a") as calls:
        print(config["trainer"]["mode"], file=calls)
    act(config["trainer"]["mode"])
    return {
        "val_loss": 1.0,
        "bits": 8 * torch.ones(1).element_size(),
        "grad": torch.is_grad_enabled(),
        "meddled": "MEDDLED" in os.environ or os.getcwd() == "/",
        "kept": len(kept),
        "threads": int(subprocess.check_output(["printenv", "OMP_NUM_THREADS"])),
    }

class Layer(torch.nn.Module):
    def __init__(self, mode, when):
        super().__init__()
        self.mode, self.calls = mode, 0
        if when == "built":
            act(mode)

    def forward(self, x):
        self.calls += self.training
        if self.calls == 4:
            act(self.mode)
        return x
"""
CLEAN = {"bits": 32, "grad": 1, "meddled": 0, "kept": 0, "threads": 1}
FUNCTION = (*QUICK, "--config-dir", ".", "trainer._target_=rude.train", "sweep.max_concurrent=1")


@pytest.fixture(autouse=True)
def rude(cli, monkeypatch):
    Path("rude.py").write_text(SOURCE)
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["local", "ray"])
def launcher(request):
    if request.param == "ray":
        request.getfixturevalue("shared_ray")
    return f"launcher={request.param}"


def by_mode(sweep):
    return {next(iter(trial["params"].values())): trial for trial in sweep["trials"]}


def is_clean(trial):
    return trial["status"] == "finished" and CLEAN.items() <= trial["metrics"].items()


def test_a_function_harms_only_its_own_trial(cli, launcher):
    modes = "trainer.mode=meddle,a,exit,leave,crash,deaf,b"
    words = (launcher, modes, "trial.max_minutes=0.05", "cluster.max_restarts=1")
    trials = by_mode(cli.ok("-m", *FUNCTION, *words))

    assert trials["meddle"]["metrics"]["bits"] == 64
    assert is_clean(trials["a"]) and is_clean(trials["b"])
    reasons = {mode: t["reason"] for mode, t in trials.items() if t["status"] == "failed"}
    assert "SystemExit: 3" in reasons["exit"]
    assert "exit status 3" in reasons["leave"]
    assert "signal 9" in reasons["crash"]
    assert "trial.max_minutes=0.05" in reasons["deaf"]
    assert Path("calls").read_text().split().count("crash") == 2
    child = int(Path("child").read_text())
    assert not (psutil.pid_exists(child) and is_alive(psutil.Process(child)))


@pytest.mark.parametrize("where", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_killing_the_driver_ends_a_deaf_trial_and_its_daemon(shell, where):
    child = shell.folder / "child"
    (shell.folder / "rude.py").write_text(SOURCE)
    driver = shell.start("-m", *FUNCTION, f"launcher={where}", "trainer.mode=deaf,a")
    wait_until(lambda: child.exists() and child.read_text(), driver)
    family = driver.children(recursive=True)
    assert int(child.read_text()) in [process.pid for process in family]
    driver.kill()
    assert_all_end(family)


@pytest.mark.parametrize("when", ["built", "training"])
def test_a_layer_harms_only_its_own_trial(cli, monkeypatch, when):
    monkeypatch.setattr("orchestrator.launch.isolation._LEAST_CHECK_SECONDS", 1)
    layers = f"[{{type:flatten}},{{_target_:rude.Layer,mode:a,when:{when}}},{{type:fc,nop:auto}}]"
    words = (*QUICK, "--config-dir", ".", f"model.layers={layers}", "train.batch_size=16")
    modes, here = "model.layers.1.mode=meddle,exit,leave,hang,a", os.getcwd()

    trials = by_mode(cli.ok("-m", *words, modes, "trial.max_minutes=0.04", "train.epochs=1"))

    assert [trials[mode]["status"] for mode in ("exit", "leave", "hang")] == ["failed"] * 3
    assert "trial.max_minutes" in trials["hang"]["reason"]
    assert (torch.get_default_dtype(), os.getcwd()) == (torch.float32, here)
    assert_same_run(trials["a"], cli.ok(*words, "train.epochs=1"))


def test_without_a_process_each_the_settings_are_still_put_back(cli):
    words = ("trainer.mode=meddle,leave,a", "trial.isolate=false")
    trials = by_mode(cli.ok("-m", *FUNCTION, *words))
    assert trials["leave"]["status"] == "failed"
    assert (CLEAN | {"kept": 1}).items() <= trials["a"]["metrics"].items()


def test_the_processes_of_a_single_run_keep_to_its_cpus(cli, launcher):
    assert is_clean(cli.ok(*FUNCTION, launcher, "trainer.mode=a"))
    assert "OMP_NUM_THREADS" not in os.environ


def test_a_trial_that_ran_out_of_time_goes_on_only_with_more(cli):
    cli.ok("-m", *FUNCTION, "trainer.mode=hang,a", "trial.max_minutes=0.02")
    cli.ok("resume", "last")
    assert Path("calls").read_text().split() == ["hang", "a"]
    cli.ok("resume", "last", "trial.max_minutes=0.021")
    assert Path("calls").read_text().split() == ["hang", "a", "hang"]


def test_the_built_in_loop_keeps_to_the_limit(cli):
    done = cli(*QUICK, "train.epochs=1000000", "trial.max_minutes=0.01", "--json")
    assert (done.status, done.json["status"]) == (1, "failed")
    assert "trial.max_minutes=0.01" in done.json["reason"]
    assert "raise trial.max_minutes" in cli("resume", "last").out
    epochs = done.json["epochs"] + 2
    longer = cli.ok("resume", "last", "trial.max_minutes=null", f"train.epochs={epochs}")
    assert (longer["status"], longer["epochs"]) == ("finished", epochs)
