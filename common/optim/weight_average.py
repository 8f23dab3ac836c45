"""The exponential moving average of what a run trains."""

from collections.abc import Collection, Mapping

import tensorflow as tf

from resnet.common.storage.checkpoints import AVERAGE

_UPDATES = "optimizer/average_updates"


def per_replica(read_as: tf.VariableAggregation = tf.VariableAggregation.MEAN) -> dict[str, object]:
    """The options of a variable that each replica changes by itself."""
    return {"trainable": False, "synchronization": tf.VariableSynchronization.ON_READ, "aggregation": read_as}


def _is_per_replica(variable: tf.Variable) -> bool:
    return bool(variable.synchronization == tf.VariableSynchronization.ON_READ)


def _shadow(variable: tf.Variable) -> tf.Variable:
    """Each replica averages its own batch statistics, which saves an exchange on every step."""
    return tf.Variable(tf.zeros(variable.shape), **per_replica() if _is_per_replica(variable) else {"trainable": False})


class WeightAverage:
    """Create it in the strategy's scope, and then set the averages through `state`."""

    def __init__(self, variables: Mapping[str, tf.Variable], decay: float) -> None:
        self._variables, self._decay = variables, decay
        self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._averages = {name: _shadow(variable) for name, variable in variables.items()}
        self.state = {AVERAGE + name: average for name, average in self._averages.items()} | {_UPDATES: self._updates}

    def update(self, names: Collection[str]) -> None:
        """Call it on each replica, after a step. As in tensorflow/tpu, a young average forgets faster."""
        count = tf.cast(self._updates + 1, tf.float32)
        share = tf.maximum(1.0 - self._decay, 9.0 / (10.0 + count))

        def follow(average: tf.Variable, variable: tf.Variable, share: tf.Tensor) -> None:
            average.assign_sub((average - variable) * share, read_value=False)

        def follow_mirrored(strategy: tf.distribute.Strategy, share: tf.Tensor) -> None:
            share = strategy.experimental_local_results(share)[0]
            for name in names:
                if not _is_per_replica(variable := self._variables[name]):
                    strategy.extended.update(self._averages[name], follow, args=(variable, share), group=False)
            self._updates.assign_add(1)

        for name in names:
            if _is_per_replica(self._variables[name]):
                follow(self._averages[name], self._variables[name], share)
        tf.distribute.get_replica_context().merge_call(follow_mirrored, args=(share,))
