"""A path in S3 answers as a local one does."""

import itertools
import os
import random
import threading
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import BadInput, Locked, StorageError
from orchestrator.store.files import (
    files_below,
    guarded,
    remove_file,
    remove_folder,
    whole_folders,
    write_synced,
)
from orchestrator.store.outages import impatient
from orchestrator.store.paths import parse_path
from orchestrator.store.s3_path import S3Path
from tests.support import wait_until

FOLDERS, FILES = ("a", "é +%20&", ".b"), ("x.json", "y.gz", ".z")
STEPS = st.tuples(
    st.sampled_from(["wb", "wb", "ab", "remove_file", "remove_folder"]),
    st.sampled_from(FOLDERS),
    st.sampled_from(FILES),
    st.binary(max_size=5),
)


def test_the_same_steps_leave_the_same_files(bucket, tmp_path):
    numbers = itertools.count()

    def after(steps, root):
        for action, folder, name, content in steps:
            if action == "remove_folder":
                remove_folder(root / folder)
            elif action == "remove_file":
                remove_file(root / folder / name)
            else:
                (root / folder).mkdir(parents=True, exist_ok=True)
                write_synced(root / folder / name, content, action)
        return (
            {name: (f.read_bytes(), f.stat().st_size) for name, f in files_below(root).items()},
            [
                sorted(str(path).removeprefix(str(root)) for path in root.glob(pattern))
                for pattern in ("*/*", "[!.]*/x.json", "a/[!.]*")
            ],
            [(root / folder / FILES[0]).is_file() for folder in FOLDERS],
        )

    @settings(max_examples=15)
    @given(st.lists(STEPS, max_size=7))
    def check(steps):
        name = str(next(numbers))
        assert after(steps, parse_path(bucket) / name) == after(steps, tmp_path / name)

    check()


def test_a_file_that_takes_several_parts_comes_back_whole(bucket):
    file, content = parse_path(f"{bucket}/large"), os.urandom(21 << 20)
    file.write_bytes(content[start : start + 3_000_001] for start in range(0, 21 << 20, 3_000_001))
    assert file.read_bytes() == content


def test_slashes_are_tidied():
    assert str(parse_path("s3://bucket//a/b/")) == "s3://bucket/a/b"


@pytest.mark.parametrize(
    "address",
    ["s3://", "s3:///a", "gs://b/a", "s3://key:secret@b/a", "s3://b/a?region=x", "s3://b/a/../c"],
)
def test_other_addresses_are_refused(address):
    with pytest.raises(BadInput):
        parse_path(address)


def test_a_short_outage_is_waited_out_and_appends_once(bucket, relay):
    file = parse_path(f"{bucket}/lines")
    write_synced(file, b"1", "ab")
    relay.cut, seeded = True, random.getstate()
    writer = threading.Thread(target=write_synced, args=[file, b"2", "ab"])
    writer.start()
    wait_until(lambda: relay.dropped >= 2)
    relay.cut = False
    writer.join()
    assert file.read_bytes() == b"12"
    assert random.getstate() == seeded


def test_a_download_that_breaks_off_is_made_again(bucket, relay):
    file, content = parse_path(f"{bucket}/large"), os.urandom(1 << 20)
    file.write_bytes(content)
    relay.drop_once_after = 1 << 19
    assert file.read_bytes() == content
    assert relay.dropped == 1


def test_a_large_file_whose_lease_is_lost_on_the_way_is_not_stored(bucket):
    file, lost = parse_path(f"{bucket}/run/large"), []

    def pieces():
        yield from [bytes(9 << 20)] * 2
        lost.append(True)

    def require():
        if lost:
            raise Locked("taken over")

    with guarded(file.parent, require), pytest.raises(Locked):
        write_synced(file, pieces())
    assert not file.is_file()


def test_the_marks_that_other_tools_leave_for_folders_are_no_files(bucket, s3_server):
    s3_server.client().put_object(Bucket=bucket.removeprefix("s3://"), Key="run/checkpoints/")
    run = parse_path(f"{bucket}/run")
    assert files_below(run) == {} and list(run.glob("checkpoints/*")) == []


@pytest.mark.parametrize("change", [remove_file, lambda file: write_synced(file, b"old")])
def test_a_change_that_outwaits_its_lease_is_not_made(bucket, relay, change):
    file = parse_path(f"{bucket}/run/file")
    file.write_bytes(b"new")

    def require():
        if relay.dropped:
            relay.cut = False
            raise Locked("taken over")

    relay.cut = True
    with guarded(file.parent, require), pytest.raises(Locked):
        change(file)
    assert file.read_bytes() == b"new"


def test_checkpoints_that_are_removed_together_stop_counting_together(bucket):
    parent = parse_path(f"{bucket}/checkpoints")
    for name in "ab":
        (parent / name / "manifest.json").write_bytes(b"{}")
    assert len(whole_folders(parent)) == 2
    killed = mock.patch.object(S3Path, "unlink", side_effect=KeyboardInterrupt)
    with killed, pytest.raises(KeyboardInterrupt):
        remove_folder(parent)
    assert whole_folders(parent) == []


def test_an_outage_is_never_taken_for_a_missing_file(bucket, relay):
    relay.cut, file = True, parse_path(f"{bucket}/a/b")
    for ask in (file.is_file, file.is_dir, file.read_bytes, lambda: list(file.glob("*"))):
        with impatient(), pytest.raises(StorageError, match="AWS_ENDPOINT_URL"):
            ask()
