"""Pretrained models in real processes: killed, on several workers, and without a network."""

import re

import pytest
import torch

from scripts.kills.audit import differences
from tests.faults.support import folder_of
from tests.support import saved_epochs, wait_until, weights
from tests.test_isolation import LOOPBACK, SEALED, can_run


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_a_killed_sweep_with_pruning_resumes_to_the_same_weights(
    cli, shell, text, tmp_path, without_charts, launcher
):
    space = ("optim.lr=tag(log,interval(1e-4,0.03))", "model.lora.rank=2,4,8")
    search = ("sweep.scheduler=asha", "sweep.trials=7", "sweep.max_concurrent=1")
    # A pass over the data has 7 steps, so every report falls inside one.
    words = ("-m", *text, *space, *search, "train.steps=18", "train.eval_every=3")
    driver = shell.start(*words, f"launcher={launcher}")
    wait_until(lambda: saved_epochs(tmp_path / "outputs") >= 3, driver)
    driver.kill()
    driver.wait()
    assert cli.ok("runs", "last")["status"] == "interrupted"

    resumed = (cli if launcher == "local" else shell).ok("resume", "last")

    assert {trial["status"] for trial in resumed["trials"]} == {"finished", "stopped"}
    whole = cli.ok(*words, "output_dir=whole")
    assert list(differences(folder_of(resumed), folder_of(whole))) == []


@pytest.mark.long
def test_two_workers_learn_what_one_does(cli, shell, language, models, files):
    same = (*language, f"model.hub={models}/llama", f"data.path={files}/pairs.jsonl", "optim=sgd")
    two = shell.ok(*same, "launcher=ray", "resources.workers=2")
    torch.testing.assert_close(weights(two), weights(cli.ok(*same)), atol=1e-6, rtol=1e-3)


@pytest.mark.long
def test_a_run_on_local_files_connects_to_nothing(shell, text, tmp_path):
    if not can_run(*SEALED, "strace", "-o", "/dev/null", "true"):
        pytest.skip("it takes strace, and the right to make a network namespace")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", trace]
    shell.ok(*text, "launcher=ray", prefix=[*SEALED, *strace])
    calls = re.findall(r'AF_INET6?,.*?port=htons\((\d+)\).*?"([^"]+)"', trace.read_text())
    assert calls and all(address in LOOPBACK and port != "53" for port, address in calls)
