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
class UpdateContext:
    """What a rule is told about one update of one variable."""

    rate: tf.Tensor
    count: tf.Tensor  # The number of this update, from 1.
    decays: bool  # Whether this variable takes weight decay.


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """How one variable follows its gradient."""

    slots: ClassVar[tuple[str, ...]]  # The names in checkpoints of the state that it keeps for each variable.
    default_weight_decay: ClassVar[float] = 1e-4
    default_clip_norm: ClassVar[float] = 0.0
    default_schedule: ClassVar[str | None] = None
    decays_biases: ClassVar[bool] = True
    least_batch: ClassVar[int] = 1  # Below it, the default rate does not suit.
    rate_setting: ClassVar[str] = "base_learning_rate"  # The setting by which a user changes its rate.
    momentum: float
    weight_decay: float

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """Returns the peak rate at batch 256, which is then scaled linearly."""
        return 0.4 if trained == "head" else 0.1

    @staticmethod
    def fixed_recipe(batch: int) -> tuple[float, float] | None:
        """Returns a peak rate and the epochs of warm-up, or None for a rule whose rate is scaled from a base."""
        return None

    @abc.abstractmethod
    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, context: UpdateContext) -> None:
        """Moves the variable, and its slots."""

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        """Returns the L2 term of the reported loss, whose gradient `update` adds by itself."""
        return tf.constant(0.0)


def _to_three_digits(rate: float) -> float:
    return float(f"{rate:.3g}")


def _apply_momentum(variable: tf.Variable, slots: Slots, **options: object) -> None:
    tf.raw_ops.ResourceApplyMomentum(var=variable.handle, accum=slots[0].handle, **options)


class Nesterov(Rule):
    """Nesterov momentum with L2, as tensorflow/tpu has it."""

    slots = ("momentum",)

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, context: UpdateContext) -> None:
        if context.decays and self.weight_decay:
            gradient += self.weight_decay * variable
        _apply_momentum(variable, slots, lr=context.rate, grad=gradient, momentum=self.momentum, use_nesterov=True)

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        if not (decayed and self.weight_decay):
            return tf.constant(0.0)
        return self.weight_decay * tf.add_n([tf.nn.l2_loss(variable) for variable in decayed])


class AdamW(Rule):
    """Adam with decoupled weight decay (Loshchilov and Hutter)."""

    slots = ("adam_m", "adam_v")
    default_weight_decay = 0.05
    BETA_2 = 0.999
    EPSILON = 1e-8

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """Adam's best rate grows with the root of the batch, so linear scaling from batch 32 would overshoot."""
        rate = {"from scratch": 0.008, "head": 0.04, "top": 0.008, "all": 0.004}[trained]
        return _to_three_digits(rate * math.sqrt(min(32 / batch, 1.0)))

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, context: UpdateContext) -> None:
        if context.decays and self.weight_decay:
            variable.assign_sub(context.rate * self.weight_decay * variable, read_value=False)
        first_moment, second_moment = slots
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=first_moment.handle,
            v=second_moment.handle,
            beta1_power=tf.pow(self.momentum, context.count),
            beta2_power=tf.pow(self.BETA_2, context.count),
            lr=context.rate,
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
    default_schedule = "poly"
    decays_biases = False
    least_batch = 2000
    rate_setting = "poly_rate"
    TRUST_COEFFICIENT = 0.001

    @staticmethod
    def fixed_recipe(batch: int) -> tuple[float, float]:
        """Returns tensorflow/tpu's peak rate and epochs of warm-up for this batch."""
        if batch >= 65536:
            return 35.6, 40.0
        if batch >= 32768:
            return 32.0, 14.0
        if batch >= 16384:
            return 25.0, 5.0
        return 10.0, 5.0

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, context: UpdateContext) -> None:
        rate = context.rate
        if context.decays:
            weight_norm = _norm(variable)
            gradient_norm = _norm(gradient)
            trust_ratio = self.TRUST_COEFFICIENT * weight_norm / (gradient_norm + self.weight_decay * weight_norm)
            rate *= tf.where((weight_norm > 0) & (gradient_norm > 0), trust_ratio, 1.0)
            gradient += self.weight_decay * variable
        # The velocity holds the rate, as in the paper. A skipped step has the rate 0, and must still move nothing.
        moves = tf.cast(context.rate > 0, tf.float32)
        _apply_momentum(variable, slots, lr=moves, grad=rate * gradient, momentum=self.momentum)


class Lamb(Rule):
    """Adam with a rate for each layer (You et al., 2019). What takes no decay takes no scaling either, as in timm."""

    slots = ("lamb_m", "lamb_v")
    default_weight_decay = 0.02
    default_clip_norm = 1.0
    decays_biases = False
    BETA_2 = 0.999
    EPSILON = 1e-6

    @staticmethod
    def default_rate(batch: int, trained: Trained) -> float:
        """0.005 at batch 2,048, as in "ResNet strikes back", and scaled with the root of the batch."""
        peak = 0.005 * math.sqrt(batch / 2048)
        return _to_three_digits(peak * 256 / batch)  # Cancels the linear scaling that follows.

    def update(self, variable: tf.Variable, gradient: tf.Tensor, slots: Slots, context: UpdateContext) -> None:
        first_moment, second_moment = slots
        mean = self.momentum * first_moment + (1 - self.momentum) * gradient
        mean_square = self.BETA_2 * second_moment + (1 - self.BETA_2) * tf.square(gradient)
        first_moment.assign(mean, read_value=False)
        second_moment.assign(mean_square, read_value=False)
        # Each moment is divided by 1 - beta**count: Adam's bias correction.
        deviation = tf.sqrt(mean_square / (1 - tf.pow(self.BETA_2, context.count)))
        direction = mean / (deviation + self.EPSILON)
        direction /= 1 - tf.pow(self.momentum, context.count)
        rate = context.rate
        if context.decays:
            direction += self.weight_decay * variable
            weight_norm = _norm(variable)
            direction_norm = _norm(direction)
            rate *= tf.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)
        variable.assign_sub(rate * direction, read_value=False)


RULES: dict[str, type[Rule]] = {"momentum": Nesterov, "adamw": AdamW, "lars": Lars, "lamb": Lamb}
