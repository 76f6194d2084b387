"""A training function that says where it runs, and waits to be let go."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

_SOURCE = """
import json, os, time
from pathlib import Path
import psutil, torch

def train(config, context):
    options, folder = config["trainer"], Path(config["trainer"]["folder"])
    context.restore()
    ancestors = [psutil.Process(), *psutil.Process().parents()]
    where = {"pid": os.getpid(), "home": os.environ["HOME"], "from": context.epoch}
    where["worker"] = next((p.pid for p in ancestors if p.name().startswith("ray::")), None)
    where["card"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    where["key"] = os.environ.get("AWS_SECRET_ACCESS_KEY")
    with open(folder / "starts", "a") as log:
        log.write(json.dumps(where) + "\\n")
    for epoch in context.epochs():
        while epoch == options.get("hold") and not (folder / "go").exists():
            time.sleep(0.02)
        if options.get("greedy"):
            torch.empty(1 << 58)
        context.report({"val_loss": 1 / epoch}, epoch)
"""


class Puppet:
    def __init__(self, folder):
        self._folder = folder
        (folder / "project").mkdir()
        (folder / "project" / "puppet.py").write_text(_SOURCE)
        (folder / "starts").touch()
        self.words = ("--config-dir", folder / "project", "trainer._target_=puppet.train")
        self.words += (f"trainer.folder='{folder}'", "data.limit=20", "train.epochs=3")

    def starts(self):
        return [json.loads(line) for line in (self._folder / "starts").read_text().splitlines()]

    def let_go(self):
        (self._folder / "go").touch()


def node_of(start, cluster):
    return next(node for node in cluster.nodes if node.folder == Path(start["home"]).parent)


@contextmanager
def meanwhile(action):
    """For a command in this process, which needs the main thread."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        yield
        future.result()
