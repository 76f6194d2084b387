"""How a trial lets the others of its process go on, while it has nothing to do."""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Waiting:
    """Whoever has nothing else to do may go on at once: the trial then blocks as it needs to."""

    is_over: Callable[[], bool]
    # The training steps that it has given the card since it last said so, and their kind.
    # Steps of one kind take about equally long.
    steps: int = 0
    kind: Hashable = None


def finish(work: Generator[Any, None, ResultT]) -> ResultT:
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: ResultT = end.value
            return result
