"""One replica's training step, and its state. Every engine runs this one definition."""

from typing import Any

import tensorflow as tf

from resnet.common.devices import flops
from resnet.common.estimator.specs import EstimatorSpec, Features, RunConfig, TrainingPass
from resnet.common.optim.optimizers import Optimizer
from resnet.common.optim.weight_average import WeightAverage, per_replica


def _replica_sum(shape: Any = ()) -> tf.Variable:
    """Returns a variable that each replica adds to alone, and that reads as their sum."""
    return tf.Variable(tf.zeros(shape), **per_replica(tf.VariableAggregation.SUM))


def _changed_variables(spec: EstimatorSpec) -> dict[str, tf.Variable]:
    """Returns the variables that any pass changes, in the spec's order."""
    names: set[str] = set()
    for training_pass in spec.passes:
        names.update(training_pass.trained, training_pass.statistics)
    return {name: variable for name, variable in spec.variables.items() if name in names}


class Step:
    """Trains the variables of one pass, with what can be taken over from the step `before` it.

    Create it in the engine's scope. A step is `whole`, or `accumulate` for each micro-batch and then `finish`.
    """

    def __init__(
        self, spec: EstimatorSpec, phase: int, config: RunConfig, replicas: int = 1, before: "Step | None" = None
    ) -> None:
        self._spec = spec
        self._config = config
        self._replicas = replicas
        self.training_pass: TrainingPass = spec.passes[phase]
        trained = {name: spec.variables[name] for name in self.training_pass.trained}
        self._trained = list(trained.values())

        self.average: WeightAverage | None = None
        if before:
            self.average = before.average
        elif spec.average_decay:
            self.average = WeightAverage(_changed_variables(spec), spec.average_decay)

        if before and before.training_pass.trained == self.training_pass.trained:
            self.optimizer: Optimizer = before.optimizer
        else:
            self.optimizer = Optimizer(
                spec.rule,
                trained,
                spec.decayed,
                scales_loss=config.scales_loss,
                rate_factors=spec.rate_factors,
                clip_norm=spec.clip_norm,
                constraints=spec.constraints,
            )

        self._loss = _replica_sum()
        self._metric = _replica_sum()
        self._finite_steps = _replica_sum()
        self.totals = (self._loss, self._metric, self._finite_steps)  # Over the steps since the last `reset`.
        self.gradient_sums: list[tf.Variable] = []  # Over the micro-batches of one step.
        if config.accumulation_steps > 1:
            self.gradient_sums = [_replica_sum(variable.shape) for variable in self._trained]
        self.flops = 0.0  # Of all replicas; known once the step is traced.

        # An engine may replace these two: the first to compile it by itself, the second if it has no strategy to sum.
        self.gradients = self._gradients
        self.sum_over_replicas = lambda gradient: gradient

    @property
    def state(self) -> dict[str, tf.Variable]:
        """What a checkpoint holds beside the model."""
        return self.optimizer.state | (self.average.state if self.average else {})

    def _gradients(self, features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
        """Returns this replica's gradients for one batch, and adds its loss and its metric to the totals."""
        batch_size = self._config.train_batch_size
        # Only trained variables are watched, so layers before the first of them get no backward pass.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self._trained)
            outputs = self.training_pass.forward(features)
            losses = self._spec.loss(labels, outputs)
            if self._spec.distillation_loss:
                labels, losses = self._spec.distillation_loss(features, labels, outputs, losses)
            loss = tf.reduce_sum(losses) / batch_size
            scaled_loss = loss if self.optimizer.loss_scale is None else loss * self.optimizer.loss_scale
        self._loss.assign_add(loss)
        metric_values = self._spec.train_metric(labels, outputs)
        self._metric.assign_add(tf.reduce_sum(metric_values) / batch_size)
        gradients = list(tape.gradient(scaled_loss, self._trained))
        if not tf.executing_eagerly():
            micro_batch_flops = flops.needed_for(gradients, loss.device)
            self.flops = self._replicas * self._config.accumulation_steps * micro_batch_flops
        return gradients

    def _update(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> None:
        self._loss.assign_add(self.optimizer.penalty() / self._replicas)
        # Once the sum is not finite it stays so, which dates the fault without a trip to the host on every step.
        self._finite_steps.assign_add(tf.cast(tf.math.is_finite(self._loss), tf.float32))
        self.optimizer.apply([self.sum_over_replicas(gradient) for gradient in gradients], rate)
        if self.average:
            self.average.update([*self.training_pass.trained, *self.training_pass.statistics])

    def whole(self, features: Features, labels: tf.Tensor, rate: tf.Tensor) -> None:
        """Makes a step on one batch."""
        self._update(self.gradients(features, labels), rate)

    def accumulate(self, features: Features, labels: tf.Tensor) -> None:
        """Adds the gradients of one micro-batch to `gradient_sums`."""
        gradients = self.gradients(features, labels)
        for total, gradient in zip(self.gradient_sums, gradients, strict=True):
            total.assign_add(gradient, read_value=False)

    def finish(self, rate: tf.Tensor) -> None:
        """Makes a step with the accumulated gradients, and clears them."""
        self._update([tf.identity(total) for total in self.gradient_sums], rate)
        for total in self.gradient_sums:
            total.assign(tf.zeros(total.shape), read_value=False)

    def reset(self) -> None:
        """Clears the totals."""
        for total in self.totals:
            total.assign(0.0)
