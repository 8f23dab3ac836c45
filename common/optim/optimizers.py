"""Applies an update rule on every replica, with state that is saved by name."""

from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from resnet.common.optim.rules import Rule, UpdateContext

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
        self._rule = rule
        self._variables = dict(variables)
        self._decayed = decayed
        self._rate_factors = rate_factors or {}
        self._clip_norm = clip_norm
        self._constraints = constraints or {}
        self._slots: dict[str, list[tf.Variable]] = {}
        for name, variable in variables.items():
            self._slots[name] = [tf.Variable(tf.zeros(variable.shape), trainable=False) for _ in rule.slots]
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE, trainable=False) if scales_loss else None

    @property
    def state(self) -> dict[str, tf.Variable]:
        """What a checkpoint holds for training to go on."""
        state = {"optimizer/updates": self._count}
        if self.loss_scale is not None:
            state[LOSS_SCALE] = self.loss_scale
        for name, slots in self._slots.items():
            for slot_name, slot in zip(self._rule.slots, slots, strict=True):
                state[f"optimizer/{name}/{slot_name}"] = slot
        return state

    def penalty(self) -> tf.Tensor:
        """Returns the L2 term of the loss, which is 0 for a rule that decays the weights in another way."""
        decayed = [variable for name, variable in self._variables.items() if name in self._decayed]
        return self._rule.penalty(decayed)

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        """LoopSums the replicas' gradients and updates the variables. Call it on each replica."""
        tf.distribute.get_replica_context().merge_call(self._apply, args=(list(gradients), rate))

    def _apply(self, strategy: tf.distribute.Strategy, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        gradients_and_variables = list(zip(gradients, self._variables.values(), strict=True))
        summed_gradients = strategy.extended.batch_reduce_to("SUM", gradients_and_variables)
        rate = strategy.experimental_local_results(rate)[0]
        count = tf.cast(self._count + 1, tf.float32)
        first_replicas_copies = [strategy.experimental_local_results(gradient)[0] for gradient in summed_gradients]
        all_finite = None
        divisor = None  # One division both undoes the loss scale and clips the norm.
        if self.loss_scale is not None:
            each_finite = [tf.reduce_all(tf.math.is_finite(gradient)) for gradient in first_replicas_copies]
            all_finite = tf.reduce_all(each_finite)
            divisor = tf.identity(self.loss_scale)
            # An overflow is expected now and then. It moves no weight, and the scale is halved.
            rate = tf.where(all_finite, rate, 0.0)
            self.loss_scale.assign(self._next_loss_scale(divisor, all_finite))
        if self._clip_norm:
            clip_divisor = tf.linalg.global_norm(first_replicas_copies) / self._clip_norm
            divisor = tf.maximum(1.0 if divisor is None else divisor, clip_divisor)

        def update(variable: tf.Variable, gradient: tf.Tensor, slots: list[tf.Variable], name: str) -> None:
            if divisor is not None:
                gradient /= divisor
            if all_finite is not None:
                gradient = tf.where(all_finite, gradient, 0.0)
            factor = self._rate_factors.get(name, 1.0)
            variable_rate = rate if factor == 1 else rate * factor
            context = UpdateContext(rate=variable_rate, count=count, decays=name in self._decayed)
            self._rule.update(variable, gradient, slots, context)
            if name in self._constraints:
                constrained = self._constraints[name](variable.read_value())
                variable.assign(constrained, read_value=False)

        for (name, variable), gradient in zip(self._variables.items(), summed_gradients, strict=True):
            strategy.extended.update(variable, update, args=(gradient, self._slots[name], name), group=False)
        self._count.assign_add(1)

    def _next_loss_scale(self, scale: tf.Tensor, all_finite: tf.Tensor) -> tf.Tensor:
        """Returns the scale halved after an overflow, doubled at regular steps, and never below 1."""
        doubles = tf.equal((self._count + 1) % _STEPS_TO_DOUBLE_THE_SCALE, 0)
        growth = tf.where(doubles, 2.0, 1.0)
        factor = tf.where(all_finite, growth, 0.5)
        return tf.maximum(scale * factor, 1.0)
