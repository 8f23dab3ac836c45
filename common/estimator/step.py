"""One replica's training step, and its state. Every engine runs this one definition."""

from typing import Any

import tensorflow as tf

from resnet.common.devices import flops
from resnet.common.estimator.specs import EstimatorSpec, Features, RunConfig, TrainingPass
from resnet.common.optim.optimizers import Optimizer
from resnet.common.optim.weight_average import WeightAverage, per_replica


def replica_sum(shape: Any = ()) -> tf.Variable:
    """A variable that each replica adds to alone, and that reads as their sum."""
    return tf.Variable(tf.zeros(shape), **per_replica(tf.VariableAggregation.SUM))


class Step:
    """Trains the variables of one pass, with what can be taken over from the step `before` it.

    Create it in the engine's scope. A step is `whole`, or `accumulate` for each part and then `finish`.
    """

    def __init__(
        self, spec: EstimatorSpec, phase: int, config: RunConfig, replicas: int = 1, before: "Step | None" = None
    ) -> None:
        self._spec, self._config, self._replicas = spec, config, replicas
        self.training_pass: TrainingPass = spec.passes[phase]
        trained = {name: spec.variables[name] for name in self.training_pass.trained}
        self._trained = list(trained.values())
        self.average: WeightAverage | None = before.average if before else None
        if spec.average_decay and not before:
            self.average = WeightAverage({name: spec.variables[name] for name in moved_by(spec)}, spec.average_decay)
        if before and before.training_pass.trained == self.training_pass.trained:
            self.optimizer: Optimizer = before.optimizer
        else:
            options = (config.scales_loss, spec.rate_factors, spec.clip_norm, spec.constraints)
            self.optimizer = Optimizer(spec.rule, trained, spec.decayed, *options)
        self.totals = self._loss, self._metric, self._finite_steps = replica_sum(), replica_sum(), replica_sum()
        self.gradient_sums = [replica_sum(one.shape) for one in self._trained if config.accumulation_steps > 1]
        self.flops = 0.0  # Of all replicas; known once the step is traced.
        self.gradients = self._gradients  # An engine may compile this part by itself.
        self.over_replicas = lambda gradient: gradient  # For an engine that has no strategy to sum them.

    @property
    def state(self) -> dict[str, tf.Variable]:
        """What a checkpoint holds beside the model."""
        return self.optimizer.state | (self.average.state if self.average else {})

    def _gradients(self, features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
        batch_size = self._config.train_batch_size
        # Only trained variables are watched, so layers before the first of them get no backward pass.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self._trained)
            outputs = self.training_pass.forward(features)
            losses = self._spec.loss(labels, outputs)
            if self._spec.distillation_loss:
                labels, losses = self._spec.distillation_loss(features, labels, outputs, losses)
            loss = tf.reduce_sum(losses) / batch_size
            scaled = loss if self.optimizer.loss_scale is None else loss * self.optimizer.loss_scale
        self._loss.assign_add(loss)
        self._metric.assign_add(tf.reduce_sum(self._spec.train_metric(labels, outputs)) / batch_size)
        gradients = list(tape.gradient(scaled, self._trained))
        if not tf.executing_eagerly():
            self.flops = self._replicas * self._config.accumulation_steps * flops.behind(gradients, loss.device)
        return gradients

    def _update(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
        self._loss.assign_add(self.optimizer.penalty() / self._replicas)
        # Once the sum is not finite it stays so, which dates the fault without a trip to the host on every step.
        self._finite_steps.assign_add(tf.cast(tf.math.is_finite(self._loss), tf.float32))
        self.optimizer.apply(list(map(self.over_replicas, gradients)), rate)
        if self.average:
            self.average.update([*self.training_pass.trained, *self.training_pass.statistics])

    def whole(self, features: Features, labels: tf.Tensor, rate: tf.Tensor) -> None:
        self._update(self.gradients(features, labels), rate)

    def accumulate(self, features: Features, labels: tf.Tensor) -> None:
        for total, gradient in zip(self.gradient_sums, self.gradients(features, labels), strict=True):
            total.assign_add(gradient, read_value=False)

    def finish(self, rate: tf.Tensor) -> None:
        self._update([tf.identity(total) for total in self.gradient_sums], rate)
        for total in self.gradient_sums:
            total.assign(tf.zeros(total.shape), read_value=False)

    def reset(self) -> None:
        for total in self.totals:
            total.assign(0.0)


def moved_by(spec: EstimatorSpec) -> list[str]:
    """The variables that any pass changes."""
    moved = {name for one in spec.passes for name in (*one.trained, *one.statistics)}
    return [name for name in spec.variables if name in moved]
