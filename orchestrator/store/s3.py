"""The S3 client: its settings, its patience with outages, and its errors.

It is boto3 itself, and not fsspec. s3fs pins an older botocore, and so pip breaks a current boto3
to install it. pyarrow's file system cannot check a lease between two tries of a write.
"""

import errno
import io
import os
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from orchestrator.errors import BadInput, StorageError
from orchestrator.store.outages import patience

_CHANGES = ("PutObject", "CompleteMultipartUpload", "DeleteObject")
_CREDENTIALS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)."
)
# By key, since a large upload runs in boto3's threads.
_fences: dict[str, Callable[[], None]] = {}


class NoBucket(BadInput, StorageError):
    pass


@contextmanager
def client_for(key: str, fence: Callable[[], None] | None = None) -> Iterator[Any]:
    """`key` begins with its bucket. `fence` is called before each try at changing it."""
    from botocore import exceptions

    if fence:
        _fences[key] = fence
    settings = tuple((n, os.environ.get(n)) for n in list(os.environ) if n.startswith("AWS_"))
    try:
        yield _client(os.getpid(), settings)
    except exceptions.ClientError as error:
        code, status = error.response["Error"].get("Code"), _status(error.response)
        if code == "NoSuchBucket":
            text = f"there is no bucket '{key.partition('/')[0]}'. Create the bucket first."
            raise NoBucket(f"s3://{key}: {text}") from None
        if status == 404 and code != "NoSuchUpload":
            raise FileNotFoundError(errno.ENOENT, "No such object", f"s3://{key}") from None
        raise _failure(key, error, _CREDENTIALS if status in (400, 401, 403) else "") from None
    except exceptions.SSLError as error:
        advice = "Set AWS_CA_BUNDLE to the file of certificates that the server's is signed by."
        raise _failure(key, error, advice) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise _failure(key, error, "For a server other than AWS's, set AWS_ENDPOINT_URL.") from None
    except exceptions.BotoCoreError as error:
        raise _failure(key, error) from None
    finally:
        if fence:
            _fences.pop(key, None)


def _failure(key: str, error: Exception, advice: str = "") -> StorageError:
    return StorageError(f"s3://{key}: {str(error).rstrip('.')}. {advice}".strip())


def _status(response: dict[str, Any]) -> int:
    return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


@lru_cache(maxsize=16)
def _client(pid: int, settings: object) -> Any:
    """One for each process, since a fork must not share connections, and each set of settings."""
    import boto3
    import botocore.config

    session = boto3.Session()
    config = botocore.config.Config(
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,
        connect_timeout=5,
        read_timeout=20,
        max_pool_connections=32,
        # Its own pauses draw on Python's global generator, which is the user's, and seeded.
        retries={"mode": "standard", "total_max_attempts": 1},
        # Not every server other than AWS's takes the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        client = session.client("s3", config=config)
    except ValueError as error:
        raise StorageError(f"AWS's settings cannot be used: {error}") from None
    client.meta.events.register("needs-retry.s3", _pause_before_retry)
    for operation in _CHANGES:
        client.meta.events.register_first(f"request-created.s3.{operation}", _check_fence)
    return client


def _check_fence(request: Any, **_: Any) -> None:
    if fence := _fences.get("{Bucket}/{Key}".format_map(request.context["input_params"])):
        fence()


def _pause_before_retry(
    response: Any, caught_exception: Exception | None, attempts: int, request_dict: Any, **_: Any
) -> float | None:
    """Tells the client how long to wait before it tries again. None: it is not to."""
    from botocore.exceptions import BotoCoreError

    deadline = request_dict["context"].setdefault("deadline", time.monotonic() + patience())
    pause = min(2.0 ** (attempts - 2), 4)
    may_wait = time.monotonic() + pause < deadline
    if caught_exception:
        return pause if may_wait and _is_outage(caught_exception) else None
    answer = response[1]
    if "Body" in answer:  # Read here, so that a download which breaks off is tried again too.
        try:
            answer["Body"] = io.BytesIO(answer["Body"].read())
        except BotoCoreError:
            if not may_wait:
                raise
            return pause
    is_busy = _status(answer) == 429 or answer.get("Error", {}).get("Code") == "RequestTimeout"
    return pause if may_wait and (is_busy or _status(answer) >= 500) else None


def _is_outage(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.SSLError):
        return isinstance(error.kwargs["error"].args[0], ssl.SSLEOFError)
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
