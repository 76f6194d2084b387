import pytest
import torch

from orchestrator.errors import BadInput
from orchestrator.importers.class_lists import read_class_list, read_class_mapping
from orchestrator.surgery.classes import ClassMap
from tests.importers.torch7_writer import dumps

SOURCE = ["cat", "car", "dog", "ship"]
PETS = ClassMap(SOURCE, ["car", "pet"], {"cat": "pet", "dog": "pet"})


def test_merged_classes_add_their_chances():
    chances = torch.tensor([[0.1, 0.2, 0.3, 0.4]])
    torch.testing.assert_close(PETS.scores(chances.log()).exp(), torch.tensor([[0.2, 0.4]]))


def test_labels_follow_their_names():
    assert PETS.labels(torch.tensor([0, 1, 2, 3]), missing=-100).tolist() == [1, 0, 1, -100]
    with pytest.raises(BadInput, match="'ship'"):
        PETS.labels(torch.tensor([3]))
    with pytest.raises(BadInput, match="0 to 3"):
        PETS.labels(torch.tensor([-1]))


@pytest.mark.parametrize(
    ("target", "renames", "words"),
    [
        (["cat", "dogs"], {}, "Did you mean 'dog'"),
        (["cat", "cat"], {}, "twice"),
        (["pet"], {"cow": "pet"}, "renames 'cow'"),
        (["pet"], {"cat": "pets"}, "gives the name 'pets'"),
    ],
)
def test_names_that_do_not_fit_are_refused(target, renames, words):
    with pytest.raises(BadInput, match=words):
        ClassMap(SOURCE, target, renames).scores(torch.zeros(1, 4))


NAMES = ["3", "café au lait", "tench, Tinca"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[("a.lst", "\r\n".join(NAMES).encode(code)) for code in ("utf-8-sig", "utf-16", "cp1252")],
        ("a.txt", " \n\n".join([*NAMES, ""]).encode()),
        ("a.bin", dumps(NAMES)),
        ("a.t7", dumps(NAMES, text=True)),
    ],
)
def test_class_lists(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_class_list(tmp_path / name) == NAMES


def test_class_mappings(tmp_path):
    path = tmp_path / "map.csv"
    path.write_text('sep=,\ncat, pet,\n,,\ndog;pet\ntench, Tinca\tfish\n"a,b",c\n')
    assert read_class_mapping(path) == {
        "cat": "pet",
        "dog": "pet",
        "tench, Tinca": "fish",
        "a,b": "c",
    }
    for text, words in (
        ("a,b\nc\n", "line 2: should be"),
        ("a,b\na,c\n", "already"),
        ("", "empty"),
    ):
        path.write_text(text)
        with pytest.raises(BadInput, match=words):
            read_class_mapping(path)
