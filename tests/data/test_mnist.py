import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.data.reading import decoded, load, refusal, whole

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 5, 4), np.uint8)
LABELS = np.arange(30, dtype=np.uint8) % 10


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, dash="-", ending="", pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", slice(20)), ("t10k", slice(20, None))):
        (folder / f"{split}-images{dash}idx3-ubyte{ending}").write_bytes(pack(idx(IMAGES[rows])))
        (folder / f"{split}-labels{dash}idx1-ubyte{ending}").write_bytes(pack(idx(LABELS[rows])))


@pytest.mark.parametrize(
    ("subfolder", "form"),
    [
        ("", {}),
        ("", {"ending": ".gz", "pack": gzip.compress}),
        ("", {"ending": ".gz"}),  # as some browsers leave it
        ("", {"dash": "."}),
        ("MNIST/raw", {}),
    ],
)
def test_idx_files_in_every_form(tmp_path, subfolder, form):
    write_mnist(tmp_path / subfolder, **form)
    arrays = decoded("mnist", tmp_path).arrays
    np.testing.assert_array_equal(arrays["train_x"][..., 0], IMAGES[:20])
    np.testing.assert_array_equal(arrays["test_y"], LABELS[20:])
    assert load("mnist", tmp_path).info.shape == (1, 5, 4)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("train-images-idx3-ubyte", idx(IMAGES[:20])[:-1], "cut or corrupt"),
        ("train-images-idx3-ubyte", idx(IMAGES[:20]) + b"0", "cut or corrupt"),
        ("train-images-idx3-ubyte", gzip.compress(idx(IMAGES[:20]))[:-3], "cut or corrupt"),
        ("train-images-idx3-ubyte", b"", "cut or corrupt"),
        ("train-images-idx3-ubyte", idx(LABELS), "no IDX file"),
        ("train-images-idx3-ubyte", struct.pack(">4I", 0x803, 1 << 30, 28, 28), "limit of 4 GiB"),
        ("t10k-images-idx3-ubyte", idx(IMAGES[20:, :3]), "different sizes"),
        ("t10k-labels-idx1-ubyte", idx(LABELS[:3]), "3 labels"),
        ("t10k-labels-idx1-ubyte", idx(LABELS[20:] + 1), "the label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, file, content, words):
    write_mnist(tmp_path)
    (tmp_path / file).write_bytes(content)
    message = refusal("mnist", tmp_path)
    assert file in message and words in message


def test_a_missing_file_is_named(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    assert "lacks t10k-labels-idx1-ubyte" in refusal("mnist", tmp_path)


def test_real_fashion_mnist():
    folder = os.environ.get("ORCHESTRATOR_TEST_FASHION_MNIST")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ORCHESTRATOR_TEST_FASHION_MNIST names no folder")
    dataset = load("fashion_mnist", folder)
    assert [len(dataset.train), len(dataset.val), len(dataset.test)] == [54_000, 6_000, 10_000]
    assert whole(dataset.val).targets.bincount().tolist() == [600] * 10
    assert dataset.info.classes[whole(dataset.test).targets[0]] == "Ankle boot"
    assert dataset.info.preprocessing.mean == pytest.approx([0.286 * 255], rel=0.01)
    assert dataset.info.preprocessing.std == pytest.approx([0.353 * 255], rel=0.01)
