"""Helpers for tests that break something while real processes train."""

import shlex

from orchestrator.store.lookup import stored_at
from orchestrator.store.paths import parse_path
from scripts.kills.audit import mlflow_faults
from scripts.kills.processes import started_by
from tests.support import QUICK, is_alive, mlflow_client, mlflow_runs, wait_until

ENDLESS = (*QUICK, "train.epochs=100000", "data.limit=null")
_PACED_TRAINER = """
import os, time
def train(config, context):
    for epoch in context.epochs():
        while not os.path.exists(os.path.join(config["trainer"]["gates"], str(epoch))):
            time.sleep(0.02)
        context.report({"train_loss": 2 / epoch, "val_loss": config["optim"]["lr"] / epoch}, epoch)
    return {"test_loss": 0.5}
"""


class Pace:
    """Training that does an epoch only when the test allows it."""

    def __init__(self, folder):
        self._folder = folder / "pace"
        self._folder.mkdir()
        (self._folder / "paced.py").write_text(_PACED_TRAINER)
        trainer = ("trainer._target_=paced.train", f"trainer.gates={self._folder}")
        self.words = ("--config-dir", self._folder, *QUICK, *trainer, "--json")

    def allow(self, epochs):
        for epoch in range(1, epochs + 1):
            (self._folder / str(epoch)).touch()


def folder_of(result):
    return stored_at(parse_path(result["dir"]))


def assert_shown_once(*results, gateway=None):
    """MLflow has just these runs and sweeps, with their status, and each of their points once."""
    folders = [folder_of(result) for result in results]
    client = gateway.client if gateway else mlflow_client(folders[0].output_dir)
    shown = gateway.runs() if gateway else mlflow_runs(client)
    faults = list(mlflow_faults(client, shown, folders))
    assert not faults, faults


def assert_all_end(family, seconds=30):
    assert family
    wait_until(lambda: not any(map(is_alive, family)), seconds=seconds)


def child(driver, kind):
    return wait_until(lambda: started_by(driver, kind), driver)[0]


def said(shell, driver):
    """What a driver that is still at work has put on standard error."""
    return shell.log_of(driver).with_suffix(".err").read_text()


def suggested(text, verb):
    """The words of the last command with this verb that the output suggests."""
    assert f"orchestrator {verb} " in text, text
    line = text.rpartition(f"orchestrator {verb} ")[2].splitlines()[0]
    return verb, *shlex.split(line.partition(" (with")[0])
