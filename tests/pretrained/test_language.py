import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import orchestrator
from tests.pretrained.tiny import WORDS, rows_of
from tests.support import history, weights

LEARN = ("train.steps=60", "train.eval_every=30", "optim.lr=0.02", "model.lora.targets=all")


def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def test_plain_text_is_learnt_sampled_and_exported(cli, language):
    run = cli.ok(*language, *LEARN)
    assert run["metrics"]["val_perplexity"] < 2
    # Longer than the model's 32 positions.
    text = cli.ok("sample", "last", "--prompt", "cat dog", "--temperature", 0, "--length", 40)
    assert text["text"].startswith("cat dog bird one two three red")
    assert len(text["text"].split()) == 42
    cli.ok("export", "last", "--format", "hub", "--output", "plain")
    model, tokenizer = plain("plain")
    ids = tokenizer("cat dog", return_tensors="pt").input_ids
    torch.testing.assert_close(
        model(ids).logits, orchestrator.load_model("last")(ids), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("name", "first"), [("gpt2", []), ("llama", [2])])
def test_perplexity_counts_every_token_once(cli, language, models, name, first):
    ids = [6 + n % 9 for n in range(20)]
    Path("test.txt").write_text(" ".join(WORDS[n] for n in ids))
    untrained = ("optim.lr=0", "train.steps=1", "data.test_path=test.txt")
    run = cli.ok(*language, f"model.hub={models}/{name}", *untrained)
    windows = [[*first, *ids[:15]], [*first, *ids[15:]]] if first else [ids[:16], ids[15:]]
    model, nats = plain(models / name)[0], 0
    for window in (torch.tensor([window]) for window in windows):
        nats += model(window, labels=window).loss.item() * (window.shape[1] - 1)
    expected = math.exp(nats / (19 + len(first)))
    assert run["metrics"]["test_perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_prompts_are_answered(cli, language, models, files, name):
    cli.ok(*language, *LEARN, f"model.hub={models}/{name}", f"data.path={files}/pairs.jsonl")
    assert cli.ok("sample", "last", "--prompt", "cat", "--temperature", 0)["text"] == "dog bird"
    assert "--prompt" in cli.refused("sample", "last")
    Path("prompts.csv").write_text("prompt\nred\none\n")
    cli.ok("predict", "last", "--input", "prompts.csv", "--output", "answers.csv")
    assert [row["answer"] for row in rows_of("answers.csv")] == ["green blue", "two three"]
    assert rows_of("answers.csv")[0]["cut_off"].lower() == "false"


def test_predict_puts_the_passage_with_the_prompt_as_training_does(cli, language, models):
    pairs = [("cat", "one"), ("dog", "two")]
    rows = [{"instruction": "red", "input": passage, "output": answer} for passage, answer in pairs]
    Path("asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 20))
    words = ("train.steps=200", "train.eval_every=200", "optim.lr=0.01", "train.batch_size=8")
    cli.ok(*language, *words, f"model.hub={models}/llama", "data.path=asked.jsonl")
    assert list(orchestrator.predict("last", rows)) == ["one", "two"]


def test_every_form_of_a_chat_gives_the_same_run(cli, language, models):
    user, answer = (
        {"role": "user", "content": "red\n\ncat"},
        {"role": "assistant", "content": "dog"},
    )
    forms = {
        "a.jsonl": f"{json.dumps({'messages': [user, answer]})}\r\n\r\n" * 4,
        "b.jsonl": '{"instruction": "red", "input": "cat", "output": "dog"}\n' * 4,
        "c.json": json.dumps([{"prompt": [user], "completion": [answer]}] * 4, indent=2),
    }
    runs = []
    for name, content in forms.items():
        Path(name).write_text(content, "utf-8-sig")
        runs.append(history(cli.ok(*language, f"model.hub={models}/llama", f"data.path={name}")))
    assert runs[0] == runs[1] == runs[2]


def test_documents_in_json_lines_are_plain_text(cli, language):
    Path("a.jsonl").write_text('{"text": "red green blue", "id": 1}\n' * 20)
    Path("a.txt").write_text("red green blue [SEP] " * 20)
    runs = [history(cli.ok(*language, f"data.path=a.{end}")) for end in ("jsonl", "txt")]
    assert runs[0] == runs[1]


def test_accumulation_weighs_tokens_not_chats(cli, language, models):
    pairs = [{"prompt": "red", "answer": "cat " * (1 + n % 9)} for n in range(18)]
    Path("uneven.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    same = (*language, f"model.hub={models}/llama", "data.path=uneven.jsonl", "optim=sgd")
    whole = cli.ok(*same, "train.batch_size=8")
    parts = cli.ok(*same, "train.batch_size=2", "train.accumulate=4")
    torch.testing.assert_close(weights(parts), weights(whole), atol=1e-7, rtol=1e-4)


def test_tied_weights_are_stored_once_and_stay_tied(cli, language):
    saved = weights(cli.ok(*language, "model.lora=null", "train.steps=2"))
    assert "transformer.wte.weight" in saved and "lm_head.weight" not in saved
    head = orchestrator.load_model("last").lm_head.weight
    assert torch.equal(head, saved["transformer.wte.weight"])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"prompt": "red", "answer": "cat"}\n{"prompt": ', "line 2: it is not JSON"),
        ("a.jsonl", '{"q": "red", "a": "cat"}', "data.prompt and data.answer"),
        ("a.jsonl", '{"prompt": "red", "answer": null}', "1 empty answer(s)"),
        ("a.jsonl", '{"prompt": "red"\n{"prompt": "red"}', "line 1: it is not JSON"),
        ("a.jsonl", json.dumps({"prompt": "red " * 20, "answer": "cat"}), "data.max_length"),
        ("a.csv", "q,a\nred,cat\n", "data.prompt and data.answer"),
        ("a.txt", "", "nothing to learn from"),
    ],
)
def test_bad_data_is_named(cli, language, name, content, words):
    Path(name).write_text(content)
    assert words in cli.refused("check", *language, f"data.path={name}")
