"""Calls the hooks that a caller in Python gave."""

from collections.abc import Mapping

from resnet.common.base.errors import UserError
from resnet.common.estimator import training as loops
from resnet.common.estimator.training import LoopResult, Training, next_multiple
from resnet.startup.job import Hook


class CallersHook(loops.LoopHook):
    """Put it before the hooks that log, save and evaluate, which then see a run that it ended as finished."""

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook) or not isinstance(hook.every_n_steps, int) or hook.every_n_steps < 1:
            raise UserError(f"A hook must be an instance of resnet.api.Hook with every_n_steps of 1 or more: {hook!r}.")
        self._hook, self._loops = hook, list[LoopResult]()
        self._watches_steps = getattr(hook.after_step, "__func__", None) is not Hook.after_step
        hook.stop_requested = False

    def next_stop(self, step: int) -> int | None:
        return next_multiple(step, self._hook.every_n_steps) if self._watches_steps else None

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        self._loops += [loop] * self._watches_steps
        if self._watches_steps and (training.finished or training.step % self._hook.every_n_steps == 0):
            done, self._loops = self._loops, []
            steps = sum(one.steps for one in done)
            loss, accuracy = sum(one.sums.loss for one in done), sum(one.sums.metric for one in done)
            rate = training.spec.rate_at(training.step - 1)
            self._hook.after_step(
                training.step, {"loss": loss / steps, "train_accuracy": accuracy / steps, "learning_rate": rate}
            )
        if training.agree(self._hook.stop_requested):
            training.end_here()

    def stops_after_evaluation(self, training: Training, metrics: Mapping[str, float]) -> bool:
        self._hook.after_evaluation(training.step, dict(metrics))
        return bool(training.agree(self._hook.stop_requested))
