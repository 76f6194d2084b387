import numpy as np
import pytest

from orchestrator.data import limits
from orchestrator.store.migrations import migrate_record
from tests.data.reading import decoded, load, refusal, whole

X = np.random.default_rng(0).normal(size=(20, 3))
Y = np.arange(20) % 2


def npz(tmp_path, name="data.npz", **arrays):
    np.savez_compressed(tmp_path / name, **arrays)
    return tmp_path / name


def test_every_way_to_save_gives_the_same_data(tmp_path):
    np.save(tmp_path / "X_train.npy", np.asfortranarray(X.astype(">f8")))
    np.save(tmp_path / "y_train.npy", Y[:, None].astype(float))
    found = [
        load("arrays", npz(tmp_path, "a.npz", x=X, y=Y)),
        load("arrays", npz(tmp_path, "b.npz", arr_0=X, arr_1=np.eye(2)[Y])),
        load("arrays", npz(tmp_path, "c.npz", U=X, V=Y), input="U", label="V"),
        load("arrays", tmp_path),
        load("arrays", tmp_path / "X_train.npy"),
    ]
    assert len({dataset.fingerprint for dataset in found}) == 1
    assert found[0].info.classes == ["0", "1"]


@pytest.mark.parametrize("names", [["café", "tea"], ["café".encode(), b"tea"]])
def test_text_labels_name_the_classes(tmp_path, names):
    assert load("arrays", npz(tmp_path, x=X, y=np.array(names)[Y])).info.classes == ["café", "tea"]


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "expected"),
    [
        ((6, 5, 3), np.uint8, "auto", (3, 6, 5)),
        ((3, 6, 5), np.float32, "auto", (3, 6, 5)),
        ((6, 5), np.uint8, "auto", (1, 6, 5)),
        ((6, 5), np.float32, "auto", (6, 5)),
        ((6, 5), np.float32, "nhw", (1, 6, 5)),
        ((), np.int64, "auto", (1,)),
        ((13, 8, 8), np.float32, "auto", (13, 8, 8)),
        ((6, 5, 4), np.uint8, "auto", (4, 6, 5)),
        ((8, 8, 13), np.float32, "nhwc", (13, 8, 8)),
    ],
)
def test_layouts(tmp_path, shape, dtype, layout, expected):
    dataset = load("arrays", npz(tmp_path, x=np.ones((20, *shape), dtype), y=Y), layout=layout)
    assert dataset.info.shape == whole(dataset.val).inputs.shape[1:] == expected


@pytest.mark.parametrize("shape", [(1, 100, 3), (3, 3, 13), (13, 3, 3), (3, 8, 3)])
def test_channels_that_could_be_at_either_end_are_not_guessed(tmp_path, shape):
    path = npz(tmp_path, x=np.ones((20, *shape), np.float32), y=Y)
    assert "data.layout=nchw or data.layout=nhwc" in refusal("arrays", path)


@pytest.mark.parametrize("shape", [(8, 8, 13), (8, 8, 2), (8, 8, 8), (13, 8, 6), (13, 4, 4)])
def test_channels_are_not_guessed_but_a_stored_run_keeps_its_own(tmp_path, shape):
    path = npz(tmp_path, x=np.ones((20, *shape), np.float32), y=Y)
    assert "data.layout=nchw or data.layout=nhwc" in refusal("arrays", path)
    stored = {"format_version": 1, "config": {"data": {"name": "arrays", "layout": "auto"}}}
    migrate_record("run.json", stored)
    dataset = load("arrays", path, layout=stored["config"]["data"]["layout"])
    assert dataset.info.shape == ((4, 13, 4) if shape == (13, 4, 4) else shape)


@pytest.mark.parametrize("ending", ["", "_val", "_test"])
def test_given_splits_are_kept_and_share_the_classes(tmp_path, ending):
    path = npz(tmp_path, x_train=X, y_train=Y, x_val=X[:3], y_val=Y[:3])
    test = npz(tmp_path, "t.npz", **{f"x{ending}": X[:2], f"y{ending}": [1, 1]})
    dataset = load("arrays", path, test_path=str(test))
    assert (len(dataset.train), len(dataset.val)) == (20, 3)
    assert whole(dataset.test).targets.tolist() == [1, 1]


def test_several_labels_per_example_stay_so_where_one_split_looks_one_hot(tmp_path):
    path = npz(tmp_path, x=X, y=np.ones((20, 2)), x_test=X[:2], y_test=np.eye(2))
    assert decoded("arrays", path).arrays["test_y"].shape == (2, 2)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X, "y": Y[:5]}, "20 train inputs"),
        ({"a": X, "b": Y}, "data.input="),
        ({"x": np.where(np.arange(20)[:, None] == 7, np.nan, X), "y": Y}, "example 7"),
        ({"x": X * 1e300, "y": Y}, "too large"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X.astype(object), "y": Y}, "Python objects"),
        ({"x": X, "y": Y, "x_test": X}, "only train has labels"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "differ in shape"),
        ({"x": X, "y": Y.astype(str), "x_test": X, "y_test": Y + 0.5}, "text and others numbers"),
    ],
)
def test_what_cannot_be_used_is_explained(tmp_path, arrays, words):
    assert words in refusal("arrays", npz(tmp_path, **arrays))


def test_cut_files_are_named(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for path in (tmp_path / "x.npy", npz(tmp_path, x=X, y=Y)):
        content = path.read_bytes()
        for damaged in (b"", content[:40], content[:-9], content.replace(b"), }", b" ,  ")[:-1]):
            path.write_bytes(damaged)
            assert f"{path} is cut, corrupt" in refusal("arrays", path)


def test_an_npz_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10_000)
    path = npz(tmp_path, x=np.zeros((20, 100)), y=Y)
    assert path.stat().st_size < 10_000
    assert "Unzip it" in refusal("arrays", path)
