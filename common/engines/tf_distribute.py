"""The engine of tf.distribute. Its compiled loop makes several training steps for one call from Python."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

from resnet.common.base import machine
from resnet.common.devices import distribution
from resnet.common.devices.facts import Devices
from resnet.common.estimator import specs
from resnet.common.estimator.engine import Engine, Model, Sums
from resnet.common.estimator.specs import EstimatorSpec, Features, Forward, InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.storage.checkpoints import Arrays


@contextlib.contextmanager
def _untuned_devices(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Each replica has an iterator of its own, which no public option reaches. A TPU's is left as it is."""
    make = multi_device_iterator_ops._create_device_dataset
    if not isinstance(strategy, tf.distribute.TPUStrategy):
        multi_device_iterator_ops._create_device_dataset = lambda *arguments: specs.untuned(make(*arguments))
    try:
        yield
    finally:
        multi_device_iterator_ops._create_device_dataset = make


def _with_end_marks(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """After an evaluation's batches, others of negative weight without end.

    Asking a distributed iterator whether it has ended would bring every replica's batch to the first device.
    """

    def mark(_: tf.Tensor) -> tuple[Any, ...]:
        *rest, weights = tf.nest.map_structure(lambda one: tf.zeros(one.shape, one.dtype), dataset.element_spec)
        return *rest, weights - 1

    return dataset.concatenate(tf.data.Dataset.range(1).map(mark).cache().repeat())


class _Loop:
    def __init__(self, step: Step, spec: EstimatorSpec, config: RunConfig, strategy: tf.distribute.Strategy) -> None:
        self._step, self._spec, self._parts, self._strategy = step, spec, config.accumulation_steps, strategy
        self._whole, self._part = step.whole, step.accumulate
        self._is_one_call = strategy is tf.distribute.get_strategy()  # No strategy, and so one replica.
        if config.jit_compile and (self._parts > 1 or not self._is_one_call):
            # Replicas cannot meet inside an XLA cluster, so the update stays outside it.
            step.gradients = tf.function(step.gradients, jit_compile=True, autograph=False)
        if self._is_one_call:
            self._whole = tf.function(step.whole, jit_compile=config.jit_compile, autograph=False)
            self._part = tf.function(step.accumulate, autograph=False)
        self.steps = tf.function(self._steps, autograph=False)
        self.forward = tf.function(self._forward, autograph=False)

    def _forward(self, features: Features, labels: tf.Tensor) -> Any:
        return self._strategy.run(self._step.training_pass.forward, args=(features,))

    def _steps(self, iterator: Iterator[Any], first: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, ...]:
        strategy, parts = self._strategy, self._parts

        def on_next_batch(function: Any, *more: tf.Tensor) -> tf.Tensor:
            """Returns the seconds waited."""
            asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                batch = next(iterator)
            with tf.control_dependencies(tf.nest.flatten(strategy.experimental_local_results(batch))):
                seconds = tf.timestamp() - asked
            # On a CPU, work on the weights alone would queue before the fetch, and be taken for waiting.
            with tf.control_dependencies([seconds] if self._is_one_call else []):
                strategy.run(function, args=(*batch, *more))
            return seconds

        def part_of_step(index: tf.Tensor, waited: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, waited + on_next_batch(self._part)

        def whole_step(step: tf.Tensor, waited: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rate = self._spec.learning_rate(step)
            if parts == 1:
                return step + 1, waited + on_next_batch(self._whole, rate)
            _, waited = tf.while_loop(lambda index, _: index < parts, part_of_step, (0, waited), parallel_iterations=1)
            strategy.run(self._step.finish, args=(rate,))
            return step + 1, waited

        strategy.run(self._step.reset)
        start = (first, tf.constant(0.0, tf.float64))
        _, waited = tf.while_loop(lambda step, _: step < end, whole_step, start, parallel_iterations=1)
        loss, metric, finite_steps = (total.read_value() for total in self._step.totals)
        return loss, metric, finite_steps // strategy.num_replicas_in_sync, waited


class _Model(Model):
    def __init__(self, spec: EstimatorSpec, config: RunConfig, strategy: tf.distribute.Strategy) -> None:
        self.spec, self._config, self._strategy = spec, config, strategy
        self._variables = {**spec.variables, **spec.unsaved}
        self._compiled: dict[Forward, Any] = {}

    def read(self, names: Iterable[str]) -> Arrays:
        return {name: np.asarray(self._variables[name].numpy()) for name in names}

    def write(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self._variables[name].assign(array)

    def enter(self, phase: int, before: Step | None) -> Step:
        with self._strategy.scope():
            step = Step(self.spec, phase, self._config, self._strategy.num_replicas_in_sync, before)
        self._variables = {**self.spec.variables, **self.spec.unsaved, **step.state}
        self.loop = _Loop(step, self.spec, self._config, self._strategy)
        return step

    def batches(self, input_fn: InputFn, batch_size: int, endless: bool, **position: int) -> Iterator[Any]:
        strategy = self._strategy
        is_marked = not endless and strategy.num_replicas_in_sync > 1

        def for_host(context: tf.distribute.InputContext) -> tf.data.Dataset:
            place = {"replicas": context.num_replicas_in_sync, "hosts": context.num_input_pipelines, **position}
            dataset = specs.host_input(input_fn, self._config, batch_size, host=context.input_pipeline_id, **place)
            dataset = _with_end_marks(dataset) if is_marked else dataset
            # Declared endless, or the workers would ask each other on every step whether any has data left.
            declared = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            return dataset.apply(declared) if endless or is_marked else dataset

        def is_real(batch: Any) -> bool:
            return bool(strategy.experimental_local_results(batch[2])[0].numpy()[0] >= 0)

        with _untuned_devices(strategy):
            iterator = iter(strategy.distribute_datasets_from_function(for_host))
        if is_marked:
            return itertools.takewhile(is_real, iterator)
        return iterator if endless else specs.until_the_end(iterator)

    def train(self, batches: Iterator[Any], first_step: int, steps: int) -> Sums:
        bounds = tf.constant(first_step, tf.int64), tf.constant(first_step + steps, tf.int64)
        loss, metric, finite_steps, waited = self.loop.steps(batches, *bounds)
        return Sums(float(loss), float(metric), int(finite_steps), float(waited))

    def update_statistics(self, batch: Any) -> None:
        self.loop.forward(*batch)

    def on_replicas(self, forward: Forward) -> Any:
        """Compiles it once. The function gathers its outputs, and whatever else it is given."""
        if forward not in self._compiled:
            inner = tf.function(forward, jit_compile=True, autograph=False) if self._config.jit_compile else forward

            def gathered(features: Any, *rest: Any) -> Any:  # Not a lambda: TPUStrategy names a scope after it.
                return [self._strategy.gather(one, 0) for one in (self._strategy.run(inner, args=(features,)), *rest)]

            options = {"autograph": False, "reduce_retracing": not self._config.static_shapes}
            self._compiled[forward] = tf.function(gathered, **options)
        return self._compiled[forward]

    def infer(self, batch: Any) -> tuple[np.ndarray, ...]:
        return tuple(one.numpy() for one in self.on_replicas(self.spec.infer)(*batch))

    def predict(self, shares: Sequence[Mapping[str, np.ndarray]], forward: Forward) -> np.ndarray:
        def share(context: Any) -> Features:
            return {key: tf.constant(value) for key, value in shares[context.replica_id_in_sync_group].items()}

        features = self._strategy.experimental_distribute_values_from_function(share)
        return np.asarray(self.on_replicas(forward)(features)[0])


class TensorFlowEngine(Engine):
    """Without arguments, it is this CPU as one replica."""

    def __init__(self, devices: Devices | None = None, strategy: tf.distribute.Strategy | None = None) -> None:
        self.devices = devices or Devices("CPU", 1, machine.total_memory())
        self._strategy = strategy or tf.distribute.get_strategy()

    def build(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig) -> Model:
        with self._strategy.scope():
            return _Model(model_fn(), config, self._strategy)

    def largest(self, value: float) -> float:
        return distribution.largest(self._strategy, value)

    @staticmethod
    def product(side: int, dtype: str) -> Callable[[], object]:
        matrix = tf.fill([side, side], tf.constant(0.5, dtype))  # On the first GPU, if there is one.
        return lambda: tf.matmul(matrix, matrix)[0, 0].numpy()  # Reading a value waits for a GPU.

    def peak_memory(self) -> int | None:
        kind = self.devices.kind
        try:
            return None if kind == "CPU" else int(tf.config.experimental.get_memory_info(f"{kind}:0")["peak"])
        except (ValueError, tf.errors.OpError):
            return None

    def start_trace(self, folder: str) -> Callable[[], None]:
        tf.profiler.experimental.start(folder)
        return tf.profiler.experimental.stop
