"""Replaces a method of a library."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str) -> Callable[[Any], None]:
    """Replaces a method by a function that gets the call's arguments by name, and the method."""
    original = getattr(owner, name)

    def replace(wrapper: Any) -> None:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(inspect.signature(original).bind(*args, **kwargs), original)

        setattr(owner, name, method)

    return replace
