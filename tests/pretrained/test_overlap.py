"""A pretrained model's texts and chats are not scored where it was trained on them."""

import json
import random
from pathlib import Path

from tests.pretrained.tiny import TOPICS

WORDS = [word for words in TOPICS.values() for word in words]


def sentences(seed, count):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=8)) for _ in range(count)]


def test_labelled_texts(cli, text):
    def save(name, texts):
        rows = (f"{text},{'ab'[number % 2]}" for number, text in enumerate(texts))
        Path(name).write_text("\n".join(["text,topic", *rows]))

    old, new = sentences(0, 100), sentences(1, 100)
    save("a.csv", old)
    save("b.csv", old[:20] + new[:20])
    words = (*text, "data.path=a.csv")
    assert "data.test_path: about" in cli.refused("check", *words, "data.test_path=b.csv")
    cli.ok(*words, "data.test_path=null")
    save("a.csv", new + old)
    assert "were trained on about" in cli.refused("check", "reload=last")


def test_chats_and_plain_text(cli, language):
    old, new = sentences(0, 200), sentences(1, 200)
    for name, part in {"a": old, "new": new, "some": old[63:] + new[:20]}.items():
        Path(f"{name}.txt").write_text(" ".join(part))
        pairs = ({"prompt": "red", "answer": answer} for answer in part)
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    for kind in ("txt", "jsonl"):
        words = ("check", *language, f"data.path=a.{kind}", "data.max_length=32")
        cli.ok(*words, f"data.val_path=new.{kind}")
        assert "data.val_path: about" in cli.refused(*words, f"data.val_path=some.{kind}")
