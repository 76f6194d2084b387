"""Locks on shared storage, held by real processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from orchestrator.errors import BadInput, Locked
from orchestrator.store.leases import is_leased, leased
from orchestrator.store.locks import SHARED_MARK, exclusive, is_held
from orchestrator.store.paths import parse_path
from tests.support import wait_until

HOLDER = """
import socket, sys
from orchestrator.errors import Locked
from orchestrator.store.paths import parse_path
from orchestrator.store.files import replace_file
from orchestrator.store.leases import leased

folder = parse_path(sys.argv[1])
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
with leased(folder / "lock", "taken", 0, print):
    print("held", flush=True)
    for line in sys.stdin:
        try:
            replace_file(folder / "file", b"the holder's")
            print("written", flush=True)
        except Locked as error:
            print(error, flush=True)
"""


@pytest.fixture(params=["s3", "folder"])
def folder(request, tmp_path):
    if request.param == "s3":
        return parse_path(request.getfixturevalue("bucket")) / "run"
    (tmp_path / SHARED_MARK).touch()
    return tmp_path


@pytest.fixture
def hold(folder):
    started = []

    def start(host="", seconds=2):
        process = subprocess.Popen(
            [sys.executable, "-c", HOLDER, str(folder), host],
            env=os.environ | {"ORCHESTRATOR_LEASE_SECONDS": str(seconds)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # A group with a stopped member can get SIGHUP when another test's process ends.
            start_new_session=True,
        )
        started.append(process)
        assert process.stdout.readline() == "held\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def run_in_threads(contend, count):
    threads = [threading.Thread(target=contend) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def write_in(holder):
    print(file=holder.stdin, flush=True)
    return holder.stdout.readline()


def test_a_live_holder_elsewhere_is_named_and_keeps_its_lease(folder, hold):
    holder = hold("far-away", seconds=12)
    refusal = f"taken .process {holder.pid} on far-away"
    with pytest.raises(Locked, match=refusal), exclusive(folder / "lock", "taken", 0):
        pass
    assert is_held(folder / "lock")
    assert write_in(holder) == "written\n"
    holder.communicate()
    assert not list(folder.glob("lock-*"))


def test_a_holder_that_died_here_is_not_waited_for(folder, hold):
    hold(seconds=3600).kill()
    wait_until(lambda: not is_held(folder / "lock"))
    with exclusive(folder / "lock", "taken", 0, notify=pytest.fail):
        assert len(list(folder.glob("lock-*"))) == 1


def test_a_frozen_holder_loses_its_lease_and_then_writes_nothing(folder, hold):
    holder = hold("far-away")
    holder.send_signal(signal.SIGSTOP)
    with exclusive(folder / "lock", "taken", 30):
        holder.send_signal(signal.SIGCONT)
        assert "Another process has taken over" in write_in(holder)
    assert "Another process has taken over" in write_in(holder)
    assert not (folder / "file").is_file()


def test_an_expired_lease_that_nobody_took_goes_on(folder, hold):
    holder = hold("far-away")
    holder.send_signal(signal.SIGSTOP)
    wait_until(lambda: not is_held(folder / "lock"))
    holder.send_signal(signal.SIGCONT)
    assert write_in(holder) == "written\n"


def test_contenders_never_hold_it_together(folder):
    inside, seen, start = [], [], threading.Barrier(5)

    def contend():
        start.wait()
        with suppress(Locked), leased(folder / "lock", "taken", 120, print):
            inside.append(1)
            time.sleep(0.1)
            seen.append(len(inside))
            inside.pop()

    run_in_threads(contend, 5)
    assert seen == [1] * 5


def test_of_two_that_wait_out_a_dead_holder_exactly_one_goes_on(folder, hold):
    hold("far-away", seconds=6).kill()
    refused, won, notices = threading.Event(), [], []

    def contend():
        try:
            with leased(folder / "lock", "taken", 0, notices.append):
                won.append(refused.wait(120))
        except Locked:
            refused.set()

    run_in_threads(contend, 2)
    assert won == [True]
    assert "Waiting up to 6 s for the lease of process" in notices[0]


def test_a_dead_contenders_file_does_not_evict_a_holder_that_was_frozen(folder, hold):
    holder = hold("far-away")
    holder.send_signal(signal.SIGSTOP)
    (folder / "lock-left").write_bytes(b'{"seconds": 1}')
    wait_until(lambda: not is_held(folder / "lock"))
    holder.send_signal(signal.SIGCONT)
    assert write_in(holder) == "written\n"


def test_a_kernel_lock_becomes_a_lease_when_another_machine_mounts_the_folder(tmp_path):
    with exclusive(tmp_path / "lock", "taken", 0):
        assert not is_leased(tmp_path / "lock")
        (tmp_path / SHARED_MARK).touch()
        wait_until(lambda: is_leased(tmp_path / "lock"))
    wait_until(lambda: not is_leased(tmp_path / "lock"))


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_senseless_length_is_refused(tmp_path, monkeypatch, seconds):
    monkeypatch.setenv("ORCHESTRATOR_LEASE_SECONDS", seconds)
    (tmp_path / SHARED_MARK).touch()
    with pytest.raises(BadInput, match="LEASE_SECONDS"), exclusive(tmp_path / "lock", "", 0):
        pass
