"""What Ray starts in place of one of its Python programs: `stub.py SOCKET SCRIPT ARGUMENTS...`.

It has the template at SOCKET run the script in a fork, and lasts as long as that does. It is
started without site-packages, which takes about 15 ms.
"""

import marshal
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

STREAMS = (0, 1, 2)


def _run_in_fork(address: str, words: list[str]) -> bool:
    """Returns False if there is no template, or it makes no forks."""
    blocked = [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, [])]
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    request = (words, dict(os.environ), os.getcwd(), os.getpid(), blocked, open_files)
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], STREAMS)
        connection.sendall(marshal.dumps(request))
        if connection.recv(1):
            with suppress(OSError):
                connection.recv(1)
            return True
    return False


def _main(address: str, *words: str) -> None:
    # A runtime environment may name other packages, or variables that are read on import.
    is_plain = all(w.endswith("=0") for w in words if w.startswith("--runtime-env-hash="))
    if not (is_plain and _run_in_fork(address, [*words])):
        os.execv(sys.executable, [sys.executable, *words])


if __name__ == "__main__":
    _main(*sys.argv[1:])
