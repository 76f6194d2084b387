"""Finds out why a cluster cannot be joined, which Ray itself would retry for minutes."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray
from ray._private import services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from orchestrator.errors import BadInput

_ANSWER_SECONDS = 10
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ABOUT_TOKENS = (
    "`ray get-auth-token` on the head prints the token. Put it in ~/.ray/auth_token, in a file "
    "that RAY_AUTH_TOKEN_PATH names, or in RAY_AUTH_TOKEN. RAY_AUTH_MODE has to be the same as "
    "the cluster's: token, or disabled."
)


def cluster_of_this_machine() -> str:
    """What `auto` stands for."""
    services.find_gcs_addresses.cache_clear()  # type: ignore[attr-defined]
    running = services.find_gcs_addresses()
    latest = services.find_bootstrap_address(None)
    if latest in running or len(running) == 1:
        return str(latest if latest in running else next(iter(running)))
    found = f"several Rays ({', '.join(sorted(running))})" if running else "no Ray"
    raise BadInput(f"cluster.address: auto finds {found} on this machine. Give HOST:PORT.")


@contextmanager
def failure_explained(address: str) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.AuthenticationError:
        reason = f"the token is missing or wrong. {_ABOUT_TOKENS}"
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error.__cause__ or error)
    else:
        return
    raise BadInput(f"cluster.address: cannot join the Ray at {address}: {reason}") from None


def require_joinable(address: str) -> None:
    if _first_answer(address).startswith((b"HTTP/", b"<")):
        raise ConnectionError(
            "a web server answers there, such as Ray's dashboard. Give the port that "
            "`ray start --head` printed, which by default is 6379."
        )
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    head = ray._raylet.GcsClient(address=address)  # type: ignore[attr-defined]
    nodes = {node.hex() for node in head.get_all_node_info(timeout=_ANSWER_SECONDS)}
    if not nodes & services.find_node_ids():
        raise ConnectionError(
            "this machine is not one of its nodes. Run the command on one, or first make this "
            f"one a node that takes no work: ray start --address={address} --num-cpus=0 "
            "--num-gpus=0"
        )


def _first_answer(address: str) -> bytes:
    """Raises if nothing listens."""
    host, _, port = address.rpartition(":")
    connection = socket.create_connection((host.strip("[]"), int(port)), timeout=_ANSWER_SECONDS)
    with connection, suppress(OSError):
        connection.sendall(_GRPC_GREETING)
        return connection.recv(16)
    return b""
