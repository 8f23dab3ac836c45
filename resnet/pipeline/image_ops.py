"""Operations on one uint8 image, each the counterpart of one of Pillow's.

They are written for speed on one core: TensorFlow's own warps, convolutions and broadcasts over three channels each
cost more than decoding the image.
"""

import math

import numpy as np
import tensorflow as tf

FILL = 128
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def to_uint8(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.maximum(tf.minimum(values + 0.5, 255.0), 0.0), tf.uint8)


def _rows(image: tf.Tensor) -> tf.Tensor:
    return tf.reshape(image, [image.shape[0], -1])


def _along_rows(per_channel: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    return tf.tile(per_channel, [image.shape[1]])


def invert(image: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.invert(image)


def posterize(image: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    kept = tf.bitwise.left_shift(255, 8 - tf.clip_by_value(bits, 0, 8))
    return tf.bitwise.bitwise_and(image, tf.cast(kept % 256, tf.uint8))


def solarize(image: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    """Inverts the values from `threshold` on."""
    values = tf.cast(image, tf.float32)
    return tf.cast(tf.abs(tf.cast(values >= tf.cast(threshold, tf.float32), tf.float32) * 255.0 - values), tf.uint8)


def solarize_add(image: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Adds `amount`, at most 128, to the values below 128."""
    values = tf.cast(image, tf.float32)
    return tf.cast(
        values + tf.cast(values < 128.0, tf.float32) * tf.cast(tf.minimum(amount, 128), tf.float32), tf.uint8
    )


def autocontrast(image: tf.Tensor) -> tf.Tensor:
    values = tf.cast(_rows(image), tf.float32)
    low = tf.reduce_min(tf.reshape(tf.reduce_min(values, 0), [-1, 3]), 0)
    high = tf.reduce_max(tf.reshape(tf.reduce_max(values, 0), [-1, 3]), 0)
    scale, low = tf.where(high > low, 255.0 / tf.maximum(high - low, 1.0), 1.0), tf.where(high > low, low, 0.0)
    stretched = (values - _along_rows(low, image)) * _along_rows(scale * 1.000001, image)
    return tf.reshape(tf.cast(stretched, tf.uint8), image.shape)


def equalize(image: tf.Tensor) -> tf.Tensor:
    entries = tf.cast(_rows(image), tf.int32) + np.tile(np.arange(0, 768, 256, dtype=np.int32), image.shape[1])
    counts = tf.reshape(tf.raw_ops.Bincount(arr=entries, size=768, weights=tf.zeros([0], tf.int32)), [3, 256])
    below, levels = tf.cumsum(counts, 1, exclusive=True), tf.range(256)
    step = tf.reduce_max(below * tf.sign(counts), 1, keepdims=True) // 255  # Leaves out the brightest level in use.
    table = tf.where(step > 0, tf.minimum((below + step // 2) // tf.maximum(step, 1), 255), levels)
    return tf.reshape(tf.gather(tf.reshape(tf.cast(table, tf.uint8), [-1]), entries), image.shape)


def enhance(
    image: tf.Tensor,
    brightness: tf.Tensor | None = None,
    contrast: tf.Tensor | None = None,
    saturation: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each factor is 1 for no change. They apply in this order, in one pass, and only the result is clipped."""
    values = tf.cast(tf.reshape(image, [-1, 3]), tf.float32)
    gain, offset = 1.0 if brightness is None else brightness, 0.0
    if contrast is not None:
        means = tf.reduce_mean(tf.reshape(tf.reduce_mean(tf.reshape(values, [image.shape[0], -1]), 0), [-1, 3]), 0)
        gain, offset = gain * contrast, gain * (1.0 - contrast) * tf.reduce_sum(means * _LUMA)
    if saturation is None:
        values *= gain
    else:
        values @= gain * (saturation * np.eye(3, dtype=np.float32) + (1.0 - saturation) * _LUMA[:, None])
    return tf.reshape(to_uint8(values if contrast is None else values + offset), image.shape)


def sharpness(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blends with a blur that weighs the centre 5 and its neighbours 1. The border stays as it is."""
    values = tf.cast(_rows(image), tf.float32)
    columns = values[:-2] + values[1:-1] + values[2:]
    excess = columns[:, :-6] + columns[:, 3:-3] + columns[:, 6:] - 9.0 * values[1:-1, 3:-3]
    return tf.reshape(to_uint8(values + tf.pad(excess * ((1.0 - factor) / 13), [[1, 1], [3, 3]])), image.shape)


def warp(image: tf.Tensor, matrix: list[list[tf.Tensor | float]]) -> tf.Tensor:
    """Each pixel takes the one nearest to `matrix` times its (x, y, 1), or grey where that lies outside."""
    height, width = image.shape[:2]
    x, y = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5

    def source(row: list[tf.Tensor | float], size: int) -> tf.Tensor:
        """Counted in the image with a grey frame of one pixel."""
        places = tf.multiply(row[0], x) + (tf.multiply(row[1], y) + (row[2] + 1.0))
        return tf.cast(tf.maximum(tf.minimum(places, size + 1.0), 0.0), tf.int32)

    framed = tf.pad(_rows(image), [[1, 1], [3, 3]], constant_values=FILL)
    return tf.gather(tf.reshape(framed, [-1, 3]), source(matrix[1], height) * (width + 2) + source(matrix[0], width))


def rotation(image: tf.Tensor, degrees: tf.Tensor) -> list[list[tf.Tensor | float]]:
    """The matrix that turns the image anticlockwise about its centre."""
    cos, sin = tf.cos(degrees * (math.pi / 180)), tf.sin(degrees * (math.pi / 180))
    x, y = image.shape[1] / 2, image.shape[0] / 2
    return [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]


def paste(image: tf.Tensor, patch: tf.Tensor, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    """Also for a batch of images and one of patches."""
    lead = [0] * (image.shape.rank - 3)
    begin = tf.stack([*lead, top, left * 3])
    rows, patch_rows = (tf.reshape(x, tf.concat([tf.shape(x)[:-2], [tf.shape(x)[-2] * 3]], 0)) for x in (image, patch))
    pasted = tf.raw_ops.TensorStridedSliceUpdate(
        input=rows, begin=begin, end=begin + tf.shape(patch_rows), strides=tf.ones_like(begin), value=patch_rows
    )
    return tf.reshape(pasted, image.shape)


def clipped_box(sides: list[int], half: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first and the end (row, column) of a box whose centre is at `places`, as shares of the image's sides."""
    centre = tf.cast(places * sides, tf.int32)
    return tf.maximum(centre - half, 0), tf.minimum(centre + half, sides)


def cutout(image: tf.Tensor, half: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    first, end = clipped_box(image.shape[:2].as_list(), half, places)
    patch = tf.fill(tf.concat([end - first, [3]], 0), tf.constant(FILL, tf.uint8))
    return paste(image, patch, first[0], first[1])
