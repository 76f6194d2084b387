"""What the driver makes of a worker's death, with real run folders and no Ray."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.launch.dispatch import Dispatcher, SingleJob
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.worker import work
from orchestrator.run.events import Assignment, EpochSaved, Job, RunEnded
from orchestrator.store.runs import RunFolder
from tests.support import QUICK, assert_same_run

pytestmark = pytest.mark.usefixtures("without_charts")


@given(
    saves=st.lists(st.sampled_from(["", "", "epoch", "steps"]), max_size=12), most=st.integers(0, 3)
)
def test_only_deaths_without_a_new_checkpoint_count(tmp_path_factory, saves, most):
    folder, events = RunFolder(tmp_path_factory.mktemp("run")), []
    dispatcher = Dispatcher(SingleJob(Job((Assignment(folder, {}),))), events.append, most)
    epochs = in_a_row = 0
    for number, saved in enumerate(saves, 1):
        job = dispatcher.take()
        epochs += saved == "epoch"
        if saved:
            mid_epoch = folder.mid_epoch_path(epochs + 1, number)
            path = folder.epoch_path(epochs) if saved == "epoch" else mid_epoch
            path.mkdir(parents=True)
            (path / "manifest.json").touch()
        dispatcher.lost(job, "killed")
        in_a_row = 1 if saved else in_a_row + 1
        assert dispatcher.has_work() == (in_a_row <= most) == (folder.outcome() is None)
        if in_a_row > most:
            assert "cluster.max_restarts" in folder.outcome().reason
            assert events[-1] == RunEnded(folder)
            return


def launch_with(monkeypatch, first_job):
    """A launcher whose first worker does `first_job`. Returns the jobs that come after."""
    later = []

    def run(self, dispatcher, allocation):
        first_job(dispatcher, dispatcher.take(), allocation.resources)
        while job := dispatcher.take():
            later.append(job)
            for event in work(job, allocation.resources):
                dispatcher.report(event)
            dispatcher.done(job)

    monkeypatch.setattr(Launcher, "run", run)
    return later


def test_a_sweep_catches_up_on_epochs_whose_reports_died(cli, monkeypatch):
    words = ("-m", *QUICK, "train.epochs=5", "optim.lr=0.01,0.02", "sweep.fuse=off")
    undisturbed = cli.ok(*words)

    def train_unheard(dispatcher, job, resources):
        events = list(work(replace(job, until_epoch=4), resources))
        assert sum(isinstance(event, EpochSaved) for event in events) == 4
        dispatcher.lost(job, "killed")

    launch_with(monkeypatch, train_unheard)
    for trial, expected in zip(cli.ok(*words)["trials"], undisturbed["trials"], strict=True):
        assert_same_run(trial, expected)


def test_fused_trials_that_run_out_of_memory_go_on_alone(cli, monkeypatch):
    later = launch_with(monkeypatch, lambda dispatcher, job, _: dispatcher.out_of_memory(job, ""))
    sweep = cli.ok("-m", *QUICK, "optim.lr=0.01,0.02,0.03,0.04")
    assert [(len(job.runs), job.fused) for job in later] == [(1, False)] * 4
    assert {trial["status"] for trial in sweep["trials"]} == {"finished"}


def test_an_allocation_that_fails_is_called_out_of_memory_and_not_retried(cli, puppet):
    done = cli(*puppet.words, "trainer.greedy=true", "launcher=local", "--json")
    assert (done.status, done.json["status"], len(puppet.starts())) == (1, "failed", 1)
    assert done.json["reason"].startswith("Out of memory") and "Traceback" not in done.err
