"""Helpers that tests share."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch
from safetensors.torch import load

from orchestrator.run.checkpointer import Checkpointer
from orchestrator.store.paths import parse_path

ROOT = Path(__file__).resolve().parent.parent
TIMINGS = ("time", "epoch_seconds", "samples_per_second", "gpu_seconds")


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Runner:
    """Runs the command line. `__call__` is the subclass's."""

    def ok(self, *words, **options):
        """The --json result of a command that must succeed."""
        done = self(*words, "--json", **options)
        assert done.status == 0, done.err
        return done.json

    def refused(self, *words):
        """The message of a command that must be refused as bad input."""
        done = self(*words)
        assert done.status == 2, done
        assert "Traceback" not in done.err
        return done.err


class ProcessRunner(Runner):
    """Real processes, with real MLflow and whichever launcher the command names."""

    def __init__(self, folder):
        self.folder, self._started = folder, []

    def start(self, *words, prefix=(), env=None, **options):
        log = self.folder / f"process-{len(self._started)}"
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            process = psutil.Popen(
                [*prefix, sys.executable, "-m", "orchestrator", *map(str, words)],
                cwd=self.folder,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                **options,
            )
        self._started.append((process, log))
        return process

    def log_of(self, process):
        return next(log for started, log in self._started if started is process)

    def finish(self, process):
        status, log = process.wait(500), self.log_of(process)
        return Done(status, *(log.with_suffix(end).read_text() for end in (".out", ".err")))

    def __call__(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def close(self):
        for process, _ in self._started:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def saved_epochs(output_dir):
    """How many epochs all the runs under a folder have recorded."""
    files = [
        *output_dir.glob("runs/*/metrics.jsonl"),
        *output_dir.glob("sweeps/*/trials/*/metrics.jsonl"),
    ]
    return sum(path.read_bytes().count(b"\n") for path in files)


def history(result, timings=False):
    lines = map(
        json.loads, (parse_path(str(result["dir"])) / "metrics.jsonl").read_bytes().splitlines()
    )
    return [{k: v for k, v in line.items() if timings or k not in TIMINGS} for line in lines]


def weights(result, which="last"):
    file = parse_path(str(result["checkpoints"][which])) / "model.safetensors"
    # `load` gives them in another order each time.
    return dict(sorted(load(file.read_bytes()).items()))


def assert_same_run(first, second):
    """Bit for bit."""
    assert history(first) == history(second)
    for which in ("best", "last"):
        torch.testing.assert_close(weights(first, which), weights(second, which), rtol=0, atol=0)


def mlflow_client(output_dir):
    from orchestrator.tracking.connection import MlflowClient
    from orchestrator.tracking.target import Target

    return MlflowClient(Target(parse_path(str(output_dir))).uri)


def mlflow_runs(client):
    return client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def logged_steps(client, run_id, metric="neg_loss"):
    return sorted(point.step for point in client.get_metric_history(run_id, metric))


QUICK = ("+exp=digits", "launcher=local", "resources.cpus=1", "data.limit=200", "train.epochs=3")
# Everything that is random, or has state, at once.
NOISY = (
    "+exp=digits",
    "resources.cpus=1",
    "model.layers=[{type:conv,nop:4,kw:3},{type:spatialbn},{type:relu},{type:dropout,ratio:0.2},"
    "{type:maxp,kw:2,dw:2},{type:reshape,dir:'4-2'},{type:fc,nop:auto}]",
    "data.augment={flip:true,crop:1,cutout:2}",
    "schedule=one_cycle",
    "train.clip_norm=2",
)


@contextmanager
def crash_states(folder, destination, every=1):
    """Copies `folder` before each step that changes the disk: what a kill there would leave."""
    states, copying, steps = [], False, itertools.count()

    def copy_first(step):
        def wrapper(*arguments, **options):
            nonlocal copying
            if not copying and folder.exists() and next(steps) % every == 0:
                copying = True
                states.append(shutil.copytree(folder, destination / str(len(states))))
                copying = False
            return step(*arguments, **options)

        return wrapper

    def save_and_wait(checkpointer, *arguments, save=Checkpointer.save):
        """A copy cannot be made while other threads write."""
        save(checkpointer, *arguments)
        checkpointer.wait()

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Checkpointer, "save", save_and_wait))
        for name in ("fsync", "rename", "replace", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, copy_first(getattr(os, name))))
        yield states


def write_experiment(folder, name, text):
    """Returns the words that select it."""
    path = folder / "configs" / "exp" / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return "--config-dir", folder / "configs", f"+exp={name}"
