import tracemalloc
from unittest import mock

import numpy as np
import pytest

from orchestrator.tables.sheets.sources import read_sheet
from tests.data.reading import load, refusal, whole
from tests.data.tables import houses, save


@pytest.mark.parametrize(
    ("labels", "task", "classes", "remark"),
    [
        (
            ["b", "A", "b", "none"],
            None,
            ["A", "b", "none"],
            "classification of 'y', since it holds text",
        ),
        ([10, 2, "2.0", -1], "auto", ["-1", "2", "10"], "classification of 'y', since it holds 3"),
        ([0.5, 1, 2, 3], "auto", None, "regression of 'y', since it holds fractions"),
        (list(range(40)), "auto", None, "add task=classification"),
        ([0, 1, 2, 3], "regression", None, "Numbers: x."),
        ([0.5, 1, 0.5, 1], "classification", ["0.5", "1"], "Numbers: x."),
        (["a", "A", "a", "b"], None, ["a", "b"], "'A' as 'a'"),
        (
            ["a", "", "NA", "b"],
            None,
            ["a", "b"],
            "40 row(s) have no label and are left out, first line 3",
        ),
    ],
)
def test_the_labels_choose_the_task_visibly(table, caplog, labels, task, classes, remark):
    path = table(x=range(80), y=labels * (80 // len(labels)))
    info = load("table", path, label="y", task=task).info
    assert info.classes == classes
    assert (info.preprocessing.label is None) == (classes is not None)
    assert remark in caplog.text


def test_case_and_marks_can_be_kept(table):
    path = table(x=range(12), y=["a", "A", "NA"] * 4)
    assert load("table", path, label="y", match_case=True, missing=[]).info.classes == [
        "A",
        "NA",
        "a",
    ]


def test_preprocessing_is_fitted_on_the_training_split_alone(table):
    x, kind, y = np.arange(20) / 3, np.array(["a", "b"] * 10), np.arange(20) + 0.5
    held = load("table", table(x=x, kind=kind, y=y), label="y").val.indices
    before = load("table", table(x=x, kind=kind, y=y), label="y").info
    assert before.preprocessing.numbers[0].mean == pytest.approx(np.delete(x, held).mean())
    x[held], kind[held], y[held] = [1e6, np.nan], "c", 1e6
    test = table("test.csv", x=[9e9, 9e9], kind=["d", "d"], y=[9e9, 9e9])
    path = table(x=x, kind=kind, y=y)
    assert load("table", path, label="y", test_path=str(test), extrapolate=True).info == before


def test_gaps_and_unseen_categories_become_inputs(table, caplog):
    path = table(x=[1, 3, ""] * 20, kind=["a", "b", "", "a"] * 15, y=[0, 1] * 30)
    test = table("test.csv", y=[1, 1, 0], extra=list("uvw"), KIND=["B", "new", ""], x=["?", 3, 1])
    dataset = load("table", path, label="y", test_path=str(test))
    (x,) = dataset.info.preprocessing.numbers
    three, one = (3 - x.mean) / x.std, (1 - x.mean) / x.std
    # x, its gap, then no kind, a and b.
    expected = [[0, 1, 0, 0, 1], [three, 0, 0, 0, 0], [one, 0, 1, 0, 0]]
    np.testing.assert_allclose(whole(dataset.test).inputs, expected, rtol=1e-6)
    assert whole(dataset.test).targets.tolist() == [1, 1, 0]
    assert "kind (1)" in caplog.text


def test_identifiers_and_rare_categories_do_not_widen_the_input(table, caplog):
    count, random = 5000, np.random.default_rng(0)
    path = table(
        PASSENGERID=range(count),
        user_id=random.integers(10**9, size=count),
        name=[f"person {n}" for n in range(count)],
        same=[7] * count,
        paid=random.permutation(count) * 7,
        ticket=[n if n % 4 else f"A/{n}" for n in range(count)],
        shop=[f"shop {n}" for n in random.zipf(1.2, count)],
        y=[0, 1] * (count // 2),
    )
    dataset = load("table", path, label="y")
    assert dataset.info.preprocessing.names == ["paid", "shop"]
    assert dataset.info.shape == (101,)
    assert dataset.train.inputs.shape == (count, 2)
    for remark in ("PASSENGERID (an identifier)", "name (too many", "same (constant)"):
        assert remark in caplog.text
    chosen = load("table", path, label="y", numeric=["user_id"], ignore=["paid"], max_categories=3)
    assert (chosen.info.preprocessing.names, chosen.info.shape) == (["user_id", "shop"], (4,))
    assert "too many for classes" in refusal("table", path, label="name")


def test_a_test_file_that_does_not_fit_is_explained(table):
    path = table(x=range(9), y=list("abc") * 3)
    for columns, words in [
        ({"x": [1, 2], "y": ["d", "e"]}, "line 2, column 'y': 'd' is no class"),
        ({"z": [1], "y": ["a"]}, "needs the column 'x'"),
        ({"x": ["many"], "y": ["a"]}, "'many' is not a number"),
    ]:
        assert words in refusal("table", path, label="y", test_path=str(table("t.csv", **columns)))


def test_settings_that_do_not_fit_are_explained(table):
    path = table(x=range(9), y=list("abc") * 3)
    assert "has: x, y" in refusal("table", path)
    assert "data.ignore needs the column 'w'" in refusal("table", path, label="y", ignore=["w"])
    assert "'a' is not a number" in refusal("table", path, label="y", task="regression")
    assert "is a folder" in refusal("table", path.parent, label="y")
    assert "one of this model's inputs" in refusal(
        "table", path, label="x", fitted=load("table", path, label="y").info
    )


def test_a_table_is_decoded_once_and_its_fingerprint_follows_the_content(tmp_path):
    first, second = (save(tmp_path / name, houses()) for name in ("a.csv", "b.csv"))
    with mock.patch("orchestrator.tables.columns.labelled.read_sheet", wraps=read_sheet) as read:
        found = {load("table", p, label="price").fingerprint for p in (first, first, second)}
    assert (read.call_count, len(found)) == (2, 1)
    assert load("table", save(first, houses(61)), label="price").fingerprint not in found


def test_ten_times_the_rows_take_at_most_about_ten_times_the_memory(tmp_path):
    """Counts Python's and NumPy's. scripts/benchmarks/tables.py measures the whole process."""
    peaks = []
    for count in (50, 2000, 20_000):
        path = save(tmp_path / "table.csv", [[f"row {n}", *r] for n, r in enumerate(houses(count))])
        tracemalloc.start()
        load("table", path, label="price")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 11 * peaks[1]
