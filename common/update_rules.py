"""How each optimizer moves one variable, on TensorFlow's fused kernels where there is one."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import tensorflow as tf

Slots = Sequence[tf.Variable]


@dataclasses.dataclass(frozen=True)
class Step:
    """`count` numbers the updates from 1. `decays` says whether this variable takes weight decay."""

    rate: tf.Tensor
    count: tf.Tensor
    decays: bool


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """How one variable follows its gradient."""

    slots: ClassVar[tuple[str, ...]]
    momentum: float
    weight_decay: float

    @abc.abstractmethod
    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        """Moves the variable, and its slots."""

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        """The part of the loss whose gradient `update` adds by itself."""
        return tf.constant(0.0)


class Nesterov(Rule):
    """Nesterov momentum with L2, as tensorflow/tpu has it."""

    slots = ("momentum",)

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        if step.decays and self.weight_decay:
            gradient += self.weight_decay * variable
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=slots[0].handle,
            lr=step.rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=True,
        )

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        if not (decayed and self.weight_decay):
            return tf.constant(0.0)
        return self.weight_decay * tf.add_n([tf.nn.l2_loss(variable) for variable in decayed])


class AdamW(Rule):
    """Adam with decoupled weight decay (Loshchilov and Hutter)."""

    slots = ("adam_m", "adam_v")
    BETA_2, EPSILON = 0.999, 1e-8

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        if step.decays and self.weight_decay:
            variable.assign_sub(step.rate * self.weight_decay * variable, read_value=False)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=slots[0].handle,
            v=slots[1].handle,
            beta1_power=tf.pow(self.momentum, step.count),
            beta2_power=tf.pow(self.BETA_2, step.count),
            lr=step.rate,
            beta1=self.momentum,
            beta2=self.BETA_2,
            epsilon=self.EPSILON,
            grad=gradient,
        )


def _norm(values: tf.Tensor | tf.Variable) -> tf.Tensor:
    return tf.sqrt(2.0 * tf.nn.l2_loss(values))


class Lars(Rule):
    """Momentum with a rate for each layer (You et al., 2017). What takes no decay takes no scaling either."""

    slots = ("lars_velocity",)
    TRUST = 0.001

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        rate = step.rate
        if step.decays:
            size, slope = _norm(variable), _norm(gradient)
            trust = self.TRUST * size / (slope + self.weight_decay * size)
            rate *= tf.where((size > 0) & (slope > 0), trust, 1.0)
            gradient += self.weight_decay * variable
        # The velocity holds the rate, as in the paper. A skipped step has the rate 0, and must still move nothing.
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=slots[0].handle,
            lr=tf.cast(step.rate > 0, tf.float32),
            grad=rate * gradient,
            momentum=self.momentum,
        )


class Lamb(Rule):
    """Adam with a rate for each layer (You et al., 2019). What takes no decay takes no scaling either, as in timm."""

    slots = ("lamb_m", "lamb_v")
    BETA_2, EPSILON = 0.999, 1e-6

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        mean = self.momentum * slots[0] + (1 - self.momentum) * gradient
        square = self.BETA_2 * slots[1] + (1 - self.BETA_2) * tf.square(gradient)
        slots[0].assign(mean, read_value=False)
        slots[1].assign(square, read_value=False)
        deviation = tf.sqrt(square / (1 - tf.pow(self.BETA_2, step.count)))
        direction, rate = mean / (deviation + self.EPSILON) / (1 - tf.pow(self.momentum, step.count)), step.rate
        if step.decays:
            direction += self.weight_decay * variable
            size, length = _norm(variable), _norm(direction)
            rate *= tf.where((size > 0) & (length > 0), size / length, 1.0)
        variable.assign_sub(rate * direction, read_value=False)
