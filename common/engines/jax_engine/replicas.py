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
_PROGRAMS_IN_FLIGHT = 2  # One that runs, and one that the host has queued behind it.
_LOST_PEER = re.compile(r"gloo|nccl|coordination|UNAVAILABLE|DEADLINE_EXCEEDED", re.IGNORECASE)


@contextlib.contextmanager
def _on_devices() -> Iterator[None]:
    """Turns the faults that a user can act on into Python's own. JAX tells them only by their text."""
    try:
        with embedding.wide_types():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:300]
        if "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause:
            raise MemoryError(cause) from None
        if jax.process_count() > 1 and _LOST_PEER.search(cause):
            raise ConnectionError(cause) from None
        raise


def _no_initial_value(name: str) -> np.ndarray:
    raise KeyError(name)


class Feed(Iterator[Any]):
    """Calls `fetch` on another thread, a few batches ahead, until it gives None."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch
        self._thread = ThreadPoolExecutor(1)
        self._ahead = collections.deque(self._thread.submit(fetch) for _ in range(_BATCHES_AHEAD))

    @property
    def is_ready(self) -> bool:
        """Whether the next batch is there already."""
        return self._ahead[0].done()

    def __next__(self) -> Any:
        self._ahead.append(self._thread.submit(self._fetch))
        batch = self._ahead.popleft().result()
        if batch is None:
            raise StopIteration
        return batch


class Replicas:
    """The devices of all hosts, and the variables on them. Every host must make the same calls.

    `initial_value` gives the value of a variable that is not on the devices yet.
    """

    def __init__(self, devices: Sequence[Any], initial_value: Callable[[str], np.ndarray] = _no_initial_value) -> None:
        self.mesh = sharding.mesh_of(devices)
        self._initial_value = initial_value
        self.local_devices = list(self.mesh.local_devices)
        self._stacked = NamedSharding(self.mesh, sharding.STACKED)
        self._replicated = NamedSharding(self.mesh, sharding.REPLICATED)
        self._values: dict[str, jax.Array] = {}
        self._sharded: dict[Program, sharding.Sharded] = {}

    @_on_devices()
    def put(self, replica_trees: Sequence[Any]) -> Any:
        """Starts the transfer of a tree of arrays to each of this host's replicas. Returns one tree, stacked."""

        def stacked(*arrays: np.ndarray) -> jax.Array:
            pieces = jax.device_put([np.asarray(array)[None] for array in arrays], self.local_devices)
            global_shape = (self.mesh.size, *pieces[0].shape[1:])
            return jax.make_array_from_single_device_arrays(global_shape, self._stacked, pieces)

        return jax.tree.map(stacked, *replica_trees)

    def _put_copies(self, value: np.ndarray) -> jax.Array:
        """Returns the value on the devices, stacked, so that each replica may change its own copy."""
        return self.put([value] * len(self.local_devices))

    def _put_replicated(self, value: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(value.shape, self._replicated, lambda _: value)

    def forget(self, names: Iterable[str]) -> None:
        """Frees these variables on the devices. They start again from `initial_value`."""
        for name in names:
            self._values.pop(name, None)

    def drop(self, programs: Iterable[Program]) -> None:
        """Frees what was compiled for these programs."""
        for program in programs:
            self._sharded.pop(program, None)

    @_on_devices()
    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns the values of variables that are equal on all replicas, as copies that no later step touches."""
        names = list(names)
        on_devices = {name: self._values[name].addressable_data(0) for name in names if name in self._values}
        fetched = jax.device_get(on_devices)
        return {name: np.array(fetched[name]) if name in fetched else self._initial_value(name) for name in names}

    @_on_devices()
    def gather(self, array: jax.Array) -> np.ndarray:
        """Returns an output of every replica of every host, stacked. It waits for them."""
        if not array.is_fully_addressable:
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    @_on_devices()
    def run(self, program: Program, inputs: Any = ()) -> list[jax.Array]:
        """Starts the program on a tree from `put`, and returns its outputs without waiting for them."""
        if program not in self._sharded:
            self._sharded[program] = sharding.Sharded(program, self.mesh)
        sharded = self._sharded[program]
        for name in program.variables:
            if name not in self._values:
                put = self._put_copies if name in program.per_replica else self._put_replicated
                self._values[name] = put(self._initial_value(name))
        changed = [self._values[name] for name in sharded.changed]
        unchanged = [self._values[name] for name in sharded.unchanged]
        new_values, outputs = sharded.function(changed, unchanged, jax.tree.leaves(inputs))
        self._values.update(zip(sharded.changed, new_values, strict=True))
        return list(outputs)

    @_on_devices()
    def train(
        self,
        feed: Feed,
        rates: Iterable[float],
        program_for: Callable[[Any], Program],
        micro_batches: int = 1,
        finish: Program | None = None,
    ) -> tuple[np.ndarray, float]:
        """Makes a step for each rate: the program for each of its micro-batches, and then `finish`.

        Returns the first output of the last program, summed over the replicas, and the seconds that the devices
        waited for input. The host stays one program ahead of them.
        """
        in_flight: collections.deque[list[jax.Array]] = collections.deque(maxlen=_PROGRAMS_IN_FLIGHT)
        waited = 0.0
        for rate in rates:
            self._values[RATE] = self._put_replicated(np.asarray(rate, np.float32))
            for _ in range(micro_batches):
                if len(in_flight) == _PROGRAMS_IN_FLIGHT:
                    jax.block_until_ready(in_flight[0])
                if not feed.is_ready:  # Waiting counts only once the devices have nothing left to do.
                    jax.block_until_ready(list(in_flight))
                asked_at = time.perf_counter()
                batch = next(feed)
                waited += time.perf_counter() - asked_at
                in_flight.append(self.run(program_for(batch), batch))
            if finish:
                in_flight[-1] = self.run(finish)
        totals = in_flight[-1][0]
        return self.gather(totals).sum(axis=0), waited

    def largest(self, value: float) -> float:
        """Returns the largest of the hosts' values. Every host must call it."""
        if len(self.local_devices) == self.mesh.size:
            return value
        halves = np.array([value], np.float64).view(np.uint32)  # A TPU has no float64.
        all_halves = np.array(self.gather(self._put_copies(halves)))
        return float(all_halves.view(np.float64).max())
