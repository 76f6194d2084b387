"""Writes a run's checkpoints one at a time, in the background where their tensors can be staged."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Tensors: TypeAlias = dict[str, "Tensor"]
# Begins copies that training cannot change, and gives them with a function that waits for them.
# They are good until the next call. None leaves the live tensors to be written at once.
Stage: TypeAlias = Callable[[list[Tensors]], tuple[list[Tensors], Callable[[], None]] | None]


class Checkpointer:
    def __init__(self) -> None:
        self.stage: Stage = lambda states: None
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    def save(self, states: list[Tensors], write: Callable[..., None]) -> None:
        """`write` gets the states, or their copies."""
        self.wait()
        if (staged := self.stage(states)) is None:
            write(*states)
            return
        copies, wait_for_copies = staged

        def write_copies() -> None:
            wait_for_copies()
            write(*copies)

        self._writing = self._thread.submit(write_copies)

    def is_idle(self) -> bool:
        return self._writing is None or self._writing.done()

    def wait(self) -> None:
        """Raises what the last write did."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def close(self) -> None:
        """Nothing is written after this, when the run's lock is given up."""
        self._thread.shutdown()
