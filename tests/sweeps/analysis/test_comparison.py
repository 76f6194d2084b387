import csv
import html
import io
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import orchestrator
from orchestrator.run.stored import StoredRun
from orchestrator.store.folders import Tuning
from orchestrator.store.runs import Outcome
from orchestrator.sweeps.analysis.comparison import Comparison
from orchestrator.sweeps.analysis.report.comparison_formats import FORMATS
from orchestrator.sweeps.analysis.rows import Row
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("without_charts", "without_pictures")

SHORT = (*QUICK, "train.epochs=1")
HOSTILE = [
    r"=1+1 \input{/x} 50% a_b & #1 $x^2$ ~ {",
    "[x](y) *b* | `c` <script>alert(1)</script> &amp; --",
    '* "é" ñ ő þ λ Δ 日本 🙂 ^^5c',
]


def made_up(name, values, first_seed=0):
    runs = [
        StoredRun(
            SimpleNamespace(id=f"{name}{seed}"),
            SimpleNamespace(
                config={"seed": seed, "objective": {"metric": "val_loss"}, "command": ["x"]},
                trial=None,
                parameters=None,
            ),
            [{"epoch": 1, "best_epoch": 1, "val_loss": float(value)}],
            Outcome(status="finished", time=0),
        )
        for seed, value in enumerate(values, first_seed)
    ]
    return Row(name, name, name, {}, runs, Tuning())


def test_intervals_are_those_of_scipy():
    a, b, c = np.random.default_rng(0).normal(size=(3, 5)) * [[1], [2], [5]]
    rows = [made_up("a", a), made_up("b", b), made_up("c", c[:4], 100), made_up("d", c[:1])]
    first, paired, unpaired, single = Comparison(rows).to_json()["rows"]

    def scipy(test):
        return pytest.approx(list(test.confidence_interval()))

    assert first["metrics"]["val_loss"]["interval"] == scipy(stats.ttest_1samp(a, 0))
    assert first["difference"] is None
    assert paired["difference"]["interval"] == scipy(stats.ttest_rel(b, a))
    assert unpaired["difference"]["interval"] == scipy(stats.ttest_ind(c[:4], a, equal_var=False))
    assert single["metrics"]["val_loss"]["interval"] is None
    assert single["difference"] == {"mean": pytest.approx(c[0] - a.mean()), "interval": None}


def test_a_difference_is_that_of_the_means_when_seeds_partly_overlap():
    a, b = [1, 2, 9, 8], [2, 4]
    row = Comparison([made_up("a", a), made_up("b", b)]).to_json()["rows"][1]
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert row["difference"] == {"mean": -2, "interval": pytest.approx(list(welch))}


def test_the_seeds_of_a_fold_count_once(cli):
    cli.ok("-m", *SHORT, "optim.lr=0.01,0.1", "sweep.seeds=2", "sweep.folds=3")
    first, second = cli.ok("compare", "last", "--by", "optim.lr")["rows"]
    assert (first["n"], second["pairs"]) == (6, 3)


def test_intervals_cover_the_truth_19_times_in_20():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        luck = rng.normal(size=5)
        a, b = luck + rng.normal(0, 0.3, 5), 1 + luck + rng.normal(0, 0.3, 5)
        rows = [made_up("a", a), made_up("b", b), made_up("c", rng.normal(2, 2, 5), 100)]
        differences = [Comparison(rows).difference(row, "val_loss") for row in rows[1:]]
        found = [rows[0].interval("val_loss"), *differences]
        covered.append([abs(each.mean - truth) <= each.margin for truth, each in enumerate(found)])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.02)


def test_each_value_is_shown_at_its_own_best_settings(cli, tmp_path):
    sweep = cli.ok("-m", *SHORT, "optim=sgd,adamw", "optim.lr=0.01,0.1,1e30", "sweep.seeds=2")
    rows = cli.ok("compare", "last", "--by", "optim", "--plot", "by.png")["rows"]
    assert [row["params"]["optim"] for row in rows] == ["sgd", "adamw"]
    for row in rows:
        best = next(e for e in sweep["ranking"] if e["params"]["optim"] == row["params"]["optim"])
        assert (row["params"], row["n"]) == (best["params"], 2)
        assert row["metrics"]["neg_loss"]["interval"] == pytest.approx(best["search"]["interval"])
        assert row["metrics"]["test_err1"]["mean"] == pytest.approx(best["metrics"]["test_err1"])
    assert (tmp_path / "by.png").read_bytes().startswith(b"\x89PNG")

    by_rate = cli.ok("compare", "last", "--by", "optim.lr")
    assert by_rate["rows"][-1]["metrics"]["neg_loss"] == {"mean": None, "interval": None}
    assert "diverged" in by_rate["notes"][0]
    assert "optim.lr" in cli.refused("compare", "last", "--by", "optim.lrr")

    cli.ok("retrain", "last", "sweep.seeds=2", "name=tuned")
    plain = cli.ok(*SHORT, "name=plain")
    frame = orchestrator.compare("tuned", plain["run"], metrics=["test_err1"])
    assert frame["tuning_configurations"].tolist() == [6, 1]
    assert frame["test_err1"].iloc[1] == plain["metrics"]["test_err1"]
    assert frame.attrs["notes"][0].startswith("plain had much less tuning than tuned")
    assert "much less tuning" in cli("compare", "tuned", "plain", "--format", "csv").err


def test_rows_whose_data_or_measure_differ_are_refused(cli, tmp_path):
    first = cli.ok(*SHORT)["run"]
    for change in ("data.split_seed=1", "data.limit=100", "objective.metric=val_err1"):
        assert change.split("=")[0] in cli.refused("compare", first, cli.ok(*SHORT, change)["run"])
    other_task = cli.ok("+exp=autoencoder", "data=digits", *SHORT[1:])["run"]
    assert "task" in cli.refused("compare", first, other_task)
    assert "test_err1" in cli.refused("compare", first, "--metrics", "test_err")
    smoothed = cli.ok(*SHORT, "task.label_smoothing=0.1")["run"]
    rows = cli.ok("compare", first, smoothed, cli.ok("eval", first)["run"])["rows"]
    assert rows[1]["params"]["task.label_smoothing"] == 0.1

    def on_a_table(shift, *words):
        lines = [f"{x % 7},{x},{(x + shift) % 2}" for x in range(60)]
        (tmp_path / "rows.csv").write_text("\n".join(["a,b,y", *lines]))
        table = ("+exp=table", "data.path=rows.csv", "data.label=y", "data.baseline=false")
        return cli.ok(*table, *SHORT[1:], *words)["run"]

    before = on_a_table(0)
    assert "data.ignore" in cli.ok("compare", before, on_a_table(0, "data.ignore=[a]"))["notes"][0]
    assert "files changed" in cli.refused("compare", before, on_a_table(1))


@pytest.fixture
def hostile():
    return Comparison([made_up(name, [1e-9, 3e-9 * n]) for n, name in enumerate(HOSTILE, 1)])


def test_text_stays_text(hostile):
    rendered = MarkdownIt().enable("table").render(FORMATS["markdown"](hostile))
    for page in (rendered, FORMATS["html"](hostile)):
        assert "<script" not in page
        assert all(f">{name}</td>" in html.unescape(page) for name in HOSTILE)
    rows = list(csv.DictReader(io.StringIO(FORMATS["csv"](hostile))))
    assert [row["name"] for row in rows] == [f"'{HOSTILE[0]}", *HOSTILE[1:]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_the_latex_compiles(hostile, tmp_path):
    (tmp_path / "table.tex").write_text(FORMATS["latex"](hostile))
    paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    words = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
