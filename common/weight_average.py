"""The exponential moving average of what a run trains."""

import contextlib
from collections.abc import Collection, Iterator

import tensorflow as tf

from resnet.common.checkpoints import AVERAGE, Arrays
from resnet.common.specs import EstimatorSpec

_UPDATES = "optimizer/average_updates"


def _is_per_replica(variable: tf.Variable) -> bool:
    return bool(variable.synchronization == tf.VariableSynchronization.ON_READ)


class WeightAverage:
    """Starts from the present weights. It does nothing unless the spec has an `average_decay`."""

    def __init__(self, spec: EstimatorSpec, strategy: tf.distribute.Strategy) -> None:
        self._variables, self._decay = spec.variables, spec.average_decay
        moved = {name for phase in spec.phases for name in (*phase.trained, *phase.moving_averages) if self.is_kept}
        values = {name: variable.numpy() for name, variable in spec.variables.items() if name in moved}
        with strategy.scope():
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False) if self.is_kept else None
            self._averages = {name: self._shadow(spec.variables[name], value) for name, value in values.items()}

    @staticmethod
    def _shadow(variable: tf.Variable, value: object) -> tf.Variable:
        if not _is_per_replica(variable):
            return tf.Variable(value, trainable=False)
        # Each replica averages its own batch statistics, which saves an exchange on every step.
        on_read, mean = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.MEAN
        return tf.Variable(value, trainable=False, synchronization=on_read, aggregation=mean)

    @property
    def is_kept(self) -> bool:
        return self._decay > 0

    @property
    def state(self) -> dict[str, tf.Variable]:
        averages = {AVERAGE + name: average for name, average in self._averages.items()}
        return averages | {_UPDATES: self._updates} if self.is_kept else {}

    def restore(self, arrays: Arrays) -> None:
        for name, variable in self.state.items():
            if name in arrays:
                variable.assign(arrays[name])

    def update(self, names: Collection[str]) -> None:
        """Call it on each replica, after a step. As in tensorflow/tpu, a young average forgets faster."""
        if self._updates is None:
            return
        updates = self._updates
        count = tf.cast(updates + 1, tf.float32)
        share = tf.maximum(1.0 - self._decay, 9.0 / (10.0 + count))

        def follow(average: tf.Variable, variable: tf.Variable, share: tf.Tensor) -> None:
            average.assign_sub((average - variable) * share, read_value=False)

        def follow_mirrored(strategy: tf.distribute.Strategy, share: tf.Tensor) -> None:
            share = strategy.experimental_local_results(share)[0]
            for name in names:
                if not _is_per_replica(variable := self._variables[name]):
                    strategy.extended.update(self._averages[name], follow, args=(variable, share), group=False)
            updates.assign_add(1)

        for name in names:
            if _is_per_replica(self._variables[name]):
                follow(self._averages[name], self._variables[name], share)
        tf.distribute.get_replica_context().merge_call(follow_mirrored, args=(share,))

    def take(self, names: Collection[str]) -> None:
        """Sets these averages to their variables' values."""
        for name in names:
            self._averages[name].assign(self._variables[name].numpy())

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Puts the averages into the model for a while."""
        own = {name: self._variables[name].numpy() for name in self._averages}
        try:
            for name, average in self._averages.items():
                self._variables[name].assign(average.numpy())
            yield
        finally:
            for name, value in own.items():
                self._variables[name].assign(value)
