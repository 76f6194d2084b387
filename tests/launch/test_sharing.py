"""Cards that are shared with other programs and among trials, on a stand-in for NVML."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from orchestrator import nvml
from orchestrator.launch.dispatch import Dispatcher
from orchestrator.launch.queue.entries import Entry, Needs, cards_for, obstacle
from orchestrator.launch.resources import Allocation
from orchestrator.launch.sharing import SharedCards
from orchestrator.run.events import Assignment, Job
from orchestrator.run.gpu_use import ShareClock
from orchestrator.store.runs import RunFolder
from tests.second_device.support import SMALL, simulated
from tests.support import mlflow_client, wait_until

pytestmark = pytest.mark.usefixtures("without_charts")
STAND_IN = Path(__file__).parent / "nvml"
SCRIPT = """
import os, sys, time, pynvml
size = float(sys.argv[1])
card, company = pynvml.allocate(size)
print("card", card, "company", company, "loss", size, flush=True)
# The first trial of a sweep in company stays until another has run out of memory.
while size == 30 and not os.path.exists("tried"):
    time.sleep(0.05)
if size == 1:
    try:
        pynvml.allocate(70)
    finally:
        open("tried", "w").close()
"""
METRICS = [word for name in ("loss", "card") for word in ("--metric", rf"{name}={name} (\S+)")]
COMMAND = *METRICS, "--", sys.executable, "train.py", "{size}"
WORKER = """
import os
def train(config, context):
    card = int(os.environ["CUDA_VISIBLE_DEVICES"])
    context.report({"val_loss": 1, "pid": os.getpid(), "card": card})
"""
FUNCTION = """
import os, time, pynvml
def train(config, context):
    card, company = pynvml.allocate(2)
    context.report({"val_loss": 1, "card": card})
    if company == 2:
        open("met", "w").close()
    while not os.path.exists("met"):
        time.sleep(0.05)
"""


def with_simulated_cards():
    env = simulated(gpus=2)
    return env | {"PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{STAND_IN}"}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """The folders of two cards."""
    folders = [tmp_path / "cards" / name for name in "01"]
    for folder in (*folders, tmp_path / "bin"):
        folder.mkdir(parents=True)
    (tmp_path / "train.py").write_text(SCRIPT)
    (listing := tmp_path / "bin/nvidia-smi").write_text(
        "#!/bin/sh\necho 'H100, 580.1, 9.0'; echo 'H100, 580.1, 9.0'"
    )
    listing.chmod(0o755)
    monkeypatch.setenv("PATH", str(listing.parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setenv("CARDS", str(tmp_path / "cards"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    spec = importlib.util.spec_from_file_location("pynvml", STAND_IN / "pynvml.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(nvml, "pynvml", module)
    nvml._handle.cache_clear()
    yield folders
    nvml._handle.cache_clear()


@pytest.fixture
def once_it_waits(monkeypatch):
    """Does something when nothing can run for want of a card."""

    def arrange(action):
        wait, actions = Dispatcher._wait_for_a_card, [action]

        def watched(self):
            while actions:
                actions.pop()()
            wait(self)

        monkeypatch.setattr(Dispatcher, "_wait_for_a_card", watched)

    return arrange


def test_a_full_card_delays_a_sweep_and_fails_no_trial(cli, cards, once_it_waits, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    (colleague := cards[1] / "colleague").write_text("79 100")
    once_it_waits(colleague.unlink)
    done = cli("-m", "--json", "launcher=local", "size=2,3", *COMMAND)
    assert "Waiting for room on GPU 1: other programs hold 79.0 of its 80.0 GiB" in done.err
    assert done.json["counts"] == {"finished": 2}
    assert [trial["metrics"]["card"] for trial in done.json["trials"]] == [1, 1]
    assert done.json["gpu_hours"] > 0 and "GPU hours" in done.err


@pytest.mark.parametrize("in_container", [False, True])
def test_only_a_trial_that_is_too_large_for_a_whole_card_fails(
    cli, cards, once_it_waits, monkeypatch, in_container
):
    if in_container:
        monkeypatch.setenv("IN_CONTAINER", "1")
    (cards[0] / "colleague").write_text("79 0")
    (colleague := cards[1] / "colleague").write_text("40 0")
    once_it_waits(colleague.unlink)
    done = cli("-m", "--json", "launcher=local", "size=50,2,90", *COMMAND)
    assert [trial["status"] for trial in done.json["trials"]] == ["finished", "finished", "failed"]
    assert done.err.count("ran out of memory on a shared GPU") == 2
    assert done.err.index("size=2") < done.err.index("size=50")
    assert os.environ.get("CUDA_VISIBLE_DEVICES") is None


@pytest.mark.parametrize("words", [("size=2",), ("-m", "size=2,3")])
def test_stop_needs_no_card(cli, cards, once_it_waits, tmp_path, words):
    from orchestrator.api.stopping import stop
    from orchestrator.store.lookup import Store

    for card in cards:
        (card / "colleague").write_text("79 0")
    once_it_waits(lambda: stop(Store(tmp_path / "outputs").find("last")))
    assert cli("--json", "launcher=local", *words, *COMMAND).json["status"] == "stopped"


def test_scripts_share_the_card_that_has_room_and_mlflow_has_its_use(shell, cards):
    (cards[0] / "colleague").write_text("79 100")
    done = shell("-m", "--json", "resources.cpus=0.5", "size=30,1", *COMMAND)
    assert done.json["counts"] == {"finished": 2}, done.err
    assert done.err.count("ran out of memory on a shared GPU") == 1
    first, second = done.json["trials"]
    assert first["metrics"]["card"] == second["metrics"]["card"] == 1
    assert first["gpu_peak_bytes"] == 30 << 30
    client = mlflow_client(shell.folder / "outputs")
    used = client.get_metric_history(first["mlflow_run"], "system/gpu_0_memory_usage_megabytes")
    assert max(point.value for point in used) >= 30 * 2**30 / 1e6


@pytest.mark.long
def test_functions_share_a_card(shell, cards, tmp_path):
    (cards[0] / "colleague").write_text("79 100")
    (tmp_path / "own.py").write_text(FUNCTION)
    words = "-m", "trainer._target_=own.train", "seed=1,2", "resources.cpus=0.5"
    sweep = shell.ok(*words, env=with_simulated_cards())
    assert [(t["status"], t["metrics"]["card"]) for t in sweep["trials"]] == [("finished", 1)] * 2


@pytest.mark.long
def test_a_worker_that_trains_in_its_own_process_stays_on_its_card(shell, cards, tmp_path):
    (tmp_path / "own.py").write_text(WORKER)
    words = "-m", "trainer._target_=own.train", "trial.isolate=false", "train.epochs=1"
    sweep = shell.ok(*words, "seed=range(12)", "resources.gpus=1", env=with_simulated_cards())
    seen = {(t["metrics"]["pid"], t["metrics"]["card"]) for t in sweep["trials"]}
    assert len(seen) == len(dict(seen)) < 12 and {card for _, card in seen} == {0, 1}


@pytest.mark.long
@pytest.mark.parametrize("gpus", ["auto", "1"])
def test_the_built_in_loop_waits_for_its_cards(shell, cards, gpus):
    for card in cards:
        (card / "colleague").write_text("79 100")
    words = "-m", *SMALL, "launcher=ray", "seed=range(6)", f"resources.gpus={gpus}", "--json"
    process = shell.start(*words, "resources.cpus=1", env=with_simulated_cards())
    said = shell.log_of(process).with_suffix(".err").read_text
    wait_until(lambda: "Waiting for room on GPU 1" in said(), process)
    (cards[1] / "colleague").unlink()
    wait_until(lambda: "GPU 1 has room now" in said(), process)
    (cards[0] / "colleague").unlink()
    assert shell.finish(process).json["counts"] == {"finished": 6}


def job(tmp_path, number):
    return Job((Assignment(RunFolder(tmp_path / str(number)), {}),))


@pytest.mark.parametrize(
    ("size", "busy", "colleague", "width"),
    [(1, 4, 0, 8), (1, 40, 0, 3), (1, 95, 0, 1), (20, 4, 0, 3), (5, 4, 50, 3), (1, 4, 70, 0)],
)
def test_trials_join_while_the_card_has_memory_and_time(
    cards, tmp_path, size, busy, colleague, width
):
    (cards[0] / "colleague").write_text(f"{colleague} 0")
    with SharedCards({"0": nvml.use_of("0")}, Allocation(1, 1, 8, sharing=8), True) as shared:
        placed = [shared.place(job(tmp_path, 0), ())]
        assert shared.place(job(tmp_path, 1), ()) is None
        (cards[0] / str(os.getpid())).write_text(f"{size} {busy}")
        shared.warm(RunFolder(tmp_path / "0"))
        with shared._lock:  # The stand-in's trials take nothing, which a sample would show.
            placed += [shared.place(job(tmp_path, number), ()) for number in range(1, 12)]
    assert sum(map(bool, placed)) == width


def test_a_card_s_time_is_divided_among_its_trials(tmp_path, monkeypatch):
    clock, now = ShareClock(tmp_path / "clock"), [0]
    monkeypatch.setattr("orchestrator.run.gpu_use.time.monotonic", lambda: now[0])
    for company in (1, 4, 2):
        clock.set_company(company)
        now[0] += 8
    assert clock() == 8 + 2 + 4


def test_the_queue_passes_over_a_full_card_but_not_over_a_desktop(cards):
    entry = Entry("a", Needs(1, 1, 1, 2, ["GPU-0a", "1"]), ["driver"])
    (cards[0] / "colleague").write_text("79 0")
    assert (obstacle(entry, [entry]), cards_for(entry, [entry])) == (None, ["1"])
    (cards[1] / "desktop").write_text("75 0")
    assert obstacle(entry, [entry]) is None
    (cards[1] / "desktop").rename(cards[1] / "colleague")
    assert obstacle(entry, [entry]) == "memory on GPU GPU-0a, 1, which other programs hold"
