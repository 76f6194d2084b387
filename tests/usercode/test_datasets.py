from pathlib import Path

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator.data.own.splits import StreamSplit
from tests.support import assert_same_run

DATA = """
import itertools, random
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size=None):
        self.size = size
    def __iter__(self):
        for n in itertools.islice(itertools.count(), self.size):
            yield torch.randn(3) + n % 2 + random.random(), n % 2
def from_file(file):
    return [([float(word)], int(word) % 2) for word in open(file).read().split()]
def tokens():
    return [(torch.tensor([n % 5, 1]), n % 5 / 5) for n in range(40)]
class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(5, 1)
    def forward(self, x):
        return self.bag(x)
def literal(text):
    return eval(text)
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_an_endless_random_stream_resumes_exactly(cli, project, workers):
    words = (*project(mine=DATA), "data._target_=mine.Stream", "data.val={size:20}")
    words += (f"data.workers={workers}", "model.layers.2.type=dropout")
    whole = cli.ok(*words, "train.epochs=2")
    cli.ok(*words, "train.epochs=1")
    assert_same_run(whole, cli.ok("resume", "last", "train.epochs=2"))


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, shares):
        self.shares = shares

    def __iter__(self):
        worker = torch.utils.data.get_worker_info() if self.shares else None
        for n in range(worker.id, 75, worker.num_workers) if worker else range(75):
            yield torch.tensor([n]), n


@pytest.mark.parametrize("shares", [False, True])
def test_workers_read_each_example_of_a_stream_once(shares):
    split = StreamSplit(Numbers(shares), workers=2, limit=None)
    batches = [batch.targets.tolist() for batch in split.train_batches(16, 0, torch.device("cpu"))]
    assert [len(batch) for batch in batches] == [16, 16, 16, 16, 11]
    assert sorted(n for batch in batches for n in batch) == list(range(75))


def test_relative_paths_hold_from_another_folder_and_changed_data_is_noticed(
    cli, project, monkeypatch
):
    numbers = Path("numbers.txt").absolute()
    numbers.write_text("1 2 3 4 5 6 7 8 9 10")
    run = cli.ok(*project(mine=DATA), "data={_target_:mine.from_file,file:numbers.txt}")
    monkeypatch.chdir("project")
    assert cli.ok("resume", run["dir"], "train.epochs=4")["epochs"] == 4
    assert cli.ok("eval", run["dir"], "resources.cpus=1")["status"] == "finished"
    assert Path.cwd().name == "project"
    numbers.write_text("3 2 1 4 5 6 7 8 9 10")
    assert "has changed" in cli.refused("resume", run["dir"], "train.epochs=5")


def test_integer_inputs_and_float_targets_under_the_supervised_task(cli, project):
    words = ("data._target_=mine.tokens", "model._target_=mine.Bag", "task=supervised")
    words += (
        "task.loss._target_=torch.nn.functional.mse_loss",
        "train.batch_size=4",
        "optim.lr=0.2",
    )
    cli.ok(*project(mine=DATA), *words, "train.epochs=8")
    predicted = orchestrator.predict("last", np.array([[0, 1], [4, 1]]))
    assert predicted[:, 0] == pytest.approx([0, 0.8], abs=0.1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", "gave a int"),
        ("[]", "no examples"),
        ("Stream(9)", "data.val"),
        ("dict(training=[1])", "Give train"),
        ("[dict(text=str(1), label=1)] * 9", "no input among them"),
        ("[(object(), 1)] * 9", "holds a object"),
        ("[([1.0], str(1))] * 9", "its number"),
        ("[(torch.ones(n), 1) for n in range(1, 9)]", "one shape"),
        ("[([1.0], 0.5)] * 9", "data.classes"),
    ],
)
def test_what_is_no_usable_dataset_is_refused(cli, project, text, expected):
    assert expected in cli.refused(
        *project(mine=DATA), f"data={{_target_:mine.literal,text:'{text}'}}"
    )
