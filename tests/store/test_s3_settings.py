import os
import select
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.errors import StorageError
from orchestrator.store.s3_path import S3Path


class Empty(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(404)


def only_loopback(host, *others, resolve=socket.getaddrinfo):
    assert host == "127.0.0.1"
    return resolve(host, *others)


@pytest.fixture
def private_server(tmp_path, monkeypatch):
    """The address of an empty server on loopback, and the certificate that it signed itself."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    command = [*words.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    # Whatever goes wrong, nothing is asked of AWS itself.
    monkeypatch.setattr("socket.getaddrinfo", only_loopback)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", str(certificate)
        server.shutdown()


def test_a_private_authority_is_asked_for_and_then_trusted(private_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", private_server[0])
    with pytest.raises(StorageError, match="AWS_CA_BUNDLE"):
        S3Path("bucket/file").is_file()
    monkeypatch.setenv("AWS_CA_BUNDLE", private_server[1])
    assert not S3Path("bucket/file").is_file()


def test_a_profile_can_name_the_server_and_its_authority(private_server, monkeypatch, tmp_path):
    address, certificate = private_server
    text = f"[profile lab]\nendpoint_url = {address}\nca_bundle = {certificate}\n"
    (tmp_path / "config").write_text(text)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert not S3Path("bucket/file").is_file()


def test_with_keys_no_metadata_service_is_asked(bucket, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as stand_in:
        address = f"http://127.0.0.1:{stand_in.getsockname()[1]}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        monkeypatch.setattr("socket.getaddrinfo", only_loopback)
        for name in ("AWS_EC2_METADATA_DISABLED", "AWS_DEFAULT_REGION"):
            monkeypatch.delenv(name)
        assert not S3Path.parse(f"{bucket}/file").is_file()
        assert select.select([stand_in], [], [], 0)[0] == []


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_PROFILE", "mistyped"), ("AWS_ENDPOINT_URL_S3", "no address")]
)
def test_a_senseless_setting_is_named(bucket, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=value):
        S3Path.parse(f"{bucket}/file").is_file()
