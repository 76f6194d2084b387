"""A process that ends a private Ray's processes and removes its folder once the driver is gone.

`ray.shutdown` returns while workers are still alive, and after a SIGKILL of the driver Ray's
agents linger for a minute. This file runs as a script, and hears of both as the end of its input.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil


class Janitor:
    def __init__(self, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, process_group=0
        )
        self._not_rays = set(psutil.Process().children())

    def note_processes(self) -> None:
        """Hands over the Ray processes that this one has started, with their descendants."""
        assert self._process.stdin is not None
        for child in set(psutil.Process().children()) - self._not_rays:
            with suppress(psutil.Error, OSError):
                if any(f"{os.sep}ray{os.sep}" in word for word in child.cmdline()[:3]):
                    family = [(p.pid, p.create_time()) for p in [child, *child.children(True)]]
                    os.write(self._process.stdin.fileno(), json.dumps(family).encode() + b"\n")

    def clean_up(self) -> None:
        self._process.communicate()


def _main(folder: str) -> None:
    noted = {tuple(member) for line in sys.stdin for member in json.loads(line)}
    for pid, created in noted:
        with suppress(psutil.Error):
            # The start time tells it from a later process with the same id.
            if abs((process := psutil.Process(pid)).create_time() - created) < 1:
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
