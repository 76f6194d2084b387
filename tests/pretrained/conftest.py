"""Tiny pretrained models, made on the spot, and data that they can learn."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from tests.pretrained.tiny import TOPICS, bert, gpt2, llama, resnet


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for make in (bert, gpt2, llama, resnet):
        torch.manual_seed(0)
        make(folder / make.__name__)
    return folder


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("files"), random.Random(0)
    for name, count in (("train", 120), ("test", 30)):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["text", "other", "topic", "price"])
            for number in range(count):
                topic, words = list(TOPICS.items())[number % 3]
                text = " ".join(draw.choices(words, k=draw.randint(2, 12)))
                table.writerow([text, draw.choice(words), topic, 1000.5 + 100 * (number % 3)])
    (folder / "text.txt").write_text("red green blue cat dog bird one two three " * 60)
    pairs = [{"prompt": words[0], "answer": " ".join(words[1:])} for words in TOPICS.values()]
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs * 10))
    noise = np.random.default_rng(0)
    for channel, colour in enumerate(("red", "green")):
        (folder / "images" / colour).mkdir(parents=True)
        for number in range(12):
            pixels = noise.integers(0, 100, (20 + number, 40, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / "images" / colour / f"{number}.png")
    return folder


LOCAL = ("launcher=local", "resources.cpus=1")


@pytest.fixture
def text(models, files, without_pictures):
    data = (f"data.path={files}/train.csv", f"data.test_path={files}/test.csv")
    columns = ("data.text=text", "data.label=topic")
    model = (f"model.hub={models}/bert", "train.steps=4", "train.eval_every=2")
    return ("+exp=finetune_text", *LOCAL, *data, *columns, *model, "train.batch_size=16")


@pytest.fixture
def images(models, files, without_pictures):
    data = (f"data.path={files}/images", "train.batch_size=8", "data.val_fraction=0.25")
    return ("+exp=finetune_images", *LOCAL, f"model.hub={models}/resnet", *data)


@pytest.fixture
def language(models, files):
    data = (f"data.path={files}/text.txt", "data.max_length=16", "task.sample_length=4")
    return ("+exp=finetune_lm", *LOCAL, f"model.hub={models}/gpt2", *data)
