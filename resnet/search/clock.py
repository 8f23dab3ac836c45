"""The time that a command has left."""

import contextlib
import time
from collections.abc import Iterator


class TooSlowError(Exception):
    """The work would not end in time."""


class Clock:
    """It starts when it is made."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._started = time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def count(self, seconds: float) -> None:
        """Counts time that an earlier command spent on the same work."""
        self._started -= seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For downloads, which the limit leaves out."""
        before = time.monotonic()
        try:
            yield
        finally:
            self._started += time.monotonic() - before
