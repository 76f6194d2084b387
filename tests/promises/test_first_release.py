"""Both promises, against the first release's own code, which comes from this repository's history.

1. A program written against it keeps working, with the same results.
2. What it stored opens whole, and resumes as it would have there.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from orchestrator.trees import flatten
from tests.promises import first_release as program
from tests.support import ROOT, TIMINGS, history, mlflow_client, mlflow_runs, weights

COMMIT = "0c55718"
pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def copy_inputs(folder):
    for tutorial in ("model", "trainer"):
        shutil.copytree(ROOT / "docs" / "tutorials" / tutorial, folder, dirs_exist_ok=True)
    for name in ("rows.csv", "words.txt", "clicks.csv"):
        shutil.copy(Path(__file__).parent / "format-1" / name, folder)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """What the program printed under the release, and the folder in which it ran."""
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {COMMIT}")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    copy_inputs(folder)
    done = subprocess.run(
        [sys.executable, "-P", program.__file__, code],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(code)},
        stderr=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "record.json").read_text()) | {"folder": folder}


def lost(then, now):
    """The keys that are gone, or whose value has another type."""
    then, now = flatten(then), flatten(now)
    return [
        key
        for key, value in then.items()
        if not any(other == key or other.startswith(f"{key}.") for other in now)
        or (value is not None and type(now.get(key, value)) is not type(value))
    ]


def assert_trained_alike(then, now):
    """Today's may record more metrics."""
    for old, new in zip(then.get("trials", [then]), now.get("trials", [now]), strict=True):
        same = ("status", "epochs", "best_epoch", "params")
        assert [old.get(key) for key in same] == [new.get(key) for key in same]
        recorded = [{k: v for k, v in old["metrics"].items() if k not in TIMINGS}, *history(old)]
        for line, new_line in zip(recorded, [new["metrics"], *history(new)], strict=True):
            assert {key: new_line[key] for key in line} == pytest.approx(line, rel=1e-5, abs=1e-7)
        new_weights = weights(new)
        assert all(tensor.equal(new_weights[name]) for name, tensor in weights(old).items())


def by_id(sweep):
    return sweep | {"trials": {trial["run"]: trial for trial in sweep["trials"]}}


def moved(result, folder, to):
    return json.loads(json.dumps(result).replace(f"{folder}/outputs", f"{folder}/{to}"))


def test_every_flag_function_and_default_is_still_offered(cli, released):
    now = program.offered()
    for verb, flags in released["flags"].items():
        assert "--json" in flags
        assert set(flags) <= set(now["flags"][verb])
    for name, members in released["python"].items():
        assert members.items() <= now["python"][name].items(), name
    for name, config in program.configs(cli.ok).items():
        config, then = flatten(config), flatten(released["configs"][name])
        if name == "table":
            # It takes the same keys and checkpoints, and `model=table_mlp` has the old one.
            then["model.layers.0.type"] = "binned_fc"
        # A suggested sweep is advice, which may improve.
        defaults = {k: v for k, v in then.items() if not k.startswith("sweep.suggested")}
        assert {key: config.get(key) for key in defaults} == defaults, name


def test_the_same_commands_train_the_same_weights_and_print_the_same_keys(cli, released):
    copy_inputs(Path.cwd())
    made = program.train_all(cli.ok)
    for name, then in released["made"].items():
        assert lost(then, made[name]) == [], name
        assert_trained_alike(then, made[name])
    assert lost(released["read"], program.read_all(cli.ok, made)) == []


def test_a_logged_model_and_an_export_give_the_same_outputs(cli, released):
    import mlflow.pyfunc

    import orchestrator

    logged = mlflow.pyfunc.load_model(released["model"]).predict(program.IMAGES)
    np.testing.assert_allclose(logged, released["outputs"], rtol=1e-6)
    exported = orchestrator.predict(released["folder"] / "exported", program.IMAGES)
    np.testing.assert_allclose(exported, released["outputs"], atol=1e-4)


def test_its_store_opens_and_resumes_as_it_did_there(cli, released, monkeypatch):
    folder, made = released["folder"], released["made"]
    monkeypatch.chdir(folder)
    for name, then in made.items():
        if "sweep" in then:
            now = cli.ok("runs", then["dir"])
            assert now["best"] == then["best"], name
            assert lost(by_id(then), by_id(now)) == [], name
    evaluated = cli.ok("eval", made["conv"]["dir"])["metrics"]
    assert evaluated["val_loss"] == pytest.approx(released["read"]["eval"]["metrics"]["val_loss"])
    table = (f"reload={made['table']['dir']}", "eval_only=true", *program.SHARED.split())
    evaluated = cli.ok(*program.COMMANDS["table"].replace("model=table_mlp", "").split(), *table)
    assert evaluated["metrics"]["val_loss"] == pytest.approx(made["table"]["metrics"]["val_loss"])
    for name, now in program.resume_all(cli.ok, made).items():
        assert_trained_alike(moved(released["resumed"][name], folder, "resumed"), now)

    client = mlflow_client(folder / "outputs")
    (logged,) = mlflow_runs(client)
    cli.ok("sync")
    ids = [run.data.tags["orchestrator.id"] for run in mlflow_runs(client)]
    assert len(ids) == len(set(ids)) > 1
    assert len(client.get_metric_history(logged.info.run_id, "neg_loss")) == 3
