"""The Ray actor that holds a replica, and does what the trial's process asks."""

import os
import re
import socket
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from orchestrator.errors import WorkerLost, is_out_of_memory
from orchestrator.tasks.devices import moved
from orchestrator.training.data_parallel.replica import Replica
from orchestrator.training.engine import Metrics, Past, Position, Setup
from orchestrator.training.gpus import gpu_type, no_gpu_notice
from orchestrator.usercode.importing import active_code, in_code_directory
from orchestrator.usercode.tracebacks import user_errors
from orchestrator.waiting import finish

# Gloo's errors are plain RuntimeErrors.
_BROKEN_LINK = re.compile(r"gloo/transport|Gloo connect")
_NO_MEMORY = re.compile(r"out of memory|Failed to CUDA (host )?[cm]?alloc")


class WorkerInfo(NamedTuple):
    node: str
    address: str
    # Why it trains on the CPU, if it does.
    no_gpu: str | None


class Worker:
    _setup: Setup
    _replica: Replica
    _steps: Generator[Any, None, Metrics]

    def __init__(self, rank: int, workers: int) -> None:
        self._rank, self._workers = rank, workers

    def call(self, method: str, *arguments: Any) -> Any:
        """The only way in. What it returns is on the CPU, since the caller may have no GPU."""
        try:
            with in_code_directory():
                return moved(getattr(self, method)(*arguments), torch.device("cpu"))
        except (Exception, SystemExit) as error:
            in_nccl = isinstance(error, dist.DistError) and _NO_MEMORY.search(str(error))
            if in_nccl or is_out_of_memory(error):
                raise MemoryError(f"worker {self._rank + 1}: {error}") from None
            if isinstance(error, dist.DistError) or _BROKEN_LINK.search(str(error)):
                detail = str(error).strip().partition("\n")[0]
                raise WorkerLost(f"Worker {self._rank + 1} lost the others: {detail}") from None
            with user_errors(f"Worker {self._rank + 1}") if active_code() else nullcontext():
                raise

    def ready(self) -> tuple[str, list[str]]:
        """Its node, and the card that Ray gave it if any."""
        return ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))

    def see(self, allocated: list[tuple[str, list[str]]]) -> None:
        """NCCL's direct links need each worker to see the cards of the others on its node."""
        node, own = allocated[self._rank]
        cards = sorted({card for where, some in allocated if where == node for card in some})
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        if own and gpu_type() == "cuda":
            torch.cuda.set_device(cards.index(own[0]))

    def prepare(self, make_setup: Callable[[], Setup]) -> WorkerInfo:
        self._setup = make_setup()
        node = ray.get_runtime_context().get_node_id()
        no_gpu = no_gpu_notice() if self._setup.device.type == "cpu" else None
        return WorkerInfo(node, ray.util.get_node_ip_address(), no_gpu)

    def serve(self, address: str) -> Callable[[], Store]:
        """Opens the store where workers on several nodes meet, and says how to reach it."""
        # Left to open its own socket, a TCPStore would listen on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        reach = partial(TCPStore, address, listener.getsockname()[1])
        self._store = reach(
            is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return reach

    def join(self, store: Callable[[], Store], addresses: list[str], backend: str) -> None:
        """The workers talk over the interface of their address, unless the user has named one."""
        for name, found in psutil.net_if_addrs().items():
            if any(entry.address == addresses[self._rank] for entry in found):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        dist.init_process_group(backend, store=store(), rank=self._rank, world_size=self._workers)
        self._replica = Replica(self._setup, self._rank, self._workers)

    def begin(self, epoch: int, past: Past) -> Any:
        self._steps = self._replica.train_epoch(epoch, past)
        return next(self._steps)

    def advance(self, steps: int) -> Position | Metrics:
        """The metrics, once the epoch has ended."""
        try:
            for _ in range(steps):
                step: Position = next(self._steps)
        except StopIteration as end:
            metrics: Metrics = end.value
            return metrics
        return step

    def evaluate(self, split: str) -> Metrics:
        return finish(self._replica.evaluate(getattr(self._setup.dataset, split)))

    def ask(self, method: str, *arguments: Any) -> Any:
        """For the replica's methods that involve no other worker."""
        return getattr(self._replica, method)(*arguments)
