"""EvoNorm B0 and S0 (Liu et al.), each of which stands for a batch norm and its ReLU."""

from typing import Any

import tensorflow as tf
import tf_keras

from resnet.common.optim.weight_average import per_replica

_EPSILON = 1e-5
_MOST_GROUPS = 32


class EvoNorm(tf_keras.layers.Layer):
    """Statistics are taken in float32 whatever the precision."""

    def __init__(self, kind: str, data_format: str, momentum: float, synchronized: bool, **options: Any) -> None:
        super().__init__(**options)
        self.kind, self.momentum, self.synchronized = kind, momentum, synchronized
        self._channels_last = data_format == "channels_last"
        self._area = [1, 2] if self._channels_last else [2, 3]

    def build(self, input_shape: tf.TensorShape) -> None:
        channels = input_shape[3 if self._channels_last else 1]

        def weight(name: str, initializer: str, **options: Any) -> tf.Variable:
            return self.add_weight(name, [channels], initializer=initializer, experimental_autocast=False, **options)

        self.gamma, self.beta, self.v = weight("gamma", "ones"), weight("beta", "zeros"), weight("v", "ones")
        if self.kind == "evonorm_b0":
            self.moving_variance = weight("moving_variance", "ones", **per_replica())

    def _spread(self, per_channel: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.reshape(per_channel, [-1] if self._channels_last else [-1, 1, 1]), dtype)

    def _group_deviation(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """From the moments of each image's channels, which spares a second pass over the activations."""
        channels = self.gamma.shape[0]
        groups = max(count for count in range(1, _MOST_GROUPS + 1) if channels % count == 0)
        grouped = [-1, groups, channels // groups]
        within = tf.reduce_mean(tf.reshape(variance, grouped), 2, keepdims=True)
        between = tf.nn.moments(tf.reshape(mean, grouped), [2], keepdims=True)[1]
        return tf.reshape(tf.tile(tf.sqrt(within + between + _EPSILON), [1, 1, grouped[2]]), tf.shape(mean))

    def _batch_variance(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        def over_batch(values: tf.Tensor) -> tf.Tensor:
            own = tf.reduce_mean(values, 0, keepdims=True)
            return tf.distribute.get_replica_context().all_reduce("MEAN", own) if self.synchronized else own

        total = tf.reshape(over_batch(variance + tf.square(mean - over_batch(mean))), [-1])
        self.moving_variance.assign_sub((self.moving_variance - total) * (1 - self.momentum))
        return total

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        dtype = inputs.dtype
        mean, variance = tf.nn.moments(tf.cast(inputs, tf.float32), self._area, keepdims=True)
        gated = self._spread(self.v, dtype) * inputs
        if self.kind == "evonorm_s0":
            normalized = inputs * tf.sigmoid(gated) / tf.cast(self._group_deviation(mean, variance), dtype)
        else:
            batch = self._batch_variance(mean, variance) if training else self.moving_variance
            own = gated + tf.cast(tf.sqrt(variance + _EPSILON), dtype)
            normalized = inputs / tf.maximum(self._spread(tf.sqrt(batch + _EPSILON), dtype), own)
        return normalized * self._spread(self.gamma, dtype) + self._spread(self.beta, dtype)
