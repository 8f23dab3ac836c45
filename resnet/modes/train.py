"""--mode=train and --mode=train_and_eval."""

import time

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.waiting import StopRequest
from resnet.common.estimator.training import DivergedError, LoopHook, Training
from resnet.common.hooks.periodic import EvaluationHook, LoggingHook
from resnet.common.hooks.saving import CheckpointHook
from resnet.common.optim.schedules import Schedule
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Checkpoint, CheckpointFolder
from resnet.evaluation import fitting
from resnet.evaluation.scoring import Scorer
from resnet.export import writing
from resnet.modes.conclude import Conclusion
from resnet.report import page
from resnet.report.reporter import Reporter
from resnet.report.results import Results
from resnet.report.verdict import Verdict
from resnet.run import best_checkpoint, changes, setup
from resnet.run.best_checkpoint import BestCheckpoint
from resnet.run.callers_hooks import CallersHook
from resnet.run.inputs import Inputs
from resnet.run.measuring import Measuring
from resnet.settings import model_folder
from resnet.settings.params import Params
from resnet.startup import summary
from resnet.startup.context import Context, Outcome
from resnet.startup.provenance import Provenance
from resnet.tasks.scored import Scored
from resnet.training.compression import CompressionHook


def _last_step(context: Context) -> int:
    return context.job.last_step(context.origin.step) or context.params.train_steps


class _TrainingRun(LoopHook):
    """Joins a run's input, hooks and files. Only the chief writes."""

    def __init__(self, context: Context, inputs: Inputs, provenance: Provenance) -> None:
        params = context.params
        self._context = context
        self._params = params
        self._inputs = inputs
        self._provenance = provenance
        self._folder = CheckpointFolder(params.model_dir)
        self._results = Results(params, context.is_chief)
        self._reporter = Reporter(params, context.data, context.is_chief, context.stopwatch, context.job.caller)
        self._scorer = Scorer(params, inputs.executor, context.job)
        self._best = BestCheckpoint(params, self._results, context.engine, provenance.scores_after)
        self._measuring = Measuring(params, context.engine, context.stopwatch)
        self._compression = CompressionHook(params)
        self._callers_hooks = [CallersHook(hook) for hook in context.job.hooks]
        self._stop_request = StopRequest()
        self._saver = CheckpointHook(
            self._write_checkpoint,
            best_checkpoint.save_periods(params),
            params.save_checkpoints_secs,
            self._stop_request,
            params.use_async_checkpointing,
            before_save=self._results.flush,
            stopwatch=context.stopwatch,
        )
        self._eval_period = params.steps_per_eval if params.mode_spec.evaluates_periodically else None
        self._latest_scores: Scored | None = None
        self._has_begun = False
        if params.evaluates:
            self._scorer.require(params.early_stopping_metric)

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._context.is_chief:
            self._folder.save(checkpoint, self._params.keep_checkpoint_max)

    def begin(self, training: Training) -> None:
        stopwatch = self._context.stopwatch
        stopwatch.seconds["start-up"] += stopwatch.unaccounted
        self._stop_early_if_due(training)

    def before_phase(self, training: Training) -> None:
        # Not before the first step is certain: these files tell what the weights were trained with.
        if self._context.is_chief and not self._has_begun:
            if self._best.scores_after >= training.step > 0:
                self._folder.forget_best()
            self._provenance.write(self._best.scores_after)
            model_folder.write(self._params.model_dir, self._context.settings.as_saved())
        self._has_begun = True
        self._inputs.prepare_training(training.phase, lambda: self._saver.stop_if_asked(training))

    def _score(self, training: Training) -> Scored:
        """Returns the scores of the weights as they are now. On validation, their thresholds are fitted too."""

        def stop_if_asked() -> None:
            self._saver.stop_if_asked(training)

        is_repeated = self._eval_period is not None and self._eval_period < self._params.train_steps
        fits_thresholds = self._params.eval_split == "validation"
        with self._context.stopwatch.timing("evaluation"):
            input_fn = self._inputs.evaluation(is_repeated, training.phase, stop_if_asked)
            with training.with_averaged_weights():
                evaluated = self._scorer.run(input_fn, self._inputs.eval_count, stop_if_asked)
            scored = self._scorer.score(training.step, self._params.task, evaluated, fits_thresholds)
        self._saver.wait()  # What is stored of this evaluation refers to its checkpoint.
        if fits_thresholds:
            fitting.store_thresholds(self._context, scored)
        return scored

    def _evaluate(self, training: Training) -> None:
        scored = self._score(training)
        is_comparable = self._has_begun or not self._provenance.scores_other_data
        is_fully_pruned = training.step >= self._compression.last_pruning
        if self._context.is_chief and is_comparable and is_fully_pruned:
            self._best.offer(scored)
        self._results.add_evaluation(training.step, scored.metrics)
        self._reporter.add_evaluation(scored)
        self._latest_scores = scored
        self._stop_early_if_due(training)
        stop_requests = [hook.stops_after_evaluation(training, scored.metrics) for hook in self._callers_hooks]
        if any(stop_requests) and not training.finished:
            self._end_here(training)
        if not training.finished:
            self._report(training)

    def _end_here(self, training: Training) -> None:
        training.end_here()
        self._saver.save(training)  # Again, marked as final.

    def _stop_early_if_due(self, training: Training) -> None:
        if training.finished or not self._best.has_stopped_improving():
            return
        patience = self._params.early_stopping_patience
        evaluations = "evaluation" if patience == 1 else "evaluations"
        console.info(
            f"Stopping early at step {training.step:,}: {self._params.early_stopping_metric} gained nothing in "
            f"{patience} {evaluations}. Eval, predict and export use the best checkpoint. "
            "To go on, raise --early_stopping_patience."
        )
        self._end_here(training)

    def _report(self, training: Training) -> Verdict | None:
        """Updates the page, and returns the verdict on speed; None if nothing was trained, which leaves the old one."""
        has_trained = self._measuring.has_trained
        if has_trained or not self._context.settings.changes:
            self._reporter.add_training_images(training.phase)
        verdict = self._measuring.verdict(training.step, self._saver.saves) if has_trained else None
        planned_end = min(self._params.train_steps, _last_step(self._context))
        ending = "stopped early" if training.finished and training.step < planned_end else ""
        best = self._folder.best() if self._params.checkpoint == "best" else None
        self._reporter.add_ending(training.step, ending, best.step if best else None)
        self._reporter.write_page(verdict)
        return verdict

    def _rewind(self, step: int) -> bool:
        """Drops what a killed run left after `step`. Returns whether that step was evaluated, on this data."""
        if self._context.is_chief:
            self._folder.clear_after(step)
        evaluated_steps = self._results.rewind(step if self._context.origin.checkpoint else -1)
        if self._provenance.scores_other_data and step >= self._params.train_steps:
            return False
        return step in evaluated_steps

    def _announce(self, step: int, will_train: bool) -> None:
        if will_train:
            console.titled(summary.training_lines(self._params, self._inputs.executor.spec))
        elif step >= self._params.train_steps:
            console.info(f"Nothing to train: the run is at step {step:,}. Raise --train_epochs or --train_steps.")
        changes.announce(self._context.settings, will_train)

    def _hooks(self, will_train: bool, start_is_evaluated: bool) -> list[LoopHook]:
        """The order matters: rows reach the disk before the checkpoint that follows them, and it before its scores."""
        params = self._params
        hooks: list[LoopHook] = [self, *self._callers_hooks, *self._measuring.hooks()]
        if params.compresses and will_train:
            hooks.append(self._compression)
        hooks.append(LoggingHook(params.log_step_count_steps, self._results.add_training_row))
        hooks.append(self._saver)
        if params.evaluates:
            evaluates_start = self._context.is_chief and not start_is_evaluated
            hooks.append(EvaluationHook(self._eval_period, self._evaluate, evaluates_start))
        return hooks

    def _run_loop(self, hooks: list[LoopHook]) -> Training:
        context = self._context
        try:
            training = self._inputs.executor.train(
                self._inputs.training, _last_step(context), hooks, context.origin.checkpoint
            )
        except DivergedError as error:
            self._reporter.add_ending(error.step, "diverged")
            self._reporter.write_page()
            self._reporter.judge()
            raise
        verdict = self._report(training)
        if verdict is not None:
            verdict.show()
        return training

    def train(self) -> Outcome:
        context = self._context
        model_dir = self._params.model_dir
        first_step = context.origin.step
        start_is_evaluated = self._rewind(first_step)
        changes.refuse_if_too_late(context.settings, self._provenance, first_step, context.job.caller)
        changes.discount_earlier_scores(context.settings, self._provenance, self._best, first_step)
        will_train = first_step < _last_step(context) and not self._best.has_stopped_improving()
        self._announce(first_step, will_train)
        started = time.monotonic()
        with self._stop_request:
            training = self._run_loop(self._hooks(will_train, start_is_evaluated))
        console.info(
            f"Training ended after {console.duration(time.monotonic() - started)}. The model is in {model_dir}, "
            f"and its report is {files.join(model_dir, page.FILE_NAME)}."
        )
        conclusion = Conclusion(
            context, self._inputs, self._scorer, self._reporter, self._results, self._latest_scores, training
        )
        return conclusion.run()


def _explain_divergence(error: DivergedError, params: Params, schedule: object) -> UserError:
    steps = CheckpointFolder(params.model_dir).steps()
    kept = f"The checkpoint of step {steps[-1]} is intact" if steps else "No checkpoint was written"
    if isinstance(schedule, Schedule):
        name = params.rule.rate_setting
        lower_rate = f"{name} below {getattr(params, name) or schedule.peak:g}"
    else:
        lower_rate = "lower learning_rate in the model_fn"
    return UserError(f"{error} {kept}. Try a {lower_rate}.")


def run(context: Context) -> Outcome:
    params = context.params
    provenance = setup.check_data(context)
    best_checkpoint.require_chosen_checkpoint(params, context.origin.step, _last_step(context))
    if params.exports:
        writing.precheck(params)
    inputs = setup.build(context, context.job.model_fn, context.origin.step)
    fitting.before_training(context)
    try:
        return _TrainingRun(context, inputs, provenance).train()
    except DivergedError as error:
        raise _explain_divergence(error, params, inputs.executor.spec.learning_rate) from None
