"""A replayed run is its eager twin, bit for bit, or else is not replayed and says why."""

import gc
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from orchestrator import cuda
from orchestrator.store.checkpoints import Checkpoint
from tests.recipes import logged
from tests.second_device import graphs, streams
from tests.second_device.support import EAGER, NOISY, SMALL
from tests.support import assert_same_run, crash_states, history

pytestmark = pytest.mark.usefixtures("counts", "without_pictures")
VOUCHED = "train.graph=true"

SOURCE = """
import random

import torch
from torch import nn

CALLS = [0]


class Net(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.calls, self.last_mean = quirk, 0, None
        self.first, self.norm, self.last = nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10)
        self.dropout = nn.Dropout(0.3)
        if quirk == "lstm":
            self.lstm = nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x.flatten(1))))
        if not self.training:
            return self.last(x)
        if self.quirk == "counts":  # It would pass a proof, and change its ways later.
            self.calls += 1
            x = x * (1 if self.calls < 6 else 2)
        if self.quirk == "carries":
            x = x if self.last_mean is None else x + self.last_mean
            self.last_mean = x.detach().mean(0)
        if self.quirk == "draws":
            x = x * random.choice([1, 1, 1, 1, 2])
        if self.quirk == "reads":
            x = x / max(x.detach().abs().max().item(), 1)
        if self.quirk == "differs":
            x = x * (2 if torch.cuda.is_current_stream_capturing() else 1)
        if self.quirk == "lstm":
            x = self.lstm(x[:, None])[0][:, 0]
        if self.quirk == "pools":
            x = nn.functional.adaptive_avg_pool2d(x[:, None, None], (1, 8)).flatten(1)
        return self.last(x)


class Focal(nn.Module):
    def forward(self, scores, targets):
        return (nn.functional.cross_entropy(scores, targets, reduction="none") ** 2).mean()


def margin(scores, targets):
    return scores.max(1).values.median().item()


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, n):
        return torch.arange(4 + 2 * (n % 3)) % 5 + n % 2, n % 2


def padded(examples):
    texts, labels = zip(*examples)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.dropout, self.last = nn.Embedding(6, 4), nn.Dropout(), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.dropout(self.words(x)).mean(1))
"""


@pytest.fixture
def own(cli):
    Path("quirks.py").write_text(SOURCE)
    return lambda quirk="plain": (*SMALL, f"model={{_target_:quirks.Net,quirk:{quirk}}}")


def twins(cli, *words):
    """What the run has said. Its eager twin must be the same."""
    done = cli(*words, "--json")
    assert done.status == 0, done.err
    eager = cli.ok(*words, EAGER)
    assert_same_run(done.json, eager)
    assert logged(done.json) == logged(eager)
    return done.err


@pytest.mark.parametrize(
    "words",
    [
        ("optim=nesterov", "train.clip_norm=1", "train.ema=0.9", "train.log_every=2"),
        ("optim=adamw", "train.accumulate=3", "train.batch_size=8", "task.class_weights=balanced"),
        ("optim=adamw", "train.precision=fp16", "train.clip_norm=1", "train.accumulate=2"),
        ("optim=muon", "optim.weight_decay=0.01", "optim.groups=[{match:'*.bias',lr_scale:4}]"),
        ("train.steps=13", "train.eval_every=3", "schedule=plateau", "schedule.patience=0"),
        ("train.deterministic=false", "train.freeze=['0.*','1.*']"),
    ],
    ids=["average", "accumulation", "fp16", "muon", "steps", "not deterministic"],
)
def test_all_that_changes_from_step_to_step_goes_on_changing(cli, counts, words):
    assert "not replayed" not in twins(cli, *SMALL, *NOISY, "train.epochs=3", *words)
    assert counts["replays"] > counts["captures"] >= 2


def test_data_that_stays_on_the_host_gives_the_same(cli, monkeypatch):
    resident = cli.ok(*SMALL, *NOISY)
    monkeypatch.setattr("orchestrator.data.in_memory._near", lambda a, _: torch.from_numpy(a))
    assert_same_run(cli.ok(*SMALL, *NOISY, "data.download=false"), resident)


def test_three_lengths_are_three_graphs_in_one_pool(cli, counts, own):
    words = "data={_target_:quirks.Texts,classes:2}", "model={_target_:quirks.Bag}"
    words += ("data.collate_fn._target_=quirks.padded",)
    words += "train.batch_size=1", "train.eval_batch_size=1", "train.epochs=1"
    assert "not replayed" not in twins(cli, "+exp=digits", "launcher=local", *words, VOUCHED)
    assert counts["captures"] >= 3 and counts["replays"] > 40


def test_the_user_s_code_is_replayed_only_if_the_user_vouches_for_it(cli, counts, own):
    said = cli(*own(), "--json").err
    assert "quirks.Net is code of your own" in said and VOUCHED in said
    assert not counts["captures"]
    assert "not replayed" not in twins(cli, *own(), "task.loss._target_=quirks.Focal", VOUCHED)
    assert counts["replays"] > counts["captures"]


def test_the_user_s_metrics_stay_outside_the_graph(cli, counts, own):
    assert "not replayed" not in twins(cli, *SMALL, "+task.metrics.margin._target_=quirks.margin")
    assert counts["replays"]


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("counts", "it changes 'calls' in Python"),
        ("carries", "it changes 'last_mean' in Python"),
        ("draws", "it draws random numbers on the host"),
        ("reads", "it cannot be captured (CUDA error: operation not permitted"),
        ("differs", "from the same state, a replay gave other numbers"),
        ("lstm", "cuDNN keeps the random state"),
    ],
)
def test_a_step_that_cannot_be_replayed_costs_nothing_but_speed(cli, own, quirk, reason):
    said = twins(cli, *own(quirk), "train.ema=0.9", "train.accumulate=2", "train.epochs=3", VOUCHED)
    assert f"The training step is not replayed as a CUDA graph: {reason}" in said
    assert streams.Streams.current is streams.Streams.default


def test_an_optimiser_that_counts_on_the_host_is_not_replayed(cli):
    said = twins(cli, *SMALL, "optim={_target_:torch.optim.RMSprop,lr:0.01}")
    assert "it changes a tensor on the host" in said


def test_rates_that_only_the_host_can_read_are_never_frozen(cli, counts):
    words = "optim={_target_:torch.optim.SGD,lr:0.1}", "schedule=step", "schedule.every=1"
    twins(cli, *SMALL, *words)
    assert counts["replays"]


def test_an_operation_without_a_deterministic_kernel_is_named_and_the_run_goes_on(cli, own):
    said = twins(cli, *own("pools"), VOUCHED)
    assert said.count("no deterministic kernel for _adaptive_avg_pool2d_backward") == 1
    assert "not replayed" not in twins(cli, *own("pools"), VOUCHED, "train.deterministic=false")
    assert torch.get_deterministic_debug_mode() == 0


def test_a_step_that_takes_much_of_the_card_gets_no_graph(cli, counts, monkeypatch):
    monkeypatch.setattr(streams.Card, "total", streams.Card.used + 600_000)
    said = twins(cli, *SMALL)
    assert "The training step is not replayed as a CUDA graph: a graph would take too" in said
    assert counts["captures"] <= 2, "only validation and the test, which need less, have graphs"


def test_a_trial_that_just_fits_eagerly_fits_by_default(cli, monkeypatch):
    words = *SMALL, "model.layers.1.nop=2000", "optim=adamw", "train.batch_size=35"
    peaks, make = [], streams.Block.__init__

    def noting(block, size):
        make(block, size)
        peaks.append(streams.Card.used)

    monkeypatch.setattr(streams.Block, "__init__", noting)
    eager = cli.ok(*words, EAGER)
    monkeypatch.setattr(streams.Card, "total", max(peaks))
    assert_same_run(cli.ok(*words, VOUCHED), eager)


def test_no_old_graph_is_collected_during_a_capture():
    def allocate():
        return [[] for _ in range(5000)]

    thresholds = gc.get_threshold()
    with closing(cuda.Lane(torch.device("sim:0"))) as lane, lane.entered():
        cycle = [lane.capture(list, None)]
        cycle.append(cycle)
        gc.collect()
        gc.set_threshold(1000, 1, 1)
        try:
            gc.collect()
            del cycle
            assert len(lane.capture(lambda: [allocate() for _ in range(200)], None)[1]) == 200
        finally:
            gc.set_threshold(*thresholds)


def test_a_large_model_is_neither_padded_nor_replayed(cli, counts, text, monkeypatch):
    monkeypatch.setattr(cuda, "_LARGE_WEIGHTS_TIMES_TOKENS", 1e6)
    monkeypatch.setattr("orchestrator.pretrained.data.sequences.length_buckets", None)
    assert "keeps the card busy without one" in twins(cli, *text)
    assert not counts["captures"]


def test_a_checkpoint_is_written_while_a_graph_is_captured(cli, monkeypatch):
    """The last validation batch of the first epoch is too early, so its save meets a capture."""
    inside, over, met = threading.Event(), threading.Event(), []
    synchronize, begin = torch.sim.Event.synchronize, graphs.CUDAGraph.begin

    def wait_during_capture(event):
        if not over.is_set() and inside.wait(60):
            met.append(streams.Card.capture is not None)
        try:
            synchronize(event)
        finally:
            over.set()

    def begin_and_linger(graph, *arguments):
        begin(graph, *arguments)
        if any(thread.name.startswith("checkpoints") for thread in threading.enumerate()):
            inside.set()
            over.wait(60)

    words = *SMALL, "train.batch_size=35", "train.eval_batch_size=70"
    eager = cli.ok(*words, EAGER)
    monkeypatch.setattr(torch.sim.Event, "synchronize", wait_during_capture)
    monkeypatch.setattr(graphs.CUDAGraph, "begin", begin_and_linger)
    done = cli(*words, "--json")
    assert met == [True] and "not replayed" not in done.err
    assert_same_run(done.json, eager)


def test_training_goes_on_during_a_save_which_is_reported_only_once_it_is_durable(
    cli, counts, monkeypatch
):
    eager, save, said = cli.ok(*SMALL, EAGER), Checkpoint.save, []
    replay, has_gone_on = torch.sim.CUDAGraph.replay, threading.Event()

    def slow_save(path, manifest, *states):
        if manifest.epoch == 1:
            has_gone_on.clear()
            assert has_gone_on.wait(60)
            assert not said and not (path.parent.parent / "metrics.jsonl").exists()
        return save(path, manifest, *states)

    def replay_and_tell(graph):
        has_gone_on.set()
        threading.Event().wait(0.01)
        replay(graph)

    monkeypatch.setattr(Checkpoint, "save", slow_save)
    monkeypatch.setattr(torch.sim.CUDAGraph, "replay", replay_and_tell)
    monkeypatch.setattr(
        "orchestrator.cli.progress._RunView._line", lambda _, line: said.append(line) or ""
    )
    assert_same_run(cli.ok(*SMALL), eager)
    assert [line["epoch"] for line in said] == [1, 2]


def test_a_save_that_fails_in_the_background_fails_the_run(cli, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Checkpoint, "save", full)
    done = cli(*SMALL, "--json")
    assert done.status == 1 and "No space left on device" in done.json["reason"]
    assert done.json["epochs"] == 0


def test_a_kill_between_any_two_writes_resumes_bit_for_bit(cli, tmp_path):
    words = *SMALL, *NOISY, "train.epochs=3", "optim=adamw", "train.ema=0.9"
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=3) as states:
        whole = cli.ok(*words)
    resumable = [s for s in states if any(s.glob("runs/[!.]*/run.json"))]
    assert len(resumable) >= 6 and len(history(whole)) == 3
    for state in resumable:
        assert_same_run(cli.ok("resume", "last", f"output_dir={state}"), whole)
