"""Text in a code page is read rightly, or the user is told of `data.encoding`."""

import pytest

from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
from orchestrator.store.migrations import migrate_record
from tests.data.reading import load, refusal

CITIES = {
    "cp1251": ["Казань", "Москва"],
    "cp932": ["大阪", "東京"],
    "cp949": ["부산", "서울"],
    "cp1252": ["Köln", "Zürich"],
}
READERS = {"table": {"label": "city"}, "clicks": {}, "text": {"unit": "word"}}


def saved(path, cities, encoding):
    rows = "".join(f"{n % 2},{n % 7},{cities[n % 3 % 2]}\n" for n in range(40))
    path.write_bytes(f"label,n,city\n{rows}".encode(encoding))
    return path


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("encoding", CITIES)
def test_a_code_page_is_named_or_asked_for(tmp_path, caplog, reader, encoding):
    path, options = saved(tmp_path / "a.csv", CITIES[encoding], encoding), READERS[reader]
    clean = saved(tmp_path / "b.csv", CITIES[encoding], "utf-8")
    named, plain = (load(reader, p, encoding=encoding, **options) for p in (path, clean))
    assert (named.fingerprint, named.info) == (plain.fingerprint, plain.info)
    assert reader != "table" or named.info.classes == CITIES[encoding]
    assert "data.encoding" not in caplog.text
    try:
        load(reader, path, **options)
        said = caplog.text
    except BadInput as error:
        said = str(error)
    assert "a.csv" in said and "data.encoding" in said


@pytest.mark.parametrize("encoding", ["cp1251", "cp932", "cp949"])
def test_a_table_in_another_code_page_is_not_garbled(tmp_path, encoding):
    path = saved(tmp_path / "a.csv", CITIES[encoding], encoding)
    assert "data.encoding" in refusal("table", path, label="city")


@pytest.mark.parametrize(("city", "encoding"), [("Muğla", "cp1254"), ("café", "mac-roman")])
def test_a_tie_between_code_pages_is_refused(tmp_path, city, encoding):
    path = saved(tmp_path / "a.csv", [city, "Bern"], encoding)
    assert "data.encoding" in refusal("table", path, label="city")


@pytest.mark.parametrize("reader", ["clicks", "text"])
def test_streams_are_read_as_western_or_refused_as_tables_are(tmp_path, reader):
    paths = (saved(tmp_path / name, CITIES["cp1252"], name) for name in ("cp1252", "utf-8"))
    assert len({load(reader, path).fingerprint for path in paths}) == 1
    assert "data.encoding" in refusal(reader, saved(tmp_path / "a", CITIES["cp1251"], "cp1251"))


def test_a_western_table_is_read_and_shown(tmp_path, caplog):
    path = saved(tmp_path / "a.csv", CITIES["cp1252"], "cp1252")
    assert load("table", path, label="city").info.classes == CITIES["cp1252"]
    caplog.clear()
    tell.cache_clear()
    load("table", path, label="city")  # From the cache, as a later command would.
    assert "Köln" in caplog.text and "data.encoding" in caplog.text


def test_mixed_encodings_are_refused_and_then_located(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("x,y\n1,é\n".encode() + "2,é\n3,é\n".encode("cp1252"))
    assert "Ã©" in refusal("table", path, label="y")
    assert "line 3: the file is cut, mixes" in refusal("table", path, label="y", encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_a_run_of_format_1_reads_its_table_as_it_did(tmp_path, encoding):
    path = saved(tmp_path / "a.csv", CITIES["cp1251"], encoding)
    record = {"format_version": 1, "config": {"data": {"name": "table", "version": 2}}}
    migrate_record("run.json", record)
    misread = path.read_bytes().decode(encoding.replace("1251", "1252"))
    (clean := tmp_path / "b.csv").write_text(misread, "utf-8")
    found = load(path=path, label="city", **record["config"]["data"])
    assert found.fingerprint == load("table", clean, label="city", version=2).fingerprint
