"""EvoNorm B0 and S0 (Liu et al.), each of which stands for a batch norm and its ReLU."""

from typing import Any

import tensorflow as tf
import tf_keras

from resnet.common.optim.weight_average import per_replica

_EPSILON = 1e-5
_MAX_GROUPS = 32


class EvoNorm(tf_keras.layers.Layer):
    """Statistics are taken in float32 whatever the precision."""

    def __init__(self, kind: str, data_format: str, momentum: float, synchronized: bool, **options: Any) -> None:
        super().__init__(**options)
        self.kind = kind
        self.momentum = momentum
        self.synchronized = synchronized
        self._channels_last = data_format == "channels_last"
        self._spatial_axes = [1, 2] if self._channels_last else [2, 3]

    def build(self, input_shape: tf.TensorShape) -> None:
        channels = input_shape[3 if self._channels_last else 1]

        def add_vector(name: str, initializer: str, **options: Any) -> tf.Variable:
            return self.add_weight(name, [channels], initializer=initializer, experimental_autocast=False, **options)

        self.gamma = add_vector("gamma", "ones")
        self.beta = add_vector("beta", "zeros")
        self.v = add_vector("v", "ones")
        if self.kind == "evonorm_b0":
            self.moving_variance = add_vector("moving_variance", "ones", **per_replica())

    def _broadcastable(self, per_channel: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        shape = [-1] if self._channels_last else [-1, 1, 1]
        return tf.cast(tf.reshape(per_channel, shape), dtype)

    def _group_deviation(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """Returns, for each channel of each image, the deviation of its group.

        It comes from the channels' moments, which spares a second pass over the activations.
        """
        channels = self.gamma.shape[0]
        groups = max(count for count in range(1, _MAX_GROUPS + 1) if channels % count == 0)
        group_size = channels // groups
        grouped_shape = [-1, groups, group_size]
        within_channels = tf.reduce_mean(tf.reshape(variance, grouped_shape), 2, keepdims=True)
        _, between_channels = tf.nn.moments(tf.reshape(mean, grouped_shape), [2], keepdims=True)
        deviation = tf.sqrt(within_channels + between_channels + _EPSILON)
        return tf.reshape(tf.tile(deviation, [1, 1, group_size]), tf.shape(mean))

    def _mean_over_batch(self, values: tf.Tensor) -> tf.Tensor:
        mean = tf.reduce_mean(values, 0, keepdims=True)
        if self.synchronized:
            return tf.distribute.get_replica_context().all_reduce("MEAN", mean)
        return mean

    def _batch_variance(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """Returns each channel's variance over the batch, from each image's moments, and updates the moving one."""
        between_images = tf.square(mean - self._mean_over_batch(mean))
        total = tf.reshape(self._mean_over_batch(variance + between_images), [-1])
        self.moving_variance.assign_sub((self.moving_variance - total) * (1 - self.momentum))
        return total

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        dtype = inputs.dtype
        mean, variance = tf.nn.moments(tf.cast(inputs, tf.float32), self._spatial_axes, keepdims=True)
        gated = self._broadcastable(self.v, dtype) * inputs
        if self.kind == "evonorm_s0":
            normalized = inputs * tf.sigmoid(gated) / tf.cast(self._group_deviation(mean, variance), dtype)
        else:
            batch_variance = self._batch_variance(mean, variance) if training else self.moving_variance
            instance_term = gated + tf.cast(tf.sqrt(variance + _EPSILON), dtype)
            batch_term = self._broadcastable(tf.sqrt(batch_variance + _EPSILON), dtype)
            normalized = inputs / tf.maximum(batch_term, instance_term)
        return normalized * self._broadcastable(self.gamma, dtype) + self._broadcastable(self.beta, dtype)
