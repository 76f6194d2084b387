"""A column means what a person would take it to mean."""

import numpy as np
import pytest
import torch

from orchestrator.errors import BadInput
from tests.data.reading import load, refusal, whole

ROWS = 200
NOISE = np.random.default_rng(0).normal(size=ROWS).round(3)
AMOUNTS = (NOISE * 1000).round() + 0.25
SHUFFLED = np.random.default_rng(1).permutation(ROWS)
CLASSES = ["no"] * (ROWS // 2) + ["yes"] * (ROWS // 2)


def described(table, name, cells):
    columns = load("table", table(**{name: cells}, noise=NOISE, y=CLASSES), label="y").columns
    return columns[0]["kind"], columns[0]["note"]


def wide(text):
    return text.translate({code: code + 0xFEE0 for code in b"0123456789.,-"})


@pytest.mark.parametrize(
    "spell",
    [
        "{} bhp".format,
        "{}km/h".format,
        "{} m²".format,
        "₹{:,}".format,
        "USD {}".format,
        lambda n: f"R$ {n}".replace(".", ","),
        lambda n: f"({-n:,})" if n < 0 else f"{n:,}",
        lambda n: f"$({-n:,})" if n < 0 else f"${n:,}",
        lambda n: f"{-n}-" if n < 0 else n,
        lambda n: f"{n}".replace("-", "\u2212"),
        lambda n: f"{n * 100}%",
        lambda n: f"{n / 1000}K" if abs(n) > 1000 else n,
        lambda n: wide(f"{n:,}"),
    ],
)
def test_numbers_keep_their_values_whatever_is_written_around_them(table, spell):
    plain = load("table", table(x=AMOUNTS, y=AMOUNTS), label="y")
    cells = [spell(float(amount)) for amount in AMOUNTS]
    found = load("table", table(x=cells, y=cells), label="y")
    assert found.info.preprocessing.numbers[0].mean == pytest.approx(
        plain.info.preprocessing.numbers[0].mean
    )
    torch.testing.assert_close(whole(found.train), whole(plain.train))


def test_two_units_are_never_taken_for_one(table):
    cells = [f"{amount} kg" for amount in AMOUNTS]
    path = table(x=cells, y=CLASSES)
    pounds = table("test.csv", x=["3.5 lb"], y=["no"])
    assert "'3.5 lb' is not a number in kg" in refusal(
        "table", path, label="y", test_path=str(pounds)
    )
    cells[7] = "3.5 lb"
    assert "line 9, column 'x'" in refusal("table", table(x=cells, y=CLASSES), label="y")


@pytest.mark.parametrize("gap", ["#DIV/0!", "#VALUE!", "<NA>", "\\N", "Unknown", "-", "n/a"])
def test_a_spreadsheets_error_is_a_gap(table, gap):
    assert described(table, "x", [gap] * 30 + list(NOISE[30:]))[1].endswith(", 30 gaps")


def test_the_faults_of_all_columns_come_at_once(table):
    path = table(a=["oops", *NOISE[1:]], b=[*NOISE[:-1], "1.2.x"], y=CLASSES)
    message = refusal("table", path, label="y")
    assert "line 2, column 'a'" in message
    assert "line 201, column 'b'" in message


@pytest.mark.parametrize(
    ("name", "cells", "why"),
    [
        ("RowNumber", range(1, ROWS + 1), "an identifier"),
        ("No.", range(1, ROWS + 1), "an identifier"),
        ("ID_Cliente", SHUFFLED * 37, "an identifier"),
        ("RespondentID", SHUFFLED * 37, "an identifier"),
        ("Kunden-Nr", SHUFFLED * 37, "an identifier"),
        ("key", [f"{n * 7919:x}-a" for n in SHUFFLED], "an identifier"),
        ("review", [f"it was a fine stay in room {n}" for n in SHUFFLED], "free text"),
    ],
)
def test_what_names_a_row_is_left_out(table, name, cells, why):
    assert described(table, name, cells) == ("left out", why)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("paid", SHUFFLED, "number"),
        ("days_since_launch", range(ROWS), "number"),
        ("atomic_number", SHUFFLED + 1, "number"),
        ("votes_no", SHUFFLED * 37, "number"),
        ("candidate_votes", SHUFFLED * 37 + 30_000, "number"),
        ("sales_to_date", SHUFFLED * 37 + 30_000, "number"),
        ("lifetime_value", SHUFFLED * 37 + 10**9, "number"),
        ("OrderDate", SHUFFLED + 45_000, "date"),
        ("created_at", SHUFFLED * 37 + 10**9, "date"),
        ("year", SHUFFLED + 1800, "number"),
        ("price", SHUFFLED * 10_000 + 10_000_000, "number"),
        ("revenue", SHUFFLED * 431_227 + 10_000_001, "number"),
        ("population", np.arange(ROWS) * 4003 + 100_001, "number"),
        ("age", SHUFFLED % 60, "number"),
        ("store_id", SHUFFLED % 7, "category"),
        ("children", [["0", "1", "2", "3+"][n % 4] for n in SHUFFLED], "category"),
    ],
)
def test_what_only_looks_so_is_kept(table, name, cells, kind):
    assert described(table, name, cells)[0] == kind


def test_a_counter_beside_sorted_classes_must_be_explained(table):
    path = table(left=range(2 * ROWS, 0, -2), noise=NOISE, y=CLASSES)
    assert "data.numeric=['left']" in refusal("table", path, label="y")
    kept = load("table", path, label="y", numeric=["left"])
    assert kept.info.preprocessing.names == ["left", "noise"]


def test_a_stored_run_keeps_the_guesses_of_its_version(table):
    path = table(depth=SHUFFLED, candidate=SHUFFLED * 37 + 30_000, y=["a", "a.", "b", "b"] * 50)
    dataset = load("table", path, label="y", version=2)
    assert [column["kind"] for column in dataset.columns] == ["left out", "date", "label"]
    assert dataset.info.classes == ["a", "a.", "b"]


def test_a_full_stop_makes_no_other_class(table):
    path = table(x=NOISE, y=[">50K", "<=50K"] * 60 + [">50K.", "<=50K."] * 40)
    assert load("table", path, label="y").info.classes == ["<=50K", ">50K"]
    test = table("test.csv", x=[1, 2], y=[">50K.", "<=50K."])
    dataset = load("table", path, label="y", test_path=str(test))
    assert whole(dataset.test).targets.tolist() == [1, 0]


def test_a_class_named_like_a_gap_is_not_lost(table):
    path = table(x=NOISE, y=["EU", "NA", "AS", "EU"] * 50)
    assert "data.missing=[]" in refusal("table", path, label="y")
    assert load("table", path, label="y", missing=[]).info.classes == ["AS", "EU", "NA"]
    assert load("table", path, label="y", missing=["NA"]).info.classes == ["AS", "EU"]


def test_a_unit_without_its_number_is_a_gap(table):
    cells = ["bhp", *(f"{amount} bhp" for amount in AMOUNTS[1:])]
    assert described(table, "power", cells)[1].endswith("bhp, 1 gaps")


def test_a_rare_value_that_training_had_is_no_other_unit(table):
    path = table(x=[1] + [0] * (ROWS - 2) + [1], noise=NOISE, y=CLASSES)
    test = table("test.csv", x=[1], noise=[0.5], y=["no"])
    assert len(load("table", path, label="y", test_path=str(test)).test) == 1


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["677 €", "1.642 €"], "data.decimal"),
        (["Rp 500", "Rp 1.500"], "data.decimal"),
        (["950", "1.200"], "data.decimal"),
        (["6%", "5"], "'5' has no percent sign"),
    ],
)
def test_numbers_that_could_be_far_off_are_refused(table, cells, words):
    assert words in refusal("table", table(x=cells * (ROWS // 2), y=CLASSES), label="y")


@pytest.mark.parametrize("cells", [["1.200", "3.125"], ["12", "3.125"], ["0", "1.200"]])
def test_three_decimals_are_no_thousands(table, cells):
    kind, note = described(table, "x", cells * (ROWS // 2))
    assert (kind, note) == ("number", "{:g} to {:g}".format(*sorted(map(float, cells))))


def test_metres_are_not_millions(table):
    assert described(table, "race", ["400m", "800m", "5k", "10k"] * 50)[0] == "category"


@pytest.mark.parametrize(("trained", "tested"), [("{}%", "{}"), ("{}", "{}%")])
def test_another_unit_is_refused(table, trained, tested):
    path = table(x=[trained.format(n % 40 + 5) for n in SHUFFLED], y=CLASSES)
    test = table("test.csv", x=[tested.format(n) for n in (12, 30)], y=["no", "yes"])
    assert "data.extrapolate=true" in refusal("table", path, label="y", test_path=str(test))
    inputs = load(
        "table", path, label="y", test_path=str(test), extrapolate=True
    ).info.preprocessing
    with pytest.raises(BadInput, match="--extrapolate"):
        inputs.read([test], (1,), 8)
    assert inputs.extrapolating().read([test], (1,), 8).names == ["0", "1"]
    assert len(inputs.read([path], (1,), 8).names) == ROWS


def test_free_text_points_to_the_text_model(table, caplog):
    described(table, "review", [f"it was a fine stay in room {n}" for n in SHUFFLED])
    assert "+exp=finetune_text \"data.text='review'\"" in caplog.text


@pytest.mark.parametrize(
    "classes",
    [
        ["1.1", "1.10", "1.2"],
        ["0101", "0102", "0201"],
        ["1", "2", "None"],
        ["9007199254740992", "9007199254740993", "9007199254740994"],
    ],
)
def test_classes_keep_their_spelling(table, classes):
    path = table(x=NOISE[:60], y=classes * 20)
    dataset = load("table", path, label="y", task="classification")
    assert dataset.info.classes == classes
    assert len(dataset.train) + len(dataset.val) == 60


def test_no_test_row_is_left_out_for_its_class(table):
    path, test = table(x=NOISE, y=CLASSES), table("t.csv", x=[1, 2, 3], y=["yes", "maybe", "no"])
    message = refusal("table", path, label="y", test_path=str(test))
    assert "line 3, column 'y': 'maybe' is no class" in message and "1 of its 3" in message
    stored = load("table", path, label="y", test_path=str(test), version=2)
    assert whole(stored.test).targets.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("leak", "labels"),
    [
        (np.abs(NOISE) + 9 * (np.array(CLASSES) == "yes"), CLASSES),
        ([name.upper() + "!" for name in CLASSES], CLASSES),
        (NOISE[::-1] * 1.19, NOISE[::-1]),
    ],
)
def test_a_column_that_gives_the_label_away_is_warned_of(table, caplog, leak, labels):
    load("table", table(leak=leak, noise=NOISE, kind=SHUFFLED % 3, y=labels), label="y")
    assert "'leak' alone gives the label away" in caplog.text
    assert caplog.text.count("gives the label away") == 1


def test_a_subjects_rows_stay_on_one_side(table, caplog):
    patients = np.array([f"p{n % 25}" for n in SHUFFLED])
    path = table(patient=patients, x=NOISE, y=CLASSES)
    load("table", path, label="y")
    assert "data.group='patient'" in caplog.text
    dataset = load("table", path, label="y", group="patient")
    assert not set(patients[dataset.train.indices]) & set(patients[dataset.val.indices])
    assert dataset.info.preprocessing.names == ["x"]
