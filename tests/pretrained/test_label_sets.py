"""Several labels for one text."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import f1_score

import orchestrator
from tests.pretrained.tiny import TOPICS, rows_of

NAMES = sorted(TOPICS)
SETS = [[0], [1], [2], [0, 1], [2, 1], []] * 10
TEXTS = [" ".join(TOPICS[NAMES[n]][row % 3] for n in own) for row, own in enumerate(SETS)]


@pytest.fixture
def labelled(text):
    def written(name, cell):
        rows = [{"text": t, "topic": cell(own)} for t, own in zip(TEXTS, SETS, strict=True)]
        lines = ["text\ttopic", *(f"{row['text']}\t{row['topic']}" for row in rows)]
        Path(name).write_text("\n".join(map(json.dumps, rows) if "json" in name else lines))
        return (*text, f"data.path={name}", "data.test_path=null")

    return written


def named(own):
    return [NAMES[number] for number in own]


def test_they_are_learnt_scored_predicted_and_exported(cli, labelled):
    words = (*labelled("a.jsonl", named), "data.test_path=a.jsonl", "data.allow_overlap=true")
    metrics = cli.ok(*words, "train.steps=30", "train.eval_every=30", "optim.lr=0.01")["metrics"]
    true = np.array([[number in own for number in range(3)] for own in SETS])
    predicted = orchestrator.predict("last", TEXTS) > 0.5
    for mean in ("micro", "macro"):
        assert metrics[f"test_{mean}_f1"] == pytest.approx(f1_score(true, predicted, average=mean))
    cli.ok("predict", "last", "--input", "a.jsonl", "--output", "out.csv")
    assert rows_of("out.csv")[3]["labels"] == "animal|colour"
    assert cli.ok("eval", "last")["metrics"]["test_micro_f1"] == metrics["test_micro_f1"] > 0.9
    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    config = transformers.AutoConfig.from_pretrained("plain")
    assert config.problem_type == "multi_label_classification"


@pytest.mark.parametrize("cell", [named, lambda own: [int(n in own) for n in range(3)]])
def test_a_list_in_a_cell_needs_no_key(cli, labelled, cell):
    assert len(cli.ok("check", *labelled("a.tsv", cell))["classes"]) == 3


@pytest.mark.parametrize(
    ("mark", "parts"), [(",", lambda own: map(str, own)), ("|", named)], ids=["numbers", "names"]
)
def test_joined_labels_need_their_separator(cli, labelled, mark, parts):
    words = ("check", *labelled("a.tsv", lambda own: mark.join(parts(own))))
    assert (advice := f"data.label_separator='{mark}'") in cli.refused(*words)
    assert len(cli.ok(*words, advice)["classes"]) == 3
    assert "task=auto" in cli.refused(*words, advice, "task=classification")


def test_spellings_of_a_label_are_one_class(cli, labelled):
    words = labelled("a.jsonl", lambda own: [["cat", "Cat", " cat"][number] for number in own])
    assert list(cli.ok("check", *words)["classes"]) == ["cat"]


def test_a_name_with_a_comma_is_one_class(cli, labelled):
    words = labelled("a.tsv", lambda own: ["News, world", "News, local", "News"][len(own)])
    assert len(cli.ok("check", *words)["classes"]) == 3
