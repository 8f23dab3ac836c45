"""Learning rates as functions of the step."""

import dataclasses
import math

import tensorflow as tf

# tensorflow/tpu's 90 epochs warm up for 5, and divide the rate by ten at 30, 60 and 80.
_WARMUP_FRACTION = 5 / 90
_DECAY_FRACTIONS = (30 / 90, 60 / 90, 80 / 90)


def _progress(step: tf.Tensor, first: float, last: float) -> tf.Tensor:
    """Returns 0 up to the step `first` and 1 from `last`, rising linearly between them."""
    return tf.clip_by_value((step - first) / max(last - first, 1.0), 0.0, 1.0)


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
    def _rounds_to_epochs(self) -> bool:
        """Whether tensorflow/tpu's rounding to whole epochs is harmless. In a short run it leaves no useful rate."""
        exact_enough = self.steps_per_epoch >= 100 or float(self.steps_per_epoch).is_integer()
        return exact_enough and self.total_steps / self.steps_per_epoch >= 18

    def _step_at(self, fraction: float) -> float:
        """Returns the step at which this fraction of the run has passed."""
        if not self._rounds_to_epochs:
            return fraction * self.total_steps
        epochs = self.total_steps / math.floor(self.steps_per_epoch)
        return math.floor(fraction * epochs + 1e-9) * self.steps_per_epoch

    @property
    def _warmup_steps(self) -> float:
        if self.warmup_epochs is None:
            return self._step_at(_WARMUP_FRACTION)
        return self.warmup_epochs * self.steps_per_epoch

    def _decay_factor(self, step: tf.Tensor, decay_start: float) -> tf.Tensor:
        """Returns 1 up to the step `decay_start`, and from there falls towards 0."""
        if self.kind == "cosine":
            progress = _progress(step, decay_start, self.total_steps)
            return 0.5 * (1.0 + tf.cos(math.pi * progress))
        if self.kind == "poly":  # Counted as tensorflow/tpu's LARS recipe counts.
            progress = _progress(step, math.floor(decay_start), self.total_steps + 1)
            return tf.square(1.0 - progress)
        if self.kind == "exponential":
            steps_of_decay = tf.maximum(step - decay_start, 0.0)
            return tf.exp(math.log(self.decay_per_epoch) * steps_of_decay / self.steps_per_epoch)
        passed = [tf.cast(step >= self._step_at(fraction), tf.float64) for fraction in _DECAY_FRACTIONS]
        drops = tf.add_n(passed)
        return tf.pow(tf.constant(0.1, tf.float64), drops)

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        """Returns the rate of a step, as float32."""
        step = tf.cast(step, tf.float64) + self.offset
        warmup_steps = self._warmup_steps
        decay_start = warmup_steps + self.hold_epochs * self.steps_per_epoch
        rate = self.floor + (self.peak - self.floor) * self._decay_factor(step, decay_start)
        if warmup_steps > 0:
            is_long = self._rounds_to_epochs or (self.kind == "poly" and self.total_steps >= 1000)
            ramp_step = step if is_long or self.start else step + 1.0  # A short run cannot spare a step at rate 0.
            ramp = ramp_step / warmup_steps
            is_warming_up = step < warmup_steps
            warmup_rate = self.start + (self.peak - self.start) * tf.minimum(ramp, 1.0)
            rate = tf.where(is_warming_up, warmup_rate, rate)
        return tf.cast(rate, tf.float32)
