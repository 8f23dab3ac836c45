"""Calls the hooks that a caller in Python gave."""

from collections.abc import Mapping

from resnet.common.base.errors import UserError
from resnet.common.estimator.training import LoopHook, LoopResult, Training, next_multiple
from resnet.startup.job import Hook


class CallersHook(LoopHook):
    """Adapts a `Hook` to the training loop.

    Put it before the hooks that log, save and evaluate, which then see a run that it ended as finished.
    """

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook) or not isinstance(hook.every_n_steps, int) or hook.every_n_steps < 1:
            raise UserError(f"A hook must be an instance of resnet.api.Hook with every_n_steps of 1 or more: {hook!r}.")
        self._hook = hook
        self._unreported_loops: list[LoopResult] = []
        # Only a hook that overrides after_step makes the compiled loop stop for it.
        self._watches_steps = getattr(hook.after_step, "__func__", None) is not Hook.after_step
        hook.stop_requested = False

    def next_stop(self, step: int) -> int | None:
        return next_multiple(step, self._hook.every_n_steps) if self._watches_steps else None

    def _call_after_step(self, training: Training) -> None:
        """Passes the hook the means since its last call."""
        loops = self._unreported_loops
        self._unreported_loops = []
        steps = sum(loop.steps for loop in loops)
        metrics = {
            "loss": sum(loop.sums.loss for loop in loops) / steps,
            training.spec.train_metric_name: sum(loop.sums.metric for loop in loops) / steps,
            "learning_rate": training.spec.rate_at(training.step - 1),
        }
        self._hook.after_step(training.step, metrics)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if self._watches_steps:
            self._unreported_loops.append(loop)
            if training.finished or training.step % self._hook.every_n_steps == 0:
                self._call_after_step(training)
        if training.agree(self._hook.stop_requested):
            training.end_here()

    def stops_after_evaluation(self, training: Training, metrics: Mapping[str, float]) -> bool:
        self._hook.after_evaluation(training.step, dict(metrics))
        return bool(training.agree(self._hook.stop_requested))
