import gzip
import os
import pickle
import struct
import tarfile

import numpy as np
import pytest

from orchestrator.data.images.safe_pickle import load_plain
from orchestrator.errors import BadInput
from tests.data.reading import decoded, load, refusal

PER_BATCH = 4
MEMBERS = {
    "cifar10": [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
    "cifar100": ["train", "test"],
}
FOLDERS = {
    ("cifar10", True): "cifar-10-batches-bin",
    ("cifar10", False): "cifar-10-batches-py",
    ("cifar100", True): "cifar-100-binary",
    ("cifar100", False): "cifar-100-python",
}


def python2(value):
    """The opcodes of Python 2's cPickle, whose strings and array contents are raw bytes."""
    if isinstance(value, str):
        return python2(value.encode())
    if isinstance(value, bytes):
        return b"T" + struct.pack("<i", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"](" + b"".join(map(python2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(python2(k) + python2(v) for k, v in value.items()) + b"u"
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01("
        + b"".join(map(python2, value.shape))
        + b"tcnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        + b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + python2(value.tobytes())
        + b"tb"
    )


PICKLERS = {
    "python2": lambda value: b"\x80\x02" + python2(value) + b".",
    "protocol2": lambda value: pickle.dumps(value, 2),
    "protocol5": lambda value: pickle.dumps(value, 5),
    "bytes_keys": lambda value: pickle.dumps({k.encode(): v for k, v in value.items()}, 4),
}


def write_cifar(root, name="cifar10", layout="binary"):
    """Returns the folder, and the N,C,H,W images, labels and class names that it holds."""
    ten, binary, members = name == "cifar10", layout == "binary", MEMBERS[name]
    folder = root / FOLDERS[name, binary]
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    names = [f"class_{number}" for number in range(10 if ten else 100)]
    images = random.integers(0, 256, (len(members), PER_BATCH, 3072), np.uint8)
    labels = random.integers(0, len(names), (len(members), PER_BATCH), np.uint8)
    for member, x, y in zip(members, images, labels, strict=True):
        if binary:
            columns = [y, x] if ten else [y // 5, y, x]
            (folder / f"{member}.bin").write_bytes(np.column_stack(columns).tobytes())
        else:
            batch = {"data": x, "labels" if ten else "fine_labels": y.tolist()}
            (folder / member).write_bytes(PICKLERS[layout](batch))
    if binary:
        file = "batches.meta.txt" if ten else "fine_label_names.txt"
        (folder / file).write_text("\r\n".join(names) + "\r\n\r\n")
    else:
        meta = {"label_names" if ten else "fine_label_names": names}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(PICKLERS[layout](meta))
    return folder, images.reshape(-1, 3, 32, 32), labels.reshape(-1), names


def pack(folder, path):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
    return path


@pytest.mark.parametrize("name", MEMBERS)
@pytest.mark.parametrize("layout", ["binary", *PICKLERS])
def test_every_layout_gives_the_pixels_labels_and_names(tmp_path, name, layout):
    folder, images, labels, names = write_cifar(tmp_path, name, layout)
    archive = pack(folder, tmp_path / "packed" / f"{folder.name}.tar.gz")
    (archive.parent / f"{folder.name}.tar.asc").write_text("a signature")
    for place in (folder, tmp_path, next(folder.iterdir()), archive, archive.parent):
        found = decoded(name, place)
        x, y = (
            np.concatenate([found.arrays[f"train_{a}"], found.arrays[f"test_{a}"]]) for a in "xy"
        )
        np.testing.assert_array_equal(x.transpose(0, 3, 1, 2), images)
        np.testing.assert_array_equal(y, labels)
        assert len(found.arrays["test_y"]) == PER_BATCH
        assert found.notes["classes"] == names


def test_the_fingerprint_follows_the_content_not_the_layout(tmp_path):
    binary, pickled = write_cifar(tmp_path)[0], write_cifar(tmp_path, layout="python2")[0]
    before = load("cifar10", binary).fingerprint
    assert load("cifar10", pickled).fingerprint == before
    content = (binary / "test_batch.bin").read_bytes()
    (binary / "test_batch.bin").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert load("cifar10", binary).fingerprint != before


def test_a_stray_file_of_the_other_layout_does_not_matter(tmp_path):
    folder, *_ = write_cifar(tmp_path, layout="python2")
    (folder / "data_batch_1.bin").write_bytes(b"")
    assert len(load("cifar10", folder).test) == PER_BATCH


@pytest.mark.parametrize(
    ("layout", "damage", "words"),
    [
        ("binary", lambda content: content[:-7], "is cut"),
        ("binary", lambda content: content[:-3073], "is cut"),
        ("binary", lambda content: b"", "is cut"),
        ("binary", lambda content: b"\x0a" + content[1:], "the label 10"),
        ("python2", lambda content: content[:500], "cut or corrupt"),
        ("python2", lambda content: b"<html>Not found</html>", "cut or corrupt"),
        ("python2", lambda content: pickle.dumps([1]), "no 'data' entry"),
        ("python2", lambda content: pickle.dumps({"data": [1], "labels": [1]}), "3072 bytes"),
        ("python2", lambda content: pickle.dumps({"data": [], "labels": "x"}), "not numbers"),
    ],
)
def test_a_damaged_batch_is_named(tmp_path, layout, damage, words):
    folder, *_ = write_cifar(tmp_path, layout=layout)
    (batch,) = folder.glob("data_batch_3*")
    batch.write_bytes(damage(batch.read_bytes()))
    message = refusal("cifar10", folder)
    assert str(batch) in message and words in message


def test_a_missing_batch_is_named(tmp_path):
    folder, *_ = write_cifar(tmp_path)
    (folder / "data_batch_2.bin").unlink()
    assert "lacks data_batch_2.bin" in refusal("cifar10", folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-4],
        lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
        lambda content: b"",
    ],
)
def test_a_damaged_archive_is_named(tmp_path, damage):
    archive = pack(write_cifar(tmp_path)[0], tmp_path / "cifar.tar.gz")
    archive.write_bytes(damage(archive.read_bytes()))
    assert f"{archive} is cut, corrupt" in refusal("cifar10", archive)


def test_an_archive_past_the_limit_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("other")
    member.size = 5 << 30
    (tmp_path / "huge.tgz").write_bytes(gzip.compress(member.tobuf()))
    assert "limit of 4 GiB" in refusal("cifar10", tmp_path / "huge.tgz")


def test_a_pickle_that_names_a_function_is_refused_without_running_it(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, *_ = write_cifar(tmp_path, layout="protocol2")
    (folder / "test_batch").write_bytes(pickle.dumps({"data": MakesFolder()}))
    assert "mkdir, which is not plain data" in refusal("cifar10", folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_arrays_unpickle_and_object_arrays_do_not(protocol):
    grid = np.arange(6).reshape(2, 3)
    values = [grid, grid.T, grid.astype(">f4"), np.float32(1.5), np.zeros(0), np.array(["ab"])]
    for found, value in zip(load_plain(pickle.dumps(values, protocol), "f"), values, strict=True):
        np.testing.assert_array_equal(found, value)
    with pytest.raises(BadInput, match="an array of object"):
        load_plain(pickle.dumps(np.array([None]), protocol), "f")
