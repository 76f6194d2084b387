"""The words by which users find their runs again."""

import re
from collections.abc import Iterable

from orchestrator.errors import BadInput
from orchestrator.store.folders import Folder
from orchestrator.store.locks import exclusive
from orchestrator.store.records import Record
from orchestrator.trees import Tree

_TAG = re.compile(r"[^\s,]{1,100}")


class TagRecord(Record):
    """Apart from the run's own record, which only its driver may write."""

    FILE = "tags.json"
    IF_LOST = "The tags are those that were given at launch."

    tags: list[str]


def checked_tags(tags: Iterable[str]) -> list[str]:
    for tag in (tags := list(dict.fromkeys(tags))):
        if not (_TAG.fullmatch(tag) and tag.isprintable()):
            raise BadInput(f"a tag is one word of at most 100 characters, found {tag!r:.120}.")
    return tags


def tags_of(folder: Folder, config: Tree) -> list[str]:
    """Those that were given at launch, until `tag` changes them."""
    record = TagRecord.read_if_present(folder.path)
    return record.tags if record else list(config.get("tags", ()))


def change_tags(folder: Folder, config: Tree, given: list[str], remove: bool) -> list[str]:
    with exclusive(folder.path / "tags.lock", f"{folder.id} is being tagged. Try again.", 10):
        before = tags_of(folder, config)
        if remove and (absent := [tag for tag in given if tag not in before]):
            have = ", ".join(before) or "none"
            raise BadInput(f"{folder.id} has no tag '{absent[0]}'. It has: {have}.")
        after = [tag for tag in before if tag not in given] if remove else [*before, *given]
        record = TagRecord(tags=checked_tags(after))
        record.write(folder.path)
    return record.tags
