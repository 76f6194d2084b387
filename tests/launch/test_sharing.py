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
from orchestrator.run.share_clock import ShareClock
from orchestrator.store.runs import RunFolder
from tests.second_device.support import SMALL, simulated
from tests.support import QUICK, mlflow_client, wait_until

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
if size == 30:
    time.sleep(3)  # The card is sampled once a second.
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
# A colleague comes while the first trial trains.
CROWDED_FUNCTION = """
import os, pynvml
def train(config, context):
    if not os.path.exists(mark := os.environ["CARDS"] + "-came"):
        open(mark, "w").close()
        open(os.environ["CARDS"] + "/0/colleague", "w").write("79 100")
    pynvml.allocate(0.5 if config["seed"] == 1 else 0.7)
    pynvml.allocate(90 if config["seed"] == 3 else 2)
    pynvml.allocate(0.5)
    context.report({"val_loss": 1})
"""
NOTING_NET = """
import os, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        if torch.distributed.is_initialized():
            open(f"{os.environ['CARDS']}-{os.environ['CUDA_VISIBLE_DEVICES']}", "w").close()
        return super().forward(x.flatten(1))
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
    assert done.err.count("ran out of GPU memory") == 2
    assert done.err.index("size=2") < done.err.index("size=50")
    assert os.environ.get("CUDA_VISIBLE_DEVICES") is None


@pytest.mark.long
def test_in_a_container_a_colleague_who_comes_later_fails_no_trial_of_a_worker(
    shell, cards, tmp_path
):
    (tmp_path / "own.py").write_text(CROWDED_FUNCTION)
    words = "-m", "trainer._target_=own.train", "trial.isolate=false", "train.epochs=1", "--json"
    env = with_simulated_cards() | {"IN_CONTAINER": "1"}
    process = shell.start(*words, "seed=1,2,3", "launcher=local", env=env)
    said = shell.log_of(process).with_suffix(".err").read_text
    wait_until(lambda: "Waiting for room on GPU 0" in said(), process)
    (cards[0] / "colleague").unlink()
    trials = shell.finish(process).json["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "finished", "failed"]
    assert trials[-1]["gpu_seconds"] > 0


def test_a_card_that_admits_one_process_gets_one(cli, cards, once_it_waits, monkeypatch, tmp_path):
    monkeypatch.setenv("EXCLUSIVE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (colleague := cards[0] / "colleague").write_text("0.5 0")
    once_it_waits(colleague.unlink)
    done = cli("-m", "--json", "launcher=local", "size=2,3", *COMMAND)
    assert done.json["counts"] == {"finished": 2} and "Waiting for room" in done.err
    with SharedCards({"0": nvml.use_of("0")}, Allocation(1, 0.25, 4), True) as shared:
        assert shared.place(job(tmp_path, 0), ()) and not shared.place(job(tmp_path, 1), ())


def test_a_failed_trial_in_a_container_records_what_it_cost(cli, cards, monkeypatch):
    monkeypatch.setenv("IN_CONTAINER", "1")
    monkeypatch.setattr("orchestrator.run.gpu_use._SAMPLE_SECONDS", 0.01)
    for card in cards:
        (card / "colleague").write_text("20 0")
    script = "import pynvml, time; pynvml.allocate(7); time.sleep(0.5); 1 / 0"
    run = cli("--json", "launcher=local", "--", sys.executable, "-c", script).json
    assert (run["status"], run["gpu_peak_bytes"]) == ("failed", 7 << 30) and run["gpu_seconds"] > 0


@pytest.mark.parametrize(
    ("listed", "visible"), [("exit 15", "0,1"), ("echo 'A100, 580.1'", "MIG-a,MIG-b")]
)
def test_cards_that_are_not_listed_can_be_asked_for(cli, cards, monkeypatch, listed, visible):
    for card in cards:
        card.rmdir()
    Path("bin/nvidia-smi").write_text(f"#!/bin/sh\n{listed}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{visible},-1,7")
    words = "launcher=local", "--", "printenv", "CUDA_VISIBLE_DEVICES"
    run = cli("--json", "resources.gpus=2", *words).json
    assert Path(run["dir"], "output.log").read_text() == f"{visible}\n"
    assert "2 GPU(s)" in cli.refused("resources.gpus=3", *words)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["ray", "local"])
def test_several_workers_take_the_cards_that_have_room(
    cli, cards, once_it_waits, tmp_path, monkeypatch, launcher
):
    monkeypatch.setattr("orchestrator.training.gpus.usable_gpus", lambda: 3)
    (tmp_path / "cards/2").mkdir()
    for card in cards:
        (card / "colleague").write_text("79 100")
    once_it_waits((cards[1] / "colleague").unlink)
    (tmp_path / "own.py").write_text(NOTING_NET)
    words = "model={_target_:own.Net,in_features:64,out_features:10}", f"launcher={launcher}"
    words += "resources.workers=2", "resources.gpus=1", "resources.cpus=0.5"
    assert cli.ok(*QUICK, *words)["status"] == "finished"
    assert [path.name for path in tmp_path.glob("cards-*")] == ["cards-1,2"]


def test_unlike_cards_are_numbered_as_cuda_does(cards, monkeypatch, request):
    (cards[1] / "colleague").write_text("79 0")
    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetName", ["T400", "H100"].__getitem__)
    monkeypatch.setattr(nvml, "_LIST_CUDA_CARDS", "print('GPU-1abc-def GPU-0abc-def')")
    request.addfinalizer(nvml._cuda_order.cache_clear)
    assert [nvml.use_of(name).used >> 30 for name in ("0", "1", "GPU-1a")] == [79, 0, 79]


@pytest.mark.parametrize(("colleague", "expected"), [(0, "\n"), (20, "false\n")])
def test_jax_takes_only_what_it_needs_beside_a_colleague(cli, cards, colleague, expected):
    for card in cards:
        (card / "colleague").write_text(f"{colleague} 0")
    run = cli(
        "--json", "launcher=local", "--", "sh", "-c", "echo $XLA_PYTHON_CLIENT_PREALLOCATE"
    ).json
    assert Path(run["dir"], "output.log").read_text() == expected
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ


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
    assert done.err.count("ran out of GPU memory") == 1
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


def test_trials_that_spend_their_life_starting_get_more_company(cards, tmp_path):
    with (
        SharedCards({"0": nvml.use_of("0")}, Allocation(1, 1, 8, sharing=8), True) as shared,
        shared._lock,
    ):
        first = shared.place(job(tmp_path, 0), ())
        for _ in range(3):
            shared._sample()
        (cards[0] / str(os.getpid())).write_text("1 100")
        shared.warm(first.runs[0].folder)
        assert not shared.has_room()
        shared.release(first)
        assert sum(bool(shared.place(job(tmp_path, number), ())) for number in range(1, 9)) == 4


def test_in_a_container_a_colleague_s_memory_is_not_taken_for_a_trial_s_size(
    cards, tmp_path, monkeypatch
):
    monkeypatch.setenv("IN_CONTAINER", "1")
    with SharedCards({"0": nvml.use_of("0")}, Allocation(1, 1, 1), True) as shared:
        first = shared.place(job(tmp_path, 0), ())
        (cards[0] / "colleague").write_text("50 0")
        shared.warm(first.runs[0].folder)
        shared.release(first)
        assert shared.place(job(tmp_path, 1), ())


def test_a_trial_that_may_have_fragmented_its_memory_tries_once_with_all_of_it(cards, tmp_path):
    with SharedCards({"0": nvml.use_of("0")}, Allocation(1, 1, 8, sharing=8), True) as shared:
        first = shared.place(job(tmp_path, 0), ())
        run = first.runs[0].folder
        assert first.is_sparing and not shared.excuse(run, False)
        again = shared.excuse(run, True)
        shared.release(first)
        assert not shared.place(again, ()).is_sparing and not shared.excuse(run, True)


def test_a_queued_sweep_has_no_lanes_if_one_of_its_points_cannot(cli, cards, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.training.gpus.usable_gpus", lambda: 1)
    allocations = []

    def note(started, *_):
        allocations.append(started.allocation)

    monkeypatch.setattr("orchestrator.api.queueing._enqueue", note)
    sweep = cli.ok("-m", *QUICK, "launcher=ray", "train.compile=false,true", "--queue")["sweep"]
    cli.ok("resume", sweep, "--queue")
    assert [(each.lanes, each.sharing) for each in allocations] == [(0, 2)] * 2


def test_a_card_s_time_is_divided_among_its_trials(tmp_path, monkeypatch):
    clock, now = ShareClock(tmp_path / "clock"), [0]
    monkeypatch.setattr("orchestrator.run.share_clock.time.monotonic", lambda: now[0])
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
