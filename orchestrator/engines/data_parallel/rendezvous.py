"""How the workers find each other. They listen on no more of the network than they must."""

import os
import socket
from dataclasses import dataclass

import psutil
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class SharedFile:
    """For workers on one node."""

    path: str

    def store(self, workers: int) -> Store:
        return FileStore(self.path, workers)


@dataclass(frozen=True)
class Server:
    host: str
    port: int

    def store(self, workers: int) -> Store:
        return TCPStore(self.host, self.port)


def serve(address: str) -> tuple[Store, Server]:
    """It serves for as long as the store is kept."""
    # Left to open its own socket, a TCPStore would listen on every interface.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, Server(address, port)


def join(place: SharedFile | Server, address: str, backend: str, rank: int, workers: int) -> None:
    """The workers talk over the interface that has `address`, unless the user has named one."""
    for name, found in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in found):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    dist.init_process_group(backend, store=place.store(workers), rank=rank, world_size=workers)
