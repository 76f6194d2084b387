import pytest
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from orchestrator.errors import BadInput
from orchestrator.pretrained.download import fetch


def test_telemetry_is_off_though_the_client_was_imported_first(monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(BadInput, match="not on this machine"):
        fetch("ours/bert", None, download=False)
    assert "torch" not in build_hf_headers(token=False)["user-agent"]
