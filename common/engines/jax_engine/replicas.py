"""Runs programs on devices, where their variables stay. It imports no TensorFlow."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from resnet.common.engines.jax_engine import embedding, sharding
from resnet.common.engines.jax_engine.program import RATE, Program

_BATCHES_AHEAD = 2
_LOST_PEER = re.compile(r"gloo|nccl|coordination|UNAVAILABLE|DEADLINE_EXCEEDED", re.IGNORECASE)


@contextlib.contextmanager
def _on_devices() -> Iterator[None]:
    """Turns the faults that a user can act on into Python's own. JAX tells them only by their text."""
    try:
        with embedding.wide_types():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause:
            raise MemoryError(cause) from None
        if jax.process_count() > 1 and _LOST_PEER.search(cause):
            raise ConnectionError(cause) from None
        raise


def _unknown(name: str) -> np.ndarray:
    raise KeyError(name)


class Feed(Iterator[Any]):
    """Calls `fetch` on another thread, a few batches ahead, until it gives None."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch, self._thread = fetch, ThreadPoolExecutor(1)
        self._ahead = collections.deque(self._thread.submit(fetch) for _ in range(_BATCHES_AHEAD))

    @property
    def is_ready(self) -> bool:
        return self._ahead[0].done()

    def __next__(self) -> Any:
        self._ahead.append(self._thread.submit(self._fetch))
        if (batch := self._ahead.popleft().result()) is None:
            raise StopIteration
        return batch


class Replicas:
    """`first_value` gives a variable that is not on the devices. Every host must make the same calls."""

    def __init__(self, devices: Sequence[Any], first_value: Callable[[str], np.ndarray] = _unknown) -> None:
        self.mesh, self._first_value = sharding.mesh_of(devices), first_value
        self.local_devices = list(self.mesh.local_devices)
        self._stacked, self._equal = (NamedSharding(self.mesh, sharding.layout(own)) for own in (True, False))
        self._values: dict[str, jax.Array] = {}
        self._sharded: dict[Program, sharding.Sharded] = {}

    @_on_devices()
    def put(self, shares: Sequence[Any]) -> Any:
        """Starts the transfer of a tree of arrays for each of this host's replicas."""

        def stacked(*arrays: np.ndarray) -> jax.Array:
            pieces = jax.device_put([np.asarray(array)[None] for array in arrays], self.local_devices)
            return jax.make_array_from_single_device_arrays(
                (self.mesh.size, *pieces[0].shape[1:]), self._stacked, pieces
            )

        return jax.tree.map(stacked, *shares)

    def _place(self, value: np.ndarray, is_own: bool = False) -> jax.Array:
        if is_own:
            return self.put([value] * len(self.local_devices))
        return jax.make_array_from_callback(value.shape, self._equal, lambda _: value)

    def forget(self, names: Iterable[str]) -> None:
        """They start again from `first_value`."""
        for name in names:
            self._values.pop(name, None)

    def drop(self, programs: Iterable[Program]) -> None:
        for program in programs:
            self._sharded.pop(program, None)

    @_on_devices()
    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Of variables that are equal on all replicas. The arrays are copies, which no later step touches."""
        names = list(names)
        found = jax.device_get({name: self._values[name].addressable_data(0) for name in names if name in self._values})
        return {name: np.array(found[name]) if name in found else self._first_value(name) for name in names}

    @_on_devices()
    def gather(self, array: jax.Array) -> np.ndarray:
        """An output of every replica of every host, stacked. It waits for them."""
        return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))

    @_on_devices()
    def run(self, program: Program, inputs: Any = ()) -> list[jax.Array]:
        """Starts the program on a tree from `put`, and returns its outputs without waiting for them."""
        if program not in self._sharded:
            self._sharded[program] = sharding.Sharded(program, self.mesh)
        sharded, values = self._sharded[program], self._values
        for name in program.variables:
            if name not in values:
                values[name] = self._place(self._first_value(name), name in program.own)
        arguments = ([values[name] for name in names] for names in (sharded.changed, sharded.unchanged))
        changed, outputs = sharded.function(*arguments, jax.tree.leaves(inputs))
        values.update(zip(sharded.changed, changed, strict=True))
        return list(outputs)

    @_on_devices()
    def train(
        self,
        feed: Feed,
        rates: Iterable[float],
        program_for: Callable[[Any], Program],
        parts: int = 1,
        finish: Program | None = None,
    ) -> tuple[np.ndarray, float]:
        """A step for each rate: a program for each of `parts` batches, and then `finish`.

        Returns the last first output, summed over the replicas, and the seconds that the devices waited for input.
        The host stays one program ahead of them.
        """
        running: collections.deque[list[jax.Array]] = collections.deque(maxlen=2)
        waited = 0.0
        for rate in rates:
            self._values[RATE] = self._place(np.asarray(rate, np.float32))
            for _ in range(parts):
                jax.block_until_ready(running[0] if len(running) == 2 else ())
                if not feed.is_ready:  # Waiting counts only once the devices have nothing left to do.
                    jax.block_until_ready(list(running))
                asked = time.perf_counter()
                batch = next(feed)
                waited += time.perf_counter() - asked
                running.append(self.run(program_for(batch), batch))
            if finish:
                running[-1] = self.run(finish)
        return self.gather(running[-1][0]).sum(0), waited

    def largest(self, value: float) -> float:
        if len(self.local_devices) == self.mesh.size:
            return value
        halves = np.array([value], np.float64).view(np.uint32)  # A TPU has no float64.
        return float(np.array(self.gather(self.put([halves] * len(self.local_devices)))).view(np.float64).max())
