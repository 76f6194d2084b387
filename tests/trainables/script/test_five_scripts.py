"""Each kind of script is swept with pruning, killed, resumed and compared in MLflow."""

import sys
from pathlib import Path

import pytest
import yaml

from tests.support import mlflow_client, saved_epochs, wait_until
from tests.trainables.script.support import alive, curve, log_of, pids_in

# Every script takes steps of gradient descent on a square, starting from 1.
GOOD = [0.8 ** (2 * epoch) for epoch in (1, 2, 3, 4)]
BAD = [0.98**2]
GOES_ON, STARTS_AFRESH = "1 2 3 4", "1 2 1 2 3 4"


@pytest.fixture
def swept(scripts, shell, tracked_cli, tmp_path):
    def sweep(*words, key="lr", metric="val_loss", trained):
        Path("hold").touch()
        driver = shell.start("-m", f"{key}=0.1,0.01", "sweep.scheduler=asha", *words)
        held = pids_in(Path("held"), process=driver)
        wait_until(lambda: saved_epochs(tmp_path / "outputs") == 2, driver)
        family = [process.pid for process in driver.children(recursive=True)]
        assert set(held) <= set(family)
        driver.kill()
        wait_until(lambda: not alive(family), seconds=60)

        Path("hold").unlink()
        result = tracked_cli.ok("resume", "last", "launcher=local")
        good, bad = result["trials"]
        assert result["best"] == good["run"]
        assert (good["status"], bad["status"]) == ("finished", "stopped")
        assert " ".join(Path("trained").read_text().split()).startswith(trained)
        client = mlflow_client(tmp_path / "outputs")
        for trial, rate, losses in ((good, 0.1, GOOD), (bad, 0.01, BAD)):
            assert trial["params"] == {key: rate}
            assert curve(trial, metric) == pytest.approx(losses, rel=1e-5)
            points = client.get_metric_history(trial["mlflow_run"], metric)
            assert [(p.step, p.value) for p in points] == [*enumerate(curve(trial, metric), 1)]
            run = client.get_run(trial["mlflow_run"])
            assert run.data.params[key] == str(rate)
            assert run.data.tags["mlflow.parentRunId"] == result["mlflow_run"]
        return good, client

    return sweep


def test_an_argparse_script(swept):
    good, _ = swept(
        *("launcher=local", "--resume-with", "--resume"),
        *("--metric", r"val_loss=valid loss +(\S+)", "--metric", r"test_loss=test loss +(\S+)"),
        *("--", sys.executable, "plain.py", "--lr", "{lr}", "--save", "{dir}/model.json"),
        trained=GOES_ON,
    )
    assert good["metrics"]["test_loss"] == pytest.approx(2 * GOOD[-1])
    assert log_of(good).count("end of epoch") == 4


def test_a_shell_script_on_ray(swept):
    swept(
        *("sweep.max_concurrent=1", "--metric", r"val_loss=loss=(\S+)"),
        *("--", "./train.sh", "{lr}"),
        trained=STARTS_AFRESH,
    )


def test_a_lightning_script(swept):
    good, _ = swept("launcher=local", "--", sys.executable, "lit.py", "{lr}", trained=GOES_ON)
    assert good["metrics"]["test_loss"] == pytest.approx(2 * GOOD[-1], rel=1e-5)
    assert not Path("lightning_logs").exists()
    assert list(Path(good["dir"]).glob("artifacts/tensorboard/**/*.tfevents.*"))


def test_a_hugging_face_script(swept):
    words = ("launcher=local", "--", sys.executable, "hf.py", "{lr}")
    good, _ = swept(*words, metric="eval_loss", trained=GOES_ON)
    assert good["metrics"]["test_loss"] == pytest.approx(GOOD[-1], rel=1e-5)
    assert (Path(good["dir"]) / "files" / "out" / "checkpoint-4").is_dir()


def test_a_hydra_application(swept, tmp_path):
    good, client = swept(
        *("launcher=local", "model=wide", "note='a, b'", "--metric", r"val_loss=val loss: (\S+)"),
        *("--", sys.executable, "app.py", "{overrides}"),
        key="model.lr",
        trained=STARTS_AFRESH,
    )
    assert (Path(good["dir"]) / "files" / "app.log").is_file()
    assert {path.name for path in Path("outputs").iterdir() if path.name[0].isdigit()} == set()
    kept = client.download_artifacts(good["mlflow_run"], "hydra/config.yaml", str(tmp_path))
    composed = {"model": {"start": 1.0, "lr": 0.1, "width": 512}, "note": "a, b"}
    assert yaml.safe_load(Path(kept).read_text()) == composed
    params = client.get_run(good["mlflow_run"]).data.params
    assert (params["model"], params["model.width"]) == ("wide", "512")
