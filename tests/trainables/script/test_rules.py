"""The reports of an output, which neither its pieces nor its timing can change."""

import json
import tempfile
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.supervisor import Relay
from orchestrator.trainables.script.config import ScriptConfig
from orchestrator.trainables.script.reports import Reports

LOSS = {"loss": r"loss[ =](\S+)"}
STEP = LOSS | {"step": r"epoch (\d+)"}
ALL = STEP | {"acc": r"acc (\S+)"}
UP = "\x1b[A"


def read(pieces, patterns, repeated="fail", finished=True):
    trial = {"directory": ".", "metrics": patterns, "repeated_steps": repeated}
    tree = {"command": ["x"], "trial": trial, "objective": {"metric": "loss"}}
    reports = Reports(ScriptConfig.parse(tree))
    for piece in pieces:
        reports.read(piece.encode() if isinstance(piece, str) else piece)
    reports.close(finished)
    return reports


def column(reports, name="loss"):
    assert reports.error is None
    return [report.get(name) for report in reports.grouping.reports]


@pytest.mark.parametrize(
    ("text", "losses"),
    [
        ("\rloss=0.1\rloss=0.82\n\rloss=0.123\rloss=0.5\r\n", [0.82, 0.5]),
        ("\rloss=0.1\r        \rloss 2\n", [2]),
        ("loss 1\x1b[2K\nloss 23\b\b4\n", [4]),
        (f"loss 1\n{UP}loss 2\nloss 3", [2, 3]),
        (f"\rloss=9\n\rinner{UP}\rloss=1\n\rinner{UP}\rloss=5\n", [5]),
    ],
)
def test_only_what_a_terminal_finally_shows_counts(text, losses):
    assert column(read([text], LOSS)) == losses


def test_a_line_that_a_kill_cut_short_is_not_read():
    assert column(read(["loss 0.25\nloss 0.2"], LOSS, finished=False)) == [0.25]


@pytest.mark.parametrize(
    ("pattern", "text", "number"),
    [
        (r"ppl ([\d.]+)", "ppl 1,100.0", 1100),
        (r"ppl (\S+)", "ppl 1,234,567, and", 1234567),
        (r"ppl (\d+)", "ppl 3.5e-2.", 0.035),
        (r"ppl.*(\d\.\d+)", "ppl 12.5", 12.5),
        (r"ppl.*?([\d.]+)", "ppl: -0.5", -0.5),
        (r"ppl-(\d+)", "ppl-5", 5),
        (r"ppl ([\d.]+)", "ppl 0.5,0.25", 0.5),
        (r"(\d+),", "1,250.5", 1),
        (r"ppl (\d+)", "ppl 3/10", 3),
        (r"ppl ([\d.]+)", "best inf, ppl 3, info", 3),
        (r"ppl (\d\.\d)", "ppl 1.2.3", None),
    ],
)
def test_a_number_is_read_whole_or_not_at_all(pattern, text, number):
    assert column(read([text], {"loss": pattern})) == ([] if number is None else [number])


@pytest.mark.parametrize("text", ["0,523", "1.234,5", "1.2k"])
def test_an_objective_that_cannot_be_read_for_sure_fails_the_trial(text):
    reports = read([f"ppl 900\nppl {text}\n"], {"loss": r"ppl ([\d.]+)"})
    assert f"'{text}'" in str(reports.error)


@pytest.mark.parametrize(
    ("pattern", "first", "text", "number"),
    [
        (r"loss: ([\d.]+)", "loss: 1", "train nan - loss: nan", "nan"),
        (r"loss (\d+\.\d+)", "loss 1.0", "loss inf acc 0.1", "inf"),
        (r'"loss": ([\d.]+),', '"loss": 1,', '{"loss": -Infinity, "acc": 1}', "-inf"),
        (r"loss (\d\.\d+e[-+]\d+)", "loss 1.0e+00", "loss NaN", "nan"),
    ],
)
def test_a_pattern_for_digits_does_not_hide_a_divergence(pattern, first, text, number):
    lines = [f"{text}\n", f"{first}\n{text}"]
    assert list(map(str, column(read(lines, {"loss": pattern})))) == ["1.0", number]


@pytest.mark.parametrize(
    ("lines", "accuracies"),
    [
        ("loss 1;acc 1;loss 1;acc 2", [1, 2]),
        ("acc 1;loss 1;loss 1;acc 3;loss 1", [1, None, 3]),
        ("epoch 1 loss 1;epoch 2 loss 1;epoch 1 acc 1;epoch 2 acc 2", [1, 2]),
        ("epoch 1 acc 1;epoch 2 acc 2;epoch 1 loss 1;epoch 2 loss 1", [1, 2]),
        ("epoch 1;acc 0;acc 1;loss 1;epoch 2;acc 2;loss 1", [1, 2]),
    ],
)
def test_values_belong_together_by_their_step_or_their_order(lines, accuracies):
    assert column(read([lines.replace(";", "\n")], ALL), "acc") == accuracies


@pytest.mark.parametrize("steps", [(1, 1, 2, 2), (1, 2, 1, 2)], ids=["ranks", "folds"])
def test_a_step_that_comes_twice(steps):
    text = [f"epoch {step} loss {step + 2 * (step in steps[:n])}\n" for n, step in enumerate(steps)]
    assert "trial.repeated_steps" in str(read(text, STEP).error)
    assert column(read(text, STEP, "mean")) == [2, 3]
    assert column(read(text, STEP, "last")) == [3, 4]
    assert column(read([f"epoch {step} loss {step}\n" for step in steps], STEP)) == [1, 2]


def test_a_step_that_goes_back_fails():
    assert "from step 9 to 5" in str(read(["epoch 9 loss 1\nepoch 5 loss 1\n"], STEP).error)


def relayed(pieces):
    """As the worker reads them back from the supervisor's two files."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as messages:
        relay = Relay(-1, log.fileno(), messages.fileno())
        for piece in pieces:
            relay.take(piece)
        log.seek(0), messages.seek(0)
        for place, _, message in (line.partition(b" ") for line in messages):
            yield log.read(int(place) - log.tell())
            yield json.loads(message)
        yield log.read()


PARTS = [
    *("loss 0.25", "loss 1,100.5", "acc 7 ", "epoch 1 ", "epoch 2 ", "é", "\n", "\n", "\r", "\b"),
    *(UP, "\x1b[1m", "\x1b[2K", "\x1b]0;loss 9\x07"),
    '\x1b_orchestrator {"kind": "report", "metrics": {"f1": 3}}\n',
]


@given(st.lists(st.sampled_from(PARTS), min_size=15, max_size=60), st.randoms())
def test_any_pieces_give_the_same_record(parts, random):
    data = "".join(parts).encode()

    def cut(data):
        ends = sorted(random.sample(range(len(data) + 1), len(data) // 3))
        return [data[a:b] for a, b in pairwise([0, *ends, len(data)])]

    pieces = [q for p in relayed(cut(data)) for q in (cut(p) if isinstance(p, bytes) else [p])]
    whole, parted = read(relayed([data]), ALL, "mean"), read(pieces, ALL, "mean")
    assert parted.grouping.reports == whole.grouping.reports
    assert parted.final({}) == whole.final({})
