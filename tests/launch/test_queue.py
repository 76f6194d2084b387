"""The queue, with real keepers and drivers."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.queue.entries import (
    Entry,
    Needs,
    booked,
    cards_for,
    locked_queue,
    obstacle,
    queue_dir,
    revive,
)
from tests.support import QUICK, assert_same_run, is_alive, wait_until

SCRIPT = """
import os, sys, time
open("spans", "a").write(f"+{sys.argv[1]} ")
while sys.argv[1] == "a1" and not os.path.exists("go"):
    time.sleep(0.05)
open("spans", "a").write(f"-{sys.argv[1]} ")
print("key", os.environ.get("MY_API_KEY"))
sys.exit("no luck") if sys.argv[1][0] == "b" else print("loss", sys.argv[1][1])
"""
COMMAND = "--metric", r"loss=loss (\S+)", "--", sys.executable, "train.py", "{x}"
SECRET = "Zq8vN2mK7xP4wL9t"
EVERYTHING = Needs(cpus=1e6, all_cpus=1e6)


@pytest.fixture(autouse=True)
def own_queue(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "train.py").write_text(SCRIPT)
    yield
    kill(started_below(tmp_path))


def started_below(folder, word=""):
    """The queue's processes are nobody's children, but only this test's have its cache."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_own = process.environ().get("ORCHESTRATOR_CACHE") == str(folder / "cache")
            if is_own and word in " ".join(process.cmdline()) and is_alive(process):
                found.append(process)
    return found


def kill(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: not any(map(is_alive, processes)))


def spans():
    return Path("spans").read_text().split() if os.path.exists("spans") else []


def test_three_sweeps_outlive_their_terminal_a_killed_driver_and_a_reboot(
    cli, shell, tmp_path, monkeypatch
):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    words = "-m", "--queue", "launcher=local"
    terminal = shell.start(*words, "x=a1,a2", *COMMAND, start_new_session=True)
    first = shell.finish(terminal).out.strip()
    with pytest.raises(ProcessLookupError):
        os.killpg(terminal.pid, 0)
    second, third = (cli(*words, "--json", x, *COMMAND).json for x in ("x=b1,b2", "x=c1,c2"))
    assert (second["status"], second["trials"]) == ("queued", [])
    wait_until(lambda: spans() == ["+a1"])
    listed = {row["sweep"]: row for row in cli.ok("runs")}
    assert listed[first]["status"] == "running"
    assert listed[second["sweep"]]["waits_for"].endswith(f"core(s), in use by {first}")
    assert f"its turn, after {second['sweep']}" in cli("runs").out
    assert not [path for path in queue_dir().iterdir() if SECRET in path.read_text()]

    kill(started_below(tmp_path, "--from-queue"))
    wait_until(lambda: spans() == ["+a1"] * 2)
    kill(started_below(tmp_path))
    Path("go").touch()
    Path("train.py").write_text("raise ValueError")

    done = cli("wait", third["sweep"], "--json")
    assert (done.status, done.json["best_params"]) == (0, {"x": "c1"})
    assert spans()[2:] == [sign + x + n for x in "abc" for n in "12" for sign in "+-"]
    assert cli("wait", second["sweep"]).status == 1
    assert "Sweep " + first + " finished" in cli("wait", first).out
    assert "It was killed, and goes on" in cli("logs", first, "--follow").out
    assert cli.ok("logs", done.json["best"])["log"].split() == ["key", "***", "loss", "1"]
    wait_until(lambda: not started_below(tmp_path))
    assert [path.name for path in queue_dir().iterdir()] == ["lock"]


@pytest.mark.long
def test_a_run_trains_as_it_was_queued(cli):
    source = "import torch\nclass Net(torch.nn.Linear):\n"
    source += "    def forward(self, x): return super().forward(x.flatten(1))"
    Path("net.py").write_text(source)
    words = *QUICK, "model={_target_:net.Net,in_features:64,out_features:10}"
    direct = cli.ok(*words)
    with booked("terminal", EVERYTHING):
        run = cli.ok(*words, "--queue")["run"]
        Path("net.py").write_text("raise ValueError")
        assert cli.ok("runs", run)[0]["waits_for"] == "1 core(s), in use by terminal"
    assert_same_run(cli.ok("wait", run), direct)
    with booked("terminal", EVERYTHING):
        assert cli.ok("resume", run, "--queue")["status"] == "finished"
        assert cli.ok("resume", run, "--queue", "train.epochs=4")["status"] == "queued"
        assert cli.ok("stop", run)["stopping"]
    assert cli.ok("resume", run)["epochs"] == 4


@pytest.mark.parametrize("words", [("x=c1",), ("-m", "x=c1,c2")])
def test_stop_takes_it_out_of_the_queue(cli, tmp_path, words):
    with booked("terminal", EVERYTHING):
        run = cli("--queue", "launcher=local", *words, *COMMAND).out.strip()
        assert "is queued" in cli("rm", run, "--yes").err
        assert "nothing yet" in cli("logs", run).err
        assert "out of the queue" in cli("stop", run).out
    wait_until(lambda: not started_below(tmp_path))
    assert cli("wait", run, "--json").json["status"] == "stopped"
    assert not spans()


def test_stop_ends_the_trials_that_a_queued_sweep_had_begun(cli):
    sweep = cli("-m", "--json", "launcher=local", "x=b1,b2", *COMMAND).json["sweep"]
    with booked("terminal", EVERYTHING):
        assert cli.ok("resume", sweep, "--queue")["counts"] == {"interrupted": 2}
        cli.ok("stop", sweep)
    done = cli("wait", sweep, "--json")
    assert done.json["counts"] == {"stopped": 2} and "missing" not in done.err
    assert cli("resume", sweep, "--json").json["counts"] == {"failed": 2}


def test_wait_tells_of_an_entry_that_is_gone(cli):
    with booked("terminal", EVERYTHING):
        run = cli("--queue", "launcher=local", "x=c1", *COMMAND).out.strip()
        with locked_queue() as entries:
            entries[-1].remove()
    done = cli("wait", run, "--json")
    assert (done.status, done.json["status"]) == (1, "interrupted")
    assert "has left the queue" in done.err


def test_an_entry_whose_python_is_gone_blocks_nobody(tmp_path):
    with locked_queue():
        Entry("a", EVERYTHING, [str(tmp_path / "python")], log=str(tmp_path / "log")).save()
    revive()
    assert not list(queue_dir().glob("*.json"))
    assert "cannot start it" in (tmp_path / "log").read_text()


def test_a_command_that_overbooks_the_machine_says_so(cli):
    with booked("terminal", EVERYTHING):
        assert "in use by terminal. --queue" in cli("launcher=local", "x=c1", *COMMAND).out
    with locked_queue():
        Entry("killed", EVERYTHING, cards=[]).save()
    assert "--queue" not in cli("launcher=local", "x=c1", *COMMAND).out


def test_bad_input_is_not_queued(cli):
    cli.refused("--queue", *QUICK, "optim.lr=fast")
    assert not queue_dir().exists() and not os.path.exists("outputs/runs")


def test_parts_of_a_card_are_booked_as_parts():
    queue = [Entry(name, Needs(1, 1, 1, 8, ["4"], share=0.5), ["driver"]) for name in "abc"]
    for waiting in queue[:2]:
        assert obstacle(waiting, queue) is None
        waiting.cards = cards_for(waiting, queue)
    assert obstacle(queue[2], queue) == "1 GPU(s), in use by a, b"


def test_entries_share_a_machine_in_order_without_overbooking():
    def entry(name, cpus, cards=0):
        return Entry(name, Needs(cpus, cards, min(cards, 1), 8, ["4", "5"]), ["driver"])

    queue = [entry("a", 2, 1), entry("b", 2, 1), entry("c", 2, 1), entry("d", 1), entry("e", 0)]
    for waiting in queue[:2]:
        assert obstacle(waiting, queue) is None
        waiting.cards = cards_for(waiting, queue)
    assert [waiting.cards for waiting in queue[:2]] == [["4"], ["5"]]
    reasons = [obstacle(waiting, queue) for waiting in queue[2:]]
    assert reasons == ["1 GPU(s), in use by a, b", "its turn, after c", None]
    assert obstacle(entry("f", 5), queue[:2]) == "5 core(s), in use by a, b"
