"""The inner, compiled loop: several training steps for one call from Python."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from resnet.common import flops
from resnet.common.optimizers import Optimizer
from resnet.common.specs import EstimatorSpec, Features, Phase, RunConfig
from resnet.common.weight_average import WeightAverage


@dataclasses.dataclass(frozen=True)
class LoopResult:
    """Sums over the steps of one call. `finite_steps` counts those before the first loss that was not finite."""

    loss: float
    metric: float
    finite_steps: int
    input_seconds: float


def replica_sum(shape: Any = (), dtype: tf.DType = tf.float32) -> tf.Variable:
    """A variable that each replica adds to alone, and that reads as their sum."""
    return tf.Variable(
        tf.zeros(shape, dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


class TrainLoop:
    """Trains the variables of one phase. `optimizer` is an earlier phase's, for the same variables."""

    def __init__(
        self,
        spec: EstimatorSpec,
        phase: Phase,
        config: RunConfig,
        optimizer: Optimizer | None = None,
        average: WeightAverage | None = None,
    ) -> None:
        self._spec, self._phase, self._config = spec, phase, config
        trained = {name: spec.variables[name] for name in phase.trained}
        self._trained = list(trained.values())
        self.average = average or WeightAverage(spec, config.strategy)
        with config.strategy.scope():
            self.optimizer = optimizer or Optimizer(
                spec.rule,
                trained,
                spec.decayed,
                config.scales_loss,
                spec.rate_factors,
                spec.clip_norm,
                spec.constraints,
            )
            self._loss, self._metric, self._finite_steps = replica_sum(), replica_sum(), replica_sum()
            accumulates = config.accumulation_steps > 1
            self._gradient_sums = [replica_sum(variable.shape) for variable in self._trained if accumulates]
        self.flops_per_step = 0.0  # Of all replicas; known once the step is traced.
        self._gradients = self._compute_gradients
        self._replica_step, self._replica_part = self.step, self._accumulate
        self._is_one_call = config.strategy is tf.distribute.get_strategy()  # No strategy, and so one replica.
        if config.jit_compile and (accumulates or not self._is_one_call):
            # Replicas cannot meet inside an XLA cluster, so the update stays outside it.
            self._gradients = tf.function(self._compute_gradients, jit_compile=True, autograph=False)
        if self._is_one_call:
            self._replica_step = tf.function(self.step, jit_compile=config.jit_compile, autograph=False)
            self._replica_part = tf.function(self._accumulate, autograph=False)
        self._compiled = tf.function(self._loop, autograph=False)

    def _compute_gradients(self, features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
        batch_size = self._config.train_batch_size
        # Only trained variables are watched, so layers before the first of them get no backward pass.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self._trained)
            outputs = self._phase.forward(features)
            loss = tf.reduce_sum(self._spec.loss(labels, outputs)) / batch_size
            scaled = loss if self.optimizer.loss_scale is None else loss * self.optimizer.loss_scale
        self._loss.assign_add(loss)
        self._metric.assign_add(tf.reduce_sum(self._spec.train_metric(labels, outputs)) / batch_size)
        gradients = list(tape.gradient(scaled, self._trained))
        if not tf.executing_eagerly():
            passes = self._config.strategy.num_replicas_in_sync * self._config.accumulation_steps
            self.flops_per_step = passes * flops.behind(gradients, loss.device)
        return gradients

    def _update(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
        self._loss.assign_add(self.optimizer.penalty() / self._config.strategy.num_replicas_in_sync)
        # Once the sum is not finite it stays so, which dates the fault without a trip to the host on every step.
        self._finite_steps.assign_add(tf.cast(tf.math.is_finite(self._loss), tf.float32))
        self.optimizer.apply(gradients, rate)
        self.average.update([*self._phase.trained, *self._phase.moving_averages])

    def step(self, features: Features, labels: tf.Tensor, rate: tf.Tensor) -> None:
        """One replica's part of a step without accumulation."""
        self._update(self._gradients(features, labels), rate)

    def _accumulate(self, features: Features, labels: tf.Tensor) -> None:
        for total, gradient in zip(self._gradient_sums, self._gradients(features, labels), strict=True):
            total.assign_add(gradient, read_value=False)

    def _update_from_sums(self, rate: tf.Tensor) -> None:
        self._update([tf.identity(total) for total in self._gradient_sums], rate)
        for total in self._gradient_sums:
            total.assign(tf.zeros(total.shape), read_value=False)

    @property
    def totals(self) -> tuple[tf.Variable, ...]:
        """What the steps add to, the loss first."""
        return self._loss, self._metric, self._finite_steps

    def _reset(self) -> None:
        for total in self.totals:
            total.assign(0.0)

    def _loop(self, iterator: Iterator[Any], first: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, ...]:
        strategy, parts = self._config.strategy, self._config.accumulation_steps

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
            return index + 1, waited + on_next_batch(self._replica_part)

        def whole_step(step: tf.Tensor, waited: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rate = self._spec.learning_rate(step)
            if parts == 1:
                return step + 1, waited + on_next_batch(self._replica_step, rate)
            _, waited = tf.while_loop(lambda index, _: index < parts, part_of_step, (0, waited), parallel_iterations=1)
            strategy.run(self._update_from_sums, args=(rate,))
            return step + 1, waited

        strategy.run(self._reset)
        start = (first, tf.constant(0.0, tf.float64))
        _, waited = tf.while_loop(lambda step, _: step < end, whole_step, start, parallel_iterations=1)
        finite_steps = self._finite_steps.read_value() // strategy.num_replicas_in_sync
        return self._loss.read_value(), self._metric.read_value(), finite_steps, waited

    def run(self, iterator: Iterator[Any], first_step: int, steps: int) -> LoopResult:
        bounds = tf.constant(first_step, tf.int64), tf.constant(first_step + steps, tf.int64)
        loss, metric, finite_steps, waited = self._compiled(iterator, *bounds)
        return LoopResult(float(loss), float(metric), int(finite_steps), float(waited))
