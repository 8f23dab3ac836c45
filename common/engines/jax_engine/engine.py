"""The engine and the model on JAX. tf.data feeds it, and TensorFlow's variables hold only initial values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from resnet.common.devices.facts import Devices
from resnet.common.engines.jax_engine.lowering import Lowered
from resnet.common.engines.jax_engine.replicas import Feed, Replicas
from resnet.common.estimator import specs
from resnet.common.estimator.engine import Engine, LoopSums, Model
from resnet.common.estimator.specs import EstimatorSpec, Forward, InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.storage.checkpoints import Arrays


def _replica_shapes(batch: Any) -> Any:
    """Returns the shapes of one replica's inputs, for a batch that is stacked by replica."""
    return tf.nest.map_structure(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), batch)


def feed(dataset: tf.data.Dataset, replicas: Replicas) -> Feed:
    """Returns the dataset's elements on the devices, each on the next of this host's replicas."""
    elements = iter(dataset)

    def fetch() -> Any:
        replica_batches = [next(elements, None) for _ in replicas.local_devices]
        if replica_batches[-1] is None:
            return None
        arrays = tf.nest.map_structure(np.asarray, replica_batches)  # Views of TensorFlow's own, not copies.
        return replicas.put(arrays)

    return Feed(fetch)


class _JaxModel(Model):
    def __init__(self, spec: EstimatorSpec, config: RunConfig, devices: Sequence[Any]) -> None:
        self.spec = spec
        self._config = config
        self._lowered = Lowered(spec, config, len(devices))
        self._replicas = Replicas(devices, self._lowered.value)
        self._rate = tf.function(spec.learning_rate, input_signature=[tf.TensorSpec([], tf.int64)], autograph=False)
        hosts = sorted({device.process_index for device in devices})
        self._host = hosts.index(jax.process_index())
        self._hosts = len(hosts)

    def read(self, names: Iterable[str]) -> Arrays:
        return self._replicas.read(names)

    def write(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self._lowered.variables[name].assign(array)
        self._replicas.forget(arrays)

    def enter(self, phase: int, before: Step | None) -> Step:
        old_variables = dict(self._lowered.variables)
        old_programs = set(self._lowered.programs.values())
        step = self._lowered.enter(phase, before)
        new_variables = self._lowered.variables
        replaced = [name for name, variable in old_variables.items() if new_variables.get(name) is not variable]
        self._replicas.forget(replaced)
        self._replicas.drop(old_programs - set(self._lowered.programs.values()))
        return step

    def batches(
        self, input_fn: InputFn, batch_size: int, endless: bool, examples_seen: int = 0, phase: int = 0
    ) -> Iterator[Any]:
        dataset = specs.host_input(
            input_fn,
            self._config,
            batch_size,
            replicas=self._replicas.mesh.size,
            host=self._host,
            hosts=self._hosts,
            examples_seen=examples_seen,
            phase=phase,
        )
        return feed(dataset, self._replicas)

    def train(self, batches: Iterator[Any], first_step: int, steps: int) -> LoopSums:
        assert isinstance(batches, Feed)
        self._replicas.forget(self._lowered.total_names)  # They start again from zero.
        rates = (float(self._rate(step)) for step in range(first_step, first_step + steps))
        totals, waited = self._replicas.train(
            batches,
            rates,
            program_for=lambda batch: self._lowered.training(_replica_shapes(batch)),
            micro_batches=self._config.accumulation_steps,
            finish=self._lowered.finish(),
        )
        loss, metric, finite_steps = totals
        return LoopSums(
            loss=float(loss),
            metric=float(metric),
            finite_steps=int(finite_steps) // self._replicas.mesh.size,
            input_seconds=waited,
        )

    def update_statistics(self, batch: Any) -> None:
        features, _ = batch
        program = self._lowered.statistics(_replica_shapes(features))
        self._replicas.run(program, features)

    def _rows(self, array: Any) -> np.ndarray:
        """Returns the rows of all replicas as one batch on the host."""
        return np.concatenate(self._replicas.gather(array))

    def _forward(self, forward: Forward, features: Any) -> np.ndarray:
        program = self._lowered.inference(forward, _replica_shapes(features))
        [outputs] = self._replicas.run(program, features)
        return self._rows(outputs)

    def infer(self, batch: Any) -> tuple[np.ndarray, ...]:
        features, labels, weights = batch
        return self._forward(self.spec.infer, features), self._rows(labels), self._rows(weights)

    def predict(self, replica_features: Sequence[Mapping[str, np.ndarray]], forward: Forward) -> np.ndarray:
        local_replicas = len(self._replicas.local_devices)
        first = self._host * local_replicas
        features = self._replicas.put(replica_features[first : first + local_replicas])
        return self._forward(forward, features)


class JaxEngine(Engine):
    """Runs TensorFlow's step, lowered, under JAX. `jax_devices` are those of all hosts. Every shape must be static."""

    def __init__(self, devices: Devices, jax_devices: Sequence[Any]) -> None:
        self.devices = devices
        self._jax_devices = jax_devices
        self._replicas = Replicas(jax_devices)

    def build(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig) -> Model:
        return _JaxModel(model_fn(), config, self._jax_devices)

    def largest(self, value: float) -> float:
        return self._replicas.largest(value)

    @staticmethod
    def product(side: int, dtype: str) -> Callable[[], object]:
        matrix = jax.numpy.full((side, side), 0.5, dtype)
        return lambda: (matrix @ matrix).block_until_ready()

    def peak_memory(self) -> int | None:
        statistics = self._replicas.local_devices[0].memory_stats() or {}
        return statistics.get("peak_bytes_in_use")

    def start_trace(self, folder: str) -> Callable[[], None]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host that it measures.
        jax.profiler.start_trace(folder, profiler_options=options)
        return lambda: jax.profiler.stop_trace()
