"""Where a model comes from, what may run, and the message for each fault."""

import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download

from orchestrator.pretrained.base import Head, shared_base
from orchestrator.pretrained.download import fetch
from orchestrator.pretrained.source import digest
from orchestrator.pretrained.widening import in_fp32
from tests.pretrained.tiny import edit_config

COMMIT = "c" * 40


@pytest.fixture
def base(models, cli):
    return Path(shutil.copytree(models / "bert", "base"))


def use_hub(monkeypatch, tmp_path, port):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@pytest.fixture
def hub(models, monkeypatch, tmp_path):
    """A hub on this machine with the models ours/bert and ours/gated. It lists what was asked."""
    asked = []
    content = {path.name: path.read_bytes() for path in (models / "bert").iterdir()}
    content["pytorch_model.bin"] = b"a pickle"

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := self.path.partition("?")[0])
            if "ours/gated/resolve" in path:
                self.answer(401, error="GatedRepo")
            elif "/ours/" not in path:
                self.answer(401, error="RepoNotFound")
            elif path.endswith("/v9"):
                self.answer(404, error="RevisionNotFound")
            elif "/resolve/" in path:
                self.answer(200, content[path.rpartition("/")[2]])
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in content.items()
                ]
                self.answer(200, json.dumps(tree).encode())
            else:
                siblings = [{"rfilename": name} for name in content]
                self.answer(
                    200, json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode()
                )

        do_HEAD = do_GET

        def answer(self, status, body=b"", error=None):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            if error:
                self.send_header("X-Error-Code", error)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, tmp_path, server.server_port)
        yield asked
        server.shutdown()


def test_a_name_is_downloaded_once_and_pinned(cli, text, hub):
    assert "data.download=false" in cli.refused(*text, "model.hub=ours/bert", "data.download=false")
    cli.ok("check", *text)
    assert not hub
    run = cli.ok(*text, "model.hub=ours/bert")
    manifest = json.loads(Path(run["checkpoints"]["best"], "manifest.json").read_text())
    assert manifest["config"]["model"]["revision"] == COMMIT
    assert any(path.endswith("model.safetensors") for path in hub)
    assert not any(path.endswith(".bin") for path in hub)
    hub.clear()
    cli.ok("check", *text, "model.hub=ours/bert")
    cli.ok("eval", "last")
    assert not hub


def test_a_snapshot_that_another_program_began_is_completed(hub):
    hf_hub_download("ours/bert", "config.json")
    partial = Path(snapshot_download("ours/bert", local_files_only=True))
    assert not (partial / "model.safetensors").exists()
    assert (fetch("ours/bert", None, download=True) / "model.safetensors").exists()
    (partial / "tokenizer_config.json").unlink()
    assert (fetch("ours/bert", None, download=True) / "tokenizer_config.json").exists()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["model.hub=theirs/bert"], "Check the name"),
        (["model.hub=a/b/c"], "Check the name"),
        (["model.hub=ours/gated"], "is gated"),
        (["model.hub=ours/bert", "model.revision=v9"], "no branch, tag or commit 'v9'"),
    ],
)
def test_the_hubs_refusals_are_explained(cli, text, hub, given, words):
    assert words in cli.refused("check", *text, *given)


def test_no_network(cli, text, monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, tmp_path, closed.getsockname()[1])
        assert "could not be downloaded" in cli.refused("check", *text, "model.hub=ours/bert")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("model.hub=null", "give a Hugging Face model's name"),
        ("model.hub=./nowhere", "there is no folder"),
        ("model.hub={models}/resnet", "has no tokenizer"),
        ("model.revision=main", "has none"),
        ("model.lora.targets=querry", "Did you mean 'query'"),
        ("model.lora.rnak=4", "Did you mean model.lora.rank"),
        ("data.text=txet", "Did you mean 'text'"),
        ("data.text=null", "data.text: name the column"),
        ("data.text=topic", "is the label"),
        ("data.max_length=33", "at most 32 tokens"),
        ("data.max_length=2", "no room for the text"),
        ("task=reconstruction", "Use task=classification"),
        ("data=table", "+exp=finetune_text"),
        ("engine=paramserver", "engine=local"),
    ],
)
def test_bad_settings_are_named(cli, text, models, given, words):
    assert words in cli.refused("check", *text, given.format(models=models))


def test_a_model_that_sees_its_targets_is_no_language_model(cli, language, models, base):
    import transformers

    config = transformers.AutoConfig.from_pretrained(base)
    transformers.BertForMaskedLM(config).save_pretrained(base)
    assert "looks ahead" in cli.refused("check", *language, "model.hub=base")


@pytest.mark.parametrize("wanted", [{"no-such-library": "1.0"}, {"transformers": "10.1"}])
def test_a_missing_or_old_extra(cli, text, monkeypatch, wanted):
    monkeypatch.setattr("orchestrator.pretrained.source._OLDEST", wanted)
    assert "pip install 'orchestrator[hub]'" in cli.refused("check", *text)


def test_weights_that_the_files_lack_are_never_made_up(cli, text, base):
    edit_config(base, num_hidden_layers=2)
    assert "its files lack" in cli.refused("check", *text, "model.hub=base")


def test_only_safetensors_are_read(cli, text, base):
    torch.save({}, base / "pytorch_model.bin")
    edit_config(base, transformers_weights="pytorch_model.bin")
    cli.ok("check", *text, "model.hub=base")
    (base / "model.safetensors").write_bytes(b"cut")
    assert "cannot be loaded" in cli.refused("check", *text, "model.hub=base")
    (base / "model.safetensors").unlink()
    assert "never read" in cli.refused("check", *text, "model.hub=base")


OWN_CODE = """
from pathlib import Path
from transformers import BertConfig, BertForSequenceClassification
Path("ran").touch()
class OwnConfig(BertConfig):
    model_type = "own"
class Own(BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_a_models_code_runs_only_when_trusted(cli, text, base, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (base / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.Own"}
    edit_config(base, auto_map=classes)
    cli.ok("check", *text, "model.hub=base")  # transformers has a BERT of its own.
    edit_config(base, model_type="own")
    assert "--trust-code" in cli.refused(*text, "model.hub=base")
    assert not Path("ran").exists()

    cli.ok(*text, "model.hub=base", "--trust-code")
    assert Path("ran").exists()
    cli.ok("eval", "last")
    assert "--trust-code" in cli.refused(*text, "model.hub=base")
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "another user"))
    assert "--trust-code" in cli.refused("eval", "last")
    assert "--trust-code" in cli.refused("export", "last", "--output", "copy")


@pytest.mark.parametrize(
    ("flags", "words"), [(["--format", "onnx"], "--format hub"), (["--fold-bn"], "--fold-bn")]
)
def test_exports_that_do_not_apply(cli, text, flags, words):
    cli.ok(*text)
    assert words in cli.refused("export", "last", "--output", "out", *flags)


def test_weights_in_bf16_are_mapped_from_one_copy_in_fp32(models, tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(models / "llama", dtype="bfloat16")
    original.save_pretrained(folder := tmp_path / "half", max_shard_size="10KB")
    model = shared_base(digest(folder), folder, "half", Head("language"), torch.float32).model
    torch.testing.assert_close(model.state_dict(), original.float().state_dict(), atol=0, rtol=0)
    lines = [
        line for line in Path("/proc/self/maps").read_text().split("\n") if digest(folder) in line
    ]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(weight.data_ptr() in part for part in mapped) for weight in model.parameters())


def test_a_widened_copy_follows_the_models_code_and_goes_once_unused(models, tmp_path):
    folder = tmp_path / "half"
    transformers.AutoModel.from_pretrained(models / "gpt2", dtype="bfloat16").save_pretrained(
        folder
    )
    copies = []
    for version in range(3):
        (folder / "modeling.py").write_text(f"version = {version}")
        copies.append(in_fp32(folder, digest(folder)))
        assert (copies[-1] / "modeling.py").read_text() == f"version = {version}"
        if not version:
            os.utime(copies[0], (0, 0))
    assert folder not in copies and [copy.exists() for copy in copies] == [False, True, True]
