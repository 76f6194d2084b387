"""Overlaps the round trips of many small reads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_THREADS = 16


def map_together(
    function: Callable[[ItemT], ResultT], items: Sequence[ItemT], place: object
) -> list[ResultT]:
    """`place` is where the function reads. On a file system, threads would only cost time."""
    if isinstance(place, Path):
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
