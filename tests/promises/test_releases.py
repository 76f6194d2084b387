"""Both promises, against each release's own code, which comes from this repository's history.

1. A program written against it keeps working, with the same results.
2. What it stored opens whole, and resumes as it would have there.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from orchestrator.store.sweeps import SweepFolder
from orchestrator.trees import flatten
from tests.promises import program
from tests.support import ROOT, TIMINGS, history, mlflow_client, mlflow_runs, weights

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")


def copy_inputs(folder):
    for tutorial in ("model", "trainer"):
        shutil.copytree(ROOT / "docs" / "tutorials" / tutorial, folder, dirs_exist_ok=True)
    for name in ("rows.csv", "words.txt", "clicks.csv"):
        shutil.copy(Path(__file__).parent / "format-1" / name, folder)
    (folder / "falling.sh").write_text(program.SCRIPT)


@pytest.fixture(scope="module", params=program.COMMANDS)
def released(request, tmp_path_factory):
    """What the program printed under the release, and the folder in which it ran."""
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {request.param}")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    copy_inputs(folder)
    done = subprocess.run(
        [sys.executable, "-P", program.__file__, code, request.param],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(code)},
        stderr=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    record = json.loads((folder / "record.json").read_text())
    return record | {"folder": folder, "commit": request.param}


@pytest.fixture
def run(cli):
    def status_and_output(*words):
        done = cli(*words)
        return done.status, done.err if done.status else done.out

    return partial(program.run_with, status_and_output)


def lost(then, now):
    """The keys that are gone, or whose value has another type."""
    then, now = flatten(then), flatten(now)
    # No manual names it, and the changelog says that it is gone.
    then = {key: value for key, value in then.items() if not key.endswith("fusion.on_gpu")}
    return [
        key
        for key, value in then.items()
        if not any(other == key or other.startswith(f"{key}.") for other in now)
        or (value is not None and type(now.get(key, value)) is not type(value))
    ]


def assert_trained_alike(then, now):
    """Today's may record more metrics."""
    assert then.get("status") == now.get("status")
    for old, new in zip(then.get("trials", [then]), now.get("trials", [now]), strict=True):
        same = ("status", "epochs", "best_epoch", "params", "reason")
        assert [old.get(key) for key in same] == [new.get(key) for key in same]
        recorded = [{k: v for k, v in old["metrics"].items() if k not in TIMINGS}, *history(old)]
        for line, new_line in zip(recorded, [new["metrics"], *history(new)], strict=True):
            assert {key: new_line[key] for key in line} == pytest.approx(line, rel=1e-5, abs=1e-7)
        if old["checkpoints"]["last"]:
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
    # The second release changed this one default, and gave the old model a name.
    added = {"table": ["model=table_mlp"]} if released["commit"] == program.FIRST else {}
    for name, config in program.configs(cli.ok, **added).items():
        config, then = flatten(config), flatten(released["configs"][name])
        # A suggested sweep is advice, which may improve.
        defaults = {k: v for k, v in then.items() if not k.startswith("sweep.suggested")}
        assert {key: config.get(key) for key in defaults} == defaults, name


def test_the_same_commands_train_the_same_weights_and_print_the_same_keys(run, released):
    copy_inputs(Path.cwd())
    # Drawn values have since got fewer digits by default.
    made = program.train_all(run, released["commit"], "sweep.digits=17")
    for name, then in released["made"].items():
        assert lost(then, made[name]) == [], name
        assert_trained_alike(then, made[name])
    assert lost(released["read"], program.read_all(run, made)) == []


def test_a_logged_model_and_an_export_give_the_same_outputs(cli, released):
    import mlflow.pyfunc

    import orchestrator

    logged = mlflow.pyfunc.load_model(released["model"]).predict(program.IMAGES)
    np.testing.assert_allclose(logged, released["outputs"], rtol=1e-6)
    exported = orchestrator.predict(released["folder"] / "exported", program.IMAGES)
    np.testing.assert_allclose(exported, released["outputs"], atol=1e-4)


def assert_it_has_each_state(stored):
    """Or the resumes would prove less than they seem to."""
    trials = [trial for result in stored.values() for trial in result.get("trials", ())]
    reasons = " ".join(trial["reason"] or "" for trial in trials)
    for words in ("ASHA", "no new best", "not promoted", "budget_epochs", "target", "stop)"):
        assert words in reasons
    assert ("interrupted", 1) in {(t["status"], t["epochs"]) for t in stored["paused"]["trials"]}
    assert list(Path(stored["evolving"]["dir"]).glob("trials/*/checkpoints/adopted-*"))
    assert list(Path(stored["mid-epoch"]["dir"]).glob("checkpoints/midway-0002-*"))


def test_its_store_opens_and_resumes_as_it_did_there(cli, released, monkeypatch):
    folder, made = released["folder"], released["made"] | released["cut short"]
    monkeypatch.chdir(folder)
    if released["commit"] == program.SECOND:
        assert_it_has_each_state(made)
    for name in ("pbt", "grid"):
        trials = SweepFolder(Path(made[name]["dir"])).trials()
        assert {trial.record().trial.evolves for trial in trials} == {name == "pbt"}
    for name, then in made.items():
        if "sweep" in then:
            now = cli.ok("runs", then["dir"])
            assert (now["status"], now["best"]) == (then["status"], then["best"]), name
            assert lost(by_id(then), by_id(now)) == [], name
            assert now["damage"] == [], name
    evaluated = cli.ok("eval", made["conv"]["dir"])["metrics"]
    assert evaluated["val_loss"] == pytest.approx(released["read"]["eval"]["metrics"]["val_loss"])
    table = (f"reload={made['table']['dir']}", "eval_only=true")
    evaluated = cli.ok(*program.words_of(program.TABLE), *table)
    assert evaluated["metrics"]["val_loss"] == pytest.approx(made["table"]["metrics"]["val_loss"])
    for name, now in program.resume_all(cli.ok, made).items():
        assert_trained_alike(moved(released["resumed"][name], folder, "resumed"), now)
    saved = sorted(Path(made["digits"]["dir"]).glob("checkpoints/*/manifest.json"))
    assert [json.loads(path.read_text())["format_version"] for path in saved[-2:]] == [1, 2]

    client = mlflow_client(folder / "outputs")
    (logged,) = mlflow_runs(client)
    cli.ok("sync")
    ids = [run.data.tags["orchestrator.id"] for run in mlflow_runs(client)]
    assert len(ids) == len(set(ids)) > 1
    assert len(client.get_metric_history(logged.info.run_id, "neg_loss")) == 3
