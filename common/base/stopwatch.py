"""Where a command's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_INPUT_BOUND_WAIT_FRACTION = 0.25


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
        """The seconds that no activity has been booked for."""
        return self.elapsed - sum(self.seconds.values())

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Books the time of the block for `activity`, less whatever is booked inside it."""
        before = self.unaccounted
        try:
            yield
        finally:
            self.seconds[activity] += self.unaccounted - before


class Pace:
    """The rate of a loop over batches, and its wait for them. The first batch, which compiles, is left out."""

    def __init__(self) -> None:
        self._batches = 0
        self._images = 0
        self._seconds = 0.0
        self._input_seconds = 0.0

    def watch(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields the batches, timing the wait for each and the caller's work on it."""
        self._batches = 0
        asked_at = time.perf_counter()
        for batch in batches:
            received_at = time.perf_counter()
            self._batches += 1
            yield batch
            finished_at = time.perf_counter()
            if self._batches > 1:
                self._input_seconds += received_at - asked_at
                self._seconds += finished_at - asked_at
            asked_at = finished_at

    def count(self, images: int) -> None:
        """Counts the images of the batch that `watch` yielded last."""
        if self._batches > 1:
            self._images += images

    def describe(self) -> str:
        """Returns a line for the user: the rate, and whether the input or the network limits it."""
        if not self._seconds:
            return "Speed: one batch is too little to measure."
        rate = self._images / self._seconds
        wait_fraction = self._input_seconds / self._seconds
        if wait_fraction > _INPUT_BOUND_WAIT_FRACTION:
            cause = "Reading and decoding the images are the limit"
        else:
            cause = "The network is the limit"
        return f"Speed: {rate:,.1f} images/s, waiting {wait_fraction:.1%} of the time for input. {cause}."
