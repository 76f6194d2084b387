"""No score comes from examples that the weights were trained on."""

import json
from pathlib import Path

import numpy as np
import pytest

from orchestrator.data.in_memory import ArraySplit
from orchestrator.data.overlap import Sample
from tests.data.tables import houses, save

LOCAL = ("launcher=local", "resources.cpus=1")
TABLE = ("+exp=table", "data.label=price", "data.baseline=false", "train.epochs=1", *LOCAL)
ROWS = houses(300)


@pytest.fixture
def trained(cli, without_pictures):
    save(Path("a.csv"), ROWS[:201])
    save(Path("new.csv"), [ROWS[0], *ROWS[201:]])
    return cli.ok(*TABLE, "data.path=a.csv")


def test_another_split_of_the_same_data_is_refused(cli, trained):
    for change in ("split_seed=1", "val_fraction=0.11", "folds=3", "group=city"):
        assert f"data.{change.partition('=')[0]}=" in cli.refused("eval", "last", f"data.{change}")
    assert "data.folds=null" in cli.refused("-m", "reload=last", "sweep.folds=3", "optim.lr=1,2")
    for words in (["data.val_fraction=0.05"], ["data.split_seed=1", "data.allow_overlap=true"]):
        cli.ok("check", "reload=last", *words)

    path = Path(trained["checkpoints"]["best"], "manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"trained_on": []}))
    assert "data.split_seed=0" in cli.refused("eval", "last", "data.split_seed=1")
    save(Path("a.csv"), ROWS)
    assert "has changed since" in cli.refused("eval", "last")


def test_training_rows_are_known_in_any_file_and_after_another_run(cli, trained):
    save(Path("grown.csv"), ROWS)
    for words in (["eval", "last"], ["check", "reload=last"]):
        for key in ("path", "test_path"):
            message = cli.refused(*words, f"data.{key}=grown.csv")
            assert f"data.{key}: the weights were trained on about" in message
    cli.ok("reload=last", "data.path=new.csv", *LOCAL)
    assert "were trained on" in cli.refused("eval", "last", "data.test_path=a.csv")
    back = cli.ok("eval", "last", "data.path=a.csv", *LOCAL)["metrics"]
    assert "val_mae" in back and "test_mae" not in back


def test_weights_that_saw_all_the_data_get_no_validation_score(cli, trained):
    cli.ok("retrain", "last", "--all-data")
    assert "validation split too" in cli.refused("reload=last", "train.all_data=false")
    metrics = cli.ok("eval", "last", "data.test_path=new.csv", *LOCAL)["metrics"]
    assert "test_mae" in metrics and "val_mae" not in metrics


@pytest.mark.parametrize("rows", [ROWS[1:], ROWS[:0:-1], ROWS[5:8], ROWS[1:20] + houses(99, 1)[1:]])
def test_a_test_file_of_training_rows_is_refused(cli, rows):
    save(Path("a.csv"), ROWS)
    save(Path("b.csv"), [ROWS[0], *rows])
    message = cli.refused("check", *TABLE, "data.path=a.csv", "data.test_path=b.csv")
    assert "data.test_path: about" in message


def test_a_doubt_about_the_scores_stays_with_them(cli, trained):
    assert trained["doubts"] == []
    save(Path("a.csv"), [[*ROWS[0], "taxed"], *([*row, row[4] * 1.19] for row in ROWS[1:])])
    (doubt,) = cli.ok(*TABLE, "data.path=a.csv")["doubts"]
    assert "'taxed' alone gives the label away" in doubt
    assert cli.ok("eval", "last", *LOCAL)["doubts"] == [doubt]


def test_rows_that_recur_by_nature_are_no_overlap(cli):
    save(Path("a.csv"), [[row[2], row[4]] for row in ROWS])
    save(Path("b.csv"), [[row[2], row[4]] for row in houses(50, 1)])
    words = ("check", *TABLE, "data.path=a.csv")
    cli.ok(*words, "data.test_path=b.csv")
    assert "is the training data" in cli.refused(*words, "data.test_path=a.csv")


@pytest.mark.parametrize("values", [3, 100, 3000, 100_000])
@pytest.mark.parametrize("count", [30, 1000, 30_000])
def test_chance_is_not_taken_for_overlap(values, count):
    random = np.random.default_rng(0)
    for _ in range(10):
        x = (random.exponential(values, (2 * count, 1)) // 1).astype(np.float32)
        train, test = (ArraySplit(x, x, rows) for rows in np.split(np.arange(2 * count), 2))
        assert Sample.of(train).share_of(test) == 0


def test_data_without_hashes_is_compared_by_its_source(cli):
    Path("a.txt").write_text("abc def\n" * 400)
    Path("b.txt").write_text("abc def\n" * 400)
    words = ("check", "+exp=char_rnn", "data.path=a.txt", "data.test_path=b.txt")
    assert "is the training data" in cli.refused(*words)
    examples = "[(torch.ones(2) * n, n % 2) for n in range(10_001)]"
    Path("same.py").write_text(f"import torch\ndef data(split=''): return {examples}")
    message = cli.refused("check", "data={_target_:same.data,val:{split:val}}")
    assert "data.val: the val split is the training data" in message


def test_a_few_very_common_rows_do_not_hide_what_chance_gives():
    random = np.random.default_rng(0)
    x = np.where(random.random(200_000) < 0.8, 0, random.integers(1, 40_000, 200_000))[:, None]
    train, test = (ArraySplit(x, x, rows) for rows in np.split(np.arange(len(x)), 2))
    assert Sample.of(train).share_of(test) == 0


def test_a_sample_does_not_make_much_of_a_few_shared_rows():
    for seed in range(30):
        x = np.random.default_rng(seed).random((20_000, 2))
        train, few, many = (ArraySplit(x, x, np.arange(10_000) + n) for n in (0, 9_910, 9_400))
        assert Sample.of(train).share_of(few) == 0 < Sample.of(train).share_of(many)


def test_another_label_does_not_make_training_rows_new(cli, trained):
    save(Path("b.csv"), [[*ROWS[0][:4], "cost", *ROWS[0][5:]], *ROWS[200:0:-1]])
    message = cli.refused("check", "reload=last", "data.path=b.csv", "data.label=cost")
    assert "were trained on about" in message


def prose(seed, words=4000):
    random = np.random.default_rng(seed)
    return " ".join("".join(random.choice(list("abcdefgh"), 4)) for _ in range(words))


def test_training_text_is_known_wherever_it_begins(cli):
    old, new, licence = prose(0), prose(1), prose(2, 300)
    Path("a.txt").write_text(licence + old + licence)
    Path("part.txt").write_text(old[1001:4000])
    Path("new.txt").write_text(new + licence)
    words = ("+exp=char_rnn", "data.path=a.txt", "data.window=8", "train.batch_size=8", *LOCAL)
    assert "data.test_path: about" in cli.refused("check", *words, "data.test_path=part.txt")
    cli.ok(*words, "train.steps=1", "task.sample_length=1")
    cli.ok("check", "reload=last", "data.test_path=new.txt")
    assert "were trained on about" in cli.refused("eval", "last", "data.path=part.txt")
    Path("a.txt").write_text(old + new)
    cli.ok("check", "reload=last")
    Path("a.txt").write_text(new + old)
    assert "data.path: the weights were trained on about" in cli.refused("check", "reload=last")


def test_training_lines_of_a_click_log_are_known(cli):
    cells = np.random.default_rng(0).integers(0, [2, 50, 50, 50], (900, 4))
    lines = [[click, f"u{user}", f"a{ad}", f"s{site}"] for click, user, ad, site in cells]
    for name, part in {"a": lines[:600], "new": lines[600:], "some": lines[500:]}.items():
        save(Path(f"{name}.csv"), [["label", "user", "ad", "site"], *part])
    words = ("check", "+exp=ctr", "data.path=a.csv")
    cli.ok(*words, "data.test_path=new.csv")
    assert "data.test_path: about" in cli.refused(*words, "data.test_path=some.csv")


OWN = """
import torch
from torch.utils.data import Dataset, random_split

class Rows(Dataset):
    classes = ["even", "odd"]

    def __init__(self, first=0, noise=0, length=None):
        self.first, self.noise = first, noise
        self.length = length or int(open("length.txt").read())

    def __len__(self):
        return self.length

    def __getitem__(self, n):
        return torch.ones(2) * (self.first + n) + self.noise * torch.randn(2), n % 2

def drawn(part=0):
    return random_split(Rows(length=30_000), [0.9, 0.1])[part]
"""


def test_examples_of_an_own_dataset_are_known(cli, without_pictures):
    Path("mine.py").write_text(OWN)
    Path("length.txt").write_text("200")
    for data in ("drawn,val:{part:1}", "Rows,val:{first:150}"):
        assert "data.val: " in cli.refused("check", f"data={{_target_:mine.{data}}}")
    for data in ("Rows,val:{first:200}", "Rows,noise:1,val:{length:50}"):
        cli.ok("check", f"data={{_target_:mine.{data}}}")
    for noise, problem in enumerate(["were trained on about", "has changed since"]):
        Path("length.txt").write_text("200")
        cli.ok(f"data={{_target_:mine.Rows,noise:{noise}}}", "train.epochs=1", *LOCAL)
        cli.ok("check", "reload=last")
        Path("length.txt").write_text("300")
        assert problem in cli.refused("check", "reload=last")
