"""Operations on one uint8 image, each the counterpart of one of Pillow's.

They are written for speed on one core: TensorFlow's own warps, convolutions and broadcasts over three channels each
cost more than decoding the image.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

FILL = 128
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def to_uint8(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.maximum(tf.minimum(values + 0.5, 255.0), 0.0), tf.uint8)


def _rows(image: tf.Tensor) -> tf.Tensor:
    """Returns it as [height, width * 3]."""
    return tf.reshape(image, [image.shape[0], -1])


def _along_rows(per_channel: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    """Returns three values repeated to the length of one of `_rows`."""
    return tf.tile(per_channel, [image.shape[1]])


def invert(image: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.invert(image)


def posterize(image: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    mask = tf.bitwise.left_shift(255, 8 - tf.clip_by_value(bits, 0, 8))
    return tf.bitwise.bitwise_and(image, tf.cast(mask % 256, tf.uint8))


def solarize(image: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    """Inverts the values from `threshold` on."""
    values = tf.cast(image, tf.float32)
    is_inverted = tf.cast(values >= tf.cast(threshold, tf.float32), tf.float32)
    return tf.cast(tf.abs(is_inverted * 255.0 - values), tf.uint8)


def solarize_add(image: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Adds `amount`, at most 128, to the values below 128."""
    values = tf.cast(image, tf.float32)
    is_dark = tf.cast(values < 128.0, tf.float32)
    added = tf.cast(tf.minimum(amount, 128), tf.float32)
    return tf.cast(values + is_dark * added, tf.uint8)


def _per_channel(reduce: Callable[..., tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    """Reduces `_rows` to one value for each channel: down the columns first, which is the fast way."""
    one_row = reduce(rows, 0)
    return reduce(tf.reshape(one_row, [-1, 3]), 0)


def autocontrast(image: tf.Tensor) -> tf.Tensor:
    values = tf.cast(_rows(image), tf.float32)
    low = _per_channel(tf.reduce_min, values)
    high = _per_channel(tf.reduce_max, values)
    has_contrast = high > low
    scale = tf.where(has_contrast, 255.0 / tf.maximum(high - low, 1.0), 1.0)
    offset = tf.where(has_contrast, low, 0.0)
    stretched = (values - _along_rows(offset, image)) * _along_rows(scale * 1.000001, image)
    return tf.reshape(tf.cast(stretched, tf.uint8), image.shape)


def equalize(image: tf.Tensor) -> tf.Tensor:
    # The three channels share one histogram and one table, in which each has 256 bins.
    channel_starts = np.tile(np.array([0, 256, 512], np.int32), image.shape[1])
    bins = tf.cast(_rows(image), tf.int32) + channel_starts
    counts = tf.reshape(tf.raw_ops.Bincount(arr=bins, size=3 * 256, weights=tf.zeros([0], tf.int32)), [3, 256])
    counts_below = tf.cumsum(counts, 1, exclusive=True)
    # It leaves out the brightest level in use.
    step = tf.reduce_max(counts_below * tf.sign(counts), 1, keepdims=True) // 255
    equalized = tf.minimum((counts_below + step // 2) // tf.maximum(step, 1), 255)
    table = tf.cast(tf.where(step > 0, equalized, tf.range(256)), tf.uint8)
    return tf.reshape(tf.gather(tf.reshape(table, [-1]), bins), image.shape)


def enhance(
    image: tf.Tensor,
    brightness: tf.Tensor | None = None,
    contrast: tf.Tensor | None = None,
    saturation: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each factor is 1 for no change. They apply in this order, in one pass, and only the result is clipped."""
    values = tf.cast(tf.reshape(image, [-1, 3]), tf.float32)
    gain = 1.0 if brightness is None else brightness
    offset = None
    if contrast is not None:
        means = _per_channel(tf.reduce_mean, tf.reshape(values, [image.shape[0], -1]))
        offset = gain * (1.0 - contrast) * tf.reduce_sum(means * _LUMA)
        gain = gain * contrast
    if saturation is None:
        values *= gain
    else:
        colour_matrix = saturation * np.eye(3, dtype=np.float32) + (1.0 - saturation) * _LUMA[:, None]
        values @= gain * colour_matrix
    if offset is not None:
        values += offset
    return tf.reshape(to_uint8(values), image.shape)


def sharpness(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Blends with a blur that weighs the centre 5 and its neighbours 1. The border stays as it is."""
    values = tf.cast(_rows(image), tf.float32)
    column_sums = values[:-2] + values[1:-1] + values[2:]
    box_sums = column_sums[:, :-6] + column_sums[:, 3:-3] + column_sums[:, 6:]
    excess = box_sums - 9.0 * values[1:-1, 3:-3]  # 13 times the blur's difference from the image.
    change = tf.pad(excess * ((1.0 - factor) / 13), [[1, 1], [3, 3]])
    return tf.reshape(to_uint8(values + change), image.shape)


def warp(image: tf.Tensor, matrix: list[list[tf.Tensor | float]]) -> tf.Tensor:
    """Each pixel takes the one nearest to `matrix` times its (x, y, 1), or grey where that lies outside."""
    height, width = image.shape[:2]
    x = np.arange(width, dtype=np.float32) + 0.5
    y = np.arange(height, dtype=np.float32)[:, None] + 0.5

    def source(row: list[tf.Tensor | float], size: int) -> tf.Tensor:
        """Returns one coordinate of each pixel's source, in the image with a grey frame of one pixel."""
        coordinates = tf.multiply(row[0], x) + (tf.multiply(row[1], y) + (row[2] + 1.0))
        return tf.cast(tf.maximum(tf.minimum(coordinates, size + 1.0), 0.0), tf.int32)

    framed = tf.pad(_rows(image), [[1, 1], [3, 3]], constant_values=FILL)
    indices = source(matrix[1], height) * (width + 2) + source(matrix[0], width)
    return tf.gather(tf.reshape(framed, [-1, 3]), indices)


def rotation(image: tf.Tensor, degrees: tf.Tensor) -> list[list[tf.Tensor | float]]:
    """Returns the matrix that turns the image anticlockwise about its centre."""
    radians = degrees * (math.pi / 180)
    cos = tf.cos(radians)
    sin = tf.sin(radians)
    x = image.shape[1] / 2
    y = image.shape[0] / 2
    return [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]


def _rows_of_any_shape(images: tf.Tensor) -> tf.Tensor:
    """As `_rows`, also for a batch, and for a shape that is not known until the graph runs."""
    shape = tf.shape(images)
    return tf.reshape(images, tf.concat([shape[:-2], [shape[-2] * 3]], 0))


def paste(image: tf.Tensor, patch: tf.Tensor, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    """Returns the image with the patch over it. It also takes a batch of images and one of patches."""
    is_batch = image.shape.rank == 4
    begin = tf.stack([0, top, left * 3] if is_batch else [top, left * 3])
    patch_rows = _rows_of_any_shape(patch)
    pasted = tf.raw_ops.TensorStridedSliceUpdate(
        input=_rows_of_any_shape(image),
        begin=begin,
        end=begin + tf.shape(patch_rows),
        strides=tf.ones_like(begin),
        value=patch_rows,
    )
    return tf.reshape(pasted, image.shape)


def clipped_box(sides: list[int], half_size: tf.Tensor, centre: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the first and the end (row, column) of a box. `centre` is in fractions of the image's sides."""
    centre_pixel = tf.cast(centre * sides, tf.int32)
    return tf.maximum(centre_pixel - half_size, 0), tf.minimum(centre_pixel + half_size, sides)


def cutout(image: tf.Tensor, half_size: tf.Tensor, centre: tf.Tensor) -> tf.Tensor:
    first, end = clipped_box(image.shape[:2].as_list(), half_size, centre)
    patch = tf.fill(tf.concat([end - first, [3]], 0), tf.constant(FILL, tf.uint8))
    return paste(image, patch, top=first[0], left=first[1])
