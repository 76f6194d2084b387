import os
import signal
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest
import ray
import torch

from orchestrator.clicks.paramserver.actors import actor_options
from orchestrator.clicks.paramserver.engine import ParamServerEngine
from orchestrator.errors import BadInput
from tests.support import history, weights

pytestmark = pytest.mark.usefixtures("shared_ray")
SYNCHRONOUS = ("engine=paramserver", "engine.workers=1", "engine.staleness=0")


def sabotage(actor, fault):
    """The actor's third update of a row, or backward pass, kills it or raises."""

    def install(instance):
        worker = hasattr(instance, "_backward")
        owner, name = (instance, "_backward") if worker else (instance._tables[0], "apply")
        original, calls = getattr(owner, name), []

        def faulty(*arguments):
            calls.append(name)
            if len(calls) == 3 and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if len(calls) == 3:
                raise ValueError("the push failed")
            return original(*arguments)

        setattr(owner, name, faulty)

    ray.get(actor.__ray_call__.remote(install))


@pytest.fixture
def faults(monkeypatch):
    """For an epoch, what to do to the actors as it begins, once."""
    planned, train_epoch = {}, ParamServerEngine.train_epoch

    def with_faults(engine, epoch, past):
        steps = train_epoch(engine, epoch, past)
        yield next(steps)
        if epoch in planned:
            planned.pop(epoch)(engine._actors)
        return (yield from steps)

    monkeypatch.setattr(ParamServerEngine, "train_epoch", with_faults)
    return planned


def test_one_synchronous_worker_matches_the_local_engine_through_kills(cli, everything, faults):
    local = cli.ok(*everything)
    faults[2] = lambda actors: sabotage(actors.servers.sparse[1], "kill")
    faults[3] = lambda actors: sabotage(actors.workers[0], "kill")
    # Ray reports deaths on sys.stdout, which under pytest is not the one that --json guards.
    with redirect_stdout(sys.stderr):
        done = cli(*everything, *SYNCHRONOUS, "engine.servers=2", "--json")
    assert done.status == 0, done.err
    assert done.err.count("goes on from its last checkpoint") == 2
    torch.testing.assert_close(weights(done.json), weights(local))
    for ours, theirs in zip(history(done.json), history(local), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-5)
        assert ours["staleness_max"] == 0
    ids = [tensor for name, tensor in weights(local).items() if name.endswith(".ids")]
    assert history(done.json)[-1]["rows"] == sum(map(len, ids))


def test_a_checkpoint_goes_on_with_another_number_of_shards(cli, everything):
    words = [*everything, "schedule=constant", "optim=sgd"]
    straight = cli.ok(*words, "train.epochs=2")
    first = cli.ok(*words, "train.epochs=1", *SYNCHRONOUS)
    resumed = cli.ok("resume", first["run"], "train.epochs=2", "engine.servers=3")
    torch.testing.assert_close(weights(resumed), weights(straight))


def test_a_failed_push_fails_the_run(cli, everything, faults):
    faults[1] = lambda actors: sabotage(actors.servers.sparse[0], "raise")
    done = cli(*everything, "engine=paramserver", "--json")
    assert (done.status, done.json["status"], done.json["epochs"]) == (1, "failed", 0)
    assert "the push failed" in done.json["reason"]


@pytest.mark.long
def test_a_sweep_on_tune_outlives_a_trial_that_diverges(cli, everything):
    words = [*everything, "launcher=ray", "engine=paramserver", "optim=sgd", "train.clip_norm=null"]
    words += ["train.epochs=1", "engine.worker_cpus=0.75"]
    sweep = cli.ok("-m", *words, "optim.lr=1e30,0.05", "engine.server_cpus=0.25")
    assert [trial["status"] for trial in sweep["trials"]] == ["diverged", "finished"]


def test_actors_that_could_never_start_are_refused(monkeypatch):
    with pytest.raises(BadInput, match="not reserved"):
        actor_options([1e6])
    group = ray.util.placement_group([{"CPU": 0.5}, {"CPU": 0.5}])
    assert group.wait(
        240
    )  # Ray leaks the CPUs of a group that is removed while it is being placed.
    monkeypatch.setattr(ray.util, "get_current_placement_group", lambda: group)
    context = mock.Mock(get_assigned_resources=dict)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    assert len(actor_options([0.5, 0.5, 0])) == 3
    with pytest.raises(BadInput, match="not reserved"):
        actor_options([1])
    ray.util.remove_placement_group(group)


@pytest.mark.long
def test_two_asynchronous_workers_come_close_on_criteo(cli, criteo):
    local = cli.ok(*criteo, "launcher=local")
    run = cli.ok(*criteo, "launcher=local", "engine=paramserver")
    assert run["metrics"]["test_auc"] == pytest.approx(local["metrics"]["test_auc"], abs=0.01)
    assert all(0 < line["staleness_max"] <= 2 for line in history(run))
    # No push was lost or applied twice.
    assert torch.equal(weights(run)["0.rows.shows"], weights(local)["0.rows.shows"])
