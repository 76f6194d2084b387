"""However a table is saved, it gives the same data or a message that names the cause."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data import limits
from orchestrator.errors import BadInput
from orchestrator.tables.sheets.numerals import by_decimal_mark
from orchestrator.tables.sheets.sources import read_sheet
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


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
    book.save(content := io.BytesIO())
    return content.getvalue()


def total(name, start, stop):
    rooms, price = FRAME[start:stop][["rooms", "price"]].sum()
    return [f"{name} Total", rooms, "", "", price]


FRAME = pd.read_csv(io.StringIO(CLEAN))
SUMS = [FRAME["Größe"].sum(), FRAME["rooms"].sum(), "", "", FRAME["price"].sum()]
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
    "full-width letters": CLEAN.replace("flat", "\uff46\uff4c\uff41\uff54", 3),
    "marks for gaps": as_csv(respelled(lambda cell: cell or "N/A", str)),
    "index column": as_csv([[n or "", *row] for n, row in enumerate(ROWS)]),
    "R's row names": as_csv([ROWS[0], *([n, *row] for n, row in enumerate(ROWS[1:], 1))]),
    "R's spaces": FRAME.to_csv(sep=" ", index_label=False, na_rep="NA", quoting=2),
    "row of units": as_csv([ROWS[0], ["m²", "count", "", "", "EUR"], *ROWS[1:]]),
    "header again": as_csv([*ROWS[:30], ROWS[0], *ROWS[30:]]),
    "source below": CLEAN + "Source: land registry\n",
    "notes below": CLEAN + "\nPrices include tax,,,,\n(60 rows),,,,\n",
    "total": as_csv([*ROWS, ["Total", *SUMS[1:]]]),
    "sums with no name": as_csv([*ROWS, SUMS]),
    "subtotal": as_csv([*ROWS[:30], ["Subtotal", 90, "", "", 5e6], *ROWS[30:]]),
    "total on top": as_csv([ROWS[0], ["TOTAL", *SUMS[1:]], *ROWS[1:]]),
    "total with more words": as_csv([*ROWS, ["Total sales", *SUMS[1:]]]),
    "statistics": as_csv([*ROWS, *([word, 3, "", "", 9.5] for word in ("Mean", "Min", "Max"))]),
    "a total for each block": as_csv(
        [*ROWS[:21], total("A", 0, 20), *ROWS[21:], total("B", 20, 60), total("Grand", 0, 60)]
    ),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped({"h/houses.csv": CLEAN, "__MACOSX/h/._houses.csv": "x", "README.md": "x"}),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json list": FRAME.to_json(orient="records", indent=1),
    "workbook": workbook(Sheet1=ROWS),
    "workbook with a cover": workbook(About=[["Houses"]], Data=[["Prices"], [], *ROWS, SUMS]),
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


@pytest.mark.parametrize(("mark", "named"), [(":", ":"), ("\t", "tab"), ("\x01", "\x01")])
def test_a_delimiter_may_be_named(tmp_path, mark, named):
    clean = load("table", save(tmp_path / "clean.csv", ROWS), label="price")
    path = written(tmp_path, as_csv(ROWS, delimiter=mark))
    found = load("table", path, label="price", delimiter=named)
    torch.testing.assert_close(whole(found.train), whole(clean.train), rtol=0, atol=0)
    if mark != "\t":
        assert "data.delimiter" in refusal("table", path, label="price")
    with pytest.raises(ValueError, match="one ASCII character"):
        load("table", path, label="price", delimiter=named * 2)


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


@pytest.mark.parametrize(
    ("limit", "form", "words"),
    [
        ("MAX_UNPACKED_BYTES", "zip", "Unpack it first"),
        ("MAX_UNPACKED_BYTES", "xz", "Unpack it first"),
        ("MAX_WORKBOOK_BYTES", "workbook", "unpacks to more than"),
        ("MAX_WORKBOOK_CELLS", "workbook", "reaches E61"),
    ],
)
def test_other_packed_files_have_limits_too(tmp_path, monkeypatch, limit, form, words):
    monkeypatch.setattr(limits, limit, 300)
    assert words in refusal("table", written(tmp_path, FORMS[form]), label="price")


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("row of units", "1 row(s) belong to the header and are left out (line 2)"),
        ("header again", "(line 31)"),
        ("total", "hold totals and are left out (line 62)"),
        ("source below", "'Source: land registry'"),
    ],
)
def test_no_row_is_left_out_in_silence(tmp_path, caplog, form, words):
    load("table", written(tmp_path, FORMS[form]), label="price")
    assert words in caplog.text


def test_a_category_named_like_a_total_is_a_row(table):
    path = table(grade=["good", "average"] * 10, x=np.arange(20) / 3, y=list("ab") * 10)
    dataset = load("table", path, label="y")
    assert len(dataset.train) + len(dataset.val) == 20


@pytest.mark.parametrize("name", ["Max", "Total Care", "TotalEnergies"])
def test_a_name_like_a_total_is_a_row(table, name):
    names = [f"name {chr(97 + n)}" for n in range(19)]
    dataset = load(
        "table", table(name=[*names, name], x=np.arange(20) / 3, y=[1, 2] * 10), label="y"
    )
    assert len(dataset.train) + len(dataset.val) == 20


@pytest.mark.parametrize(
    ("text", "rows", "remark"),
    [
        ("x,z\nGood,1\nPoor,2\nAverage,3\n", 3, ""),
        ("x,y\nfine,a\nNote: my card broke,\n#fail again,\n", 3, ""),
        ("x,z\na,1\n,\nb,2\n,\n", 3, ""),
        ("x,pass\n1,pass\nx,pass\n2,fail\n", 2, "1 row(s) repeat the header"),
        ("x,z\ngreen,tiny\n" + "red,big\nblue,small\n" * 10, 21, ""),
        ("x,z\nSubtotal,4\nPartial,2\nNone,1\n", 3, ""),
        ("x,z\na,1\nb,2\nTotal,3\nSource: us\n", 2, "hold totals"),
    ],
)
def test_predict_answers_every_row_that_can_be_an_example(tmp_path, text, rows, remark):
    sheet = read_sheet(written(tmp_path, text), ["x"], predicting=True)
    assert len(sheet) == rows
    assert remark in " ".join(sheet.remarks)


@pytest.mark.parametrize(
    "columns",
    [
        {"mark": [*range(20)] * 3, "pass": ["pass", "fail", "resit"] * 20},
        {"colour": ["green", *["red"] * 29, *["blue"] * 30], "pass": ["?!", "a", *"ab" * 29]},
        {"cut": ["Partial", "Total", "Subtotal"] * 20, "n": [1, 1, 2, 3] * 15, "pass": "ab" * 30},
        {"firm": [*map(str, range(59)), "Total"], "n": [1, 5, 9] * 20, "pass": "ab" * 30},
    ],
)
def test_rows_that_resemble_headers_or_totals_are_rows(table, columns):
    dataset = load("table", table(**columns), label="pass", categorical=[next(iter(columns))])
    assert len(dataset.train) + len(dataset.val) == 60


def test_only_the_training_files_units_are_passed_over_in_predicting(tmp_path):
    path = written(tmp_path, FORMS["row of units"])
    inputs = load("table", path, label="price").info.preprocessing
    assert len(inputs.read([path], (1,), 8).names) == 60
    written(tmp_path, FORMS["row of units"].replace("m²", "big"))
    with pytest.raises(BadInput, match="line 2, column 'Größe'"):
        inputs.read([path], (1,), 8)


def test_a_last_row_that_equals_a_sparse_sum_is_a_row(table):
    path = table(x=[0] * 18 + [1, 1], z=[*range(19), ""], y=[0] * 18 + [1, 1])
    dataset = load("table", path, label="y")
    assert len(dataset.train) + len(dataset.val) == 20


def test_a_surveys_second_header_is_no_class(table):
    path = table(age=["Open-Ended", *range(20, 40), *range(20, 40)], y=["Response", *"ab" * 20])
    assert load("table", path, label="y").info.classes == ["a", "b"]


@pytest.mark.parametrize(("delimiter", "refused"), [("\t", False), (",", True)])
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter, refused):
    rows = [["size", "note", "y"], *([str(n % 7), "fine", "ab"[n % 2]] for n in range(40))]
    rows[6][1], rows[31][1] = '"so so', 'a screen of 15"'
    path = written(tmp_path, "".join(delimiter.join(row) + "\n" for row in rows))
    if refused:
        assert "line 7: a quote" in refusal("table", path, label="y")
    dataset = load("table", path, label="y", quotes=False if refused else None)
    assert len(dataset.train) + len(dataset.val) == 40


def test_columns_of_one_name_are_numbered_and_ignored_together(tmp_path):
    rows = [["other", "x", "other", "y"], *([n % 3, n / 4, n % 5, n % 2] for n in range(30))]
    path = save(tmp_path / "poll.csv", rows)
    assert len(load("table", path, label="y").info.preprocessing.numbers) == 3
    assert load("table", path, label="y", ignore=["other"]).info.preprocessing.names == ["x"]


def test_a_file_without_a_header_takes_given_names(tmp_path):
    found = load("table", written(tmp_path, as_csv(ROWS[1:])), label="price", columns=ROWS[0])
    clean = load("table", save(tmp_path / "clean.csv", ROWS), label="price")
    torch.testing.assert_close(whole(found.train), whole(clean.train), rtol=0, atol=0)


def test_one_of_several_tables_is_chosen_by_name(tmp_path):
    path = written(tmp_path, zipped({"old.csv": as_csv(ROWS[:21]), "new.csv": CLEAN}))
    assert "data.sheet" in refusal("table", path, label="price")
    assert len(load("table", path, label="price", sheet="old.csv").train) == 18
    path = written(tmp_path, workbook(New=ROWS, Old=ROWS[:21]))
    assert len(load("table", path, label="price").train) == 54
    assert len(load("table", path, label="price", sheet="old").train) == 18
    assert "only New, Old" in refusal("table", path, label="price", sheet="older")


def test_a_folder_of_parts_is_one_table(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    for number in range(12):
        FRAME[5 * number : 5 * number + 5].to_parquet(parts / f"part.{number}.parquet", index=False)
    (parts / "_SUCCESS").touch()
    assert_same_data(parts, tmp_path)

    FRAME.to_parquet(by_kind := tmp_path / "by_kind", partition_cols=["kind"], index=False)
    dataset = load("table", by_kind, label="kind")
    assert (dataset.info.classes, len(dataset.train)) == (["flat", "villa"], 54)

    FRAME.drop(columns="rooms").to_parquet(parts / "part.12.parquet", index=False)
    assert "differ in: rooms" in refusal("table", parts, label="price")
