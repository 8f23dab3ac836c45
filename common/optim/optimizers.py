"""Applies an update rule on every replica, with state that is saved by name."""

from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from resnet.common.optim.rules import Rule, Step

LOSS_SCALE = "optimizer/loss_scale"  # It belongs to a device, so a run resumes without it.
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_THE_SCALE = 2000


class Optimizer:
    """A rule and its state for one set of variables. Create it in the strategy's scope.

    `rate_factors` multiplies the rate of the variables that it names. `clip_norm` limits the norm of all gradients.
    `constraints` replace the values of the variables that they name after each update.
    """

    def __init__(
        self,
        rule: Rule,
        variables: Mapping[str, tf.Variable],
        decayed: Collection[str],
        scales_loss: bool = False,
        rate_factors: Mapping[str, float] | None = None,
        clip_norm: float = 0.0,
        constraints: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] | None = None,
    ) -> None:
        self._constraints = constraints or {}
        self._rule, self._variables, self._decayed = rule, dict(variables), decayed
        self._rate_factors, self._clip_norm = rate_factors or {}, clip_norm
        self._slots = {
            name: [tf.Variable(tf.zeros(variable.shape), trainable=False) for _ in rule.slots]
            for name, variable in variables.items()
        }
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE, trainable=False) if scales_loss else None

    @property
    def state(self) -> dict[str, tf.Variable]:
        """What a checkpoint holds for training to go on."""
        state = {"optimizer/updates": self._count} | ({} if self.loss_scale is None else {LOSS_SCALE: self.loss_scale})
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
        local = [strategy.experimental_local_results(gradient)[0] for gradient in sums]
        finite = divisor = None
        if self.loss_scale is not None:
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(gradient)) for gradient in local])
            # An overflow is expected now and then. It moves no weight, and the scale is halved.
            divisor, rate = tf.identity(self.loss_scale), tf.where(finite, rate, 0.0)
            due = tf.equal((self._count + 1) % _STEPS_TO_DOUBLE_THE_SCALE, 0)
            self.loss_scale.assign(tf.maximum(divisor * tf.where(finite, tf.where(due, 2.0, 1.0), 0.5), 1.0))
        if self._clip_norm:
            divisor = tf.maximum(1.0 if divisor is None else divisor, tf.linalg.global_norm(local) / self._clip_norm)

        def update(variable: tf.Variable, gradient: tf.Tensor, slots: list[tf.Variable], name: str) -> None:
            if divisor is not None:
                gradient /= divisor
            if finite is not None:
                gradient = tf.where(finite, gradient, 0.0)
            factor = self._rate_factors.get(name, 1.0)
            step = Step(rate if factor == 1 else rate * factor, count, name in self._decayed)
            self._rule.update(variable, gradient, slots, step)
            if name in self._constraints:
                variable.assign(self._constraints[name](variable.read_value()), read_value=False)

        for (name, variable), gradient in zip(self._variables.items(), sums, strict=True):
            extended.update(variable, update, args=(gradient, self._slots[name], name), group=False)
        self._count.assign_add(1)
