"""`torch.save` opens its file in C++, where Python's audit events do not see it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .. import channel


def prepare(module: Any) -> None:
    original = module.save

    @functools.wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        sys.audit(channel.SAVE_EVENT, f)
        return original(obj, f, *args, **kwargs)

    module.save = save
