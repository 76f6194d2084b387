import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.launch.puppet import meanwhile
from tests.support import wait_until

RUN = ("+exp=digits", "data.limit=20", "train.epochs=1")


@pytest.mark.parametrize("token", [None, "not-the-token"])
def test_a_missing_or_wrong_token_is_refused(cli, cluster, monkeypatch, tmp_path, token):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    if token:
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    message = cli.refused(*RUN)
    assert "token is missing or wrong" in message and "RAY_AUTH_TOKEN_PATH" in message
    assert "not-the-token" not in message and cluster.token not in message
    assert not (tmp_path / "outputs" / "runs").exists() and not (tmp_path / ".ray").exists()


def test_auto_and_a_token_file_reach_a_cluster(cli, cluster, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(cluster.token + "\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("RAY_TMPDIR", str(cluster.head.folder))
    for name in ("RAY_AUTH_TOKEN", "RAY_ADDRESS"):
        monkeypatch.delenv(name)
    # Only the cluster's head has no CPU.
    message = cli.refused(*RUN, "cluster.address=auto")
    assert "only 0 CPU(s)" in message and "cluster.autoscales=true" in message


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("ray://127.0.0.1:1", "ray job submit"),
        ("http://127.0.0.1:1", "ray job submit"),
        ("127.0.0.1", "HOST:PORT"),
        ("secret@127.0.0.1:1", "HOST:PORT"),
    ],
)
def test_other_forms_of_address_are_refused(cli, monkeypatch, address, advice):
    monkeypatch.setenv("RAY_ADDRESS", address)
    message = cli.refused("check", *RUN)
    assert "RAY_ADDRESS" in message and advice in message and "secret" not in message
    assert cli.ok(*RUN, "launcher=local")["status"] == "finished"


def test_the_port_of_a_web_server_is_refused(cli):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.timeout = 60
        with meanwhile(server.handle_request):
            message = cli.refused(*RUN, f"cluster.address=127.0.0.1:{server.server_port}")
    assert "dashboard" in message


def test_a_machine_that_is_no_node_is_told_how_to_become_one(cli, cluster, monkeypatch):
    monkeypatch.setattr("ray._private.services.find_node_ids", set)
    assert f"ray start --address={cluster.address}" in cli.refused(*RUN)


def python_with(folder, line):
    """The environment of a node whose Python runs `line` as it starts."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys\n{line}\n")
    return {"PYTHONPATH": str(folder)}


MISSING = "sys.modules['orchestrator'] = None"


def test_nodes_with_another_installation_are_named_before_a_run_is_made(cli, cluster, tmp_path):
    fork = tmp_path / "fork" / "orchestrator"
    fork.mkdir(parents=True)
    version = sys.modules["orchestrator"].__version__
    (fork / "__init__.py").write_text(f"__version__ = {version!r}")
    forked = f"sys.path.insert(0, {str(fork.parent)!r}); import orchestrator"
    cluster.add_node(environment=python_with(tmp_path / "a", MISSING))
    cluster.add_node(environment=python_with(tmp_path / "b", forked))
    message = cli.refused(*RUN)
    assert "has no orchestrator" in message and f"has orchestrator {version} (sources" in message
    assert not (tmp_path / "outputs" / "runs").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [(MISSING, "has no orchestrator"), ("sys.modules['torch'] = None", "import of torch")],
    ids=["no orchestrator", "no torch"],
)
def test_a_late_node_that_cannot_train_stops_the_run_resumably(
    cli, cluster, tmp_path, line, expected
):
    def add_node():
        wait_until(lambda: list(tmp_path.glob("outputs/runs/[!.]*")))
        cluster.add_node(environment=python_with(tmp_path / "site", line))

    with meanwhile(add_node):
        done = cli(*RUN, "cluster.autoscales=true", "resources.gpus=0")
    assert done.status != 0 and expected in done.err and "died" not in done.out
    assert cli.ok("runs")[0]["status"] == "interrupted"
