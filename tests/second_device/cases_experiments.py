"""Every shipped experiment, replayed and eager, and moving between the devices."""

from pathlib import Path

import numpy as np
import pytest

from orchestrator.training.trainer import Trainer
from tests.experiments import EXPERIMENTS, experiment
from tests.fusion import ADAMW, fused_sweep
from tests.recipes import EVERY_STEP, assert_close_run, cuts, own_run
from tests.second_device.support import EAGER
from tests.support import QUICK, assert_same_run, history

CPU, GPU = "resources.gpus=0", "resources.gpus=1"

pytestmark = pytest.mark.usefixtures("counts", "without_charts")


@pytest.fixture
def steps(monkeypatch, counts):
    """What each training step in the test has done on the device."""
    counted, take_step = [], Trainer._take_step

    def counting(*arguments):
        before = counts.copy()
        stepped = take_step(*arguments)
        counted.append(counts - before)
        return stepped

    monkeypatch.setattr(Trainer, "_take_step", counting)
    return counted


def assert_replayed_as_eager(cli, steps, *words):
    """Returns the replayed run."""
    done = cli(*words, "--json")
    assert done.status == 0 and "not replayed" not in done.err, done.err
    replayed = [step for step in steps if step["replays"] and not step["captures"]]
    assert replayed and not any(step["waits"] for step in replayed)
    steps.clear()
    assert_same_run(done.json, eager := cli.ok(*words, EAGER))
    assert done.json["metrics"].get("test_loss") == eager["metrics"].get("test_loss")
    assert not any(step["replays"] or step["waits"] for step in steps)
    return done.json


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "ctr"])
def test_an_experiment_is_replayed_as_it_runs_eagerly_and_scores_alike_on_the_cpu(
    cli, steps, counts, name
):
    run = assert_replayed_as_eager(cli, steps, *experiment(name), "train.epochs=3")
    assert counts["captures"] >= 2, "validation has a graph too"
    scored = cli.ok("eval", run["run"], CPU)["metrics"]
    assert scored["val_loss"] == pytest.approx(run["metrics"]["val_loss"], rel=1e-5)


def test_a_click_model_trains_eagerly_and_says_why(cli, steps):
    done = cli(*experiment("ctr"), "train.epochs=1", "--json")
    assert "not replayed as a CUDA graph: a click model's tables are on the host" in done.err
    assert 0 < max(step["waits"] for step in steps) <= 5
    scored = cli.ok("eval", done.json["run"], CPU)["metrics"]
    assert scored["val_loss"] == pytest.approx(done.json["metrics"]["val_loss"], rel=1e-5)


def test_texts_of_many_lengths_need_few_graphs(cli, steps, counts, text):
    words = "train.steps=24", "train.eval_every=8", "train.batch_size=2", "model.lora.dropout=0.1"
    assert_replayed_as_eager(cli, steps, *text, *words)
    assert 2 <= counts["captures"] <= 8


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize(
    "words",
    [
        # No batch of plain text has any padding, and transformers then takes a short cut.
        ("model.hub={models}/gpt2",),
        ("model.hub={models}/llama", "data.path={files}/pairs.jsonl", "train.accumulate=2"),
        ("model.hub={models}/llama", "model.gradient_checkpointing=true"),
    ],
    ids=["text", "chats", "checkpointing"],
)
def test_a_language_model_is_replayed(cli, steps, language, models, files, words, monkeypatch):
    monkeypatch.setattr("orchestrator.pretrained.language_model._CHUNK_TOKENS", 8)
    monkeypatch.setattr("orchestrator.pretrained.language_model._CHUNK_LOGITS", 0)
    words = [word.format(models=models, files=files) for word in words]
    assert_replayed_as_eager(cli, steps, *language, *words, "train.steps=8", "train.eval_every=4")


def test_a_pretrained_image_model_is_replayed(cli, steps, images):
    assert_replayed_as_eager(cli, steps, *images)


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU), (GPU, GPU)])
def test_a_run_goes_on_inside_an_epoch_on_either_device(cli, tmp_path, first, second):
    words = (*QUICK, "optim=adamw", "train.ema=0.9", "train.accumulate=2", "train.clip_norm=1")
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*words, "train.log_every=1", first, EVERY_STEP)
    compare = assert_same_run if first == second else assert_close_run
    compare(cli.ok("resume", "last", f"output_dir={states[2]}", second), whole)


@pytest.mark.usefixtures("without_pictures")
def test_the_user_s_own_parts_train_alike(cli):
    words = (*own_run("Points", 0), "launcher=local", "resources.cpus=1")
    assert_close_run(cli.ok(*words, GPU), cli.ok(*words, CPU))


def test_a_sweep_that_began_fused_on_the_cpu_goes_on_replayed(cli, counts):
    sweep = fused_sweep(cli, *ADAMW, CPU)
    more = cli.ok("resume", sweep["sweep"], "train.epochs=3", GPU)
    assert [len(history(trial)) for trial in more["trials"]] == [3] * 4
    assert counts["replays"]


def test_the_verbs_take_a_model_that_was_trained_there(cli):
    run, text = cli.ok(*QUICK), cli.ok(*experiment("lstm"), "train.epochs=1")["run"]
    assert run["gpu_seconds"] > history(run, timings=True)[-1]["gpu_seconds"] > 0
    assert "gpu_seconds" not in run["metrics"]
    assert cli.ok(*QUICK, CPU)["gpu_seconds"] == 0
    run = run["run"]
    np.save("digits.npy", np.zeros((2, 8, 8), np.float32))
    cli.ok("predict", run, "--input", "digits.npy", "--output", "classes.csv")
    assert len(Path("classes.csv").read_text().splitlines()) == 3
    cli.ok("export", run, "--output", "exported")
    cli.ok("diff", run, cli.ok(f"reload={run}", "train.epochs=1")["run"])
    cli.ok("sample", text)
    assert cli.ok("doctor")["gpus"][0]["device"] == "sim:0"
