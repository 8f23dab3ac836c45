"""Optimizers on TensorFlow's fused update kernels, with state that is saved by name."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import tensorflow as tf

_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_THE_SCALE = 2000


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """How one variable follows its gradient."""

    slots: ClassVar[tuple[str, ...]]
    momentum: float
    weight_decay: float

    @abc.abstractmethod
    def update(
        self,
        variable: tf.Variable,
        gradient: tf.Tensor,
        slots: Sequence[tf.Variable],
        rate: tf.Tensor,
        count: tf.Tensor,
        decays: bool,
    ) -> None:
        """Applies the `count`-th update, counted from 1."""

    def penalty(self, decayed: Sequence[tf.Variable]) -> tf.Tensor:
        """The part of the loss whose gradient `update` adds by itself."""
        return tf.constant(0.0)


class Nesterov(Rule):
    """Nesterov momentum with L2, as tensorflow/tpu has it."""

    slots = ("momentum",)

    def update(
        self,
        variable: tf.Variable,
        gradient: tf.Tensor,
        slots: Sequence[tf.Variable],
        rate: tf.Tensor,
        count: tf.Tensor,
        decays: bool,
    ) -> None:
        if decays and self.weight_decay:
            gradient += self.weight_decay * variable
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=slots[0].handle,
            lr=rate,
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

    def update(
        self,
        variable: tf.Variable,
        gradient: tf.Tensor,
        slots: Sequence[tf.Variable],
        rate: tf.Tensor,
        count: tf.Tensor,
        decays: bool,
    ) -> None:
        if decays and self.weight_decay:
            variable.assign_sub(rate * self.weight_decay * variable, read_value=False)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=slots[0].handle,
            v=slots[1].handle,
            beta1_power=tf.pow(self.momentum, count),
            beta2_power=tf.pow(self.BETA_2, count),
            lr=rate,
            beta1=self.momentum,
            beta2=self.BETA_2,
            epsilon=self.EPSILON,
            grad=gradient,
        )


class Optimizer:
    """A rule and its state for one set of variables. Create it in the strategy's scope."""

    def __init__(
        self, rule: Rule, variables: Mapping[str, tf.Variable], decayed: Collection[str], scales_loss: bool = False
    ) -> None:
        self._rule, self._variables, self._decayed = rule, dict(variables), decayed
        self._slots = {
            name: [tf.Variable(tf.zeros(variable.shape), trainable=False) for _ in rule.slots]
            for name, variable in variables.items()
        }
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE, trainable=False) if scales_loss else None

    @property
    def state(self) -> dict[str, tf.Variable]:
        """What a checkpoint must hold for training to go on. The loss scale is apart: it belongs to a device."""
        state = {"optimizer/updates": self._count}
        for name, slots in self._slots.items():
            state |= {f"optimizer/{name}/{kind}": slot for kind, slot in zip(self._rule.slots, slots, strict=True)}
        return state

    def penalty(self) -> tf.Tensor:
        return self._rule.penalty([variable for name, variable in self._variables.items() if name in self._decayed])

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        """Sums the replicas' gradients and updates the variables. Call it on each replica."""
        tf.distribute.get_replica_context().merge_call(self._apply, args=(list(gradients), rate))

    def _apply(self, strategy: tf.distribute.Strategy, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        extended = strategy.extended
        sums = extended.batch_reduce_to("SUM", list(zip(gradients, self._variables.values(), strict=True)))
        rate = strategy.experimental_local_results(rate)[0]
        count = tf.cast(self._count + 1, tf.float32)
        finite = scale = None
        if self.loss_scale is not None:
            local = (strategy.experimental_local_results(gradient)[0] for gradient in sums)
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(gradient)) for gradient in local])
            # An overflow is expected now and then. It moves no weight, and the scale is halved.
            scale, rate = tf.identity(self.loss_scale), tf.where(finite, rate, 0.0)
            due = tf.equal((self._count + 1) % _STEPS_TO_DOUBLE_THE_SCALE, 0)
            self.loss_scale.assign(tf.maximum(scale * tf.where(finite, tf.where(due, 2.0, 1.0), 0.5), 1.0))

        def update(variable: tf.Variable, gradient: tf.Tensor, slots: list[tf.Variable], decays: bool) -> None:
            if finite is not None:
                gradient = tf.where(finite, gradient / scale, 0.0)
            self._rule.update(variable, gradient, slots, rate, count, decays)

        for (name, variable), gradient in zip(self._variables.items(), sums, strict=True):
            extended.update(variable, update, args=(gradient, self._slots[name], name in self._decayed), group=False)
        self._count.assign_add(1)
