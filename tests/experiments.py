"""Every built-in experiment that needs no download, at a tiny size, for tests of a device."""

from pathlib import Path

import numpy as np

from tests.fusion import table


def _images(experiment):
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(24, 32, 32, 3), dtype=np.uint8), np.arange(24) % 3
    np.savez("images.npz", x_train=x[:16], y_train=y[:16], x_val=x[16:19], y_val=y[16:19])
    words = f"+exp={experiment}", "data=arrays", "data.path=images.npz", "data.augment.crop=2"
    return *words, "train.compile=false", "optim.lr=0.001"


def _text(model):
    Path("corpus.txt").write_text("the quick fox jumps over the dog\n" * 5)
    words = "+exp=char_rnn", f"model={model}", "data.path=corpus.txt", "data.window=4"
    return *words, "task.sample_length=3"


def _clicks():
    random = np.random.default_rng(0)
    rows = [[n % 2, *random.integers(9, size=39)] for n in range(40)]
    Path("clicks.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return "+exp=ctr", "data.path=clicks.csv"


EXPERIMENTS = {
    "digits": lambda: ("+exp=digits", "data.limit=40"),
    "autoencoder": lambda: ("+exp=autoencoder", "data.limit=40"),
    "cifar": lambda: _images("cifar"),
    "cifar_resnet": lambda: _images("cifar_resnet"),
    "cifar_fast": lambda: _images("cifar_fast"),
    "table": lambda: (*table("sold"), "model.layers.2.ratio=0"),
    "regression": lambda: (*table("price"), "model.layers.2.ratio=0"),
    "lstm": lambda: _text("lstm"),
    "step_lstm": lambda: _text("step_lstm"),
    "transformer": lambda: _text("transformer"),
    "ctr": _clicks,
}


def experiment(name):
    return *EXPERIMENTS[name](), "launcher=local", "resources.cpus=1", "train.batch_size=8"
