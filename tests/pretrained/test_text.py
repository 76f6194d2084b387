import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import f1_score

import orchestrator
from orchestrator.pretrained import model as hub_model
from orchestrator.pretrained.base import shared_base
from tests.pretrained.tiny import rows_of
from tests.support import assert_same_run, history, weights

LEARN = ("train.steps=40", "train.eval_every=20", "optim.lr=0.01")


def plain_outputs(folder, *texts):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        *map(list, texts), padding=True, truncation=True, return_tensors="pt"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**tokens).logits.detach().numpy(), model.config


def test_classes_are_learnt_and_every_way_out_agrees(cli, text, files):
    run, test = cli.ok(*text, *LEARN), pd.read_csv(files / "test.csv")
    assert run["steps"] == 40 and run["metrics"]["test_macro_f1"] > 0.8
    assert all(any(part in n for part in ("lora_", "pooler", "classifier")) for n in weights(run))

    cli.ok("predict", "last", "--input", files / "test.csv", "--output", "labels.csv")
    labels = [row["label_1"] for row in rows_of("labels.csv")]
    assert run["metrics"]["test_macro_f1"] == pytest.approx(
        f1_score(test.topic, labels, average="macro")
    )
    scores = orchestrator.predict("last", list(test.text))
    Path("lines.txt").write_bytes("\r\n".join(test.text).encode("utf-16"))
    for given in (test, test.text, "lines.txt", test.to_dict("records")):
        np.testing.assert_array_equal(orchestrator.predict("last", given), scores)
    np.testing.assert_allclose(orchestrator.predict("last", test.text[0]), scores[:1], atol=1e-4)

    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    found, config = plain_outputs("plain", test.text)
    np.testing.assert_allclose(found, scores, atol=1e-4)
    assert [config.id2label[number] for number in found.argmax(1)] == labels
    assert not any("lora" in name for name in load_file("plain/model.safetensors"))

    evaluated = cli.ok("eval", "last")["metrics"]
    assert evaluated["test_loss"] == run["metrics"]["test_loss"]
    assert evaluated["val_loss"] == run["metrics"]["val_loss"]
    # One class alone keeps the number that it had in training.
    test[test.topic == "number"].to_csv("some.csv", index=False)
    some = cli.ok("eval", "last", "data.test_path=some.csv")["metrics"]
    assert some["test_err1"] == pytest.approx(100 - 10 * labels[2::3].count("number"))


def test_a_number_from_two_columns_keeps_its_units(cli, text, files):
    run = cli.ok(*text, *LEARN, "data.text=[text,other]", "data.label=price")
    test = pd.read_csv(files / "test.csv")
    prices = orchestrator.predict("last", list(zip(test.text, test.other, strict=True)))
    error = np.abs(prices[:, 0] - test.price).mean()
    assert error < 50 and run["metrics"]["test_mae"] == pytest.approx(error, rel=1e-3)
    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    np.testing.assert_allclose(plain_outputs("plain", test.text, test.other)[0], prices, rtol=1e-4)


def test_a_decoder_without_a_padding_token_classifies(cli, text, models, files):
    cli.ok(*text, f"model.hub={models}/gpt2")
    texts = list(pd.read_csv(files / "test.csv").text)
    alone = np.concatenate([orchestrator.predict("last", one) for one in texts[:2]])
    np.testing.assert_allclose(orchestrator.predict("last", texts)[:2], alone, atol=1e-5)


@pytest.mark.parametrize("how", ["model.lora.dropout=0.1", "model.lora=null"])
def test_a_resume_is_exact_and_no_run_changes_the_shared_base(cli, text, how):
    same = (*text, how, "schedule=constant", "schedule.warmup_fraction=0", "train.ema=0.5")
    whole = cli.ok(*same)
    cli.ok(*same, "train.steps=2")
    assert_same_run(cli.ok("resume", "last", "train.steps=4"), whole)


def test_gradient_checkpointing_changes_no_weight(cli, text):
    plain, saving = cli.ok(*text), cli.ok(*text, "model.gradient_checkpointing=true")
    assert any(t.any() for name, t in weights(plain).items() if "lora_B" in name)
    torch.testing.assert_close(weights(saving), weights(plain))


def test_a_base_in_bf16_trains_weights_in_fp32(cli, text):
    plain, half = cli.ok(*text), cli.ok(*text, "model.dtype=bf16")
    assert {tensor.dtype for tensor in weights(half).values()} == {torch.float32}
    assert 0 < abs(half["metrics"]["val_loss"] - plain["metrics"]["val_loss"]) < 0.05
    cli.ok("export", "last", "--format", "hub", "--output", "plain")


def test_only_what_is_trainable_is_saved_and_a_reload_keeps_it(cli, text, files):
    first = cli.ok(*text, "model.lora=null", "train.trainable=[classifier,'*.output.dense']")
    layers = {name.rsplit(".", 2)[-2] for name in weights(first)}
    assert layers == {"classifier", "dense"}
    second = cli.ok("reload=last", "train.trainable=classifier", "optim.lr=0")
    torch.testing.assert_close(weights(second), weights(first, "best"), rtol=0, atol=0)
    assert history(second)[0]["val_loss"] == first["metrics"]["val_loss"]


def test_a_new_head_always_trains(cli, text):
    some = (*text, "model.lora=null", "train.trainable=bert.encoder")
    assert weights(cli.ok(*some))["classifier.weight"].any()
    assert "train.freeze: classifier is new" in cli.refused(*text, "train.freeze=classifier")


def test_a_changed_base_is_refused_and_a_whole_checkpoint_needs_none(cli, text, models):
    base = Path(shutil.copytree(models / "bert", "base"))
    adapted = cli.ok(*text, "model.hub=base")
    whole = cli.ok(*text, "model.hub=base", "model.lora=null")
    cli.ok("export", adapted["run"], "--output", "copy")
    expected = [orchestrator.predict(run["run"], "red cat") for run in (adapted, whole)]

    content = bytearray((base / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (base / "model.safetensors").write_bytes(content)
    for words in (["eval", adapted["run"]], ["resume", adapted["run"], "train.steps=6"]):
        assert "is not the model that this run began with" in cli.refused(*words)
    cli.ok("eval", adapted["run"], f"model.hub={models}/bert")

    shutil.rmtree(base)
    assert "put it back" in cli.refused("export", adapted["run"], "--output", "other")
    np.testing.assert_array_equal(orchestrator.predict("copy", "red cat"), expected[0])
    np.testing.assert_array_equal(orchestrator.predict(whole["run"], "red cat"), expected[1])
    assert cli.ok("eval", whole["run"])["metrics"]["val_loss"] == whole["metrics"]["val_loss"]


def test_a_sweep_loads_the_base_and_tokenises_once(cli, text, monkeypatch, without_charts):
    from orchestrator.pretrained.data.text import TextData

    decoded, decode = [], TextData._decode
    monkeypatch.setattr(TextData, "_decode", lambda *a: decoded.append(1) or decode(*a))
    shared_base.cache_clear()
    same = (*text, "data.max_length=15")
    sweep = cli.ok("-m", *same, "optim.lr=0.01,0.001", "model.lora.rank=2,4")
    assert len(decoded) == 1 and hub_model.shared_base.cache_info().misses == 1
    shared_base.cache_clear()
    last = sweep["trials"][-1]
    assert_same_run(cli.ok(*same, *(f"{k}={v}" for k, v in last["params"].items())), last)


def test_a_logged_model_takes_text_and_needs_no_base(tracked_cli, text, models):
    from mlflow import pyfunc

    base = shutil.copytree(models / "bert", "base")
    tracked_cli.ok(*text, "model.hub=base")
    frame = pd.DataFrame({"text": ["red blue", "see cat.csv"]})
    expected, uri = orchestrator.predict("last", frame), orchestrator.log_model("last")
    shutil.rmtree(base)
    np.testing.assert_array_equal(pyfunc.load_model(uri).predict(frame), expected)


@pytest.mark.parametrize(
    ("key", "cells", "words"),
    [
        ("time", [f"13/01/{year:02}" for year in range(0, 100, 5)], "four digits"),
        ("group", [["a"]] * 20, "holds lists"),
    ],
)
def test_advice_names_no_key_that_only_tables_have(cli, text, key, cells, words):
    rows = [{"text": "red", "topic": "ab"[n % 2], "more": cell} for n, cell in enumerate(cells)]
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    said = cli.refused(
        "check", *text, "data.path=rows.jsonl", "data.test_path=null", f"data.{key}=more"
    )
    assert words in said and "data.ignore" not in said
