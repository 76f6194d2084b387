"""Folders and lists of images as people lay them out."""

import numpy as np
import pytest
from PIL import Image

from orchestrator.data.images.layout import ImageOptions, labelled_images
from orchestrator.errors import BadInput
from tests.data.reading import decoded
from tests.data.test_image_folder import save


def lay_out(root, *folders):
    """Two images in each folder."""
    for folder in folders:
        for name in "ab":
            save(root / folder / f"{name}.png")
    return root


def found(path, **options):
    """The class of each image by split, and the remarks."""
    images = labelled_images(ImageOptions(path=str(path), **options))
    classes = {split: [images.classes[n] for n in y] for split, y in images.labels.items()}
    return classes, "\n".join(images.remarks)


PETS = ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("pattern", "splits"),
    [
        ("pets/{kind}", {"train": ""}),
        ("archive/pets/{split}/{kind}", {"train": "train", "test": "test"}),
        ("{split}/{kind}", {"train": "training_set", "test": "test_set"}),
        ("{split}/{kind}", {"train": "train", "val": "dev", "test": "holdout"}),
        ("{split}/{split}/{kind}", {"train": "seg_train", "test": "seg_test"}),
        ("{kind}/{split}", {"train": "Train", "val": "valid"}),
    ],
)
def test_splits_and_wrapping_folders_are_no_classes(tmp_path, pattern, splits):
    for name in splits.values():
        lay_out(tmp_path, *(pattern.format(split=name, kind=kind) for kind in ("cat", "dog")))
    assert found(tmp_path)[0] == dict.fromkeys(splits, PETS)


def test_a_train_among_vehicles_is_a_class(tmp_path):
    assert set(found(lay_out(tmp_path, "bus", "train"))[0]["train"]) == {"bus", "train"}


def test_linked_folders_are_followed_once(tmp_path):
    pets = lay_out(tmp_path / "pets", "cat", "dog")
    (pets / "cat/more").symlink_to(lay_out(tmp_path, "more") / "more")
    (pets / "cat/again").symlink_to(pets / "cat")
    (pets / "fox").symlink_to(tmp_path / "gone")
    classes, remarks = found(pets)
    assert classes == {"train": ["cat", "cat", *PETS]}
    assert "fox is a link to nothing" in remarks


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown"])
def test_an_unlabelled_test_folder_is_left_for_predict(tmp_path, unlabelled):
    classes, remarks = found(lay_out(tmp_path, "train/cat", "train/dog", unlabelled))
    assert classes == {"train": PETS}
    assert f"predict RUN --input {tmp_path / 'test'}" in remarks


def test_images_that_are_not_read_are_counted(tmp_path):
    _, remarks = found(lay_out(tmp_path, "train/cat", "train/dog", "train", "extra/cat"))
    assert f"2 image(s) in {tmp_path / 'extra'} are not read" in remarks
    assert f"2 image(s) in {tmp_path / 'train'} are not read" in remarks


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["train", "test"], "splits and not classes"),
        (["."], "no subfolder with images"),
        (["train_1/cat", "train_2/cat", "test/cat"], "could be the train split"),
    ],
)
def test_a_doubtful_layout_is_refused(tmp_path, folders, words):
    with pytest.raises(BadInput, match=words):
        found(lay_out(tmp_path, *folders))


def test_one_class_is_refused(tmp_path, cli):
    pets = lay_out(tmp_path / "pets", "cat")
    assert "the only class is 'cat'" in cli.refused("data=image_folder", f"data.path={pets}")
    np.savez(zeros := tmp_path / "zeros.npz", x=np.eye(20), y=np.zeros(20, int))
    assert "the only class is '0'" in cli.refused("data=arrays", f"data.path={zeros}")


@pytest.mark.parametrize("spelling", ["{}", "{}.png", "images/{}.png", "C:\\x\\images\\{}.png"])
def test_a_table_lists_the_images_with_their_classes(tmp_path, spelling):
    for number in range(5):
        save(tmp_path / "images" / f"{number}.png")
    rows = zip(range(4), ["dog", "cat", "cat", "dog"], ["train"] * 3 + ["test"], strict=True)
    lines = "".join(f"{spelling.format(n)},{kind},{split}\n" for n, kind, split in rows)
    (table := tmp_path / "labels.csv").write_text("file,animal,split\n" + lines)
    for path in (table, tmp_path):
        images = labelled_images(ImageOptions(path=str(path)))
        assert [file.stem for file in images.files["train"]] == ["1", "2", "0"]
        classes, remarks = found(path)
        assert classes == {"train": ["cat", "cat", "dog"], "test": ["dog"]}
        assert "gives no class for 1 image(s)" in remarks


@pytest.mark.parametrize(
    ("row", "words"),
    [("c.png,dog", "line 4, column 'file': 'c.png' is no image"), ("a.png,dog", "another class")],
)
def test_a_wrong_row_of_the_list_is_named(tmp_path, row, words):
    (table := tmp_path / "labels.csv").write_text(f"file,label\na.png,cat\nb.png,dog\n{row}\n")
    lay_out(tmp_path, "images")
    with pytest.raises(BadInput, match=words):
        found(table)


@pytest.mark.parametrize(
    ("kind", "dark", "bright"),
    [(np.uint16, 20, 229), (np.uint16, 100, 4000), (np.int32, -1000, 890), (np.float32, 0.1, 0.9)],
)
def test_deep_images_keep_their_contrast(tmp_path, kind, dark, bright):
    for name, level in {"bright": bright, "dark": dark}.items():
        save(tmp_path / name / "a.tiff", Image.fromarray(np.full((4, 4), level, kind)))
    lighter, darker = decoded("image_folder", tmp_path).arrays["train_x"][:, 0, 0, 0].tolist()
    assert lighter - darker > 200
