"""The tracking server is down or hangs, or SQLite is locked."""

import sqlite3
import threading
from contextlib import closing

import pytest

from orchestrator.tracking.connection import connect
from orchestrator.tracking.target import Target
from tests.faults.support import assert_shown_once, said, suggested
from tests.support import QUICK, logged_steps, saved_epochs, wait_until


def lock_store(output_dir):
    connection = sqlite3.connect(output_dir / "mlflow.db", isolation_level=None, timeout=60)
    connection.execute("BEGIN EXCLUSIVE")
    return closing(connection)


def steps_on(gateway):
    return [logged_steps(gateway.client, run.info.run_id) for run in gateway.runs()]


def test_training_goes_on_while_the_server_is_down(shell, pace, gateway, tmp_path):
    pace.allow(1)
    driver = shell.start(*pace.words, *gateway.words, "train.epochs=5")
    wait_until(lambda: steps_on(gateway) == [[1]], driver)

    gateway.close()
    pace.allow(4)
    wait_until(lambda: saved_epochs(tmp_path / "outputs") == 4, driver)
    wait_until(lambda: "Connection refused" in said(shell, driver), driver)
    assert steps_on(gateway) == [[1]]
    gateway.open()
    wait_until(lambda: steps_on(gateway) == [[1, 2, 3, 4]], driver)
    pace.allow(5)
    done = shell.finish(driver)

    assert done.status == 0
    # The second, if the server went while an artifact was on its way.
    assert "MLflow has caught up" in done.err or "MLflow has the rest of" in done.err
    assert_shown_once(done.json, gateway=gateway)


def test_requests_that_take_effect_late_or_unanswered_double_nothing(shell, pace, gateway):
    seen, late = set(), []

    def fail_the_first_of_each(path, send):
        call = path.rpartition("/")[2]
        if call in seen or not path.endswith(("runs/create", "log-batch", "runs/update")):
            return send()
        seen.add(call)
        if call == "create":
            late.append(send)
        else:
            send()
        return None

    gateway.relay = fail_the_first_of_each
    pace.allow(2)
    driver = shell.start(*pace.words, *gateway.words)
    wait_until(lambda: "caught up" in said(shell, driver) and steps_on(gateway) == [[1, 2]], driver)
    late.pop()()
    assert len(gateway.runs()) == 2
    pace.allow(3)
    done = shell.finish(driver)

    assert seen == {"create", "log-batch", "update"}
    assert_shown_once(done.json, gateway=gateway)


def test_training_goes_on_while_sqlite_is_locked(shell, pace, tmp_path):
    output_dir = tmp_path / "outputs"
    pace.allow(1)
    driver = shell.start(*pace.words)
    wait_until(lambda: list(output_dir.glob("runs/*/mlflow.json")), driver)

    with lock_store(output_dir):
        pace.allow(3)
        wait_until(lambda: list(output_dir.glob("runs/*/outcome.json")), driver)
    done = shell.finish(driver)

    assert (done.status, done.json["epochs"]) == (0, 3)
    assert_shown_once(done.json)


@pytest.mark.long
def test_after_an_outage_past_the_end_sync_brings_every_point(shell, gateway, tmp_path):
    # Two at once, since a command waits 30 s for a store that does not answer.
    connect(Target(tmp_path / "locked"))
    over = threading.Event()
    gateway.relay = lambda path, send: over.wait() and None
    with lock_store(tmp_path / "locked"):
        locked = shell.start(*QUICK, "output_dir=locked", "--json")
        hanging = shell.start(*QUICK, *gateway.words, "--json")
        hanging, locked = shell.finish(hanging), shell.finish(locked)
    over.set()
    gateway.close()
    down = shell("-m", *QUICK, "optim.lr=0.01,0.1", *gateway.words, "--json")
    gateway.relay = lambda path, send: send()
    gateway.open()

    for done in (locked, hanging, down):
        assert (done.status, done.json["status"]) == (0, "finished")
        assert "MLflow is behind" in done.err
        assert "Traceback" not in done.err
    assert gateway.runs() == []
    shell.ok(*suggested(locked.err, "sync"))
    shell.ok(*suggested(down.err, "sync"), env={"MLFLOW_TRACKING_URI": gateway.uri})
    assert_shown_once(locked.json)
    assert_shown_once(hanging.json, down.json, gateway=gateway)
