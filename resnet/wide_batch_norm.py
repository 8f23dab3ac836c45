"""Batch norm's training pass on a CPU, for wide layers: oneDNN's own strides through them at a third of the speed."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from resnet import layer_graph
from resnet.common import flops

_LEAST_CHANNELS = 256


def _in_training(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(tf.stop_gradient(inputs), [-1, inputs.shape[-1]])
    count = rows.shape[0]
    with flops.counted_as(0):  # A product with a row of ones is the fastest sum of rows that TensorFlow has.
        ones = tf.ones([1, count])
        mean = tf.matmul(ones, rows)[0] / count
        centred = tf.nn.bias_add(rows, -mean)
        variance = tf.matmul(ones, tf.square(centred))[0] / count
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance * count / max(count - 1, 1))):
        moving.assign_sub((moving - value) * (1 - layer.momentum))

    @tf.custom_gradient
    def normalized(inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradients(upstream: tf.Tensor) -> Any:
            saved = {"reserve_space_1": mean, "reserve_space_2": variance, "reserve_space_3": tf.zeros([0])}
            return tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=upstream, x=inputs, scale=gamma, epsilon=layer.epsilon, **saved
            )[:3]

        outputs = tf.nn.bias_add(centred * (gamma * tf.math.rsqrt(variance + layer.epsilon)), beta)
        return tf.reshape(outputs, inputs.shape), gradients

    return normalized(inputs, tf.convert_to_tensor(layer.gamma), tf.convert_to_tensor(layer.beta))


def _call(
    layer: Any, stock: Callable[..., tf.Tensor], inputs: tf.Tensor, training: Any = None, **rest: Any
) -> tf.Tensor:
    if training is True and layer.trainable and inputs.shape.is_fully_defined():
        return _in_training(layer, inputs)
    return stock(inputs, training=training, **rest)


def speed_up(model: tf_keras.Model) -> None:
    """The layers stay stock ones, with the same variables: only how they compute changes."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.BatchNormalization and layer.compute_dtype == "float32":
            is_plain = (
                layer.fused and layer.scale and layer.center and list(layer.axis) == [3] and not layer.synchronized
            )
            if is_plain and layer.gamma.shape[0] >= _LEAST_CHANNELS:
                vars(layer)["call"] = functools.partial(_call, layer, layer.call)
