import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import NOISY, QUICK, ROOT, Done, assert_same_run, history, weights


def test_digits_learns_and_reports_as_the_interface_says(cli):
    run = cli.ok("+exp=digits", "launcher=local", "resources.cpus=1")
    lines = history(run, timings=True)
    assert (run["status"], run["epochs"]) == ("finished", 10)
    assert run["metrics"]["test_err1"] < 6
    assert [line["epoch"] for line in lines] == list(range(1, 11))
    assert all(line["neg_loss"] == -line["val_loss"] for line in lines)
    assert run["best_epoch"] == max(lines, key=lambda line: line["neg_loss"])["epoch"]
    names = ("loss", "err1", "err5", "macro_f1")
    by_split = {f"{s}_{m}" for s in ("train", "val", "test") for m in names}
    assert set(run["metrics"]) == by_split | {
        "parameters",
        "neg_loss",
        "lr",
        "epoch_seconds",
        "samples_per_second",
    }
    assert set(weights(run)) == {"1.weight", "1.bias", "3.weight", "3.bias"}
    assert Image.open(Path(run["dir"], "artifacts", "confusion_matrix.png")).width > 300


def test_plain_output_has_a_line_per_epoch_and_the_next_commands(cli):
    out = cli(*QUICK, "output_dir=my runs").out
    epochs = [line for line in out.splitlines() if line.startswith("epoch")]
    assert len(epochs) == 3
    assert epochs[0].endswith("*")
    assert "\x1b" not in out
    for verb in (" ui ", " resume ", " eval "):
        assert any(verb in line and line.endswith("my runs'") for line in out.splitlines())


@pytest.mark.parametrize("experiment", [NOISY, ("+exp=autoencoder", "resources.cpus=1")])
def test_eval_reproduces_the_recorded_metrics(cli, experiment):
    run = cli.ok(*experiment, "launcher=local", "train.epochs=3")
    evaluated = cli.ok("eval", run["run"][:6], "resources.cpus=1")
    recorded = {k: v for k, v in run["metrics"].items() if k.startswith(("val_", "test_", "neg_"))}
    assert evaluated["metrics"] == recorded
    assert cli.ok("resume", "last")["run"] == run["run"]


def test_test_metrics_come_from_the_best_checkpoint_and_not_the_last(cli):
    run = cli.ok(*QUICK, "objective.metric=val_loss", "objective.mode=max")
    assert run["best_epoch"] == 1
    assert run["metrics"]["test_loss"] == cli.ok(*QUICK, "train.epochs=1")["metrics"]["test_loss"]


def test_reload_starts_from_the_saved_config_and_weights(cli):
    source = cli.ok(*QUICK, "model.layers.1.nop=16", "optim.lr=0.02", "seed=5")
    run = cli.ok(f"reload={source['checkpoints']['best']}", "optim.lr=0", "train.epochs=1")
    config = json.loads(Path(run["dir"], "run.json").read_text())["config"]
    assert (config["seed"], config["data"]["limit"], config["optim"]["lr"]) == (5, 200, 0)
    torch.testing.assert_close(weights(run), weights(source, "best"), rtol=0, atol=0)


def test_the_seed_decides_the_run(cli):
    words = (*NOISY, "launcher=local", "data.limit=100", "train.epochs=2")
    first = cli.ok(*words)
    assert_same_run(first, cli.ok(*words))
    assert history(first) != history(cli.ok(*words, "seed=2"))


def test_a_final_logsoftmax_changes_nothing(cli):
    layers = "model.layers=[{type:flatten},{type:fc,nop:auto}%s]"
    assert_same_run(cli.ok(*QUICK, layers % ""), cli.ok(*QUICK, layers % ",{type:logsoftmax}"))


def test_divergence_keeps_the_last_good_checkpoint(cli):
    done = cli(*QUICK, "schedule=step", "schedule.every=2", "schedule.gamma=1e30", "--json")
    assert (done.status, done.json["status"], done.json["epochs"]) == (1, "diverged", 2)
    assert all(tensor.isfinite().all() for tensor in weights(done.json).values())
    assert cli.ok("eval", "last")["metrics"]["val_loss"] < 3


def test_patience_stops_the_run(cli):
    run = cli.ok(*QUICK, "optim.lr=0", "train.epochs=20", "train.patience=2")
    assert (run["status"], run["epochs"], run["best_epoch"]) == ("stopped", 3, 1)


def test_clipping_bounds_each_step(cli):
    still = weights(cli.ok(*QUICK, "optim.lr=0", "train.epochs=1"))
    one_step = ("optim.lr=1", "train.epochs=1", "train.batch_size=200", "train.clip_norm=0.01")
    moved = weights(cli.ok(*QUICK, *one_step))
    distance = torch.cat([(moved[name] - still[name]).flatten() for name in still]).norm()
    assert distance == pytest.approx(0.01, rel=1e-3)


def test_label_smoothing_changes_only_the_training_loss(cli):
    plain, smooth = (
        cli.ok(*QUICK, "optim.lr=0", f"task.label_smoothing={amount}")["metrics"]
        for amount in (0, 0.5)
    )
    assert plain["val_loss"] == smooth["val_loss"]
    assert plain["train_loss"] != smooth["train_loss"]


def test_three_classes_and_a_lone_last_example_under_batch_norm(cli):
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(10, 4)), y=np.arange(10) % 3)
    layers = "model.layers=[{type:bn},{type:fc,nop:auto}]"
    run = cli.ok(*QUICK, "data=arrays", "data.path=a.npz", layers, "train.batch_size=4")
    assert run["metrics"]["val_err5"] == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_resumes_exactly(cli, precision):
    words = (*QUICK, f"train.precision={precision}")
    cli.ok(*words)
    resumed = cli.ok("resume", "last", "train.epochs=4")
    assert history(resumed)[-1]["val_loss"] < history(resumed)[0]["val_loss"]
    assert_same_run(resumed, cli.ok(*words, "train.epochs=4"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_checkpoint_from_a_gpu_evaluates_the_same_on_the_cpu(cli):
    run = cli.ok(*NOISY, "launcher=local", "resources.gpus=1", "train.epochs=5")
    on_cpu = cli.ok("eval", "last", "resources.gpus=0")
    assert run["metrics"]["val_loss"] < 2
    assert on_cpu["metrics"]["val_loss"] == pytest.approx(run["metrics"]["val_loss"], abs=0.01)


def test_the_bare_script_needs_no_ray_mlflow_or_hydra(cli, tmp_path):
    Path("config.yaml").write_text(cli(*QUICK, "--cfg", "job", "--resolve").out)
    for name in [
        "ray",
        "mlflow",
        "hydra",
        "omegaconf",
        "rich",
        "matplotlib",
        "optuna",
        "pyarrow",
        "psutil",
    ]:
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, ROOT / "scripts" / "train_bare.py", "config.yaml"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    bare = Done(0, done.stdout.splitlines()[-1], "").json
    assert history(bare) == history(cli.ok(*QUICK))


@pytest.mark.parametrize("tail", ["", ",{type:logsoftmax}"])
def test_a_compiled_model_trains_alike_and_saves_plain_weights(cli, tail):
    words = (*QUICK, f"model.layers=[{{type:flatten}},{{type:fc,nop:auto}}{tail}]")
    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = cli.ok(*words, "train.compile=true")
    assert graphs
    assert all("linear" in graph.code for graph in graphs)
    torch.testing.assert_close(weights(compiled), weights(cli.ok(*words)))
