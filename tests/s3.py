"""An S3-compatible server on loopback."""

import math
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from unittest import mock

import pytest

from tests.support import wait_until


class S3Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        # With these, no AWS library asks the metadata address or reads the user's own settings.
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.log = folder / "requests.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)],
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
            )
        wait_until(self._answers, self.process)

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self):
        import boto3

        with mock.patch.dict(os.environ, self.environment):
            return boto3.Session().client("s3")

    def new_bucket(self):
        """Returns its s3:// address."""
        name = f"bucket-{secrets.token_hex(4)}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def close(self):
        self.process.kill()
        self.process.wait()


class Relay:
    """Passes connections on to the server, or drops them while it is `cut`."""

    def __init__(self, server):
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), server.port
        url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.environment = {"AWS_ENDPOINT_URL": url, "AWS_ENDPOINT_URL_S3": url}
        self.cut, self.dropped = False, 0
        # In bytes.
        self.drop_once_after = math.inf
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with (
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
            suppress(OSError),
        ):
            while ready := select.select([client, server], [], [])[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                self.drop_once_after -= len(data)
                if self.cut or self.drop_once_after < 0:
                    self.drop_once_after = math.inf
                    self.dropped += 1
                    return
                (server if ready[0] is client else client).sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    pytest.importorskip("moto.server", reason="moto, the S3-compatible server, is not installed")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def bucket(s3_server):
    """The address of an empty bucket, which this process and its children can reach."""
    with mock.patch.dict(os.environ, s3_server.environment):
        yield s3_server.new_bucket()


@pytest.fixture
def relay(s3_server, bucket):
    """This process and its children reach `bucket` through it."""
    relay = Relay(s3_server)
    with mock.patch.dict(os.environ, relay.environment):
        yield relay
    relay.close()
