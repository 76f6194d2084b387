import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from sklearn.datasets import load_digits

from tests.support import QUICK, ROOT


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["optim.lrr=1"], "Did you mean optim.lr?"),
        (["+optim.lrr=1"], "Did you mean optim.lr?"),
        (["lr=1"], "Did you mean optim.lr?"),
        (["trian.epochs=1"], "Did you mean train?"),
        (["model.layers.1.nopp=3"], "Did you mean model.layers.1.nop?"),
        (["model.layers.9.nop=3"], "entries 0 to 3"),
        (["model.layers.3.nop=7"], "10 scores are needed"),
        (["model.layers.1.type=conv", "model.layers.1.kw=3"], "model.layers.1: needs"),
        (["model.layers.2.type=bn", "train.batch_size=1"], "train.batch_size"),
        (["train.epochs=0"], "train.epochs: should be greater than or equal to 1, found 0"),
        (["train.epochs=true"], "train.epochs"),
        (["optim.lr=nan"], "optim.lr"),
        (["optim.lr=fast"], "found 'fast'"),
        (["optim.lr=${nowhere}"], "nowhere"),
        (["optim.lr=0.1,0.2"], "-m"),
        (["optim.lr=[0.1"], "optim.lr"),
        (["train=3"], "train"),
        (["vars.width=3"], "+vars.width"),
        (["+exp=digitz"], "Did you mean 'digits'?"),
        (["data=cifar"], "Did you mean 'cifar10'?"),
        (["data.path=somewhere"], "data.path"),
        (["data=cifar10", "data.download=false"], "data=digits"),
        (["eval_only=true"], "reload="),
        (["reload=nothing"], "nothing"),
        (["resources.cpus=9999"], "resources.cpus"),
        (["objective.metric=test_err1"], "test data never chooses"),
        (["tracking.uri=./mlruns"], "tracking.uri"),
        (["output_dir=/dev/null/x"], "output_dir"),
        (["hydra.run.dir=x"], "output_dir"),
        (["resum"], "Did you mean 'resume'?"),
        (["resume"], "RUN"),
        (["--jsn"], "--jsn"),
        (["--config-dir", "missing"], "missing"),
        pytest.param(
            ["resources.gpus=1"],
            "0 GPU(s)",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_is_refused_before_anything_starts(cli, monkeypatch, words, expected):
    monkeypatch.setattr("orchestrator.launch.launcher.Launcher.run", None)
    assert expected in cli.refused("+exp=digits", *words)
    assert not Path("outputs").exists()


def heavy_imports(*words):
    code = (
        "import sys; from orchestrator.cli.main import main\n"
        f"assert main({list(words)}) == 0\n"
        "print('imported:', *sorted({'torch', 'ray', 'mlflow'} & sys.modules.keys()))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return done.stdout.rpartition("imported:")[2].split()


def test_help_and_check_import_only_what_they_need():
    assert heavy_imports("--help") == []
    assert heavy_imports("check", "+exp=digits") == ["torch"]


def test_help_lists_verbs_groups_and_the_config(cli):
    out = cli("--help", "+exp=cifar").out
    assert all(text in out for text in ("resume", "cifar_resnet", "one_cycle", "name: cifar10"))


def test_check_counts_parameters_and_writes_nothing(cli):
    report = cli.ok("+exp=digits", "check")
    assert (report["parameters"], report["output_shape"]) == (65 * 128 + 129 * 10, [10])
    assert "model.layers.1" in cli("check").out
    assert not Path("outputs").exists()


@pytest.mark.parametrize("name", ["digits", "cifar", "cifar_resnet", "autoencoder"])
def test_shipped_image_experiments_and_their_sweeps_fit_the_digits(cli, name):
    assert cli.ok("check", f"+exp={name}", "data=digits", "-m")["parameters"] > 0


def test_every_shipped_experiment_composes(cli):
    for path in (ROOT / "experiments").glob("*.yaml"):
        assert yaml.safe_load(cli(f"+exp={path.stem}", "--cfg", "job").out)["name"] == path.stem


def test_cifar_trains_on_the_digits(cli):
    assert cli.ok("+exp=cifar", "data=digits", *QUICK[1:])["status"] == "finished"


def test_every_form_of_run_names_the_same_model(cli, tmp_path):
    run = cli.ok(*QUICK, "output_dir=données (1)")
    moved = Path(run["dir"]).parent.parent.rename(tmp_path / "it's moved=1")
    folder = moved / "runs" / run["run"]
    for reference in ("last", run["run"][:4], folder, folder / "checkpoints" / "epoch-0003"):
        evaluated = cli.ok("eval", reference, f"output_dir={moved}", "resources.cpus=1")
        assert evaluated["metrics"]["val_loss"] == run["metrics"]["val_loss"]
    assert Path(cli.ok("eval", folder)["dir"]).parent == folder.parent


def test_predict_preprocesses_as_training_did(cli):
    cli.ok(*QUICK, "data.limit=null")
    digits = load_digits()
    np.save("x.npy", digits.images)
    Image.fromarray((digits.images[3] * 255 / 16).astype(np.uint8)).save("=three.png")
    cli.ok("predict", "last", "--input", "x.npy", "--output", "y.npy")
    cli.ok("predict", "--output", "y.csv", "--input", "=three.png", "output_dir=outputs", "last")
    assert (np.load("y.npy").argmax(1) == digits.target).mean() > 0.9
    (row,) = csv.DictReader(io.StringIO(Path("y.csv").read_text()))
    assert (row["input"], row["label_1"]) == ("'=three.png", "3")
    np.save("x.npy", np.zeros((2, 5)))
    assert "1x8x8" in cli.refused("predict", "last", "--input", "x.npy", "--output", "y.npy")


def test_runs_lists_newest_first_and_survives_a_damaged_one(cli):
    assert cli.ok("runs") == []
    first, second, damaged = (cli.ok(*QUICK, f"optim.lr={lr}") for lr in (0.1, 0.001, 0.01))
    Path(damaged["dir"], "run.json").write_text("{")
    assert [run["run"] for run in cli.ok("runs")] == [second["run"], first["run"]]
    assert cli.ok("runs", "--sort", "val_loss")[0]["run"] == first["run"]
    assert "run.json is damaged" in cli.refused("resume", "last")
    assert "output_dir" in cli.refused("runs", "outputdir=x")


def test_text_that_is_not_utf8_is_refused(cli, tmp_path, monkeypatch):
    assert "vars.a: ['caf\\udce9'] is not UTF-8" in cli.refused(*QUICK, "+vars.a=['caf\udce9']")
    (tmp_path / "caf\udce9").mkdir()
    monkeypatch.chdir(tmp_path / "caf\udce9")
    assert "is not UTF-8" in cli.refused(*QUICK)
    assert "is not UTF-8" in cli.refused("-m", *QUICK, "seed=1,2")
