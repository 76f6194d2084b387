"""Images that a table lists with their classes."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from orchestrator.data.image_files import images_under
from orchestrator.data.remarks import listed
from orchestrator.data.splitting import split_named
from orchestrator.errors import BadInput

_USUAL_LABELS = ("label", "class", "category", "target", "labels")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data set")
_ROWS_TO_TRY = 50


def read_list(
    table: Path,
    root: Path,
    label: str | None,
    encoding: str | None,
    version: int,
    remarks: list[str],
) -> list[tuple[str, str, Path]]:
    """The split, the class and the file of each row that has a class."""
    from orchestrator.tables.columns.labelled import read_classes
    from orchestrator.tables.sheets.sources import read_sheet

    sheet = read_sheet(table, [label] if label else _USUAL_LABELS, encoding, version=version)
    index = _Index(root, split_named(table.stem) or "train")
    cells = {name: sheet.texts(name) for name in sheet.names if name}
    hits = {
        name: index.hits(texts[:_ROWS_TO_TRY]) for name, texts in cells.items() if name != label
    }
    if not any(hits.values()):
        raise BadInput(
            f"No column of {table} names an image under {root}. Give the images' folder as "
            f"data.images_path. The table has: {listed(list(cells))}."
        )
    file_column = max(hits, key=hits.__getitem__)
    split_column = next(
        (name for name in cells if name.lower() in _SPLIT_COLUMNS and name != label), None
    )
    others = [name for name in cells if name not in (file_column, split_column)]
    chosen = [label] if label else [n for n in others if n.lower() in _USUAL_LABELS] or others
    if len(chosen) != 1:
        raise BadInput(
            f"data.label: name the column of classes. {table} has: {listed(list(cells))}."
        )
    sheet, classes = read_classes(sheet, chosen[0], version, remarks)
    splits = sheet.texts(split_column) if split_column else ["train"] * len(sheet)
    rows: dict[Path, tuple[str, str, Path]] = {}
    for row, (name, given, kind) in enumerate(
        zip(sheet.texts(file_column), splits, classes, strict=True)
    ):
        if (split := split_named(given)) is None:
            raise BadInput(
                f"{sheet.at(row, str(split_column))}: '{given}' is not train, val or test."
            )
        if len(found := index.find(name)) != 1:
            problem = (
                f"may be {listed(list(map(str, found)), 3)}"
                if found
                else f"is no image under {root}"
            )
            raise BadInput(
                f"{sheet.at(row, file_column)}: '{name}' {problem}. See data.images_path."
            )
        if rows.setdefault(found[0], (split, kind, found[0]))[:2] != (split, kind):
            raise BadInput(
                f"{sheet.at(row, file_column)}: '{name}' is listed above with another class or "
                "split, and an image has one of each."
            )
    if twice := len(sheet) - len(rows):
        remarks.append(f"{twice:,} row(s) of {table} repeat an image, which is read once.")
    if unlisted := [image for image in index.images if image not in rows]:
        remarks.append(
            f"{table} gives no class for {len(unlisted):,} image(s), first {unlisted[0]}."
        )
    return list(rows.values())


class _Index:
    """Finds an image by the end of its path, with or without its file's ending."""

    def __init__(self, root: Path, split: str) -> None:
        self.images = images_under(root)
        self._root, self._split = root, split
        self._by_name: defaultdict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_name[image.name].append(image)
            self._by_name[image.stem].append(image)

    def hits(self, names: list[str]) -> int:
        """Class numbers may be file names as well, but fewer different ones."""
        return sum(bool(self.find(name)) * (1 + ("." in name)) for name in set(names))

    def find(self, name: str) -> list[Path]:
        given = PurePosixPath(name.strip().replace("\\", "/"))
        if given.suffix and (direct := self._root / given).is_file():
            return [direct]
        found = self._by_name.get(given.name, [])
        if len(found) > 1:
            found = [image for image in found if image.parent.name == given.parent.name] or found
        if len(found) > 1:  # train.csv means train/1.png, not test/1.png.
            folders = {image: image.relative_to(self._root).parts[:-1] for image in found}
            found = [i for i in found if self._split in map(split_named, folders[i])] or found
        return found
