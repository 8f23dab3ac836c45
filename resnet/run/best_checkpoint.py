"""Which of a run's checkpoints is the best, when it stops early, and whether the chosen one will be there."""

from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.estimator.engine import Engine
from resnet.common.hooks.periodic import EarlyStopping
from resnet.common.storage.checkpoints import Best, CheckpointFolder
from resnet.report.results import Results
from resnet.settings.params import Params
from resnet.tasks import kinds
from resnet.tasks.scored import Scored


def save_periods(params: Params) -> list[int]:
    """Returns the numbers of steps at whose multiples a checkpoint is saved."""
    periods = [params.steps_per_eval] if params.mode_spec.evaluates_periodically else []
    if params.save_checkpoints_steps:
        periods.append(params.save_checkpoints_steps)
    return periods


def _steps_kept_at_the_end(params: Params, first_step: int, last_step: int) -> list[int]:
    folder = CheckpointFolder(params.model_dir)
    steps = {*folder.steps(), max(first_step, last_step)}
    for period in save_periods(params):
        steps.update(step for step in range(period, last_step, period) if step > first_step)
    kept = sorted(steps)[-params.keep_checkpoint_max :]
    best = folder.best()
    if best and (first_step >= last_step or not params.evaluates):  # Nothing can replace it.
        kept.append(best.step)
    return sorted(set(kept))


def require_chosen_checkpoint(params: Params, first_step: int, last_step: int) -> None:
    """Refuses, before training, a `checkpoint` that the folder will not have afterwards."""
    if params.checkpoint == "best" and not params.evaluates and not CheckpointFolder(params.model_dir).best():
        raise UserError(
            f"checkpoint=best needs an evaluation, and --mode={params.mode} makes none. "
            "Use --mode=train_and_eval, or drop --checkpoint."
        )
    if not params.checkpoint.isdecimal():
        return
    kept = _steps_kept_at_the_end(params, first_step, last_step)
    if int(params.checkpoint) not in kept:
        raise UserError(
            f"checkpoint={params.checkpoint} will not be there when training ends, only {short_list(kept, 10)}. "
            "Choose one of those, or set --save_checkpoints_steps and --keep_checkpoint_max so that it is kept."
        )


class BestCheckpoint:
    """Goes by the log, so that a resumed run counts the evaluations before it: those after the step `scores_after`."""

    def __init__(self, params: Params, results: Results, engine: Engine, scores_after: int) -> None:
        self.scores_after = scores_after
        self._params = params
        self._metric = params.early_stopping_metric
        self._results = results
        self._engine = engine
        self._folder = CheckpointFolder(params.model_dir)

    def offer(self, scored: Scored) -> None:
        """Makes the evaluated checkpoint the best, unless an earlier one is better."""
        metric = self._metric
        if metric not in scored.metrics:
            console.warning(f"{metric} is not defined for this evaluation, which therefore cannot be the best.")
            return
        best = self._folder.best()
        history = self._results.history(metric)
        if best and best.metric != metric and best.step in history:
            self._folder.set_best(Best(best.step, history[best.step], metric))
        self._folder.offer_best(scored.step, scored.metrics[metric], metric, kinds.is_better_lower(metric))

    def has_stopped_improving(self) -> bool:
        """Returns whether early stopping is due. Every worker must ask."""
        params = self._params
        if not (params.early_stopping_patience and params.mode_spec.evaluates_periodically):
            return False
        lower_is_better = kinds.is_better_lower(self._metric)
        rule = EarlyStopping(params.early_stopping_patience, params.early_stopping_min_delta, lower_is_better)
        history = self._results.history(self._metric)
        scores = {step: score for step, score in history.items() if step > self.scores_after}
        return bool(self._engine.largest(rule.is_due(scores)))
