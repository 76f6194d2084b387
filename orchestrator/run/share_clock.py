"""Divides a card's time among the processes on it."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ShareClock:
    """Counts the seconds of a card that each of the processes on it has had.

    It is a file, since only the driver knows how many they are.
    """

    path: Path

    def __call__(self) -> float:
        seconds, since, company = self._read()
        return seconds + (time.monotonic() - since) / company

    @property
    def company(self) -> int:
        return self._read()[2]

    def set_company(self, company: int) -> None:
        aside = self.path.with_suffix(".new")
        aside.write_text(f"{self()} {time.monotonic()} {company}")
        aside.replace(self.path)

    def _read(self) -> tuple[float, float, int]:
        with suppress(OSError):  # The driver is gone.
            seconds, since, company = self.path.read_text().split()
            return float(seconds), float(since), max(int(company), 1)
        return 0, time.monotonic(), 1
