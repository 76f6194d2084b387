import random
from types import SimpleNamespace

from orchestrator.config.objective import Objective
from orchestrator.run.stored import StoredRun
from orchestrator.tracking.ranks import PAGE, LiveRanks
from orchestrator.tracking.uploads import log_excerpt
from tests.support import mlflow_client


def trial(number, loss):
    info = SimpleNamespace(point=number, number=number, confirms=False)
    line = {"epoch": 1, "best_epoch": 1, "time": 1.0, "val_loss": loss}
    return StoredRun(None, SimpleNamespace(trial=info, parameters=None), [line], None)


def test_the_first_page_is_right_and_a_report_writes_no_more_as_the_trials_grow():
    ranks, rng = LiveRanks(Objective(metric="val_loss"), is_repeated=False), random.Random(0)
    losses, shown = {}, {}
    for report in range(1000):
        # Trials keep overtaking the leader, and some fall back.
        number = rng.randrange(report + 1)
        losses[number] = rng.random() - report * rng.choice([0, 1])
        ranks.update(trial(number, losses[number]), str(number))
        changes = ranks.changes()
        assert len(changes) <= PAGE + 1
        ranks.mark_logged(changes)
        shown |= {int(run): columns["rank"] for run, columns in changes.items()}
    assert sorted(shown, key=shown.get)[:PAGE] == sorted(losses, key=losses.get)[:PAGE]
    assert ranks.best == min(losses.values())


def test_a_script_leaves_its_output_and_why_it_failed(tracked_cli, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "abcdefgh12345678")
    script = "echo loss 1; echo uses $SERVICE_API_KEY; echo the disk is on fire; exit 3"
    words = ("--json", "launcher=local", "--metric", "loss=loss (.+)", "--", "sh", "-c", script)
    run_id, client = tracked_cli(*words).json["mlflow_run"], mlflow_client("outputs")
    with open(client.download_artifacts(run_id, "output.log")) as log:
        assert log.read() == "loss 1\nuses ***\nthe disk is on fire\n"
    note = client.get_run(run_id).data.tags["mlflow.note.content"]
    assert "on fire" in note
    assert "abcdefgh" not in note


def test_a_long_log_keeps_its_start_and_its_end(tmp_path):
    (tmp_path / "output.log").write_bytes(b"first\n" + b"a line \xff\n" * 400_000 + b"last\n")
    with log_excerpt(tmp_path / "output.log") as file:
        lines = file.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("first", "last")
    assert len(lines) < 300_000
