"""Data, models, optimisers and schedules as PyTorch users write them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import orchestrator
from tests.recipes import assert_close_run
from tests.support import assert_same_run, history, weights

SCHEDULERS = "torch.optim.lr_scheduler"


@pytest.fixture
def digits(mine):
    return *mine, "data.limit=200"


def test_every_usual_form_of_example_trains_alike(cli, mine):
    def run(form, *more):
        return cli.ok(*mine, f"data={{_target_:mine.Points,form:{form}}}", *more)

    pairs = run("pair")
    for form in ("dict", "named", "numbered", "float", "column", "one_hot", "signed"):
        assert_same_run(pairs, run(form))
    assert_same_run(pairs, run("last", "data.label_key=2", "data.input_keys=[0]"))
    assert run("bytes", "model._target_=mine.conv")["status"] == "finished"
    assert "val_mae" in run("float", "task=auto")["metrics"]


def test_loaders_keep_their_samplers_examples(cli, mine):
    assert cli.ok("check", *mine, "data._target_=mine.loaders")["examples"] == {
        "train": 40,
        "val": 10,
    }


def test_a_collated_batch_with_lengths_is_spread_over_the_arguments(cli, mine):
    data = "{_target_:mine.sentences,collate_fn:{_target_:mine.pad_with_lengths},label_key:2}"
    words = (*mine, f"data={data}", "model._target_=mine.Packed", "data.val={seed:1,n:9}")
    run = cli.ok(*words)
    assert_close_run(run, cli.ok(*words, "train.eval_batch_size=2"))
    again = cli.ok("eval", "last", "resources.cpus=1")
    assert again["metrics"]["val_loss"] == pytest.approx(run["metrics"]["val_loss"])
    assert cli.ok("eval", run["run"], "data.seed=5", "resources.cpus=1")["metrics"]["test_loss"] > 0


LIBRARIES = """
import datasets, lightning, transformers
from torch.utils.data import DataLoader
from mine import sentences

def table():
    rows = datasets.Dataset.from_list(sentences(form="classes"))
    return rows.cast_column("label", datasets.ClassLabel(names=["even", "odd"]))

def splits():
    return datasets.DatasetDict(train=table(), validation=table())

class Module(lightning.LightningDataModule):
    def setup(self, stage):
        self.rows = table()
    def train_dataloader(self):
        return DataLoader(self.rows, 5, shuffle=True)
    def val_dataloader(self):
        return [DataLoader(self.rows)]

def bert():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    config = transformers.BertConfig(vocab_size=9, **sizes)
    return transformers.BertForSequenceClassification(config)
"""


@pytest.mark.long
def test_datasets_lightning_and_transformers(cli, mine):
    Path("project/theirs.py").write_text(LIBRARIES)
    words = (*mine, "model._target_=theirs.bert", "train.batch_size=8")
    assert "training split too" in cli.refused(*words, "data._target_=theirs.splits")
    words += ("data.allow_overlap=true",)
    run = cli.ok(*words, "data._target_=theirs.splits")
    assert_close_run(run, cli.ok(*words, "data._target_=theirs.Module", "train.eval_batch_size=3"))
    by_name = cli.ok(*words, "data._target_=theirs.splits", "task.class_weights={odd:1}")
    assert_close_run(run, by_name)
    assert "classifier" in cli("check", *words, "data._target_=theirs.table").out


@pytest.mark.parametrize(
    "data",
    [
        "Named,names:abc,val:{names:bc}",
        "Named,names:abc,val:{names:cab}",
        "Named,names:abc,val:{names:bc},classes:[c,b,a]",
        "Named,names:abc,val:{_target_:mine.named_subset,names:cb}",
    ],
)
def test_class_numbers_mean_the_same_in_every_split(cli, mine, data):
    words = (*mine, "model.layers=[{type:fc,nop:auto}]", "optim.lr=0.5", "train.batch_size=8")
    assert cli.ok(*words, f"data={{_target_:mine.{data}}}")["metrics"]["val_err1"] == 0


def test_a_class_that_training_lacks_is_always_missed(cli, mine):
    words = (*mine, "model.layers=[{type:fc,nop:auto}]", "optim.lr=0.5", "train.batch_size=8")
    words += ("data={_target_:mine.Named,names:ab}",)
    assert cli.ok(*words, "data.val={names:db}")["metrics"]["val_err1"] == 50
    assert "data.val: its classes" in cli.refused(*words, "data.val={names:cd}")


def test_a_tied_weight_answers_to_either_name(cli, digits):
    words = (*digits, "model._target_=mine.Tied", "train.epochs=1")
    plain = cli.ok(*words)
    for key in ("optim.groups=[{match:NAME,lr_scale:0.01}]", "train.trainable=NAME"):
        first, second = (cli.ok(*words, key.replace("NAME", name)) for name in ("first", "second"))
        assert_same_run(first, second)
        assert history(first) != history(plain)
    again = (f"reload={plain['run']}", "optim.lr=0", "resources.cpus=1")
    first, second = (cli.ok(*again, f"train.reinit={name}") for name in ("first", "second"))
    assert_same_run(first, second)
    assert not torch.equal(weights(first)["first.weight"], weights(plain)["first.weight"])


@pytest.mark.parametrize("model", ["Softmaxed", "InADict"])
def test_the_scores_are_found_in_what_a_model_returns(cli, digits, model):
    plain = cli.ok(*digits, "model._target_=mine.Plain")
    assert_close_run(plain, cli.ok(*digits, f"model._target_=mine.{model}"))
    np.save("x.npy", np.ones((2, 1, 8, 8)))
    for run, output in ((plain["run"], "plain.csv"), ("last", "other.csv")):
        cli.ok("predict", run, "--input", "x.npy", "--output", output, "--top-k", "1")
    chances = (Path(name).read_text().split(",")[-1] for name in ("plain.csv", "other.csv"))
    assert float(next(chances)) == pytest.approx(float(next(chances)), abs=1e-4)
    assert orchestrator.predict("last", np.ones((2, 1, 8, 8))).shape == (2, 10)


def test_a_second_head_trains_only_through_a_loss_that_takes_it(cli, digits):
    words = (*digits, "model._target_=mine.TwoHeads", "task.metrics.f1._target_=mine.f1")
    first, both = cli.ok(*words), cli.ok(*words, "task.loss._target_=mine.both_heads")
    assert torch.equal(weights(first)["head.weight"], weights(both)["head.weight"])
    assert not torch.equal(weights(first)["side.weight"], weights(both)["side.weight"])
    assert first["metrics"]["train_err1"] == both["metrics"]["train_err1"]


@pytest.mark.parametrize(
    "words",
    [
        ["model._target_=mine.Noted"],
        ["optim={_target_:torch.optim.LBFGS,lr:0.1,max_iter:3}", "model=convnet"],
    ],
)
def test_extra_state_and_closures_resume_exactly(cli, digits, words):
    words = (*digits, "data.limit=40", *words)
    cli.ok("check", *words)
    whole = cli.ok(*words)
    assert history(whole)[1]["train_loss"] < history(whole)[0]["train_loss"]
    cli.ok(*words, "train.epochs=1")
    assert_same_run(whole, cli.ok("resume", "last", "train.epochs=2"))
    scored = cli.ok("eval", "last", "resources.cpus=1")
    assert scored["metrics"]["val_loss"] == whole["metrics"]["val_loss"]


def test_a_closure_repeats_the_step_and_counts_nothing_twice(cli, digits):
    layers = "[{type:flatten},{type:bn},{type:dropout,ratio:0.5},{type:fc,nop:auto}]"
    words = (*digits, f"model.layers={layers}", "train.accumulate=2", "train.clip_norm=0.5")
    once, twice = (
        f"optim={{_target_:{name},lr:0.1}}" for name in ("torch.optim.SGD", "mine.Twice")
    )
    assert_same_run(cli.ok(*words, once), cli.ok(*words, twice))


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["model._target_=mine.Unsaveable"], 2, "get_extra_state"),
        (["model._target_=mine.BreaksInBackward"], 1, "inplace operation"),
        (["optim._target_=torch.optim.SparseAdam"], 1, "dense gradients"),
        (["optim._target_=torch.optim.LBFGS", "train.precision=fp16"], 2, "train.precision"),
        (
            [f"schedule={{_target_:{SCHEDULERS}.OneCycleLR,max_lr:1,total_steps:2,interval:step}}"],
            2,
            "total_steps=8",
        ),
    ],
)
def test_check_takes_a_real_step_and_saves(cli, digits, words, status, expected):
    done = cli("check", *digits, *words)
    assert (done.status, expected in done.err) == (status, True), done.err
    assert not Path("outputs").exists()


def test_the_average_leaves_spectral_norms_vectors_whole(cli, mine):
    words = (*mine, "model._target_=mine.spectral", "train.epochs=4")
    averaged, plain = cli.ok(*words, "train.ema=0.99"), cli.ok(*words)
    assert history(averaged)[-1]["val_loss"] < 1.5 * history(plain)[-1]["val_loss"]
    assert weights(averaged)["1.weight_u"].norm() == pytest.approx(1)


@pytest.mark.parametrize(
    ("outer", "rates"),
    [("SequentialLR,milestones:[2]", [1, 2, 1, 0.5]), ("ChainedScheduler", [1, 1, 1, 0.5])],
)
def test_nested_schedulers_get_the_optimiser(cli, digits, outer, rates):
    rise = f"{{_target_:{SCHEDULERS}.MultiStepLR,milestones:[1,2],gamma:2}}"
    fall = f"{{_target_:{SCHEDULERS}.ExponentialLR,gamma:0.5,_partial_:true}}"
    schedule = f"schedule={{_target_:{SCHEDULERS}.{outer},schedulers:[{rise},{fall}]}}"
    run = cli.ok(*digits, schedule, "optim.lr=0.01", "train.epochs=4")
    assert [100 * line["lr"] for line in history(run)] == pytest.approx(rates)


def test_a_cycle_that_has_ended_cannot_be_extended(cli, digits):
    cycle = f"{{_target_:{SCHEDULERS}.OneCycleLR,max_lr:0.1,total_steps:8,interval:step}}"
    cli.ok(*digits, f"schedule={cycle}")
    assert "reload=" in cli.refused("resume", "last", "train.epochs=3")


def test_a_metric_has_any_name_and_declares_its_direction(cli, digits):
    Path("project/exp").mkdir()
    Path("project/exp/named.yaml").write_text(
        "task: {metrics: {accuracy@5/x: &m {_target_: mine.Spread}, macro_f1: *m}}"
    )
    run = cli.ok(*digits, "+exp=named", "objective.metric='val_accuracy@5/x'")
    spread = [line["val_accuracy@5/x"] for line in history(run)]
    assert spread[0] < spread[1]
    assert (run["best_epoch"], run["metrics"]["val_macro_f1"]) == (1, spread[0])


def test_another_target_inherits_only_the_arguments_that_it_takes(cli, mine):
    Path("project/exp").mkdir()
    base = "model: {_target_: mine.wide, classes: auto, width: 8, bias: false}"
    Path("project/exp/base.yaml").write_text(base)
    Path("project/exp/child.yaml").write_text("defaults: [base]\nmodel: {_target_: mine.linear}")
    for words in (["+exp=child"], ["+exp=base", "model._target_=mine.linear"]):
        assert cli.ok("check", *mine, *words)["parameters"] == 640
        assert "model.width: unknown key" in cli.refused("check", *mine, *words, "model.width=3")
