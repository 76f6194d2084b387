import base64
import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.data.images import published
from orchestrator.data.images.cifar import Cifar
from tests.data.reading import load, refusal
from tests.data.test_cifar import PER_BATCH, pack, write_cifar

ARCHIVE = "cifar-10-binary.tar.gz"


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how it behaves."""

    def do_GET(self):
        kind, content = self.path.split("/")[1], self.server.content
        self.server.requests.append(kind)
        login = "Basic " + base64.b64encode(b"me:s3cret").decode()
        if kind == "silent":
            self.server.released.wait(30)
        elif kind == "absent" or (kind == "private" and self.headers["Authorization"] != login):
            self.send_error(404)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"cut": content[:100], "wrong": content[::-1]}.get(kind, content))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small CIFAR, whose checksum stands in for the official one."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.content = pack(write_cifar(tmp_path)[0], tmp_path / ARCHIVE).read_bytes()
        server.requests, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.digest = hashlib.sha256(server.content).hexdigest()
        monkeypatch.setattr(Cifar, "FILES", {ARCHIVE: server.digest})
        monkeypatch.setattr(Cifar, "MIRRORS", (f"{server.url}/official",))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def refusing_url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_mirrors_are_tried_in_turn_and_the_file_is_fetched_once(server, refusing_url, cache):
    kinds = ["absent", "cut", "wrong", "good"]
    mirrors = [refusing_url, "nonsense", *(f"{server.url}/{kind}" for kind in kinds)]
    for _ in range(2):
        assert len(load("cifar10", mirrors=mirrors).test) == PER_BATCH
    assert server.requests == kinds
    assert (cache / "downloads/cifar10" / ARCHIVE).read_bytes() == server.content
    (plain := cache / "plain").touch()
    assert (cache / "downloads/cifar10" / ARCHIVE).stat().st_mode == plain.stat().st_mode


def test_a_wrong_checksum_leaves_no_file(server, cache):
    assert "does not match the known hash" in refusal("cifar10", mirrors=[f"{server.url}/wrong"])
    assert [p for p in (cache / "downloads/cifar10").iterdir() if p.suffix != ".lock"] == []


def test_a_mirror_that_never_answers_is_given_up(server, monkeypatch):
    monkeypatch.setattr(published, "_STALL_SECONDS", 0.2)
    assert "timed out" in refusal("cifar10", mirrors=[f"{server.url}/silent"])


def test_a_folder_can_be_a_mirror(server, tmp_path):
    assert len(load("cifar10", mirrors=[tmp_path.as_uri()]).test) == PER_BATCH


def test_callers_at_the_same_time_share_one_download(server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        asked = tmp_path / "into" / ARCHIVE, server.digest, Cifar.MIRRORS
        list(pool.map(lambda _: published.fetch(*asked), range(4)))
    assert server.requests == ["official"]
    assert (tmp_path / "into" / ARCHIVE).read_bytes() == server.content


def test_credentials_are_sent_and_never_shown(server, tmp_path, capfd):
    url = server.url.replace("//", "//me:s3cret@")
    with pytest.raises(OSError, match="absent") as caught:
        published.fetch(tmp_path / "into" / ARCHIVE, "0", [f"{url}/absent"])
    assert "s3cret" not in str(caught.value)
    assert len(load("cifar10", mirrors=[f"{url}/private"]).test) == PER_BATCH
    assert "s3cret" not in str(capfd.readouterr())


def test_nothing_is_fetched_without_leave(server, tmp_path):
    mirrors = [f"{server.url}/good"]
    assert "data.download is false" in refusal("cifar10", mirrors=mirrors, download=False)
    assert "data.mirrors is empty" in refusal("cifar10", mirrors=[])
    assert "does not exist" in refusal("cifar10", tmp_path / "typo", mirrors=mirrors)
    assert server.requests == []


def test_with_no_data_and_no_mirror_the_advice_works(cli, refusing_url, cache, tmp_path):
    command = ["check", "+exp=cifar", f"data.mirrors=['{refusing_url}']"]
    message, folder = cli.refused(*command), cache / "downloads/cifar10"
    assert f"Put {ARCHIVE}" in message and str(folder) in message
    assert "+exp=cifar data=digits" in message
    assert cli.ok("check", "+exp=cifar", "data=digits")["input_shape"] == [1, 8, 8]
    pack(write_cifar(tmp_path)[0], folder / ARCHIVE)
    assert cli.ok(*command)["input_shape"] == [3, 32, 32]
