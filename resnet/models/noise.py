"""Dropout, stochastic depth and DropBlock, drawn from the seed and the batch's place in the run and nothing else."""

import contextlib
import contextvars
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

_MANTISSA_BITS = 23


class _PlaceInRun(NamedTuple):
    position: tf.Tensor
    progress: tf.Tensor


# Not a plain global: a strategy traces each replica on a thread of its own.
_PLACE: contextvars.ContextVar[_PlaceInRun] = contextvars.ContextVar("place_in_run")


@contextlib.contextmanager
def drawing_at(position: tf.Tensor, progress: tf.Tensor) -> Iterator[None]:
    """Wraps a training pass. `position` is that of the batch's first example; `progress` goes from 0 to 1."""
    token = _PLACE.set(_PlaceInRun(position, progress))
    try:
        yield
    finally:
        _PLACE.reset(token)


def is_training() -> bool:
    """Returns whether this is within `drawing_at`."""
    return _PLACE.get(None) is not None


def seed_for(seed: int, name: str) -> int:
    """Returns the seed of the layer `name` in a run with this seed."""
    return zlib.crc32(f"{seed}/{name}".encode()) % 2**31


class _Noise(tf_keras.layers.Layer):
    def __init__(self, seed: int, **options: Any) -> None:
        super().__init__(**options)
        self._seed = seed_for(seed, self.name)

    def _uniform(self, shape: Any) -> tf.Tensor:
        """Returns numbers in [0, 1) that depend only on the layer's seed and the batch's position."""
        # 32 bits, which a TPU has natively. Draws repeat after two thousand million examples.
        position = tf.cast(_PLACE.get().position % 2**31, tf.int32)
        seed = tf.stack([self._seed, position])
        # From bits, as TensorFlow's CPU kernel does it. XLA's would take other bits, and so draw other numbers.
        bits = tf.random.stateless_uniform(shape, seed, minval=None, maxval=None, dtype=tf.int32)
        mantissa = tf.bitwise.bitwise_and(bits, 2**_MANTISSA_BITS - 1)
        return tf.cast(mantissa, tf.float32) * 2.0**-_MANTISSA_BITS


class Dropout(_Noise):
    """`noise_shape` is as in Keras: (None, 1, 1, 1) drops whole examples, which is stochastic depth."""

    def __init__(self, rate: float, seed: int, noise_shape: Sequence[int | None] | None = None, **options: Any) -> None:
        super().__init__(seed, **options)
        self.rate = rate
        self.noise_shape = noise_shape

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training and self.rate):
            return inputs
        shape = tf.shape(inputs)
        if self.noise_shape is not None:
            shape = [size or shape[axis] for axis, size in enumerate(self.noise_shape)]
        kept = tf.cast(self._uniform(shape) >= self.rate, tf.float32)
        return inputs * tf.cast(kept / (1 - self.rate), inputs.dtype)


def _grown_into_squares(corners: tf.Tensor, size: int) -> tf.Tensor:
    """Returns an NHWC mask with a square of ones for each of the corners. It grows them one axis at a time."""
    margin = [size - 1, size - 1]
    padded = tf.pad(corners, [[0, 0], margin, margin, [0, 0]])
    columns = tf.nn.max_pool2d(padded, [size, 1], strides=1, padding="VALID")
    return tf.nn.max_pool2d(columns, [1, size], strides=1, padding="VALID")


class DropBlock(_Noise):
    """Zeroes squares of each channel (Ghiasi et al.), at a rate that rises from 0 to `final_rate` over the run."""

    def __init__(self, final_rate: float, size: int, data_format: str, seed: int, **options: Any) -> None:
        super().__init__(seed, **options)
        self.final_rate = final_rate
        self.size = size
        self.data_format = data_format

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training:
            return inputs
        is_channels_last = self.data_format == "channels_last"
        if is_channels_last:
            height, width, channels = inputs.shape[1:]
        else:
            channels, height, width = inputs.shape[1:]
        size = min(self.size, height, width)
        # The places for a square that lies wholly inside.
        rows = height - size + 1
        columns = width - size + 1
        rate = self.final_rate * _PLACE.get().progress
        chance = rate * (height * width) / (size**2 * rows * columns)
        draws = self._uniform([tf.shape(inputs)[0], rows, columns, channels])
        dropped = tf.cast(draws < chance, tf.float32)
        if rows * columns > 1:
            dropped = _grown_into_squares(dropped, size)
        if not is_channels_last:
            dropped = tf.transpose(dropped, [0, 3, 1, 2])
        kept = 1.0 - dropped
        return inputs * tf.cast(tf.math.divide_no_nan(kept, tf.reduce_mean(kept)), inputs.dtype)
