"""The hooks that log, time and evaluate, and the rule that ends a run whose evaluations have stopped improving."""

import dataclasses
from collections.abc import Callable, Mapping

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.training import LoopHook, LoopResult, Training, next_multiple
from resnet.common.storage.run_log import Row

# The sums since the last row travel in the checkpoint under this key, so a resumed run writes the same row.
_LOG_SUMS = "log_sums"
_NO_SUMS = {"steps": 0.0, "loss": 0.0, "metric": 0.0, "seconds": 0.0, "input_seconds": 0.0, "untimed_steps": 0.0}


def _with_loop_added(sums: Mapping[str, float], loop: LoopResult) -> dict[str, float]:
    """Returns new sums. A loop that compiles adds its steps and its loss, but not its time."""
    added = {key: sums.get(key, 0.0) for key in _NO_SUMS}
    added["steps"] += loop.steps
    added["loss"] += loop.sums.loss
    added["metric"] += loop.sums.metric
    if loop.compiles:
        added["untimed_steps"] += loop.steps
    else:
        added["seconds"] += loop.seconds
        added["input_seconds"] += loop.sums.input_seconds
    return added


def _log_row(training: Training, sums: Mapping[str, float], last_loop: LoopResult) -> Row:
    """Returns the means of `sums`. A loop that compiles counts for the speed only in a row that has no other step."""
    if sums["seconds"]:
        timed_steps = sums["steps"] - sums["untimed_steps"]
        seconds = sums["seconds"]
        input_seconds = sums["input_seconds"]
    else:
        timed_steps = last_loop.steps
        seconds = last_loop.seconds
        input_seconds = last_loop.sums.input_seconds
    return {
        "step": training.step,
        "loss": sums["loss"] / sums["steps"],
        training.spec.train_metric_name: sums["metric"] / sums["steps"],
        "learning_rate": training.spec.rate_at(training.step - 1),
        "images_per_sec": timed_steps * training.config.train_batch_size / seconds,
        "input_wait_fraction": min(input_seconds / seconds, 1.0),
    }


class LoggingHook(LoopHook):
    """Shows progress, and writes a row of means every so many steps and at the end."""

    def __init__(self, every: int, write: Callable[[Row], None]) -> None:
        self._every = every
        self._write = write
        self._progress: console.Progress | None = None

    def next_stop(self, step: int) -> int:
        return next_multiple(step, self._every)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        sums = _with_loop_added(training.state.get(_LOG_SUMS, _NO_SUMS), loop)
        row = _log_row(training, sums, loop)
        due = training.step % self._every == 0 or training.finished
        training.state[_LOG_SUMS] = _NO_SUMS if due else sums
        if due:
            self._write(row)
        name = training.spec.train_metric_name
        metric = f"{name.removeprefix('train_')} {row[name]:.1%}"
        detail = f"loss {row['loss']:.4f}, {metric}, {row['images_per_sec']:,.1f} images/s"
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
        self._every = every
        self._evaluate = evaluate
        self._start_is_unevaluated = start_is_unevaluated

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
        """Whether to stop, given the metric of every evaluation so far."""
        best = float("-inf")
        evaluations_since_best = 0
        for _, value in sorted(values_by_step.items()):
            score = -value if self.lower_is_better else value
            if score > best + self.min_delta:
                best = score
                evaluations_since_best = 0
            else:
                evaluations_since_best += 1
        return evaluations_since_best >= self.patience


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
        self.speed = Speed()
        self._stopwatch = stopwatch
        self._after = after
        self._compile_seconds = 0.0  # Of the loop before, if that compiled.

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        booked = self._stopwatch.seconds
        input_seconds = min(loop.sums.input_seconds, loop.seconds)
        working_seconds = loop.seconds - input_seconds
        if loop.compiles:
            booked["start-up"] += input_seconds  # The shuffle buffer fills.
            booked["compilation"] += working_seconds
            self._compile_seconds = working_seconds
            return
        # The loop that compiled also made a step. Now that a step's time is known, that much of it was training.
        first_step_seconds = min(working_seconds / loop.steps, self._compile_seconds)
        self._compile_seconds = 0.0
        booked["compilation"] -= first_step_seconds
        booked["training steps"] += working_seconds + first_step_seconds
        booked["waiting for input"] += input_seconds
        self.speed.images += loop.steps * training.config.train_batch_size
        self.speed.seconds += loop.seconds
        self.speed.input_seconds += input_seconds
        self.speed.flops += loop.steps * loop.flops_per_step
        self._after(self.speed)
