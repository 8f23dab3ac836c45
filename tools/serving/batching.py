"""Runs the images of concurrent requests together."""

import asyncio
import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@dataclasses.dataclass(frozen=True)
class _QueuedItem:
    key: Hashable
    item: Any
    result: "asyncio.Future[Any]"


class Batcher:
    """Gathers items into batches. None waits for a batch to fill: a batch is whatever arrived while the last one ran.

    `run_batch` takes a key and items that share it, and returns one result for each.
    """

    def __init__(self, run_batch: Callable[[Any, list[Any]], Sequence[Any]], max_batch_size: int) -> None:
        self._run_batch = run_batch
        self._max_batch_size = max_batch_size
        self._queue: collections.deque[_QueuedItem] = collections.deque()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, key: Hashable, items: Sequence[Any]) -> list[Any]:
        """Returns a result for each item. Where its batch raised an exception, the result is that exception."""
        loop = asyncio.get_running_loop()
        added = [_QueuedItem(key, item, loop.create_future()) for item in items]
        self._queue.extend(added)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain_queue())
        return list(await asyncio.gather(*(queued.result for queued in added)))

    def _take_batch(self) -> list[_QueuedItem]:
        """Removes and returns the oldest items, as far as they share a key."""
        key = self._queue[0].key
        batch = [self._queue.popleft()]
        while self._queue and len(batch) < self._max_batch_size and self._queue[0].key == key:
            batch.append(self._queue.popleft())
        return batch

    async def _drain_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            batch = self._take_batch()
            items = [queued.item for queued in batch]
            try:
                results = await loop.run_in_executor(self._thread, self._run_batch, batch[0].key, items)
            except Exception as error:  # Each request reports it.
                results = [error] * len(batch)
            for queued, result in zip(batch, results, strict=True):
                if not queued.result.done():  # Its client may have left.
                    queued.result.set_result(result)
