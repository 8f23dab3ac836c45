"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2015), with up to 4 times fewer products.

Every step is a matrix product, so TensorFlow derives the gradients, and they save as much.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.common.devices import flops
from resnet.models import layer_graph, patches

# Where the polynomials are evaluated, beside infinity. These keep float32's error small.
_POINTS, _TILES = (0, 1, -1, 0.5, -2), (2, 3, 4)
# Measured: what transforming a kernel costs, in tiles; what the images' transforms add; and where they cost too much.
_KERNEL_COST, _OVERHEAD, _LEAST_CHANNELS = 24, 1.4, 64
_USUAL_BATCH = 32
_IS_FORWARD_ONLY = contextvars.ContextVar("forward_only", default=False)


@contextlib.contextmanager
def forward_only() -> Iterator[None]:
    """Without gradients, a direct convolution is fused with its batch norm, and wins in narrow layers."""
    token = _IS_FORWARD_ONLY.set(True)
    try:
        yield
    finally:
        _IS_FORWARD_ONLY.reset(token)


@functools.cache
def _for_one_tile(tile: int, stride: int) -> list[np.ndarray]:
    """Along one axis: from a tile's pixels to its points, from points to its outputs, and from three taps to points."""
    taps = 3 if stride == 1 else 2
    points = tile + taps - 1

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: points - 1], count, increasing=True), np.eye(count)[-1]])

    into, back, for_kernel = np.linalg.inv(powers(points)).T, powers(tile).T, powers(taps)
    if stride == 1:
        return [into, back, for_kernel]
    # The outer taps read only the even pixels, as a filter of two. The middle one reads each odd pixel once.
    pixels, kernel = np.eye(2 * tile + 1), np.eye(3)
    return [
        np.vstack([into @ pixels[::2], pixels[1::2]]),
        np.hstack([back, np.eye(tile)]),
        np.vstack([for_kernel @ kernel[::2], kernel[[1] * tile]]),
    ]


def _output_side(side: int, stride: int) -> int:
    return side if stride == 1 else (side - 1) // 2


@functools.cache
def _transforms(side: int, tile: int, stride: int) -> list[np.ndarray]:
    """For a whole axis with its padding: from pixels to [point, tile] and back; and for a flat kernel."""
    (one_into, one_back, for_kernel), outputs = _for_one_tile(tile, stride), _output_side(side, stride)
    points, tiles, padding = len(one_into), math.ceil(outputs / tile), int(stride == 1)
    into, back = np.zeros((points, tiles, tiles * tile * stride + 2)), np.zeros((tiles * tile, points, tiles))
    for index in range(tiles):
        into[:, index, index * tile * stride : index * tile * stride + points] = one_into
        back[index * tile : (index + 1) * tile, :, index] = one_back
    matrices = into[:, :, padding : padding + side].reshape(-1, side), back[:outputs].reshape(outputs, -1)
    return [matrix.astype(np.float32) for matrix in (*matrices, np.kron(for_kernel, for_kernel))]


def convolve(images: tf.Tensor, kernel: tf.Tensor, tile: int, stride: int) -> tf.Tensor:
    """Equals a convolution of square NHWC images: SAME with stride 1, or VALID with stride 2."""
    batch, side, _, inputs = images.shape
    filters, outputs = kernel.shape[-1], _output_side(side, stride)
    points, tiles = (tile - 1) * stride + 3, math.ceil(outputs / tile)
    into, back, for_kernel = map(tf.constant, _transforms(side, tile, stride))
    with flops.counted_as(0):
        kernel = tf.reshape(tf.matmul(for_kernel, tf.reshape(kernel, [9, -1])), [points**2, inputs, filters])
        x = tf.matmul(into, tf.reshape(images, [-1, side, side * inputs]))
        x = tf.matmul(into, tf.reshape(x, [-1, side, inputs]))
        x = tf.transpose(tf.reshape(x, [-1, points, tiles, points, tiles * inputs]), [1, 3, 0, 2, 4])
        x = tf.reshape(x, [points**2, -1, inputs])
    with flops.counted_as(2 * (batch or 0) * outputs**2 * 9 * inputs * filters):
        x = tf.matmul(x, kernel)
    with flops.counted_as(0):
        if tiles * tile == outputs:  # With no overhang to cut off, one small product serves every tile.
            one_back = _for_one_tile(tile, stride)[1].astype(np.float32)
            x = tf.matmul(np.kron(one_back, one_back), tf.reshape(x, [points**2, -1]))
            x = tf.transpose(tf.reshape(x, [tile, tile, -1, tiles, filters]), [2, 0, 3, 1, 4])
            return tf.reshape(x, [-1, outputs, outputs, filters])
        x = tf.transpose(tf.reshape(x, [points, points, -1, tiles, tiles * filters]), [2, 0, 3, 1, 4])
        x = tf.matmul(back, tf.reshape(x, [-1, points * tiles, filters]))
        x = tf.matmul(back, tf.reshape(x, [-1, points * tiles, outputs * filters]))
        return tf.reshape(x, [-1, outputs, outputs, filters])


def best_tile(batch: int, side: int, channels: int, stride: int) -> int | None:
    """None where the direct convolution is as fast."""
    if (side, stride) == (2, 1):  # TensorFlow's gradient for a kernel larger than the map is a hundred times slower.
        return 2
    if stride == 2:  # It saves less, so it pays only in the widest layers.
        is_wide = channels >= max(8 * side, 2 * _LEAST_CHANNELS)
        return 2 if is_wide and batch * (side // 2) ** 2 > 8 * _KERNEL_COST else None
    costs = {tile: (tile + 2) ** 2 * (batch * math.ceil(side / tile) ** 2 + _KERNEL_COST) for tile in _TILES}
    tile = min(costs, key=lambda tile: costs[tile])
    least = _LEAST_CHANNELS * (2 if _IS_FORWARD_ONLY.get() else 1)
    return tile if channels >= max(side, least) and costs[tile] * _OVERHEAD < 9 * batch * side**2 else None


def _fastest(
    stride: int, direct: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], images: tf.Tensor, kernel: tf.Tensor
) -> tf.Tensor:
    batch, side, width, inputs = images.shape
    if side is None or side != width:
        return direct(images, kernel)
    if side == 1:
        return tf.matmul(tf.reshape(images, [-1, inputs]), kernel[1, 1])[:, None, None]
    tile = best_tile(batch or _USUAL_BATCH, side, min(inputs, kernel.shape[-1]), stride)
    return convolve(images, kernel, tile, stride) if tile else direct(images, kernel)


def speed_up(model: tf_keras.Model) -> None:
    """The layers stay stock ones, with the same variables: only how they compute changes."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.Conv2D and layer.compute_dtype == "float32":
            is_plain = (layer.kernel_size, layer.dilation_rate, layer.groups) == ((3, 3), (1, 1), 1)
            is_covered = (layer.strides, layer.padding) in (((1, 1), "same"), ((2, 2), "valid"))
            if is_plain and is_covered and layer.data_format == "channels_last":
                patches.wrap(layer, "convolution_op", functools.partial(_fastest, layer.strides[0]))
