"""Calls S3 through pyarrow, and waits out short outages."""

import configparser
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from orchestrator.errors import StorageError

ResultT = TypeVar("ResultT")

PATIENCE_SECONDS = 120.0
_patience: ContextVar[float | None] = ContextVar("patience", default=None)
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_environment_lock = threading.Lock()
_PASSING = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    r"|HTTP status (5\d\d|429)"
)
_UNTRUSTED = "curlCode: (60|77)"
_ADVICE = {
    _UNTRUSTED: "Set AWS_CA_BUNDLE to the file of certificates that the server's is signed by.",
    "ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|HTTP status 40[01]": (
        "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)."
    ),
    "NO_SUCH_BUCKET|Bucket .* not found": "Create the bucket first.",
    "NETWORK_CONNECTION": "For a server other than AWS's, set AWS_ENDPOINT_URL.",
}


@contextmanager
def impatient() -> Iterator[None]:
    """In this block and thread, an outage is an error at once."""
    token = _patience.set(0)
    try:
        yield
    finally:
        _patience.reset(token)


def call(key: str, action: Callable[[Any], ResultT]) -> ResultT:
    """Gives `action` the file system of the bucket in `key`. It must be safe to repeat."""
    patience = _patience.get()
    deadline, pause = time.monotonic() + (PATIENCE_SECONDS if patience is None else patience), 0.5
    settings = _settings()
    while True:
        try:
            return _in_a_thread(lambda: action(_file_system(key.partition("/")[0], settings)))
        except FileNotFoundError:
            raise
        except OSError as error:
            passing = _PASSING.search(str(error)) and not re.search(_UNTRUSTED, str(error))
            if not passing or time.monotonic() + pause > deadline:
                advice = (text for kind, text in _ADVICE.items() if re.search(kind, str(error)))
                reason = re.sub(r"^.*?(?=AWS Error)", "", str(error)).strip().rstrip(".")
                raise StorageError(f"s3://{key}: {reason}. {next(advice, '')}".strip()) from None
        time.sleep(pause)
        pause = min(2 * pause, 4)


def _settings() -> tuple[tuple[str, str], ...]:
    names = sorted(name for name in list(os.environ) if name.startswith("AWS_"))
    return tuple((name, os.environ.get(name, "")) for name in names if name != _NO_METADATA)


def _in_a_thread(action: Callable[[], ResultT]) -> ResultT:
    """Ctrl-C gets through at once, and cannot close a stream early, which would store it empty."""
    future: Future[ResultT] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="s3", daemon=True).start()
    return future.result()


@contextmanager
def _metadata_address_off() -> Iterator[None]:
    """AWS's library may ask it for a region. Only a machine's own credentials need it."""
    with _environment_lock:
        added = _NO_METADATA not in os.environ
        os.environ.setdefault(_NO_METADATA, "true")
        try:
            yield
        finally:
            if added:
                del os.environ[_NO_METADATA]


def _from_profile(given: dict[str, str]) -> dict[str, str]:
    """The keys of AWS's config file that pyarrow does not read, named as their variables are."""
    file, name = configparser.RawConfigParser(strict=False), given.get("AWS_PROFILE") or "default"
    try:
        file.read(os.path.expanduser(given.get("AWS_CONFIG_FILE") or "~/.aws/config"), "utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise StorageError(f"AWS's config file cannot be read: {error}") from None
    profile = next((file[s] for s in (f"profile {name}", name) if s in file), dict[str, str]())
    keys = ("endpoint_url", "ca_bundle", "region")
    names = ("AWS_ENDPOINT_URL", "AWS_CA_BUNDLE", "AWS_DEFAULT_REGION")
    return {name: profile[key] for name, key in zip(names, keys, strict=True) if profile.get(key)}


@lru_cache(maxsize=16)
def _file_system(bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    given = _from_profile(dict(settings)) | {name: value for name, value in settings if value}
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL") or None
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    with _metadata_address_off() if given.get("AWS_ACCESS_KEY_ID") else nullcontext():
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            # pyarrow does not follow AWS's redirect to a bucket in another region.
            region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
            tls_ca_file_path=given.get("AWS_CA_BUNDLE"),
            connect_timeout=5,
            request_timeout=20,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            # A small file then takes one request in place of three.
            allow_delayed_open=True,
        )
