"""Where a command's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Stopwatch:
    """Seconds by activity. The time of an activity within another counts for the inner one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._started = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def unaccounted(self) -> float:
        return self.elapsed - sum(self.seconds.values())

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        before = self.unaccounted
        try:
            yield
        finally:
            self.seconds[activity] += self.unaccounted - before


class Pace:
    """The rate of a loop over batches, and its wait for them. The first batch, which compiles, is left out."""

    def __init__(self) -> None:
        self._batches = self._images = 0
        self._seconds = self._waited = 0.0

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        self._batches, asked = 0, time.perf_counter()
        for batch in batches:
            received = time.perf_counter()
            self._batches += 1
            yield batch
            now = time.perf_counter()
            if self._batches > 1:
                self._waited, self._seconds = self._waited + received - asked, self._seconds + now - asked
            asked = now

    def count(self, images: int) -> None:
        """Call it while the batch is in hand."""
        self._images += images if self._batches > 1 else 0

    def describe(self) -> str:
        if not self._seconds:
            return "Speed: one batch is too little to measure."
        waits = self._waited / self._seconds
        cause = "Reading and decoding the images are the limit" if waits > 0.25 else "The network is the limit"
        return (
            f"Speed: {self._images / self._seconds:,.1f} images/s, waiting {waits:.1%} of the time for input. {cause}."
        )
