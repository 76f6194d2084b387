"""A command's processes: what they are given, and that none outlives its trial."""

import os
import signal
import sys
from pathlib import Path

import pytest

from orchestrator.store.runs import RunFolder
from tests.support import wait_until
from tests.trainables.script.support import (
    LOCAL,
    LOSS,
    alive,
    curve,
    fails,
    log_of,
    pids_in,
    succeeds,
)

# Leaves a child, and a daemon in a session of its own. None of the three heeds a signal.
STUBBORN = """
    import signal
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    def stay():
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
    if sys.argv[1] == "1":
        print("loss 1\\nloss 1")
        sys.exit()
    if not os.fork():
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
        stay()
        time.sleep(600)
    stay()
    while len(open("pids").read().split()) < 3:
        time.sleep(0.01)
    print("loss", sys.argv[1])
    time.sleep(600)
"""


def test_a_pruned_trial_ends_with_all_its_children(cli, script):
    words = (
        "-m",
        "trial.grace_seconds=0.1",
        "x=1,2",
        "sweep.scheduler=asha",
        *LOSS,
        *script(STUBBORN, "{x}"),
    )
    assert [trial["status"] for trial in succeeds(cli, *words)["trials"]] == ["finished", "stopped"]
    assert not alive(pids_in(Path("pids"), 3))


def test_a_trial_that_hangs_fails_alone(cli, script):
    words = (
        "-m",
        "trial.grace_seconds=0.1",
        "x=2,1",
        "trial.max_minutes=0.04",
        *LOSS,
        *script(STUBBORN, "{x}"),
    )
    hung, other = succeeds(cli, *words)["trials"]
    assert (hung["status"], other["status"]) == ("failed", "finished")
    assert "trial.max_minutes" in hung["reason"]
    assert not alive(pids_in(Path("pids"), 3))


def test_killing_the_driver_leaves_no_orphan_and_it_never_imported_pytorch(shell, script):
    words = ("-m", "x=1,2", *LOSS, *script(STUBBORN, "{x}"))
    driver = shell.start(*LOCAL, *words)
    pids = pids_in(shell.folder / "pids", 3, driver)
    assert not [mapping.path for mapping in driver.memory_maps() if "libtorch" in mapping.path]
    assert alive(pids) == pids
    driver.kill()
    wait_until(lambda: not alive(pids), seconds=60)


def test_a_script_that_takes_ctrl_c_for_its_end_has_not_finished(shell, script):
    text = """
        import signal
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            print("loss 2")
            print(os.getpid(), file=open("pids", "w"), flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            print("loss 1")
    """
    driver = shell.start(*LOCAL, *LOSS, *script(text), process_group=0)
    pids = pids_in(shell.folder / "pids", process=driver)
    os.killpg(driver.pid, signal.SIGINT)
    done = shell.finish(driver)
    assert (done.status, done.json["status"]) == (130, "interrupted")
    # It may have saved what it reports while it ends, and would then go on from behind that.
    assert curve(done.json) == [2, 1]
    assert not alive(pids)


def test_a_command_gets_its_share_and_needs_nothing_of_ours(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    text = "import os; print('loss', *map(os.getenv, ['OMP_NUM_THREADS', 'CUDA_VISIBLE_DEVICES']))"
    words = ("resources.cpus=1", "resources.gpus=0", *LOSS, "--", sys.executable, "-SI", "-c", text)
    assert log_of(succeeds(cli, *words)) == "loss 1 \n"


def test_it_gets_as_many_cards_as_it_asks_for(cli, monkeypatch, tmp_path):
    listing = tmp_path / "nvidia-smi"
    listing.write_text('#!/bin/sh\nfor n in 0 1 2 3; do echo "card, 580.1, 9.0"; done\n')
    listing.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    show = ("--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert log_of(succeeds(cli, *show)) == "3\n"
    assert log_of(succeeds(cli, "resources.gpus=2", *show)) == "3,1\n"
    assert "3 GPU(s)" in cli.refused("resources.gpus=4", *show)


def test_a_command_that_a_signal_ends_fails(cli):
    assert "signal 9" in fails(cli, *LOSS, "--", "sh", "-c", "echo loss 1; kill -9 $$")["reason"]


@pytest.mark.parametrize("written", [False, True])
def test_ctrl_c_while_a_report_is_saved_loses_and_doubles_none(cli, script, monkeypatch, written):
    append = RunFolder.append_history

    def interrupted(folder, line):
        monkeypatch.setattr(RunFolder, "append_history", append)
        if written:
            append(folder, line)
        raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "append_history", interrupted)
    text = """
        os.write(1, b"loss 3\\nloss 2\\nloss 1\\n")
        time.sleep(600)
    """
    done = cli("--json", *LOCAL, *LOSS, *script(text))
    assert done.status == 130
    assert curve(done.json) == [3, 2, 1]
