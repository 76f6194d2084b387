"""No loss or metric depends on how a split is cut into batches."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from torch import nn

from orchestrator.data.dataset import Batch, DataInfo, Dataset
from orchestrator.data.own.splits import IndexedSplit
from orchestrator.errors import BadInput
from orchestrator.optim.optimisers import Sgd
from orchestrator.optim.schedules import Constant
from orchestrator.tasks.task import TASKS
from orchestrator.training.engine import Setup, TrainConfig
from orchestrator.training.trainer import Trainer
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import activate
from orchestrator.waiting import finish
from tests.recipes import EVERY_STEP, assert_close_run, cuts, language_run
from tests.support import QUICK, assert_same_run, weights
from tests.training import parts

PARTS = "tests.training.parts"
POINTS = "data={_target_:mine.Points,n:100,val:{n:300,seed:1}}"
SIZES, SEEDS = st.integers(1, 9), st.integers(0, 999)
WEIGHTS = st.lists(st.sampled_from([0.0, 0.5, 1.0, 20.0]), min_size=3, max_size=3).filter(any)


@pytest.fixture
def installed_code():
    activate(Code(directory=".", targets=[]))


def losses(weight):
    """The task's keys, and the same loss as a plain function of everything at once."""
    entropy = partial(F.cross_entropy, weight=torch.tensor(weight))
    of_torch = {"_target_": "torch.nn.CrossEntropyLoss", "weight": weight}
    return {
        "built-in": ({}, F.cross_entropy),
        "class_weights": ({"class_weights": weight}, entropy),
        "module": ({"loss": of_torch}, entropy),
        "function": ({"loss": {"_target_": f"{PARTS}.weighted", "weight": weight}}, entropy),
        "masked": ({"loss": {"_target_": f"{PARTS}.masked"}}, parts.masked),
        "dice": ({"loss": {"_target_": f"{PARTS}.dice"}}, parts.dice),
    }


def made(seed, count, keys, **train):
    """Every class occurs, and about a fifth of the other labels is left out."""
    torch.manual_seed(seed)
    inputs, labels = torch.randn(count, 4), torch.randint(3, (count,))
    labels[torch.rand(count) < 0.2] = -100
    labels[:3] = torch.arange(3)
    split = IndexedSplit(list(zip(inputs, labels, strict=True)), 0, np.arange(count))
    dataset = Dataset(DataInfo(input_shape=[4], classes=[*"abc"]), split, split, None, "")
    metrics = {"f1": {"_target_": f"{PARTS}.f1"}}
    task = TASKS.validate({"name": "classification", "metrics": metrics, **keys})
    setup = Setup(
        nn.Linear(4, 3),
        dataset,
        task.for_data(dataset),
        Sgd(name="sgd", lr=1.0, momentum=0.0),
        Constant(name="constant"),
        TrainConfig(epochs=1, **train),
        seed,
        torch.device("cpu"),
    )
    return Trainer(setup), split, inputs, labels


def trained(engine):
    return finish(engine.train_epoch(1))


@pytest.mark.parametrize("kind", losses([1.0]))
@given(seed=SEEDS, count=st.integers(3, 30), size=SIZES, weight=WEIGHTS)
def test_evaluation_is_that_of_one_batch(installed_code, kind, seed, count, size, weight):
    keys, loss = losses(weight)[kind]
    engine, split, inputs, labels = made(seed, count, keys, batch_size=1, eval_batch_size=size)
    scores, counts = engine.model(inputs).detach(), labels >= 0
    true, said = labels[counts], scores.argmax(1)[counts]
    expected = {
        "loss": loss(scores, labels).item(),
        "f1": parts.f1(scores, labels).item(),
        "err1": 100 * (true != said).double().mean().item(),
        "err5": 0,
        "macro_f1": f1_score(true, said, average="macro"),
    }
    assert finish(engine.evaluate(split)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", losses([1.0]))
@given(seed=SEEDS, size=SIZES, batches=st.integers(3, 5), short=st.integers(0, 2), weight=WEIGHTS)
def test_an_accumulated_step_is_that_of_one_batch(
    installed_code, kind, seed, size, batches, short, weight
):
    (keys, loss), count = losses(weight)[kind], max(size * batches - short, 3)
    engine, _, inputs, labels = made(seed, count, keys, batch_size=size, accumulate=batches)
    scores = engine.model(inputs)
    whole = loss(scores, labels)
    expected = (engine.model.weight - torch.autograd.grad(whole, engine.model.weight)[0]).detach()
    metrics = trained(engine)
    torch.testing.assert_close(engine.model.weight.detach(), expected, rtol=1e-4, atol=1e-5)
    assert metrics["train_loss"] == pytest.approx(whole.item(), abs=1e-5)
    assert metrics["train_f1"] == pytest.approx(parts.f1(scores, labels).item())


def test_looking_at_a_step_first_leaves_dropout_and_batch_norm_as_they_were(cli, mine):
    words = (*mine, POINTS, "train.batch_size=10", "train.accumulate=3")
    words += ("model.layers=[{type:fc,nop:8},{type:bn},{type:dropout,ratio:0.5},{type:fc,nop:2}]",)
    own = cli.ok(*words, "task.loss={_target_:mine.weighted,weight:[1,4]}")
    torch.testing.assert_close(weights(own), weights(cli.ok(*words, "task.class_weights=[1,4]")))


def test_class_weights_in_every_form(cli, mine):
    words = (*mine, "data={_target_:mine.Points,val:{seed:1}}", "train.batch_size=8")
    listed = cli.ok(*words, "task.class_weights=[0.625,2.5]")
    assert_same_run(listed, cli.ok(*words, "task.class_weights=balanced", "task=auto"))
    assert_same_run(
        listed, cli.ok(*words, "task.class_weights.0=0.625", "task.class_weights.1=2.5")
    )
    of_torch = "task.loss={_target_:torch.nn.CrossEntropyLoss,weight:[0.625,2.5]}"
    assert_same_run(listed, cli.ok(*words, of_torch))
    assert listed["metrics"]["val_loss"] != cli.ok(*words)["metrics"]["val_loss"]
    assert "give 2 weights" in cli.refused(*words, "task.class_weights=[1,2,3]")
    assert "no class 'cat'" in cli.refused(*words, "task.class_weights={cat:2}")
    assert "task.loss replaces" in cli.refused(*words, "task.class_weights=balanced", of_torch)


def test_a_weighted_loss_on_the_digits_gives_one_value(cli, without_pictures):
    words = (*QUICK, "data.limit=80", "train.epochs=1", "optim.momentum=0", "train.batch_size=8")
    words += ("task.loss={_target_:torch.nn.CrossEntropyLoss,weight:[1,1,1,1,1,1,1,1,20,20]}",)
    plain = cli.ok(*words)
    assert_close_run(plain, cli.ok(*words, "train.batch_size=2", "train.accumulate=4"))
    assert_close_run(plain, cli.ok(*words, "train.eval_batch_size=2"))


def test_a_function_gets_the_sorted_split_at_once_also_after_a_resume(cli, mine, tmp_path):
    metrics = "{f1:{_target_:mine.f1},both:{_target_:mine.both_classes}}"
    words = (*mine, POINTS, f"task.metrics={metrics}", "train.batch_size=25", EVERY_STEP)
    with cuts(tmp_path / "cuts") as states:
        whole = cli.ok(*words, "train.eval_batch_size=1000")
    assert whole["metrics"]["val_f1"] > 0.4
    assert_close_run(whole, cli.ok(*words, "train.eval_batch_size=7"))
    assert_same_run(whole, cli.ok("resume", "last", f"output_dir={states[1]}", "--trust-code"))


def test_a_metric_is_never_a_mean_over_parts(cli, mine):
    words = (*mine, POINTS, "task.metrics.f1._target_=mine.f1", "task.max_kept_mb=0.001")
    assert "task.max_kept_mb: f1 must get a whole" in cli.refused("check", *words)


@pytest.mark.parametrize("task", ["supervised", "regression"])
@pytest.mark.parametrize(
    ("output", "target", "fits"),
    [
        ((3, 5), (5, 3), False),
        ((3, 1, 5), (5, 3), False),
        ((3,), (1,), False),
        ((1,), (), True),
        ((15,), (3, 5), True),
        ((3, 5), (1, 3, 5), True),
    ],
)
def test_a_target_is_reshaped_only_where_its_order_is_plain(
    installed_code, task, output, target, fits
):
    loss = {"loss": {"_target_": "torch.nn.MSELoss"}} if task == "supervised" else {}
    meter = TASKS.validate({"name": task, **loss}).start(nn.Identity(), training=False)
    values = [torch.arange(4.0 * np.prod(shape)).view(4, *shape) for shape in (output, target)]
    if fits:
        assert meter.step(Batch(*values)) == 0
    else:
        with pytest.raises(BadInput, match=re.escape(str([4, *target]))):
            meter.step(Batch(*values))


WEIGHTED = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, weight):
        super().__init__(4, 2)
        self.of_classes = torch.tensor([1.0, weight])

    def forward(self, x, labels=None):
        scores = super().forward(x)
        if labels is None:
            return {"logits": scores}
        loss = torch.nn.functional.cross_entropy(scores, labels, self.of_classes)
        return {"loss": loss, "logits": scores}

def data():
    return [{"x": torch.randn(4), "labels": int(n == 399)} for n in range(400)]
"""


def test_a_models_own_loss_that_depends_on_the_batches_is_refused(cli):
    Path("weighted.py").write_text(WEIGHTED)
    words = ("+model._target_=weighted.Net", "+data._target_=weighted.data", "task=supervised")
    words = ("check", *words, "train.eval_batch_size=2")
    assert "Give it as task.loss" in cli.refused(*words, "+model.weight=50")
    cli.ok(*words, "+model.weight=1")


def test_a_narrow_strided_shortcut_trains(cli):
    np.savez("a.npz", x=np.random.rand(18, 4, 58, 58).astype("f4"), y=np.arange(18) % 2)
    convs = "{type:conv,nop:8,kw:3},{type:conv,nop:16,kw:1,dw:2}"
    layers = f"model.layers=[{convs},{{type:flatten}},{{type:fc,nop:auto}}]"
    words = ("data=arrays", "data.path=a.npz", "train.epochs=1", "resources.cpus=1")
    assert cli.ok(*words, layers, "launcher=local")["status"] == "finished"


@pytest.mark.parametrize("data", ["sentences", "Stream"])
def test_padding_counts_for_nothing(cli, mine, data):
    words = (
        *mine,
        f"data={{_target_:mine.{data},val:{{seed:1}},collate_fn:{{_target_:mine.pad}}}}",
    )
    words += ("model._target_=mine.Tagger", "task=supervised", "task.loss._target_=mine.masked")
    plain = cli.ok(*words, "train.batch_size=6")
    cut = cli.ok(*words, "train.batch_size=2", "train.accumulate=3", "train.eval_batch_size=4")
    assert_close_run(plain, cut)


def test_a_models_own_loss_is_weighed_by_the_tokens_that_it_scores(cli, mine):
    words = (*mine, "data={_target_:mine.sentences,form:next,val:{seed:1}}", "task=supervised")
    words += ("model._target_=mine.NextToken",)
    plain = cli.ok(*words, "train.batch_size=6")
    cut = cli.ok(*words, "train.batch_size=2", "train.accumulate=3", "train.eval_batch_size=4")
    assert_close_run(plain, cut)


def test_a_recurrent_language_model_is_scored_alike_at_any_batch_size(cli, without_pictures):
    words = (*language_run("{type:lstm,nop:8}"), "launcher=local")
    assert_same_run(*(cli.ok(*words, f"train.eval_batch_size={size}") for size in (1, 9)))


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    "loss", ["task.class_weights=[1,9]", "task.loss={_target_:mine.weighted,weight:[1,9]}"]
)
def test_two_workers_give_what_one_does(cli, mine, loss):
    """By steps, with reports inside a pass."""
    words = (*mine, "data={_target_:mine.Points,n:41,val:{n:31,seed:1}}", "resources.cpus=0.5")
    words += (loss, "task.metrics.f1._target_=mine.f1", "train.batch_size=5", "train.accumulate=2")
    words += ("train.steps=9", "train.eval_every=3", "train.eval_batch_size=6", "schedule=plateau")
    shared = cli.ok(*words, "resources.workers=2")
    assert_close_run(shared, cli.ok(*words))
    assert Path(shared["dir"], "metrics.jsonl").read_text().count("\n") == 3
