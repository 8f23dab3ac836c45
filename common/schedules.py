"""Learning rates as functions of the step."""

import dataclasses
import math

import tensorflow as tf

_WARMUP_SHARE = 5 / 90
_DECAY_SHARES = (30 / 90, 60 / 90, 80 / 90)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear warm-up, then `step` or `cosine` decay.

    `offset` is added to the step. It keeps a run's place in its epochs when the batch changes on resuming.
    """

    kind: str
    peak: float
    total_steps: float
    steps_per_epoch: float
    warmup_epochs: float | None = None
    offset: float = 0.0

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

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        at = tf.cast(step, tf.float64) + self.offset
        if self.warmup_epochs is None:
            warmup = self._steps_at(_WARMUP_SHARE)
        else:
            warmup = self.warmup_epochs * self.steps_per_epoch
        if self.kind == "cosine":
            progress = tf.clip_by_value((at - warmup) / max(self.total_steps - warmup, 1.0), 0.0, 1.0)
            factor = 0.5 * (1.0 + tf.cos(math.pi * progress))
        else:
            passed = tf.add_n([tf.cast(at >= self._steps_at(share), tf.float64) for share in _DECAY_SHARES])
            factor = tf.pow(tf.constant(0.1, tf.float64), passed)
        if warmup > 0:
            rising = (at if self._whole_epochs else at + 1.0) / warmup  # A short run cannot spare its first step.
            factor = tf.where(at < warmup, tf.minimum(rising, 1.0), factor)
        return tf.cast(self.peak * factor, tf.float32)
