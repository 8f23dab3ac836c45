"""Dropout, stochastic depth and DropBlock, drawn from the seed and the batch's place in the run and nothing else."""

import contextlib
import contextvars
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

# Not a plain global: a strategy traces each replica on a thread of its own.
_BATCH: contextvars.ContextVar[tuple[tf.Tensor, tf.Tensor]] = contextvars.ContextVar("batch")


@contextlib.contextmanager
def drawing_at(position: tf.Tensor, progress: tf.Tensor) -> Iterator[None]:
    """Wraps a training pass. `position` is that of the batch's first example; `progress` goes from 0 to 1."""
    token = _BATCH.set((position, progress))
    try:
        yield
    finally:
        _BATCH.reset(token)


def is_training() -> bool:
    return _BATCH.get(None) is not None


def seed_for(seed: int, name: str) -> int:
    return zlib.crc32(f"{seed}/{name}".encode()) % 2**31


class _Noise(tf_keras.layers.Layer):
    def __init__(self, seed: int, **options: Any) -> None:
        super().__init__(**options)
        self._seed = seed_for(seed, self.name)

    def _uniform(self, shape: Any) -> tf.Tensor:
        # 32 bits, which a TPU has natively. Draws repeat after two thousand million examples.
        seed = tf.stack([self._seed, tf.cast(_BATCH.get()[0] % 2**31, tf.int32)])
        # From bits, as TensorFlow's CPU kernel does it. XLA's would take other bits, and so draw other numbers.
        bits = tf.random.stateless_uniform(shape, seed, None, None, tf.int32)
        return tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) * 2.0**-23


class Dropout(_Noise):
    """`noise_shape` is as in Keras: (None, 1, 1, 1) drops whole examples, which is stochastic depth."""

    def __init__(self, rate: float, seed: int, noise_shape: Sequence[int | None] | None = None, **options: Any) -> None:
        super().__init__(seed, **options)
        self.rate, self.noise_shape = rate, noise_shape

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training and self.rate):
            return inputs
        shape = tf.shape(inputs)
        if self.noise_shape is not None:
            shape = [size or shape[axis] for axis, size in enumerate(self.noise_shape)]
        return inputs * tf.cast(tf.cast(self._uniform(shape) >= self.rate, tf.float32) / (1 - self.rate), inputs.dtype)


class DropBlock(_Noise):
    """Zeroes squares of each channel (Ghiasi et al.), at a rate that rises from 0 to `final_rate` over the run."""

    def __init__(self, final_rate: float, size: int, data_format: str, seed: int, **options: Any) -> None:
        super().__init__(seed, **options)
        self.final_rate, self.size, self.data_format = final_rate, size, data_format

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not training:
            return inputs
        last = self.data_format == "channels_last"
        height, width, channels = inputs.shape[1:] if last else (*inputs.shape[2:], inputs.shape[1])
        size = min(self.size, height, width)
        rows, columns = height - size + 1, width - size + 1  # The places for a square that lies wholly inside.
        chance = self.final_rate * _BATCH.get()[1] * (height * width) / (size**2 * rows * columns)
        dropped = tf.cast(self._uniform([tf.shape(inputs)[0], rows, columns, channels]) < chance, tf.float32)
        if rows * columns > 1:  # Grows each corner into its square, one axis at a time.
            dropped = tf.pad(dropped, [[0, 0], [size - 1] * 2, [size - 1] * 2, [0, 0]])
            dropped = tf.nn.max_pool2d(tf.nn.max_pool2d(dropped, [size, 1], 1, "VALID"), [1, size], 1, "VALID")
        kept = 1.0 - (dropped if last else tf.transpose(dropped, [0, 3, 1, 2]))
        return inputs * tf.cast(tf.math.divide_no_nan(kept, tf.reduce_mean(kept)), inputs.dtype)
