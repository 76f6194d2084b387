"""Text in a code page is read rightly, or the user is told of `data.encoding`."""

import pytest

from orchestrator.data.remarks import tell
from orchestrator.errors import BadInput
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


def test_mixed_encodings_are_shown_and_then_located(tmp_path, caplog):
    path = tmp_path / "a.csv"
    path.write_bytes("x,y\n1,é\n".encode() + "2,é\n3,é\n".encode("cp1252"))
    load("table", path, label="y")
    caplog.clear()
    tell.cache_clear()
    load("table", path, label="y")  # From the cache, as a later command would.
    assert "Ã©" in caplog.text and "data.encoding" in caplog.text
    assert "line 3: the file is cut, mixes" in refusal("table", path, label="y", encoding="utf-8")
