"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2015), with up to 4 times fewer products.

Every step is a matrix product, so TensorFlow derives the gradients, and they save as much.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tf_keras

from resnet import layer_graph
from resnet.common import flops

# For each side of a tile, where the polynomials are evaluated, beside infinity. These keep float32's error small.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 0.5, -2)}
# Measured: what transforming a kernel costs, in tiles; what the images' transforms add; and where they cost too much.
_KERNEL_COST, _OVERHEAD, _LEAST_CHANNELS = 24, 1.4, 64
_USUAL_BATCH = 32


@functools.cache
def _transforms(side: int, tile: int) -> list[np.ndarray]:
    """For a whole axis with its padding: from pixels to [point, tile] and back; and for a flat kernel."""
    points, tiles = tile + 2, math.ceil(side / tile)

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], count, increasing=True), np.eye(count)[-1]])

    into, back = np.zeros((points, tiles, tiles * tile + 2)), np.zeros((tiles * tile, points, tiles))
    for index in range(tiles):
        into[:, index, index * tile : index * tile + points] = np.linalg.inv(powers(points)).T
        back[index * tile : (index + 1) * tile, :, index] = powers(tile).T
    matrices = into[:, :, 1 : side + 1].reshape(-1, side), back[:side].reshape(side, -1), np.kron(powers(3), powers(3))
    return [matrix.astype(np.float32) for matrix in matrices]


def convolve(images: tf.Tensor, kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Equals a convolution with stride 1 and SAME padding, of square NHWC images."""
    batch, side, _, inputs = images.shape
    filters, points, tiles = kernel.shape[-1], tile + 2, math.ceil(side / tile)
    into, back, for_kernel = map(tf.constant, _transforms(side, tile))
    with flops.counted_as(0):
        kernel = tf.reshape(tf.matmul(for_kernel, tf.reshape(kernel, [9, -1])), [points**2, inputs, filters])
        x = tf.matmul(into, tf.reshape(images, [-1, side, side * inputs]))
        x = tf.matmul(into, tf.reshape(x, [-1, side, inputs]))
        x = tf.transpose(tf.reshape(x, [-1, points, tiles, points, tiles * inputs]), [1, 3, 0, 2, 4])
        x = tf.reshape(x, [points**2, -1, inputs])
    with flops.counted_as(2 * (batch or 0) * side**2 * 9 * inputs * filters):
        x = tf.matmul(x, kernel)
    with flops.counted_as(0):
        x = tf.transpose(tf.reshape(x, [points, points, -1, tiles, tiles * filters]), [2, 0, 3, 1, 4])
        x = tf.matmul(back, tf.reshape(x, [-1, points * tiles, filters]))
        x = tf.matmul(back, tf.reshape(x, [-1, points * tiles, side * filters]))
        return tf.reshape(x, [-1, side, side, filters])


def best_tile(batch: int, side: int, channels: int) -> int | None:
    """None where the direct convolution is as fast."""
    if side == 2:  # TensorFlow's own gradient for the kernel is a hundred times slower on a map smaller than it.
        return 2
    costs = {tile: (tile + 2) ** 2 * (batch * math.ceil(side / tile) ** 2 + _KERNEL_COST) for tile in _POINTS}
    tile = min(costs, key=lambda tile: costs[tile])
    return tile if channels >= max(side, _LEAST_CHANNELS) and costs[tile] * _OVERHEAD < 9 * batch * side**2 else None


def _fastest(direct: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    batch, side, width, inputs = images.shape
    if side is None or side != width:
        return direct(images, kernel)
    if side == 1:
        return tf.matmul(tf.reshape(images, [-1, inputs]), kernel[1, 1])[:, None, None]
    tile = best_tile(batch or _USUAL_BATCH, side, min(inputs, kernel.shape[-1]))
    return convolve(images, kernel, tile) if tile else direct(images, kernel)


def speed_up(model: tf_keras.Model) -> None:
    """The layers stay stock ones, with the same variables: only how they compute changes."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.Conv2D and layer.compute_dtype == "float32":
            shape = (layer.kernel_size, layer.strides, layer.dilation_rate, layer.groups)
            if shape == ((3, 3), (1, 1), (1, 1), 1) and (layer.padding, layer.data_format) == ("same", "channels_last"):
                layer.convolution_op = functools.partial(_fastest, layer.convolution_op)
