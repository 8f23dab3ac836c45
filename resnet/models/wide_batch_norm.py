"""Batch norm's training pass on a CPU, for wide layers: oneDNN's own strides through them at a third of the speed."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.common.devices import flops
from resnet.models import layer_graph, patches

_LEAST_CHANNELS = 256
# Measured: up to where a 1x1 convolution's inputs are the cheaper way to its outputs' statistics.
_MOST_NARROW_CHANNELS, _LEAST_ROWS_PER_FILTER = 128, 2


def _track(layer: Any, mean: tf.Tensor, variance: tf.Tensor, count: int) -> None:
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance * count / max(count - 1, 1))):
        moving.assign_sub((moving - value) * (1 - layer.momentum))


def _mean_of(rows: tf.Tensor) -> tf.Tensor:
    """A product with a row of ones is the fastest sum of rows that TensorFlow has."""
    with flops.counted_as(0):
        return tf.matmul(tf.ones([1, rows.shape[0]]), rows)[0] / rows.shape[0]


@tf.custom_gradient
def _mean_and_covariance(rows: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., tf.Tensor]]:
    count, mean = rows.shape[0], _mean_of(rows)
    centred = tf.nn.bias_add(rows, -mean)

    def gradient(of_mean: tf.Tensor, of_covariance: tf.Tensor) -> tf.Tensor:
        with flops.counted_as(0):
            spread = tf.matmul(centred, (of_covariance + tf.transpose(of_covariance)) / count)
        return tf.nn.bias_add(spread, of_mean / count)

    return (mean, tf.matmul(centred, centred, transpose_a=True) / count), gradient


def _widens_few_channels(outputs: tf.Tensor) -> bool:
    """Whether they come straight from a 1x1 convolution whose inputs' covariance is cheaper than passes over them."""
    if not tf.is_symbolic_tensor(outputs) or outputs.op.type != "Conv2D":
        return False
    images, kernel = outputs.op.inputs
    height, width, inputs, filters = kernel.shape
    is_pointwise = (height, width) == (1, 1) and images.shape == (*outputs.shape[:3], inputs)
    is_large = images.shape.num_elements() >= _LEAST_ROWS_PER_FILTER * filters * inputs
    return bool(is_pointwise and is_large and inputs <= min(filters // 4, _MOST_NARROW_CHANNELS))


def _with_its_convolution(layer: Any, outputs: tf.Tensor) -> tf.Tensor:
    """The statistics follow from the narrow inputs', so the norm folds into the kernel, and `outputs` go unmade."""
    images, kernel = outputs.op.inputs
    rows, kernel = tf.reshape(images, [-1, images.shape[-1]]), tf.reshape(kernel, kernel.shape[2:])
    with flops.counted_as(0):
        mean, covariance = _mean_and_covariance(rows)
        mean = tf.matmul(mean[None], kernel)[0]
        variance = tf.nn.relu(tf.reduce_sum(kernel * tf.matmul(covariance, kernel), 0))
    _track(layer, mean, variance, rows.shape[0])
    scale = layer.gamma * tf.math.rsqrt(variance + layer.epsilon)
    return tf.reshape(tf.nn.bias_add(tf.matmul(rows, kernel * scale), layer.beta - mean * scale), outputs.shape)


def _in_training(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(tf.stop_gradient(inputs), [-1, inputs.shape[-1]])
    mean = _mean_of(rows)
    centred = tf.nn.bias_add(rows, -mean)
    variance = _mean_of(tf.square(centred))
    _track(layer, mean, variance, rows.shape[0])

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
        return (_with_its_convolution if _widens_few_channels(inputs) else _in_training)(layer, inputs)
    return stock(inputs, training=training, **rest)


def speed_up(model: tf_keras.Model) -> None:
    """The layers stay stock ones, with the same variables: only how they compute changes."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.BatchNormalization and layer.compute_dtype == "float32":
            is_plain = (
                layer.fused and layer.scale and layer.center and list(layer.axis) == [3] and not layer.synchronized
            )
            if is_plain and layer.gamma.shape[0] >= _LEAST_CHANNELS:
                patches.wrap(layer, "call", functools.partial(_call, layer))
