"""Dates and times, however they are spelt, give the same trend and calendar."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.tables.columns.dates import PARTS, by_order
from orchestrator.tables.data import TableData
from tests.data.reading import load, refusal, whole

TIMES = pd.date_range("2021-01-13 07:30", periods=90, freq="151h")
LABELS = np.arange(90) % 7 + 0.5
SECONDS = (TIMES - pd.Timestamp(0)).total_seconds()


def inputs(table, cells, name="when", **options):
    dataset = load("table", table(**{name: cells}, y=LABELS), label="y", **options)
    assert [column.name for column in dataset.info.preprocessing.dates] == [name]
    return whole(dataset.train).inputs


def seconds(text, order="day_first"):
    return by_order(pa.array([text], pa.large_string()))[order][0]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M:%S+02:00",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %H:%M:%S",
        "%d.%m.%Y, %H:%M",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y at %I:%M%p",
        "%a %b %d %H:%M:%S UTC %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_a_time_is_the_same_in_any_spelling(table, form):
    assert torch.equal(inputs(table, TIMES.strftime(form)), inputs(table, TIMES))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("day", TIMES.strftime("%Y%m%d")),
        ("created_at", (SECONDS // 86_400 * 86_400).astype(int)),
        ("timestamp", (SECONDS // 86_400 * 86_400_000).astype(int)),
        ("Order date", (SECONDS // 86_400 + 25_569).astype(int)),
    ],
)
def test_a_number_may_stand_for_a_date(table, name, cells):
    assert torch.equal(inputs(table, cells, name), inputs(table, TIMES.date))


def test_an_amount_of_the_same_size_is_no_date(table):
    path = table(salary=np.arange(90) * 131.5 + 30_000, y=LABELS)
    assert load("table", path, label="y").info.preprocessing.dates == []


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("3. März 2021", "2021-03-03"),
        ("14 juillet 1989", "1989-07-14"),
        ("5 de enero de 2020", "2020-01-05"),
        ("Jan 2020", "2020-01-01"),
        ("2020-07", "2020-07-01"),
        ("07/2020", "2020-07-01"),
        ("2020 Q3", "2020-07-01"),
        ("31/12/68", "2068-12-31"),
        ("31/12/69", "1969-12-31"),
        ("13/01/2020 12:05 AM", "2020-01-13 00:05"),
        ("13/01/2020 12:05 p.m.", "2020-01-13 12:05"),
        ("14:30", "1970-01-01 14:30"),
    ],
)
def test_a_cell_is_read_as_a_person_would(text, meant):
    assert seconds(text) == pd.Timestamp(meant).timestamp()


@pytest.mark.parametrize("text", ["31/02/2021", "1.2.10", "2021-13-01", "May", "room 12", ""])
def test_what_is_no_date(text):
    assert np.isnan(seconds(text))


@given(st.integers(-(10**9), 4 * 10**9))
def test_any_moment_has_its_calendar_in_either_order(stamp):
    moment = pd.Timestamp(stamp, unit="s")
    assert seconds(f"{moment:%d/%m/%Y %H:%M:%S}") == stamp
    assert seconds(f"{moment:%m-%d-%Y %I:%M:%S %p}", "month_first") == stamp
    found = {name: part(np.array([float(stamp)]))[0] for name, (part, _) in PARTS.items()}
    assert (found["month"] + 1, found["day"] + 1) == (moment.month, moment.day)
    assert (found["weekday"], found["weekend"]) == (moment.weekday(), moment.weekday() > 4)
    assert int(found["hour"]) == moment.hour


def test_the_order_of_day_and_month_is_settled_or_asked_for(table):
    days = pd.DatetimeIndex([f"{2000 + n // 9}-{n % 9 + 1}-{n % 12 + 1}" for n in range(90)])
    meant, doubtful = inputs(table, days), days.strftime("%m/%d/%Y")
    assert "data.dates=day_first" in refusal("table", table(when=doubtful, y=LABELS), label="y")
    assert torch.equal(inputs(table, doubtful, dates="month_first"), meant)
    assert not torch.equal(inputs(table, doubtful, dates="day_first"), meant)

    pointed = table(when=[text.replace("/", ".") for text in doubtful], y=LABELS)
    assert "data.dates=day_first" in refusal("table", pointed, label="y")
    beside = table(when=doubtful, other=TIMES.strftime("%m/%d/%Y"), y=LABELS)
    assert load("table", beside, label="y").info.preprocessing.dates[0].order == "month_first"
    mixed = table(when=["13/01/2020", "01/14/2020", *doubtful[2:]], y=LABELS)
    assert "'01/14/2020'" in refusal("table", mixed, label="y")


def test_a_doubtful_year_of_two_digits_is_refused(table):
    days = pd.date_range("2023-01-01", periods=90).strftime("%y/%m/%d")
    assert "the year first" in refusal("table", table(when=days, y=LABELS), label="y")
    births = pd.date_range("1960-01-13", periods=90, freq="131D").strftime("%d/%m/%y")
    assert "four digits" in refusal("table", table(when=births, y=LABELS), label="y")


@pytest.mark.parametrize("form", ["%y/%m/%d", "%d%m%Y", "%Y-%d-%m", "day %j of %Y"])
def test_a_stated_format_settles_any_spelling(table, form):
    days = pd.date_range("2023-01-01", periods=90)
    assert torch.equal(inputs(table, days.strftime(form), date_format=form), inputs(table, days))


def test_a_stated_format_leaves_other_forms_alone_and_names_an_odd_cell(table):
    assert torch.equal(inputs(table, TIMES, date_format="%y/%m/%d"), inputs(table, TIMES))
    path = table(when=["23/02/30", "today", *TIMES.strftime("%y/%m/%d")[2:]], y=LABELS)
    message = refusal("table", path, label="y", date_format="%y/%m/%d")
    assert "line 2, column 'when': '23/02/30' is not of the form %y/%m/%d" in message
    assert "'today'" in message


@pytest.mark.parametrize("form", ["dd/mm/yyyy", "%Q", "%d/%m", "%Y%Y", "%Y-%m-%d %z"])
def test_a_format_that_cannot_work_is_refused(form):
    with pytest.raises(BadInput, match=r"data\.date_format: (should be|it cannot)"):
        TableData.parse({"name": "table", "date_format": form}, "data")


def test_a_short_test_file_takes_the_training_files_order(table):
    path = table(when=TIMES.strftime("%m/%d/%Y"), y=LABELS)
    found = [
        whole(load("table", path, label="y", test_path=str(test)).test).inputs
        for test in (
            table("short.csv", when=["02/03/2021"], y=[1]),
            table("iso.csv", when=["2021-02-03"], y=[1]),
        )
    ]
    assert torch.equal(*found)


def test_a_word_among_dates_is_named_and_a_gap_is_marked(table):
    cells = list(TIMES.strftime("%Y-%m-%d"))
    cells[20] = "tomorrow"
    assert "line 22, column 'when'" in refusal("table", table(when=cells, y=LABELS), label="y")
    cells[20:25] = [""] * 5
    found = inputs(table, cells)
    assert found.isfinite().all()
    assert 3 <= found[:, 1].sum() <= 5


def test_a_part_needs_a_span_that_can_show_it(table):
    hours = pd.date_range("2021-01-01", periods=90, freq="h")
    (column,) = load("table", table(when=hours, y=LABELS), label="y").info.preprocessing.dates
    assert [part.name for part in column.parts] == ["time", "hour", "hour_sin", "hour_cos"]


def test_a_split_in_time_validates_on_the_latest_rows(table, caplog):
    tell.cache_clear()
    load("table", table(when=TIMES, y=LABELS), label="y")
    assert "data.time='when'" in caplog.text
    order = np.random.default_rng(0).permutation(90)
    path = table(when=TIMES[order].strftime("%d/%m/%Y"), y=LABELS)
    held = load("table", path, label="y", time="when").val.indices
    assert sorted(order[held]) == list(range(81, 90))
