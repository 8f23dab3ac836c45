"""The Estimator's engine and model on JAX. tf.data feeds it, and TensorFlow's variables hold only first values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from resnet.common.devices.facts import Devices
from resnet.common.engines.jax_engine.lowering import Lowered
from resnet.common.engines.jax_engine.replicas import Feed, Replicas
from resnet.common.estimator import specs
from resnet.common.estimator.engine import Engine, Model, Sums
from resnet.common.estimator.specs import EstimatorSpec, Forward, InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.storage.checkpoints import Arrays


def _one_share(batch: Any) -> Any:
    return tf.nest.map_structure(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), batch)


def feed(dataset: tf.data.Dataset, replicas: Replicas) -> Feed:
    """Each element goes to the next of this host's replicas. The arrays are views of TensorFlow's own."""
    elements = iter(dataset)

    def fetch() -> Any:
        shares = [next(elements, None) for _ in replicas.local_devices]
        return None if shares[-1] is None else replicas.put(tf.nest.map_structure(np.asarray, shares))

    return Feed(fetch)


class _Model(Model):
    def __init__(self, spec: EstimatorSpec, config: RunConfig, devices: Sequence[Any]) -> None:
        self.spec, self._config, self._lowered = spec, config, Lowered(spec, config, len(devices))
        self._replicas = Replicas(devices, self._lowered.value)
        self._rate = tf.function(spec.learning_rate, input_signature=[tf.TensorSpec([], tf.int64)], autograph=False)
        hosts = sorted({device.process_index for device in devices})
        self._place = {"replicas": len(devices), "host": hosts.index(jax.process_index()), "hosts": len(hosts)}

    def read(self, names: Iterable[str]) -> Arrays:
        return self._replicas.read(names)

    def write(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self._lowered.variables[name].assign(array)
        self._replicas.forget(arrays)

    def enter(self, phase: int, before: Step | None) -> Step:
        lowered = self._lowered
        variables, programs = dict(lowered.variables), set(lowered.programs.values())
        step = lowered.enter(phase, before)
        self._replicas.forget(name for name, one in variables.items() if lowered.variables.get(name) is not one)
        self._replicas.drop(programs - set(lowered.programs.values()))
        return step

    def batches(self, input_fn: InputFn, batch_size: int, endless: bool, **position: int) -> Iterator[Any]:
        return feed(specs.host_input(input_fn, self._config, batch_size, **self._place, **position), self._replicas)

    def train(self, batches: Iterator[Any], first_step: int, steps: int) -> Sums:
        assert isinstance(batches, Feed)
        lowered, replicas = self._lowered, self._replicas
        replicas.forget(list(lowered.sums)[: len(lowered.step.totals)])
        rates = (float(self._rate(step)) for step in range(first_step, first_step + steps))
        (loss, metric, finite_steps), waited = replicas.train(
            batches,
            rates,
            lambda one: lowered.training(_one_share(one)),
            self._config.accumulation_steps,
            lowered.finish(),
        )
        return Sums(float(loss), float(metric), int(finite_steps) // replicas.mesh.size, waited)

    def update_statistics(self, batch: Any) -> None:
        self._replicas.run(self._lowered.statistics(_one_share(batch[0])), batch[0])

    def _rows(self, array: Any) -> np.ndarray:
        return np.concatenate(self._replicas.gather(array))

    def _forward(self, forward: Forward, features: Any) -> np.ndarray:
        return self._rows(self._replicas.run(self._lowered.inference(forward, _one_share(features)), features)[0])

    def infer(self, batch: Any) -> tuple[np.ndarray, ...]:
        features, labels, weights = batch
        return self._forward(self.spec.infer, features), self._rows(labels), self._rows(weights)

    def predict(self, shares: Sequence[Mapping[str, np.ndarray]], forward: Forward) -> np.ndarray:
        count, host = len(self._replicas.local_devices), self._place["host"]
        return self._forward(forward, self._replicas.put(shares[host * count : (host + 1) * count]))


class JaxEngine(Engine):
    """`jax_devices` are those of all hosts. Every shape must be static."""

    def __init__(self, devices: Devices, jax_devices: Sequence[Any]) -> None:
        self.devices, self._jax_devices = devices, jax_devices
        self._replicas = Replicas(jax_devices)

    def build(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig) -> Model:
        return _Model(model_fn(), config, self._jax_devices)

    def largest(self, value: float) -> float:
        return self._replicas.largest(value)

    @staticmethod
    def product(side: int, dtype: str) -> Callable[[], object]:
        matrix = jax.numpy.full((side, side), 0.5, dtype)
        return lambda: (matrix @ matrix).block_until_ready()

    def peak_memory(self) -> int | None:
        return (self._replicas.local_devices[0].memory_stats() or {}).get("peak_bytes_in_use")

    def start_trace(self, folder: str) -> Callable[[], None]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host that it measures.
        jax.profiler.start_trace(folder, profiler_options=options)
        return lambda: jax.profiler.stop_trace()
