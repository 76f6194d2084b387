"""Joins a cluster, or says at once why not. Ray itself would retry for minutes."""

import logging
import socket
from contextlib import suppress

import ray

from orchestrator.errors import BadInput
from orchestrator.launch import ray_private

_ANSWER_SECONDS = 10
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ABOUT_TOKENS = (
    "`ray get-auth-token` on the head prints the token. Put it in ~/.ray/auth_token, in a file "
    "that RAY_AUTH_TOKEN_PATH names, or in RAY_AUTH_TOKEN. RAY_AUTH_MODE has to be the same as "
    "the cluster's: token, or disabled."
)


def join(address: str) -> None:
    address = _cluster_of_this_machine() if address == "auto" else address
    try:
        with ray_private.starting(address.rpartition(":")[0] in ("127.0.0.1", "localhost")):
            _require_joinable(address)
            ray.init(address, logging_level=logging.ERROR)
        return
    except ray.exceptions.AuthenticationError:
        reason = f"the token is missing or wrong. {_ABOUT_TOKENS}"
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error.__cause__ or error)
    raise BadInput(f"cluster.address: cannot join the Ray at {address}: {reason}")


def connect(address: str) -> socket.socket:
    """Raises if nothing listens."""
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS)


def _cluster_of_this_machine() -> str:
    running, latest = ray_private.local_clusters()
    if latest in running or len(running) == 1:
        return str(latest if latest in running else next(iter(running)))
    found = f"several Rays ({', '.join(sorted(running))})" if running else "no Ray"
    raise BadInput(f"cluster.address: auto finds {found} on this machine. Give HOST:PORT.")


def _require_joinable(address: str) -> None:
    if _first_answer(address).startswith((b"HTTP/", b"<")):
        raise ConnectionError(
            "a web server answers there, such as Ray's dashboard. Give the port that "
            "`ray start --head` printed, which by default is 6379."
        )
    if not ray_private.has_local_node(address, _ANSWER_SECONDS):
        raise ConnectionError(
            "this machine is not one of its nodes. Run the command on one, or first make this "
            f"one a node that takes no work: ray start --address={address} --num-cpus=0 "
            "--num-gpus=0"
        )


def _first_answer(address: str) -> bytes:
    # A server that is silent or hangs up is no web server, and Ray's client says what it is.
    with connect(address) as connection, suppress(TimeoutError, ConnectionError):
        connection.sendall(_GRPC_GREETING)
        return connection.recv(16)
    return b""
