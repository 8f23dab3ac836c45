"""When a run saves, and how it stops without losing a step."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from resnet.common.base.errors import Stopped
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.base.waiting import StopRequest
from resnet.common.estimator.training import LoopHook, LoopResult, Training, next_multiple
from resnet.common.storage.checkpoints import Checkpoint

_STATISTICS_ARE_STALE = "moving_averages_are_stale"  # The key in checkpoints; it means batch norm's statistics.


class CheckpointHook(LoopHook):
    """Saves at the multiples of each of `every`, after `seconds`, at the end, and before stopping on a signal.

    With `in_background`, training goes on as soon as the state is copied, and `write` runs on another thread.
    """

    def __init__(
        self,
        write: Callable[[Checkpoint], None],
        every: Sequence[int],
        seconds: float,
        stop: StopRequest,
        in_background: bool = False,
        before_save: Callable[[], None] = lambda: None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._write = write
        self._every = every
        self._seconds = seconds
        self._stop = stop
        self._before_save = before_save
        self._stopwatch = stopwatch or Stopwatch()
        self._writer = ThreadPoolExecutor(1) if in_background else None
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._saved_step = 0
        self.saves = 0

    def _due(self, training: Training) -> bool:
        return training.finished or any(training.step % every == 0 for every in self._every)

    def _mark_saved(self, step: int) -> None:
        self._saved_at = time.monotonic()
        self._saved_step = step

    def _agreed_signal(self, training: Training) -> int:
        """Returns the number of a signal that any worker has received, or 0. Every worker must call it."""
        return int(training.agree(self._stop.signal_number))

    def begin(self, training: Training) -> None:
        self._mark_saved(training.step)
        # A signal may have cut short the refresh of batch norm's statistics before the last save.
        if training.state.get(_STATISTICS_ARE_STALE) and self._due(training):
            self.save(training)

    def next_stop(self, step: int) -> int | None:
        return min((next_multiple(step, every) for every in self._every), default=None)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()  # Reports a failed write now, not at the next save.
        overdue = time.monotonic() - self._saved_at >= self._seconds
        if self._due(training) or training.agree(overdue or bool(self._stop.signal_number)):
            self.save(training)
        self.stop_if_asked(training)

    def save(self, training: Training) -> None:
        with self._stopwatch.timing("checkpoints"):
            self._save(training)

    def _save(self, training: Training) -> None:
        with self._stopwatch.timing("batch-norm statistics"):
            refreshed = training.refresh_statistics(lambda: self._agreed_signal(training) != 0)
        self.saves += 1
        training.state[_STATISTICS_ARE_STALE] = not refreshed
        checkpoint = training.snapshot()
        self._before_save()
        self.wait()
        if self._writer is None:
            self._write(checkpoint)
        else:
            self._writing = self._writer.submit(self._write, checkpoint)
        self._mark_saved(training.step)

    def stop_if_asked(self, training: Training) -> None:
        """After a signal, saves and raises Stopped. Any hook may call this during long work."""
        signal_number = self._agreed_signal(training)
        if not signal_number:
            return
        if training.step != self._saved_step:
            self.save(training)
        self.wait()
        raise Stopped(signal_number, f"Stopped at step {training.step:,} with nothing lost. The same command resumes.")

    def wait(self) -> None:
        """Returns once the last checkpoint is written, or raises what its writing raised."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            with self._stopwatch.timing("checkpoints"):
                writing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._writer is not None:
                self._writer.shutdown()
