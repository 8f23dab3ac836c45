"""The exponential moving average (EMA) of what a run trains."""

from collections.abc import Collection, Mapping

import tensorflow as tf

from resnet.common.storage.checkpoints import AVERAGE

_UPDATES = "optimizer/average_updates"


def per_replica(read_as: tf.VariableAggregation = tf.VariableAggregation.MEAN) -> dict[str, object]:
    """Returns tf.Variable's options for a variable that each replica changes by itself."""
    return {"trainable": False, "synchronization": tf.VariableSynchronization.ON_READ, "aggregation": read_as}


def _is_per_replica(variable: tf.Variable) -> bool:
    return bool(variable.synchronization == tf.VariableSynchronization.ON_READ)


def _new_average(variable: tf.Variable) -> tf.Variable:
    zeros = tf.zeros(variable.shape)
    if _is_per_replica(variable):
        # Each replica averages its own batch statistics, which saves an exchange on every step.
        return tf.Variable(zeros, **per_replica())
    return tf.Variable(zeros, trainable=False)


class WeightAverage:
    """The EMA of each variable. Create it in the strategy's scope, and then set the averages through `state`."""

    def __init__(self, variables: Mapping[str, tf.Variable], decay: float) -> None:
        self._variables = variables
        self._decay = decay
        self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._averages = {name: _new_average(variable) for name, variable in variables.items()}
        self.state = {AVERAGE + name: average for name, average in self._averages.items()}
        self.state[_UPDATES] = self._updates

    def update(self, names: Collection[str]) -> None:
        """Moves these variables' averages towards them. Call it on each replica, after a step."""
        count = tf.cast(self._updates + 1, tf.float32)
        # As in tensorflow/tpu, a young average forgets faster.
        step_size = tf.maximum(1.0 - self._decay, 9.0 / (10.0 + count))

        def follow(average: tf.Variable, variable: tf.Variable, step_size: tf.Tensor) -> None:
            average.assign_sub((average - variable) * step_size, read_value=False)

        def follow_mirrored(strategy: tf.distribute.Strategy, step_size: tf.Tensor) -> None:
            step_size = strategy.experimental_local_results(step_size)[0]
            for name in names:
                variable = self._variables[name]
                if not _is_per_replica(variable):
                    strategy.extended.update(self._averages[name], follow, args=(variable, step_size), group=False)
            self._updates.assign_add(1)

        for name in names:
            if _is_per_replica(self._variables[name]):
                follow(self._averages[name], self._variables[name], step_size)
        tf.distribute.get_replica_context().merge_call(follow_mirrored, args=(step_size,))
