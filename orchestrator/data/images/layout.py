"""Finds the images of each split and class, in folders as people lay them out."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from orchestrator.data.image_files import images_under, is_image
from orchestrator.data.images.lists import read_list
from orchestrator.data.plain_text import Encoding
from orchestrator.data.remarks import ALL_WRONG, listed
from orchestrator.data.splitting import PLAIN_SPLIT_NAMES, SPLIT_NAMES, Indices, split_named
from orchestrator.errors import BadInput
from orchestrator.schema import Config, Text

_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")

# The images under a folder, by the name of its subfolder. Its own are under "".
Listing = dict[str, list[Path]]


class ImageOptions(Config):
    path: Text | None = None
    test_path: Text | None = None
    # Where data.path is a table: its column of classes, its images' folder, and its encoding.
    label: Text | None = None
    images_path: Text | None = None
    encoding: Encoding | None = None
    # Of the rules by which files are read. A stored run keeps its own.
    version: Literal[1, 2, 3] = 3


@dataclass
class LabelledImages:
    classes: list[str]
    # Both by split.
    files: dict[str, list[Path]] = field(default_factory=dict)
    labels: dict[str, Indices] = field(default_factory=dict)
    # The tables that the labels came from.
    lists: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def labelled_images(options: ImageOptions, known: list[str] | None = None) -> LabelledImages:
    """`known` has a trained model's classes, which tell a lone class from a wrapping folder."""
    if options.path is None:
        raise BadInput("data.path: give the folder that holds a subfolder of images per class.")
    finder = _Finder(options, known or [])
    splits = finder.splits(_existing(options.path, "path"))
    if options.test_path:
        splits["test"] = finder.test(_existing(options.test_path, "test_path"), splits["train"])
    found = LabelledImages(list(splits["train"]), lists=finder.lists, remarks=finder.remarks)
    numbers = {_folded(name): number for number, name in enumerate(found.classes)}
    numbers |= {name: number for number, name in enumerate(found.classes)}
    for split, listing in splits.items():
        classes = {name: numbers.get(name, numbers.get(_folded(name))) for name in listing}
        kept = {name: number for name, number in classes.items() if number is not None}
        if new := [f"{name} ({len(listing[name]):,})" for name in listing if name not in kept]:
            problem = f"The {split} split has classes that training lacks: {listed(new)}."
            if not kept:
                raise BadInput(f"{problem} Training has {listed(found.classes)}.")
            if options.version > 2:
                key = "test_path" if split == "test" and options.test_path else "path"
                raise BadInput(
                    f"data.{key}: {problem} They cannot be scored. Correct their names, give "
                    "training images of them, or move them away."
                )
            found.doubts.append(f"{problem} They are left out of its scores, and {ALL_WRONG}")
            found.remarks.append(found.doubts[-1])
        found.files[split] = [path for name in kept for path in listing[name]]
        found.labels[split] = np.repeat(list(kept.values()), [len(listing[name]) for name in kept])
    counts = [f"{name} ({len(images):,})" for name, images in splits["train"].items()]
    found.remarks.append(f"Classes: {listed(counts)}.")
    return found


class _Finder:
    def __init__(self, options: ImageOptions, known: list[str]) -> None:
        self._options, self._known = options, set(map(_folded, known))
        self._first_rules = options.version == 1
        self.lists: list[Path] = []
        self.remarks: list[str] = []

    def splits(self, path: Path) -> dict[str, Listing]:
        if path.is_file():
            return self._from_table(path)
        root, listing = self._unwrapped(path)
        named = self._split_folders(root, listing)
        if not named and (table := self._table_beside(root, listing)):
            self.remarks.append(f"The images and their classes are those that {table} lists.")
            return self._from_table(table)
        if not named:
            return self._splits_inside_classes(root, self._classes(root, listing))
        self._pass_over(root, listing, [name for name in listing if name not in named.values()])
        splits = {"train": self._classes(*self._unwrapped(root / named.pop("train")))}
        self._known |= set(map(_folded, splits["train"]))
        for split, name in named.items():
            folder, inner = self._unwrapped(root / name)
            if len(classes := inner.keys() - {""}) > 1 or self._known & set(map(_folded, classes)):
                splits[split] = self._classes(folder, inner)
            else:
                self.remarks.append(
                    f"{root / name} has no folder per class, so it is not the {split} split. To "
                    f"label its {len(listing[name]):,} images, use: predict RUN --input "
                    f"{root / name}"
                )
        return splits

    def test(self, path: Path, train: Listing) -> Listing:
        self._known |= set(map(_folded, train))
        if path.is_file():
            splits = self._from_table(path)
            return splits.get("test") or splits["train"]
        return self._classes(*self._unwrapped(path))

    def _unwrapped(self, folder: Path) -> tuple[Path, Listing]:
        """Unzipping leaves a folder that holds only the one that is meant."""
        listing: Listing = {}
        if self._first_rules:
            children = sorted(child for child in folder.glob("[!.]*") if child.is_dir())
            return folder, {c.name: images for c in children if (images := images_under(c, False))}
        depth = len(folder.parts)
        for child in sorted(folder.glob("[!.]*")):
            if child.is_symlink() and not child.exists():
                self.remarks.append(f"{child} is a link to nothing.")
            elif child.is_dir() and (images := images_under(child)):
                listing[child.name] = images
            elif child.is_dir() and child.name != "__MACOSX":
                self.remarks.append(f"{child} holds no image that can be read.")
            elif is_image(child.name):
                listing.setdefault("", []).append(child)
        if len(names := listing.keys() - {""}) == 1:
            name = names.pop()
            nested = sum(len(path.parts) > depth + 2 for path in listing[name])
            wraps = nested > len(listing[name]) / 2 and _folded(name) not in self._known
            if wraps:
                self._pass_over(folder, listing, [""] if "" in listing else [])
                return self._unwrapped(folder / name)
        return folder, listing

    def _split_folders(self, root: Path, listing: Listing) -> dict[str, str]:
        plain = {
            PLAIN_SPLIT_NAMES[name.lower()]: name
            for name in listing
            if name.lower() in PLAIN_SPLIT_NAMES
        }
        loose = {} if self._first_rules else {name: split_named(name) for name in listing}
        named = {split: name for name, split in loose.items() if split} | plain
        # Among vehicles, "train" is a class: a split's folder holds folders.
        if "train" not in named or {p.parent for p in listing[named["train"]]} == {
            root / named["train"]
        }:
            return {}
        if "train" not in plain and len(named) == 1 and len(listing) > 2:
            return {}  # Such as train_station, among other places.
        for split, count in Counter(loose.values()).items():
            if split and split not in plain and count > 1:
                rivals = listed([name for name in loose if loose[name] == split])
                raise BadInput(
                    f"data.path: in {root}, each of {rivals} could be the {split} split. Give one "
                    "folder of classes as data.path, and another as data.test_path."
                )
        return {split: named[split] for split in ("train", "val", "test") if split in named}

    def _classes(self, folder: Path, listing: Listing) -> Listing:
        classes = {name: images for name, images in listing.items() if name}
        if not self._first_rules and len(classes) > 1 and all(map(split_named, classes)):
            raise BadInput(
                f"{folder} has {listed(list(classes))}, which are splits and not classes. Lay the "
                "images out as train/CLASS/NAME.png, or give as data.path a CSV file that lists "
                "them with their classes."
            )
        if not classes:
            raise BadInput(
                f"{folder} has no subfolder with images. Lay them out as CLASS/NAME.png, or give "
                "a CSV file that lists them with their classes."
            )
        self._pass_over(folder, listing, [""] if "" in listing else [])
        return classes

    def _splits_inside_classes(self, root: Path, classes: Listing) -> dict[str, Listing]:
        """Some people nest them the other way round, as in cat/train and cat/test."""
        splits: dict[str, Listing] = {}
        for name, images in classes.items():
            for path in images:
                split = SPLIT_NAMES.get(path.parts[len(root.parts) + 1].lower())
                if split is None or self._first_rules:
                    return {"train": classes}
                splits.setdefault(split, {}).setdefault(name, []).append(path)
        return splits if "train" in splits else {"train": classes}

    def _pass_over(self, folder: Path, listing: Listing, names: list[str]) -> None:
        self.remarks += [
            f"{len(listing[name]):,} image(s) in {folder / name} are not read, since they lie in "
            f"no folder of a {'split' if name else 'class'}."
            for name in names
        ]

    def _table_beside(self, root: Path, listing: Listing) -> Path | None:
        """The table of labels, where the folders are no classes."""
        classes = [name for name in listing if name and not split_named(name)]
        if self._first_rules or (len(classes) > 1 and len(classes) >= len(listing) - 1):
            return None
        tables = [p for p in sorted(root.glob("[!.]*")) if p.suffix.lower() in _TABLES]
        tables = [p for p in tables if split_named(p.stem) == "train"] or [
            p for p in tables if not split_named(p.stem) and "submission" not in p.stem.lower()
        ]
        return tables[0] if len(tables) == 1 and listing else None

    def _from_table(self, table: Path) -> dict[str, Listing]:
        options = self._options
        root = (
            _existing(options.images_path, "images_path") if options.images_path else table.parent
        )
        self.lists.append(table)
        version = max(options.version, 2)
        rows = read_list(table, root, options.label, options.encoding, version, self.remarks)
        splits: dict[str, Listing] = {}
        for split, name, image in sorted(rows):
            splits.setdefault(split, {}).setdefault(name, []).append(image)
        return splits if "train" in splits else {"train": next(iter(splits.values()))}


def _existing(path: str, key: str) -> Path:
    if not (Path(path).is_dir() or (Path(path).is_file() and key != "images_path")):
        raise BadInput(f"data.{key}: {path} is not a folder. It should hold a subfolder per class.")
    return Path(path)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
