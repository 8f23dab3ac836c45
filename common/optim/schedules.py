"""Learning rates as functions of the step."""

import dataclasses
import math

import tensorflow as tf

_WARMUP_SHARE = 5 / 90
_DECAY_SHARES = (30 / 90, 60 / 90, 80 / 90)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up from `start`, a hold at `peak`, then `step`, `cosine`, `poly` or `exponential` decay to `floor`.

    `offset` is added to the step. It keeps a run's place in its epochs when the batch changes on resuming.
    """

    kind: str
    peak: float
    total_steps: float
    steps_per_epoch: float
    warmup_epochs: float | None = None
    offset: float = 0.0
    start: float = 0.0
    floor: float = 0.0
    hold_epochs: float = 0.0
    decay_per_epoch: float = 0.8

    @property
    def _whole_epochs(self) -> bool:
        """Whether tensorflow/tpu's rounding to whole epochs is harmless. In a short run it leaves no useful rate."""
        exact_enough = self.steps_per_epoch >= 100 or float(self.steps_per_epoch).is_integer()
        return exact_enough and self.total_steps / self.steps_per_epoch >= 18

    def _steps_at(self, share: float) -> float:
        if not self._whole_epochs:
            return share * self.total_steps
        epochs = self.total_steps / math.floor(self.steps_per_epoch)
        return math.floor(share * epochs + 1e-9) * self.steps_per_epoch

    def _decay(self, at: tf.Tensor, first: float) -> tf.Tensor:
        """From 1 at the step `first`, towards 0."""

        def progress(first: float, end: float) -> tf.Tensor:
            return tf.clip_by_value((at - first) / max(end - first, 1.0), 0.0, 1.0)

        if self.kind == "cosine":
            return 0.5 * (1.0 + tf.cos(math.pi * progress(first, self.total_steps)))
        if self.kind == "poly":  # Counted as tensorflow/tpu's LARS recipe counts.
            return tf.square(1.0 - progress(math.floor(first), self.total_steps + 1))
        if self.kind == "exponential":
            return tf.exp(math.log(self.decay_per_epoch) * tf.maximum(at - first, 0.0) / self.steps_per_epoch)
        passed = tf.add_n([tf.cast(at >= self._steps_at(share), tf.float64) for share in _DECAY_SHARES])
        return tf.pow(tf.constant(0.1, tf.float64), passed)

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        at = tf.cast(step, tf.float64) + self.offset
        if self.warmup_epochs is None:
            warmup = self._steps_at(_WARMUP_SHARE)
        else:
            warmup = self.warmup_epochs * self.steps_per_epoch
        rate = self.floor + (self.peak - self.floor) * self._decay(at, warmup + self.hold_epochs * self.steps_per_epoch)
        if warmup > 0:
            is_long = self._whole_epochs or (self.kind == "poly" and self.total_steps >= 1000)
            rising = (at if is_long or self.start else at + 1.0) / warmup  # A short run cannot spare a step at rate 0.
            rate = tf.where(at < warmup, self.start + (self.peak - self.start) * tf.minimum(rising, 1.0), rate)
        return tf.cast(rate, tf.float32)
