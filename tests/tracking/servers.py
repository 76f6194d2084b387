"""What a team runs, on loopback: PostgreSQL, and `mlflow server` with its artifacts in S3."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from orchestrator.tracking.target import QUIET_MLFLOW
from tests.support import wait_until
from tests.tracking.gateway import PASSWORD, Gateway


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def postgres_programs():
    """Debian keeps them off the PATH."""
    on_path = shutil.which("initdb")
    found = [on_path] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(found[-1]).resolve().parent if found else None


class Postgres:
    def __init__(self, programs):
        # It refuses to run as root, and another user cannot enter pytest's folders.
        self._folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        options = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            options["user"] = "nobody"
        (self._folder / "password").write_text(PASSWORD)
        setup = ["-U", "me", "--pwfile=password", "-A", "password", "-E", "UTF8", "--no-locale"]
        subprocess.run([programs / "initdb", "data", "--no-sync", *setup], check=True, **options)
        serving = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self._process = subprocess.Popen([programs / "postgres", "-D", "data", *serving], **options)
        wait_until(self._answers, self._process)

    def uri(self, database):
        return f"postgresql+psycopg2://me:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg2

        with closing(psycopg2.connect(self.uri("postgres").replace("+psycopg2", ""))) as connection:
            connection.autocommit = True
            connection.cursor().execute(statement)

    def new_database(self):
        """Returns its URI."""
        name = f"store_{secrets.token_hex(4)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.uri(name)

    def _answers(self):
        import psycopg2

        with suppress(psycopg2.OperationalError):
            self.execute("SELECT 1")
            return True
        return False

    def close(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self._folder)


class MlflowServer:
    def __init__(self, folder, database, s3):
        self.port, self.bucket = free_port(), s3.new_bucket()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder, self._database, self._s3 = folder, database, s3
        self.start()

    def start(self):
        from orchestrator.tracking.ui import ONLY_TRACKING

        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1"]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--backend-store-uri", self._database, "--artifacts-destination", self.bucket]
        with (self._folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=os.environ | self._s3.environment | QUIET_MLFLOW | ONLY_TRACKING,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        wait_until(self._answers, self.process)

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self):
        from orchestrator.tracking.connection import MlflowClient

        return MlflowClient(self.url)

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg2", reason="psycopg2, PostgreSQL's driver, is not installed")
    if (programs := postgres_programs()) is None:
        pytest.skip("PostgreSQL's server is not installed (Debian's package is postgresql)")
    server = Postgres(programs)
    yield server
    server.close()


@pytest.fixture(scope="session")
def mlflow_server(postgres, s3_server, tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"), postgres.new_database(), s3_server)
    yield server
    server.close()


@pytest.fixture
def gateway(mlflow_server):
    """A test's own way to the shared server, with an experiment of its own."""
    with closing(Gateway(mlflow_server)) as opened:
        yield opened
