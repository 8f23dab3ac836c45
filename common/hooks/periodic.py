"""The hooks that log, time and evaluate, and the rule that ends a run whose evaluations have stopped improving."""

import dataclasses
from collections.abc import Callable, Mapping

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.training import LoopHook, LoopResult, Training, next_multiple
from resnet.common.storage.run_log import Row


class LoggingHook(LoopHook):
    """Shows progress, and writes a row of means every so many steps and at the end."""

    _EMPTY = dict.fromkeys(("steps", "loss", "metric", "seconds", "input_seconds", "untimed_steps"), 0.0)

    def __init__(self, every: int, write: Callable[[Row], None]) -> None:
        self._every, self._write = every, write
        self._progress: console.Progress | None = None

    def next_stop(self, step: int) -> int:
        return next_multiple(step, self._every)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        # The sums since the last row travel in the checkpoint, so a resumed run writes the same row.
        before = self._EMPTY | training.state.get("log_sums", {})
        added = (loop.steps, loop.sums.loss, loop.sums.metric, loop.seconds, loop.sums.input_seconds)
        sums = {key: before[key] + value for key, value in zip(self._EMPTY, (*added, 0), strict=True)}
        steps, seconds, waited = loop.steps, loop.seconds, loop.sums.input_seconds
        if loop.compiles:  # It counts for the speed only in a row that has no other step.
            sums |= {"seconds": before["seconds"], "input_seconds": before["input_seconds"]}
            sums["untimed_steps"] += loop.steps
        if sums["seconds"]:
            steps, seconds, waited = sums["steps"] - sums["untimed_steps"], sums["seconds"], sums["input_seconds"]
        row = {
            "step": training.step,
            "loss": sums["loss"] / sums["steps"],
            "train_accuracy": sums["metric"] / sums["steps"],
            "learning_rate": training.spec.rate_at(training.step - 1),
            "images_per_sec": steps * training.config.train_batch_size / seconds,
            "input_wait_fraction": min(waited / seconds, 1.0),
        }
        due = training.step % self._every == 0 or training.finished
        training.state["log_sums"] = self._EMPTY if due else sums
        if due:
            self._write(row)
        detail = f"loss {row['loss']:.4f}, accuracy {row['train_accuracy']:.1%}, {row['images_per_sec']:,.1f} images/s"
        if self._progress is None:  # Started after the first loop, whose compilation would spoil the time left.
            self._progress = console.Progress("Training", training.max_steps, "steps", done=training.step)
            self._progress.advance(0, detail, line=True)
        else:
            self._progress.advance(loop.steps, detail, line=due)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()


class EvaluationHook(LoopHook):
    """Evaluates every so many steps, if `every` is given, and at the end. Put it after the CheckpointHook.

    `start_is_unevaluated` makes up for an evaluation that a kill cut off from its checkpoint.
    """

    def __init__(self, every: int | None, evaluate: Callable[[Training], None], start_is_unevaluated: bool) -> None:
        self._every, self._evaluate, self._start_is_unevaluated = every, evaluate, start_is_unevaluated

    def _due(self, training: Training) -> bool:
        return training.finished or (self._every is not None and training.step % self._every == 0)

    def begin(self, training: Training) -> None:
        if training.step > 0 and self._due(training) and training.agree(self._start_is_unevaluated):
            self._evaluate(training)

    def next_stop(self, step: int) -> int | None:
        return next_multiple(step, self._every) if self._every else None

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if self._due(training):
            self._evaluate(training)


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Stops after `patience` evaluations in a row that did not beat the best by more than `min_delta`."""

    patience: int
    min_delta: float = 0.0
    lower_is_better: bool = False

    def is_due(self, values_by_step: Mapping[int, float]) -> bool:
        best, waited = float("-inf"), 0
        for _, value in sorted(values_by_step.items()):
            score = -value if self.lower_is_better else value
            best, waited = (score, 0) if score > best + self.min_delta else (best, waited + 1)
        return waited >= self.patience


@dataclasses.dataclass
class Speed:
    """Totals over this process's steps, without the first of each phase."""

    images: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    flops: float = 0.0


class SpeedHook(LoopHook):
    """Books each loop on the stopwatch, and then calls `after`. Put it before the hooks that take time."""

    def __init__(self, stopwatch: Stopwatch, after: Callable[[Speed], None] = lambda speed: None) -> None:
        self.speed, self._stopwatch, self._after = Speed(), stopwatch, after
        self._compiling = 0.0

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        booked, waited = self._stopwatch.seconds, min(loop.sums.input_seconds, loop.seconds)
        working = loop.seconds - waited
        if loop.compiles:
            booked["start-up"] += waited  # The shuffle buffer fills.
            booked["compilation"] += working
            self._compiling = working
            return
        first_step, self._compiling = min(working / loop.steps, self._compiling), 0.0
        booked["compilation"] -= first_step
        booked["training steps"] += working + first_step
        booked["waiting for input"] += waited
        self.speed.images += loop.steps * training.config.train_batch_size
        self.speed.seconds += loop.seconds
        self.speed.input_seconds += waited
        self.speed.flops += loop.steps * loop.flops_per_step
        self._after(self.speed)
