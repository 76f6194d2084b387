import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from orchestrator.tracking.ui import _OwnerOnly


@pytest.fixture
def gate():
    return _OwnerOnly(PlainTextResponse("runs"), port=5000)


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%C3%A9"])
def test_nobody_gets_in_without_the_token(gate, query):
    stranger = TestClient(gate, cookies={"orchestrator-5000": "wrong"})
    assert stranger.get(f"/api/2.0/mlflow/experiments/search{query}").status_code == 401
    assert stranger.post(f"/api/2.0/mlflow/runs/delete{query}").status_code == 401


def test_the_token_is_kept_in_a_cookie_and_the_browsers_ticket_works_once(gate):
    ticket = gate.ticket
    for token in (gate.token, gate.token, ticket):
        owner = TestClient(gate)
        assert owner.get(f"/?token={token}").text == owner.get("/api").text == "runs"
    assert TestClient(gate).get(f"/?token={ticket}").status_code == 401
