"""Keeps a fitted schedule to its time limit, should the machine slow down."""

from collections.abc import Mapping

from resnet.common.base import console
from resnet.search.clock import Clock
from resnet.search.schedule_record import FittedSchedule
from resnet.startup.job import Hook

_OVERRUN_ALLOWED = 0.05  # As a share of the limit.


class Deadline(Hook):
    """Ends a run whose steps turn out slower than they were measured. The same command then trains the rest."""

    def __init__(self, clock: Clock, schedule: FittedSchedule) -> None:
        self.every_n_steps = max(schedule.train_steps // 50, 1)
        self._clock = clock
        self._schedule = schedule

    def after_step(self, step: int, metrics: Mapping[str, float]) -> None:
        is_late = self._clock.left + _OVERRUN_ALLOWED * self._clock.limit < self._schedule.seconds_after_training
        if is_late and step < self._schedule.train_steps:
            console.warning(
                f"time_limit ends the run at step {step:,}, short of its schedule. The same command goes on."
            )
            self.request_stop()
