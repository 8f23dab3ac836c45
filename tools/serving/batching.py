"""Runs the images of concurrent requests together."""

import asyncio
import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@dataclasses.dataclass(frozen=True)
class _Waiting:
    key: Hashable
    item: Any
    result: "asyncio.Future[Any]"


class Batcher:
    """No request waits for a batch to fill: a batch is whatever arrived while the last one ran.

    `run` takes a key and items that share it, and returns one result for each.
    """

    def __init__(self, run: Callable[[Any, list[Any]], Sequence[Any]], most: int) -> None:
        self._run, self._most = run, most
        self._waiting = collections.deque[_Waiting]()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, key: Hashable, items: Sequence[Any]) -> list[Any]:
        added = [_Waiting(key, item, asyncio.get_running_loop().create_future()) for item in items]
        self._waiting += added
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return list(await asyncio.gather(*(one.result for one in added)))

    async def _work(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            while self._waiting and len(batch) < self._most and self._waiting[0].key == batch[0].key:
                batch.append(self._waiting.popleft())
            items = [one.item for one in batch]
            try:
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, batch[0].key, items)
            except Exception as error:  # Each request reports it.
                results = [error] * len(batch)
            for one, result in zip(batch, results, strict=True):
                if not one.result.done():  # Its client may have left.
                    one.result.set_result(result)
