"""How many workers one driver keeps busy, and how far MLflow falls behind.

The driver and MLflow's writer are real. One process stands in for Ray and all the workers: it waits
out each job, and writes made-up epochs. Further words go to the sweep, as in `sweep.search=tpe`.
"""

import argparse
import heapq
import io
import multiprocessing
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import count, pairwise
from queue import Empty
from unittest import mock

import numpy as np
from peers.harness import print_table

from orchestrator.cli.main import main
from orchestrator.launch.interpreter import collect_seldom
from orchestrator.launch.launcher import Launcher
from orchestrator.run.events import EpochSaved, Job, RunEnded
from orchestrator.store.folders import TrackingLink
from orchestrator.store.runs import Outcome, StopRequest

EPOCHS, PARTS = 3, 5
# So that the default disk limit is passed after 1,000 trials. The files are sparse.
CHECKPOINT_BYTES = 10**7

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=10_000)
parser.add_argument("--workers", type=int, default=512)
parser.add_argument("--seconds", type=float, default=5, help="of a job")
parser.add_argument("words", nargs="*")
options = parser.parse_args()


def train(job, rng):
    """Yields the job's events, and before each epoch its seconds."""
    (run,) = job.runs
    folder, history = run.folder, run.folder.history()
    quality = abs(np.log(run.config["optim"]["lr"] / 0.01))
    epochs = range(len(history) + 1, min(job.until_epoch or EPOCHS, EPOCHS) + 1)
    for epoch in epochs:
        if StopRequest.read_if_present(folder.path):
            break
        yield options.seconds / len(epochs)
        loss = quality + (1 + rng.random() / 4) / epoch
        metrics = {"val_loss": loss, "neg_loss": -loss, "val_err1": 50 * rng.random()}
        history.append({"epoch": epoch, **metrics, "best_epoch": epoch, "time": time.time()})
        folder.append_history(history[-1])
        (folder.checkpoints / "made-up").mkdir(parents=True, exist_ok=True)
        with (folder.checkpoints / "made-up" / "weights").open("wb") as file:
            file.truncate(CHECKPOINT_BYTES)
        yield EpochSaved(folder, history[-1])
    if len(history) == EPOCHS:
        outcome = Outcome(status="finished", time=time.time())
    elif stop := StopRequest.read_if_present(folder.path):
        outcome = Outcome(status="stopped", time=time.time(), reason=stop.reason, cause=stop.cause)
    else:
        return
    outcome.after(history).write(folder.path)
    yield RunEnded(folder)


def simulate_workers(jobs, news):
    """A job is sent back when it is over."""
    os.fsync = lambda descriptor: None  # Real workers wait for their disks side by side.
    due, order, rng = [], count(), np.random.default_rng(0)
    while True:
        with suppress(Empty):
            job = jobs.get(timeout=max(due[0][0] - time.time(), 0) if due else None)
            heapq.heappush(due, (time.time(), next(order), job, train(job, rng)))
        while due and due[0][0] <= time.time():
            when, _, job, steps = heapq.heappop(due)
            for step in steps:
                if isinstance(step, float):
                    heapq.heappush(due, (when + step, next(order), job, steps))
                    break
                news.put(step)
            else:
                news.put(job)


class Drive:
    """In place of `Launcher.run`."""

    def __init__(self):
        # For each job: when it was handed out, and the driver's processor time by then.
        self.starts, self.ended = [], []

    def __call__(self, dispatcher, allocation):
        context = multiprocessing.get_context("fork")
        jobs, news = context.Queue(), context.Queue()
        workers = context.Process(target=simulate_workers, args=(jobs, news), daemon=True)
        workers.start()
        try:
            while True:
                while dispatcher.running < options.workers and (job := dispatcher.take()):
                    jobs.put(job)
                    self.starts.append((time.time(), time.process_time()))
                if not dispatcher.running:
                    return
                if isinstance(event := news.get(), Job):
                    dispatcher.done(event)
                    continue
                dispatcher.report(event)
                if isinstance(event, RunEnded):
                    self.ended.append(event.run)
        finally:
            workers.kill()

    def parts(self):
        """Once every worker has had a job."""
        marks = np.linspace(options.workers, len(self.starts) - 1, PARTS + 1).astype(int)
        for first, last in pairwise(marks):
            wall, processor = np.subtract(self.starts[last], self.starts[first]) / (last - first)
            busy = min(options.seconds / wall / options.workers, 1)
            jobs = f"{first:,} to {last:,}"
            yield [jobs, f"{1000 * processor:.1f}", f"{1 / wall:.0f}", f"{busy:.0%}"]

    def lags(self):
        """From a trial's end until the writer has noted that MLflow has all of it."""
        for run in self.ended:
            yield (run.path / TrackingLink.FILE).stat().st_mtime - run.outcome().time


words = ["-m", "+exp=digits", "launcher=local", "sweep.fuse=off", f"train.epochs={EPOCHS}"]
words += ["optim.lr=tag(log,interval(1e-4,1))", f"sweep.trials={options.trials}"]
collect_seldom()  # As the command does.
drive, printed = Drive(), io.StringIO()
with tempfile.TemporaryDirectory() as store, mock.patch.object(Launcher, "run", drive):
    with redirect_stdout(printed), redirect_stderr(printed):
        status = main([*words, f"output_dir={store}", *options.words])
    if status:
        raise SystemExit(printed.getvalue()[-2000:])
    print_table(["Jobs", "Driver's ms per job", "Jobs a second", "Workers busy"], [*drive.parts()])
    median, longest = np.quantile([*drive.lags()], [0.5, 1])
    print(f"\nMLflow was behind by {median:.1f} s in the median, and at most by {longest:.1f} s.")
