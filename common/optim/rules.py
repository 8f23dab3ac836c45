"""The optimizers: how each moves one variable, and its defaults. A class in RULES is all that one needs."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from resnet.common.base.runtime import tf

Trained = Literal["from scratch", "head", "top", "all"]  # The last three are what a fine-tuning run trains.
Slots = Sequence["tf.Variable"]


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
    default_weight_decay: ClassVar[float] = 1e-4
    default_clip_norm: ClassVar[float] = 0.0
    default_schedule: ClassVar[str | None] = None
    decays_biases: ClassVar[bool] = True
    least_batch: ClassVar[int] = 1  # Below it, the default rate does not suit.
    rate_setting: ClassVar[str] = "base_learning_rate"
    momentum: float
    weight_decay: float

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """The peak at batch 256, which is then scaled linearly."""
        return 0.4 if trained == "head" else 0.1

    @staticmethod
    def own_recipe(batch: int) -> tuple[float, float] | None:
        """A peak rate and the epochs of warm-up, for a rule whose rate is not scaled from a base."""
        return None

    @abc.abstractmethod
    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        """Moves the variable, and its slots."""

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        """The part of the loss whose gradient `update` adds by itself."""
        return tf.constant(0.0)


def _with_momentum(variable: tf.Variable, slots: Slots, **options: object) -> None:
    tf.raw_ops.ResourceApplyMomentum(var=variable.handle, accum=slots[0].handle, **options)


class Nesterov(Rule):
    """Nesterov momentum with L2, as tensorflow/tpu has it."""

    slots = ("momentum",)

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        if step.decays and self.weight_decay:
            gradient += self.weight_decay * variable
        _with_momentum(variable, slots, lr=step.rate, grad=gradient, momentum=self.momentum, use_nesterov=True)

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        if not (decayed and self.weight_decay):
            return tf.constant(0.0)
        return self.weight_decay * tf.add_n([tf.nn.l2_loss(variable) for variable in decayed])


class AdamW(Rule):
    """Adam with decoupled weight decay (Loshchilov and Hutter)."""

    slots = ("adam_m", "adam_v")
    default_weight_decay = 0.05
    BETA_2, EPSILON = 0.999, 1e-8

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """Adam's best rate grows with the root of the batch, so linear scaling from batch 32 would overshoot."""
        rate = {"from scratch": 0.008, "head": 0.04, "top": 0.008, "all": 0.004}[trained]
        return float(f"{rate * math.sqrt(min(32 / batch, 1.0)):.3g}")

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
    default_schedule, decays_biases, least_batch, rate_setting = "poly", False, 2000, "poly_rate"
    TRUST = 0.001

    @staticmethod
    def own_recipe(batch: int) -> tuple[float, float]:
        """tensorflow/tpu's."""
        recipes = ((65536, 35.6, 40.0), (32768, 32.0, 14.0), (16384, 25.0, 5.0), (0, 10.0, 5.0))
        return next((peak, epochs) for least, peak, epochs in recipes if batch >= least)

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, step: Step) -> None:
        rate = step.rate
        if step.decays:
            size, slope = _norm(variable), _norm(gradient)
            trust = self.TRUST * size / (slope + self.weight_decay * size)
            rate *= tf.where((size > 0) & (slope > 0), trust, 1.0)
            gradient += self.weight_decay * variable
        # The velocity holds the rate, as in the paper. A skipped step has the rate 0, and must still move nothing.
        moves = tf.cast(step.rate > 0, tf.float32)
        _with_momentum(variable, slots, lr=moves, grad=rate * gradient, momentum=self.momentum)


class Lamb(Rule):
    """Adam with a rate for each layer (You et al., 2019). What takes no decay takes no scaling either, as in timm."""

    slots = ("lamb_m", "lamb_v")
    default_weight_decay, default_clip_norm, decays_biases = 0.02, 1.0, False
    BETA_2, EPSILON = 0.999, 1e-6

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """0.005 at batch 2,048, as in "ResNet strikes back", and scaled with the root of the batch."""
        return float(f"{0.005 * math.sqrt(batch / 2048) * 256 / batch:.3g}")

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


RULES: dict[str, type[Rule]] = {"momentum": Nesterov, "adamw": AdamW, "lars": Lars, "lamb": Lamb}
