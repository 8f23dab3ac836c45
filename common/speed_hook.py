"""Sums up what the training steps cost, apart from compilation."""

import dataclasses
from collections.abc import Callable

from resnet.common.stopwatch import Stopwatch
from resnet.common.training import Hook, Stretch, Training


@dataclasses.dataclass
class Speed:
    """Totals over this process's steps, without the first of each phase."""

    images: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    flops: float = 0.0


class SpeedHook(Hook):
    """Books each stretch on the stopwatch, and then calls `after`. Put it before the hooks that take time."""

    def __init__(self, stopwatch: Stopwatch, after: Callable[[Speed], None] = lambda speed: None) -> None:
        self.speed, self._stopwatch, self._after = Speed(), stopwatch, after
        self._compiling = 0.0

    def after_stretch(self, training: Training, stretch: Stretch) -> None:
        booked, waited = self._stopwatch.seconds, min(stretch.sums.input_seconds, stretch.seconds)
        working = stretch.seconds - waited
        if stretch.compiles:
            booked["start-up"] += waited  # The shuffle buffer fills.
            booked["compilation"] += working
            self._compiling = working
            return
        first_step, self._compiling = min(working / stretch.steps, self._compiling), 0.0
        booked["compilation"] -= first_step
        booked["training steps"] += working + first_step
        booked["waiting for input"] += waited
        self.speed.images += stretch.steps * training.config.train_batch_size
        self.speed.seconds += stretch.seconds
        self.speed.input_seconds += waited
        self.speed.flops += stretch.steps * stretch.flops_per_step
        self._after(self.speed)
