"""The environment variables of a script: its share of the machine, and the way to its trial."""

import math
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.run.events import WorkerResources
from orchestrator.script import channel
from orchestrator.trainables.script.config import ScriptConfig
from orchestrator.trainables.script.logged import MLFLOW_STORE

# These would make a script take itself for one rank of another job.
_OTHER_JOB = re.compile(
    r"SLURM_(?!TMPDIR$|CONF$).*|(TORCHELASTIC|PET|PMI|PMIX|OMPI_COMM_WORLD)_.*|MASTER_ADDR"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME"
)
# These would lead a script's own MLflow calls to another run.
_OTHER_RUN = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")


def environment_for(
    config: ScriptConfig, resources: WorkerResources, scratch: Path, files: Path, port: int
) -> dict[str, str]:
    variables = {name: text for name, text in os.environ.items() if not _OTHER_JOB.fullmatch(name)}
    variables |= dict.fromkeys(channel.THREAD_VARIABLES, str(resources.threads))
    # The second is torchrun's --master-port.
    variables |= dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(port))
    # A dumb terminal gets no colours, and no display that redraws itself.
    variables |= {channel.VARIABLE: str(scratch), "PYTHONUNBUFFERED": "1", "TERM": "dumb"}
    # Cards that were not found, such as another maker's, are left to the script.
    if resources.gpus or config.resources.gpus == 0:
        variables["CUDA_VISIBLE_DEVICES"] = _cards(math.ceil(resources.gpus))
    if config.trial.wandb:
        variables = {k: v for k, v in variables.items() if not k.startswith("WANDB_")}
        variables |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
        variables["WANDB_DIR"] = str(files)
    if not config.trial.hooks:
        return variables
    hooks = str(Path(channel.__file__).with_name("site"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [hooks, os.getenv("PYTHONPATH")]))
    if uri := variables.get("MLFLOW_TRACKING_URI"):  # It may still load runs and registered models.
        variables.setdefault("MLFLOW_REGISTRY_URI", uri)
        variables[channel.OWN_MLFLOW] = uri
    variables.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    variables["MLFLOW_TRACKING_URI"] = (files / MLFLOW_STORE).as_uri()
    variables["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return {name: value for name, value in variables.items() if name not in _OTHER_RUN}


@contextmanager
def own_port() -> Iterator[int]:
    """A free TCP port. Holding the UDP port of that number keeps other trials from taking it."""
    while True:
        with ExitStack() as held:
            claim = held.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", 0))
            port, is_free = claim.getsockname()[1], False
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("", port))
                is_free = True
            if is_free:
                yield port
                return


def _cards(count: int) -> str:
    """Ray has named a worker's own in the same variable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(map(str, (visible.split(",") if visible else range(count))[:count]))
