"""Slurm's own programs. Values reach them as words, never through a shell."""

import ipaddress
import math
import os
import re
import shlex
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.slurm import SlurmConfig
from orchestrator.config.trial import TrialConfig
from orchestrator.errors import BadInput
from orchestrator.launch.resources import Machine

# They describe the job or the machine that submits, or would narrow what Slurm's programs see.
_NOT_PASSED_ON = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$).*|S(QUEUE|CANCEL|INFO)_.*|(CUDA|ROCR|HIP)_VISIBLE_DEVICES"
)
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
)
# Slurm accepts such a job, and then leaves it waiting for ever.
_NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|DependencyNeverSatisfied|(QOS|Assoc)(Max.*Per(Job|Node)|Min).*"
)
_NODES_TO_TRY = 20
# All users share one controller, so it is asked seldom.
SQUEUE_SECONDS = 5


class SlurmError(BadInput):
    """What one of its programs said."""


class JobState(NamedTuple):
    state: str
    reason: str = "None"

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def never_starts(self) -> bool:
        return self.state == "PENDING" and bool(_NEVER_STARTS.fullmatch(self.reason))


def job_size(config: TrialConfig) -> Machine:
    slurm, asked = config.cluster.slurm, config.resources
    share = 1 if asked.gpus == "auto" else asked.gpus or 0
    cards = slurm.cards
    if cards is None:
        cards = math.ceil(asked.workers / int(1 / share + 1e-9)) if 0 < share < 1 else 0
        cards = cards or math.ceil(share * asked.workers)
    share = 1 if asked.gpus is None else share
    workers = max(int(cards / share + 1e-9), 1) if cards and share else asked.workers
    cpus = slurm.cpus or math.ceil(sum(config.actors) or workers * (asked.cpus or 1))
    return Machine(cpus, cards, in_cluster=True)


def environment(more: dict[str, str] | None = None) -> dict[str, str]:
    variables = os.environ | (more or {})
    return {name: text for name, text in variables.items() if not _NOT_PASSED_ON.fullmatch(name)}


def call(*words: str, variables: dict[str, str] | None = None, **options: Any) -> str:
    try:
        done = subprocess.run(
            words,
            env=environment(variables),
            capture_output=True,
            text=True,
            errors="replace",
            **options,
        )
    except (OSError, ValueError) as error:
        raise SlurmError(
            f"launcher=slurm: cannot run {words[0]}: {error}. Use a machine that submits to Slurm."
        ) from None
    if done.returncode:
        raise SlurmError(f"cluster.slurm: {words[0]} refused: {done.stderr.strip()}")
    return str(done.stdout)


def request(slurm: SlurmConfig, size: Machine) -> list[str]:
    """The words of sbatch for one such job."""
    values = slurm.model_dump(include={"partition", "account", "time", "mem"})
    values["cpus-per-task"] = int(size.cpus)
    values["gpus-per-node"] = (slurm.gpus or int(size.gpus)) if size.gpus else None
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*slurm.options, *words]


def literal(path: Path) -> str:
    """For --output, which is a pattern."""
    return str(path).replace("%", "%%")


def submit(name: str, words: Sequence[str], command: Sequence[str], **how: Any) -> str:
    """Returns the id of a job that runs `command`."""
    defaults = ("--requeue", "--open-mode=append")
    own = ("--nodes=1", f"--job-name={name}", "--export=ALL", "--parsable")
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    answer = call("sbatch", *defaults, *words, *own, input=script, **how)
    # A site's wrapper may print more.
    if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(f"cluster.slurm: sbatch submitted no job: {answer.strip()}")
    return found[1]


def states(name: str) -> dict[str, JobState]:
    """By id. Slurm forgets a job some minutes after its end."""
    words = ("--noheader", "--all", "--states=all", "--format=%i %T %r", f"--name={name}")
    rows = (line.split(maxsplit=2) for line in call("squeue", *words).splitlines())
    return {row[0]: JobState(*row[1:]) for row in rows if len(row) > 1 and row[0].isdigit()}


def own_address(partition: str | None) -> str:
    """That of the interface which leads to the nodes. It is loopback if they are this machine."""
    where = [f"--partition={partition}"] if partition else []
    nodes = dict.fromkeys(call("sinfo", "--noheader", "--Node", "--format=%o", *where).split())
    routes = [route for node in [*nodes][:_NODES_TO_TRY] if (route := _route_to(node))]
    if not routes:  # A cloud's nodes have no address until they are up.
        routes = [_route_to(socket.gethostname()) or "127.0.0.1"]
    return next((ip for ip in routes if not ipaddress.ip_address(ip).is_loopback), "127.0.0.1")


def _route_to(host: str) -> str | None:
    # Connecting a datagram socket sends nothing.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 1))
        return str(probe.getsockname()[0])
    return None
