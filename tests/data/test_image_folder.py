import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from orchestrator.data.image_files import read_image
from tests.data.reading import decoded, load, refusal, whole

RED = (200, 30, 30)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (8, 6), RED)).save(path, **options)
    return path


@pytest.fixture
def folder(tmp_path):
    for name in ("cat", "dog"):
        for number in range(5):
            save(tmp_path / "pets" / name / f"{number}.png")
    return tmp_path / "pets"


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("large.JPG", Image.new("RGB", (640, 200), RED), RED),
        ("print.jpeg", Image.new("RGB", (9, 9), RED).convert("CMYK"), RED),
        ("small.bmp", Image.new("RGB", (1, 1), RED), RED),
        ("deep/er.webp", Image.new("RGB", (20, 30), RED), RED),
        ("palette.gif", Image.new("RGB", (20, 30), RED).quantize(), RED),
        ("grey.tiff", Image.new("L", (5, 5), 90), (90,) * 3),
        ("grey16.png", Image.new("I;16", (5, 5), 90 * 257), (90,) * 3),
        ("clear.png", Image.new("RGBA", (5, 5), (0, 0, 0, 0)), (255,) * 3),
        ("half.png", Image.new("LA", (5, 5), (0, 128)), (127,) * 3),
    ],
)
def test_any_image_joins_at_the_commonest_size(folder, name, image, colour):
    save(folder / "dog" / name, image)
    images = decoded("image_folder", folder).arrays["train_x"]
    assert images.shape == (11, 6, 8, 3)
    np.testing.assert_allclose(images[-1], np.broadcast_to(colour, (6, 8, 3)), atol=4)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, orientation, turns):
    upright = np.kron([[0, 80, 160], [240, 40, 120]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(tmp_path / "a/photo.jpg", Image.fromarray(np.rot90(upright, turns)), exif=exif)
    (found,) = decoded("image_folder", tmp_path).arrays["train_x"]
    np.testing.assert_allclose(found[..., 0], upright, atol=3)


def test_stray_files_change_nothing(folder):
    before = load("image_folder", folder).fingerprint
    save(folder / ".thumbnails/a.png")
    save(folder / "cover.png")
    (folder / "__MACOSX/cat").mkdir(parents=True)
    for stray in ("cat/Thumbs.db", "cat/._0.png", "dog/notes.txt", "__MACOSX/cat/._1.png"):
        (folder / stray).write_text("stray")
    assert load("image_folder", folder).fingerprint == before


@pytest.mark.parametrize("name", ["cut.png", "empty.jpg", "phone.heic"])
def test_an_unreadable_image_is_named(folder, name):
    path = folder / "cat" / name
    path.write_bytes((folder / "cat/0.png").read_bytes()[:50] if name == "cut.png" else b"")
    assert f"{path} is not a readable image" in refusal("image_folder", folder)


def test_the_limits_on_size(folder, cli):
    words = ("check", "data=image_folder", f"data.path={folder}")
    assert "data.size" in cli.refused(*words, "data.size=5000")
    (folder / "cat/vast.pgm").write_bytes(b"P5 9000 9000 255\n")
    assert "vast.pgm has more than the limit of 80,000,000 pixels" in cli.refused(*words)


def test_split_folders_share_the_training_classes(tmp_path):
    for file in ("Train/cat/a", "Train/dog/a", "valid/dog/a", "test/dog/a", "test/dog/b"):
        save(tmp_path / f"{file}.png")
    dataset = load("image_folder", tmp_path)
    assert whole(dataset.test).targets.tolist() == [1, 1]
    assert (len(dataset.train), len(dataset.val)) == (2, 1)
    save(tmp_path / "test/fox/a.png")
    assert "classes that training lacks: fox (1)" in refusal("image_folder", tmp_path)
    assert len(load("image_folder", tmp_path, version=2).test) == 2


def test_an_older_run_gives_no_new_score_without_its_unknown_classes(cli, without_pictures):
    for file in ("old/train/cat/a", "old/train/dog/a", "old/val/dog/a", "old/test/dog/a"):
        save(Path(f"{file}.png"))
    for file in ("old/test/fox/a", "new/dog/a", "new/dog/b", "new/fox/a", "new/fox/b"):
        save(Path(f"{file}.png"))
    data = "data=image_folder", "data.path=old", "data.version=2", "data.allow_overlap=true"
    (doubt,) = cli.ok(*data, "model=mlp", "train.epochs=1", "launcher=local")["doubts"]
    assert "fox (1)" in doubt and cli.ok("eval", "last", "launcher=local")["doubts"] == [doubt]
    assert "fox (2)" in cli.refused("eval", "last", "data.test_path=new")


def test_images_are_decoded_once_and_never_all_in_memory(folder):
    for number in range(150):
        save(folder / f"cat/more{number}.bmp")
    with mock.patch("orchestrator.data.images.folder.read_image", side_effect=read_image) as read:
        tracemalloc.start()
        images = decoded("image_folder", folder, size=256).arrays["train_x"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        decoded("image_folder", folder, size=256)
    assert read.call_count == len(images) == 160
    assert peak < images.nbytes / 4
