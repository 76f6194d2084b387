import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator.api.predicting import Predictor
from orchestrator.errors import BadInput
from orchestrator.store.checkpoints import Checkpoint


@pytest.fixture
def run(cli):
    """A model that tells dark images from light ones, and those images."""
    random = np.random.default_rng(0)
    for name, low in (("dark", 0), ("light", 156)):
        Path("images", name).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(low, low + 100, (4, 5, 3), np.uint8)
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")
    # A trial of a sweep draws no pictures, which keeps this quick.
    words = ("-m", "seed=1,2", "launcher=local", "resources.cpus=1", "train.epochs=5")
    return cli.ok("data=image_folder", "data.path=images", *words)["trials"][0]


def test_files_arrays_and_tensors_give_the_same_outputs(cli, run):
    checkpoint = Checkpoint.open(Path(run["checkpoints"]["best"]))
    files = sorted(Path("images").rglob("*.png"))
    batch = np.stack([Image.open(file) for file in files])
    np.save("batch.npy", batch)
    cli.ok("predict", run["dir"], "--input", "batch.npy", "--output", "out/y.npy")
    expected = np.load("out/y.npy")
    assert expected.argmax(1).tolist() == [0] * 10 + [1] * 10
    for inputs in ("images", files, batch, list(batch), torch.tensor(batch).permute(0, 3, 1, 2)):
        np.testing.assert_allclose(Predictor(checkpoint).outputs(inputs), expected, atol=1e-5)
    for inputs, words in ((batch[:, :2], "needs Nx3x4x5"), ([], "no inputs"), ("no.png", "exist")):
        with pytest.raises(BadInput, match=words):
            Predictor(checkpoint).outputs(inputs)


def test_a_csv_gets_the_labels_and_bad_outputs_are_refused(cli, run):
    predict = ("predict", run["dir"], "--input", "images/light/3.png", "--output")
    cli.ok(*predict, "y.csv")
    (row,) = csv.DictReader(Path("y.csv").read_text().splitlines())
    assert (row["input"], row["label_1"], row["label_2"]) == ("images/light/3.png", "light", "dark")
    assert float(row["probability_1"]) + float(row["probability_2"]) == pytest.approx(1, abs=1e-5)
    assert "should end in" in cli.refused(*predict, "y.txt")
    assert "cannot be written" in cli.refused(*predict, "y.csv/y.csv")
