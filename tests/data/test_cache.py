import os
from unittest import mock

import numpy as np
import pytest

from orchestrator.data.cache import Decoded, decode_in_place, decode_once
from orchestrator.errors import BadInput


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(b"abc")
    return tmp_path / "source"


def decoder(source):
    return mock.Mock(side_effect=lambda: Decoded({"x": np.fromfile(source, np.uint8)}))


def test_it_decodes_again_only_after_a_change(source):
    decode, status = decoder(source), source.stat()
    first = decode_once("a", [source], decode)
    assert decode_once("a", [source], decode).fingerprint == first.fingerprint
    assert decode.call_count == 1
    while source.stat().st_ctime_ns == status.st_ctime_ns:
        source.write_bytes(b"xyz")
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert decode_once("a", [source], decode).arrays["x"].tobytes() == b"xyz"
    assert first.arrays["x"].tobytes() == b"abc"


@pytest.mark.parametrize("name", ["x.npy", "index.json"])
def test_a_cut_entry_is_made_again(source, cache, name):
    decode_once("a", [source], decoder(source))
    (file,) = cache.rglob(name)
    file.write_bytes(file.read_bytes()[:-1])
    assert decode_once("a", [source], decoder(source)).arrays["x"].tobytes() == b"abc"


def test_a_cache_that_cannot_be_written_is_explained(source, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(source))
    with pytest.raises(BadInput, match="ORCHESTRATOR_CACHE"):
        decode_once("a", [source], decoder(source))


def test_more_than_the_disk_holds_is_refused_and_leaves_nothing(source, cache):
    def decode(allocate):
        allocate("small", (3,), np.uint8)
        allocate("huge", (1 << 60,), np.uint8)

    with pytest.raises(BadInput, match="GB are free"):
        decode_in_place("a", [source], decode)
    assert list(cache.rglob("*.npy")) == []
