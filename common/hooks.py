"""The hooks that log and evaluate."""

from collections.abc import Callable

from resnet.common import console
from resnet.common.run_log import Row
from resnet.common.training import Hook, Stretch, Training


def next_multiple(step: int, every: int) -> int:
    return (step // every + 1) * every


class LoggingHook(Hook):
    """Shows progress, and writes a row of means every so many steps and at the end."""

    _EMPTY = dict.fromkeys(("steps", "loss", "metric", "seconds", "input_seconds", "untimed_steps"), 0.0)

    def __init__(self, every: int, write: Callable[[Row], None]) -> None:
        self._every, self._write = every, write
        self._progress: console.Progress | None = None

    def next_stop(self, step: int) -> int:
        return next_multiple(step, self._every)

    def after_stretch(self, training: Training, stretch: Stretch) -> None:
        # The sums since the last row travel in the checkpoint, so a resumed run writes the same row.
        before = self._EMPTY | training.state.get("log_sums", {})
        added = (stretch.steps, stretch.sums.loss, stretch.sums.metric, stretch.seconds, stretch.sums.input_seconds)
        sums = {key: before[key] + value for key, value in zip(self._EMPTY, (*added, 0), strict=True)}
        steps, seconds, waited = stretch.steps, stretch.seconds, stretch.sums.input_seconds
        if stretch.compiles:  # It counts for the speed only in a row that has no other step.
            sums |= {"seconds": before["seconds"], "input_seconds": before["input_seconds"]}
            sums["untimed_steps"] += stretch.steps
        if sums["seconds"]:
            steps, seconds, waited = sums["steps"] - sums["untimed_steps"], sums["seconds"], sums["input_seconds"]
        row = {
            "step": training.step,
            "loss": sums["loss"] / sums["steps"],
            "train_accuracy": sums["metric"] / sums["steps"],
            "learning_rate": float(training.spec.learning_rate(training.step - 1)),
            "images_per_sec": steps * training.config.train_batch_size / seconds,
            "input_wait_fraction": min(waited / seconds, 1.0),
        }
        due = training.step % self._every == 0 or training.finished
        training.state["log_sums"] = self._EMPTY if due else sums
        if due:
            self._write(row)
        detail = f"loss {row['loss']:.4f}, accuracy {row['train_accuracy']:.1%}, {row['images_per_sec']:,.1f} images/s"
        if self._progress is None:  # Started after the first stretch, whose compilation would spoil the time left.
            self._progress = console.Progress("Training", training.max_steps, "steps", done=training.step)
            self._progress.advance(0, detail, line=True)
        else:
            self._progress.advance(stretch.steps, detail, line=due)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()


class EvaluationHook(Hook):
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

    def after_stretch(self, training: Training, stretch: Stretch) -> None:
        if self._due(training):
            self._evaluate(training)
