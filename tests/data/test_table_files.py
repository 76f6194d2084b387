"""However a table is saved, it gives the same data or a message that names the cause."""

import csv
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data import limits
from orchestrator.data.tables.sheets.numerals import by_decimal_mark
from tests.data.reading import load, refusal, whole
from tests.data.tables import as_csv, houses, save

ROWS = houses()
ROWS[5][0] = ROWS[9][0] = ROWS[7][2] = ROWS[8][2] = ROWS[12][2] = ""
CLEAN = as_csv(ROWS)


def respelled(change, kind):
    return [[change(cell) if isinstance(cell, kind) else cell for cell in row] for row in ROWS]


def european(number, group=""):
    return f"{number:,}".translate({ord(","): group, ord("."): ","})


def with_blank_rows(blank):
    return CLEAN.replace("\n", f"\n{blank}\n", 3) + blank + "\n"


FORMS = {
    "tabs": as_csv(ROWS, delimiter="\t"),
    "bars": as_csv(ROWS, delimiter="|"),
    "semicolons": as_csv(ROWS, delimiter=";"),
    "decimal commas": as_csv(respelled(european, float), delimiter=";"),
    "quoted decimal commas": as_csv(respelled(european, float)),
    "grouped by points": as_csv(respelled(lambda n: european(n, "."), float), delimiter=";"),
    "grouped by spaces": as_csv(respelled(lambda n: european(n, "\xa0"), float), delimiter=";"),
    "money": as_csv(respelled(lambda n: f"${n:,}", float)),
    "exponents": as_csv(respelled(lambda n: f"{n:.12E}", float)),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "separate accents": CLEAN.replace("ü", "u\u0308", 9).replace("ö", "o\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty lines": "\n" + with_blank_rows(""),
    "lines of spaces": with_blank_rows("  "),
    "rows of separators": with_blank_rows(",,,,"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "comma after the header": CLEAN.replace("\n", ",\n", 1),
    "comma after each row": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "a very long cell": CLEAN.replace("Köln", "Köln" + " " * 200_000, 1),
    "title": "Houses, by price\n\n" + CLEAN,
    "title that is the label": "price,,,,\nkind,,,,\n" + CLEAN,
    "export details": "sep=;\nTarget;price\nSorted by;kind\n" + as_csv(ROWS, delimiter=";"),
    "all quoted": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "spaces": as_csv(respelled(lambda cell: f" {cell}\xa0", object)),
    "spaces before quotes": as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "upper case": CLEAN.upper().replace("SS", "ß"),
    "mixed case": CLEAN.replace("Köln", "KÖLN", 5).replace("flat", "Flat", 3),
    "marks for gaps": as_csv(respelled(lambda cell: cell or "N/A", str)),
    "index column": as_csv([[n or "", *row] for n, row in enumerate(ROWS)]),
}


def written(tmp_path, content):
    path = tmp_path / "saved.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_same_data(path, tmp_path):
    for label in ("price", "kind"):
        clean = load("table", save(tmp_path / "clean.csv", ROWS), label=label)
        found = load("table", path, label=label)
        torch.testing.assert_close(whole(found.train), whole(clean.train), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_the_same_as_a_clean_file(tmp_path, form):
    assert_same_data(written(tmp_path, FORMS[form]), tmp_path)


def test_parquet_is_the_same_as_a_clean_file(tmp_path):
    frame = pd.read_csv(written(tmp_path, CLEAN))
    frame = frame.astype({"city": "category", "rooms": "Int8"})
    frame.index = np.arange(len(frame)) ** 2
    frame.to_parquet(path := tmp_path / "saved.parquet", row_group_size=16)
    assert_same_data(path, tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    assert f"{path} is cut or corrupt" in refusal("table", path, label="price")
    frame.assign(tags=[[1]] * len(frame)).to_parquet(path)
    assert {"column": "tags", "kind": "left out", "example": "[1]", "note": "lists of values"} in (
        load("table", path, label="price").columns
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Title\n\nx,y\n1,a\n\n,\n2o,b\n3,a\n", "line 7, column 'x': '2o' is not a number"),
        ("x,y\n1,\n2,a\noops,b\n", "line 4, column 'x': 'oops' is not a number"),
        ('x,y\n1,"a\nb"\ninf,b\n', "line 4, column 'x'"),
        ("x,y\n1,a\n1e300,b\n", "line 3, column 'x': 1e+300 is too large"),
        ("x,y\n1,1.5\n2,oops\n3,2.5\n", "line 3, column 'y': 'oops'"),
        ("x;y\n1.5;a\n2,5;b\n", "'2,5' has a decimal comma, but '1.5' on line 2"),
        ("x;y\n1.234;a\n12;b\n", "data.decimal=point or data.decimal=comma"),
        ('x,y\n"1,234",a\n12,b\n', "'1,234' may be a decimal mark or group thousands"),
        ("x,y\n1,a\n2,5,b\n3,a\n", "line 3: there are 3 cell(s), but the header on line 1 has 2"),
        ("x,z,y\n1,2,a\n1,3,b\n4,", "line 4: there are 2 cell(s)"),
        ('x,y\n1,a\n"2,b\n3,a\n', "line 3: there are 1 cell(s)"),
        ('x,y\n1,a\n2,"b\n3,a\n', "line 3: a quote"),
        ("x,y,y\n1,2,a\n", "several columns named 'y'"),
        ("x,yy\n1,a\n", "Did you mean 'yy'?"),
        ("1,2,a\n3,4,b\n", "Its header has: 1, 2, a"),
        ("x,y\n1,a\n2,a\n", "has the class 'a'"),
        ("x,y\n1,\n2,\n", "no row"),
        ("y\na\nb\n", "no column to learn from"),
        ("x,y\n\n", "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04", "cut or corrupt"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': '<f8', 'shape': (1,)}\n" + bytes(8), "is not text"),
        (gzip.compress(b"x,y\n", mtime=0)[:-3], "cut or corrupt"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, words):
    message = refusal("table", written(tmp_path, content), label="y")
    assert words in message and "saved.csv" in message


@pytest.mark.parametrize(
    ("header", "other", "options", "mean"),
    [
        ("x;z;y", "0", {"decimal": "point"}, 1.234),
        ("x;z;y", "0", {"decimal": "comma"}, 1234),
        ("x;z;y", "0,5", {}, 1234),
        ("x;z;y", "0.5", {}, 1.234),
        ("x,z,y", "0", {}, 1.234),
    ],
)
def test_a_doubtful_mark_is_settled(tmp_path, header, other, options, mean):
    rows = [header.split(header[1])] + [[x, other, y] for x in ("1.233", "1.235") for y in "ab" * 5]
    path = written(tmp_path, as_csv(rows, delimiter=header[1]))
    (column,) = load("table", path, label="y", **options).info.preprocessing.numbers
    assert column.mean == pytest.approx(mean, rel=1e-3)


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=9),
    st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]),
    st.integers(0, 4),
    st.sampled_from(["{}", "{} €", "{}%"]),
)
def test_numbers_are_read_as_they_were_written(wholes, marks, places, unit):
    values = np.array(wholes) / 10**places
    style = {ord("."): marks[0], ord(","): marks[1:]}
    texts = [unit.format(f"{value:,.{places}f}".translate(style)) for value in values]
    found = by_decimal_mark(pa.array([*texts, None], pa.large_string()))[marks[0]]
    np.testing.assert_allclose(found, [*values / (100 if "%" in unit else 1), np.nan], rtol=1e-14)


@pytest.mark.parametrize("row", [1, 150, 900])
def test_one_odd_cell_is_found_anywhere(tmp_path, row):
    rows = houses(900)
    rows[row][1] = "3 or 4"
    path = save(tmp_path / "odd.csv", rows)
    assert f"line {row + 1}, column 'rooms'" in refusal("table", path, label="price")
    as_gap = load("table", path, label="price", missing=["3 OR 4"]).info.preprocessing
    assert [column.name for column in as_gap.numbers] == ["Größe", "rooms"]
    as_text = load("table", path, label="price", categorical=["Rooms"]).info.preprocessing
    assert as_text.categories[0].categories == list("123456")


def test_a_gzip_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    assert "Unpack it first" in refusal("table", written(tmp_path, FORMS["gzip"]), label="price")
