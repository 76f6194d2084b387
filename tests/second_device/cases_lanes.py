"""A trial among others on a card is its eager, solitary twin, bit for bit."""

import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from orchestrator import cuda
from orchestrator.launch.lanes import Lanes
from orchestrator.training.trainer import Trainer
from tests.experiments import experiment
from tests.second_device import streams
from tests.second_device.support import EAGER, NOISY, SMALL, assert_same_sweep
from tests.support import assert_same_run, crash_states, history

pytestmark = pytest.mark.usefixtures("counts", "without_charts", "without_pictures")
ALONE = "resources.gpus=1", EAGER


@pytest.fixture(autouse=True)
def four_lanes(monkeypatch):
    monkeypatch.setenv("SIMULATED_LANES", "4")


@pytest.fixture
def company(monkeypatch):
    """How many trials the card had at each turn."""
    sizes, turn = [], Lanes.turn

    def counting(lanes):
        sizes.append(len(lanes._trials))
        return turn(lanes)

    monkeypatch.setattr(Lanes, "turn", counting)
    return sizes


def assert_as_alone(cli, *words):
    done = cli("-m", *words, "--json")
    assert done.status == 0 and "not replayed" not in done.err, done.err
    assert_same_sweep(done.json, cli.ok("-m", *words, *ALONE))
    return done


def test_trials_that_differ_in_anything_share_a_card_and_are_not_stacked(cli, counts, company):
    words = "optim=sgd,adamw", "train.batch_size=7,16", "train.deterministic=true,false"
    began = time.monotonic()
    sweep = assert_as_alone(cli, *SMALL, *NOISY, *words).json
    assert sweep["fusion"]["width"] == 1
    assert max(company) == 4 and counts["streams"] > 1 and counts["replays"]
    assert 0 < sum(trial["gpu_seconds"] for trial in sweep["trials"]) < time.monotonic() - began


def test_recurrent_dropout_is_each_trial_s_own(cli):
    words = *experiment("lstm"), "model.layers.1.depth=2", "model.layers.1.dropout=0.5"
    assert_as_alone(cli, *words, "train.epochs=2", "train.batch_size=2", "seed=1,2")


def test_pretrained_trials_share_their_frozen_base(cli, text, monkeypatch):
    bases, build = [], Trainer.__init__

    def note_base(trainer, *arguments):
        build(trainer, *arguments)
        bases.append({p.block for p in trainer.model.parameters() if not p.requires_grad})

    monkeypatch.setattr(Trainer, "__init__", note_base)
    assert_as_alone(cli, *text, "train.steps=6", "model.lora.rank=2,4")
    # The pooler is made anew for each trial.
    assert len(bases[0] - bases[1]) == 2 and len(bases[0] & bases[1]) > 10


def test_a_long_trial_outlasts_more_others_than_pytorch_has_streams_and_shares_none():
    card = torch.device("sim:0")
    with closing(cuda.Lane(card)) as long:
        for _ in range(40):
            with closing(cuda.Lane(card)) as short:
                assert short._stream is not long._stream


@pytest.mark.parametrize(
    "scheduler", ["promote", "asha", pytest.param("pbt", marks=pytest.mark.long)]
)
def test_trials_join_and_leave_as_a_scheduler_decides(cli, company, scheduler):
    words = *SMALL, *NOISY, "train.epochs=5", "checkpoint.every=2"
    search = "optim.lr=tag(log,interval(0.001,0.1))", "sweep.search=random", "sweep.trials=6"
    sweep = cli.ok("-m", *words, *search, f"sweep.scheduler={scheduler}")
    assert max(company) == 4
    if scheduler == "pbt":  # It waits for every trial, so the company changes no decision.
        alone = cli.ok("-m", *words, *search, "sweep.scheduler=pbt", *ALONE)
        assert_same_sweep(sweep, alone)
        return
    assert {trial["status"] for trial in sweep["trials"]} == {"finished", "stopped"}
    for trial in sweep["trials"]:
        twin = cli.ok(*words, f"optim.lr={trial['params']['optim.lr']}", *ALONE)
        assert history(trial) == history(twin)[: trial["epochs"]]
        assert trial["epochs"] in (1, 3, 5) and trial["checkpoints"]["last"]
        if trial["status"] == "finished":
            assert_same_run(trial, twin)


def test_no_company_overspends_a_budget(cli):
    sweep = cli.ok("-m", *SMALL, "train.epochs=9", "sweep.budget_epochs=30")
    assert 20 < sum(trial["epochs"] for trial in sweep["trials"]) <= 30


def test_a_trial_that_runs_out_of_memory_in_company_gets_more_room(cli, company, monkeypatch):
    words = *SMALL, "model.layers.1.nop=2000,2001,2002,2003,40000", "train.epochs=1"
    monkeypatch.setattr(streams.Card, "total", streams.Card.used + 5_000_000)
    done = cli("-m", *words, "--json")
    assert "It goes on with more room" in done.err and max(company) == 4
    *small, large = done.json["trials"]
    assert large["status"] == "failed" and large["reason"].startswith("Out of memory")
    for trial, twin in zip(small, cli("-m", *words, *ALONE, "--json").json["trials"], strict=False):
        assert trial["status"] == "finished"
        assert_same_run(trial, twin)


def test_a_trial_whose_activations_fill_the_card_gets_no_company(cli, company, monkeypatch):
    monkeypatch.delenv("SIMULATED_LANES")
    monkeypatch.setattr("orchestrator.launch.width._STEPS_TO_JUDGE", 1)
    monkeypatch.setattr("orchestrator.launch.width._SECONDS_TO_JUDGE", 0)
    layers = (
        "[{type:usample,factor:16},{type:conv,nop:8,kw:1},{type:global_avgp},{type:fc,nop:auto}]"
    )
    words = "-m", *SMALL, f"model.layers={layers}", "train.batch_size=2", "seed=1,2"
    cli.ok(*words, "train.eval_batch_size=2")
    assert max(company) == 2
    company.clear()
    monkeypatch.setattr(streams.Card, "total", streams.Card.used + 8_000_000)
    cli.ok(*words, "train.eval_batch_size=2")
    assert max(company) == 1


def test_each_lane_has_a_generator_of_its_own_on_the_host_too():
    lanes = [cuda.Lane(torch.device("sim:0")) for _ in range(2)]
    for lane in lanes:
        with lane.entered():
            torch.manual_seed(0)
    draws = []
    for lane in lanes:
        with closing(lane), lane.entered():
            draws.append(torch.rand(()).item())
    assert draws[0] == draws[1]


def test_a_trial_that_diverges_or_fails_leaves_its_neighbours_alone(cli, monkeypatch):
    words, begin = (*SMALL, "optim.lr=0.1,1e30,0.02,0.03"), Trainer._begin

    def failing(trainer, step, resumed):
        assert not (step and trainer._setup.optim.lr == 0.02), "a fault of its own"
        return begin(trainer, step, resumed)

    monkeypatch.setattr(Trainer, "_begin", failing)
    ours, alone = (cli("-m", *words, *more, "--json").json["trials"] for more in ((), ALONE))
    assert [trial["status"] for trial in ours] == ["finished", "diverged", "failed", "finished"]
    for number in (0, 3):
        assert_same_run(ours[number], alone[number])


def test_the_card_is_free_afterwards_and_the_process_as_it_was(cli):
    cli.ok("-m", *SMALL, "seed=1,2")
    used, state = streams.Card.used, streams.default_generator.counter
    cli.ok("-m", *SMALL, "seed=1,2,3")
    assert streams.Card.used == used and streams.default_generator.counter is state
    assert streams.Streams.current is streams.Streams.default
    assert torch.get_deterministic_debug_mode() == 0


def test_a_trial_with_the_user_s_code_or_a_time_limit_gets_no_lane(cli, company):
    Path("mine.py").write_text("def margin(scores, targets):\n    return scores.max()\n")
    for word in ("+task.metrics.margin._target_=mine.margin", "trial.max_minutes=5"):
        sweep = cli.ok("-m", *SMALL, "seed=1,2", "train.epochs=1", "trial.isolate=false", word)
        assert [trial["status"] for trial in sweep["trials"]] == ["finished"] * 2
    assert not company


def test_a_sweep_that_is_killed_between_writes_resumes_bit_for_bit(cli, tmp_path, monkeypatch):
    # One writer at a time, so that a copy of the folder is a state that it really had.
    monkeypatch.setattr("orchestrator.training.staging._MOST_BYTES", 0)
    words = "-m", *SMALL, *NOISY, "seed=1,2,3", "train.epochs=3", "checkpoint.every=2"
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=17) as states:
        whole = cli.ok(*words)
    monkeypatch.setattr("orchestrator.training.staging._MOST_BYTES", 1 << 30)
    assert len(states) >= 5
    for state in states[1:]:
        assert_same_sweep(cli.ok("resume", "last", f"output_dir={state}"), whole)
