"""--mode=train and --mode=train_and_eval."""

import time

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, some
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.base.waiting import StopRequest
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.training import DivergedError, LoopHook, Training
from resnet.common.hooks.periodic import EarlyStopping, EvaluationHook, LoggingHook
from resnet.common.hooks.saving import CheckpointHook
from resnet.common.optim.schedules import Schedule
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Best, Checkpoint, CheckpointFolder
from resnet.datasets import class_weights
from resnet.datasets.discovery import DataSet
from resnet.evaluation import confidence
from resnet.evaluation.scoring import Scorer
from resnet.export import writing
from resnet.modes.conclude import Conclusion
from resnet.report import page
from resnet.report.reporter import Reporter, preview
from resnet.report.results import Results
from resnet.report.verdict import Verdict
from resnet.run.callers_hooks import CallersHook
from resnet.run.inputs import Inputs
from resnet.run.measuring import Measuring
from resnet.settings import model_folder
from resnet.settings.resolution import Settings
from resnet.startup import provenance, summary, teacher
from resnet.startup.job import Job, Outcome
from resnet.startup.provenance import Provenance
from resnet.tasks import kinds
from resnet.tasks.scored import Scored
from resnet.trained.origin import Origin, estimator_for
from resnet.training.compression import CompressionHook
from resnet.training.model_fn import Classifier

_COMPRESSION = ("target_sparsity", "prune_2_of_4", "weight_clusters", "quantization_aware")


class _Run(LoopHook):
    """Joins a run's input, hooks and files. Only the chief writes."""

    def __init__(
        self,
        settings: Settings,
        data: DataSet,
        estimator: Executor,
        inputs: Inputs,
        watch: Stopwatch,
        known: Provenance,
        job: Job,
    ) -> None:
        self._job, self._callers_hooks = job, list(map(CallersHook, job.hooks))
        self._scorer = Scorer(settings.params, estimator, job.metrics)
        self._latest: Scored | None = None
        self._last_step = 0
        self._known, self._scores_after, self._has_begun = known, known.scores_after, False
        self._settings, self._estimator, self._inputs, self._stopwatch = settings, estimator, inputs, watch
        self._params = params = settings.params
        self._folder, self._is_chief = CheckpointFolder(params.model_dir), estimator.engine.devices.is_chief
        self._results, self._reporter = Results(params, self._is_chief), Reporter(params, data, self._is_chief, watch)
        self._measuring, self._compression = Measuring(params, estimator.engine, watch), CompressionHook(params)
        self._eval_every = params.steps_per_eval if params.mode == "train_and_eval" else None
        if params.evaluates:
            self._scorer.require(params.early_stopping_metric)
        self._stop = StopRequest()
        self._saver = CheckpointHook(
            self._write,
            [every for every in (self._eval_every, params.save_checkpoints_steps) if every],
            params.save_checkpoints_secs,
            self._stop,
            params.use_async_checkpointing,
            before_save=self._results.flush,
            stopwatch=watch,
        )

    def _write(self, checkpoint: Checkpoint) -> None:
        if self._is_chief:
            self._folder.save(checkpoint, self._params.keep_checkpoint_max)

    def begin(self, training: Training) -> None:
        self._stopwatch.seconds["start-up"] += self._stopwatch.unaccounted
        self._stop_early_if_due(training)

    def before_phase(self, training: Training) -> None:
        if self._is_chief and not self._has_begun:  # Not before: these tell what the weights were trained with.
            if self._scores_after >= training.step > 0:
                self._folder.forget_best()
            self._known.write(self._scores_after)
            model_folder.write(self._params.model_dir, self._settings.as_saved())
        self._has_begun = True
        self._inputs.prepare_training(training.phase, lambda: self._saver.stop_if_asked(training))

    def _evaluate(self, training: Training) -> None:
        def stop_if_asked() -> None:
            self._saver.stop_if_asked(training)

        repeated = self._eval_every is not None and self._eval_every < self._params.train_steps
        with self._stopwatch.timing("evaluation"):
            input_fn = self._inputs.evaluation(repeated, training.phase, stop_if_asked)
            with training.with_averaged_weights():
                scored, _ = self._scorer.evaluate(training.step, input_fn, self._inputs.eval_count, True, stop_if_asked)
        self._saver.wait()
        is_comparable = self._has_begun or not self._known.scores_other_data
        if self._is_chief and is_comparable and training.step >= self._compression.last_pruning:
            self._offer_best(scored)
        self._results.add_evaluation(training.step, scored.metrics)
        self._reporter.add_evaluation(scored)
        self._latest = scored
        self._stop_early_if_due(training)
        wishes = [hook.stops_after_evaluation(training, scored.metrics) for hook in self._callers_hooks]
        if any(wishes) and not training.finished:
            training.end_here()
            self._saver.save(training)
        if not training.finished:
            self._report(training)

    def _offer_best(self, scored: Scored) -> None:
        metric, best = self._params.early_stopping_metric, self._folder.best()
        if metric not in scored.metrics:
            return console.warning(f"{metric} is not defined for this evaluation, which therefore cannot be the best.")
        if best and best.metric != metric and best.step in (before := self._results.history(metric)):
            self._folder.set_best(Best(best.step, before[best.step], metric))
        return self._folder.offer_best(scored.step, scored.metrics[metric], metric, kinds.is_better_lower(metric))

    def _report(self, training: Training) -> Verdict | None:
        """A command that had nothing to train leaves the verdict and the images of the one that did."""
        if self._measuring.has_trained or not self._settings.changes:
            self._reporter.add_training_images(training.phase)
        verdict = self._measuring.verdict(training.step, self._saver.saves) if self._measuring.has_trained else None
        is_early = training.finished and training.step < min(self._params.train_steps, self._last_step)
        best = self._folder.best() if self._params.checkpoint == "best" else None
        self._reporter.add_ending(training.step, "stopped early" * is_early, best.step if best else None)
        self._reporter.write_page(verdict)
        return verdict

    def _has_stopped_gaining(self) -> bool:
        """Goes by the log, so that a resumed run counts the evaluations before it."""
        params, metric = self._params, self._params.early_stopping_metric
        if not (params.early_stopping_patience and self._eval_every):
            return False
        rule = EarlyStopping(
            params.early_stopping_patience, params.early_stopping_min_delta, kinds.is_better_lower(metric)
        )
        scores = {step: score for step, score in self._results.history(metric).items() if step > self._scores_after}
        return bool(self._estimator.engine.largest(rule.is_due(scores)))

    def _stop_early_if_due(self, training: Training) -> None:
        if not training.finished and self._has_stopped_gaining():
            patience = self._params.early_stopping_patience
            console.info(
                f"Stopping early at step {training.step:,}: {self._params.early_stopping_metric} gained nothing in "
                f"{patience} evaluation{'s' * (patience != 1)}. Eval, predict and export use the best checkpoint. "
                "To go on, raise --early_stopping_patience."
            )
            training.end_here()
            self._saver.save(training)  # Again, marked as final.

    def _announce(self, step: int, goes_on: bool) -> None:
        if goes_on:
            console.titled(summary.of_training(self._params, self._estimator.spec))
        elif step >= self._params.train_steps:
            console.info(f"Nothing to train: the run is at step {step:,}. Raise --train_epochs or --train_steps.")
        if self._settings.changes:
            fate = "apply from here on" if goes_on else "have no effect on its weights, and are not saved"
            title = f"These settings differ from the folder's, and {fate}:"
            console.notice("\n  ".join([title, *self._settings.changes]))

    def _heed_changes(self, step: int) -> None:
        """Earlier scores stop counting when they are of other images, or of weights that were not compressed so."""
        params, changed = self._params, self._known.changes("train")
        compression = [text for text in self._settings.changes if text.partition(":")[0] in _COMPRESSION]
        if (changed or compression) and step >= params.train_steps:
            what = f"The data has changed since {params.model_dir} was trained ({changed})"
            raise UserError(
                f"{what if changed else f'The weights are not compressed so ({some(compression)})'}, and the run has "
                f"ended, at step {step:,}. Nothing was trained or exported. To go on from these weights, raise "
                f"--train_epochs or --train_steps. To train again with the same recipe, run:\n"
                f"  {provenance.command_for_a_new_run(self._settings)}"
            )
        if found := self._known.changes("train", "validation", "test"):
            console.warning(f"The data has changed since step {step:,} of {params.model_dir}: {found}.")
        if step < params.train_steps and (self._known.scores_other_data or compression or changed):
            if self._known.scores_other_data or compression or self._has_stopped_gaining():
                self._scores_after = step
            if self._scores_after == step and self._folder.best():
                console.notice(
                    f"Scores up to step {step:,} no longer count for the best checkpoint or for stopping early."
                )

    def train(self, checkpoint: Checkpoint | None) -> Outcome:
        params, step = self._params, checkpoint.step if checkpoint else 0
        last = self._last_step = self._job.last_step(step) or params.train_steps
        if self._is_chief:
            self._folder.clear_after(step)
        evaluated = self._results.rewind(step if checkpoint else -1)
        self._heed_changes(step)
        evaluated = [] if self._known.scores_other_data and step >= params.train_steps else evaluated
        self._announce(step, goes_on := step < last and not self._has_stopped_gaining())
        # The order matters: rows reach the disk before the checkpoint that follows them, and it before its evaluation.
        hooks = [
            self,
            *self._callers_hooks,
            *self._measuring.hooks(),
            *[self._compression] * (params.compresses and goes_on),
        ]
        hooks += [LoggingHook(params.log_step_count_steps, self._results.add_training_row), self._saver]
        if params.evaluates:
            hooks.append(EvaluationHook(self._eval_every, self._evaluate, self._is_chief and step not in evaluated))
        started = time.monotonic()
        with self._stop:
            try:
                training = self._estimator.train(self._inputs.training, last, hooks, checkpoint)
            except DivergedError as error:
                self._reporter.add_ending(error.step, "diverged")
                self._reporter.write_page()
                self._reporter.judge()
                raise
            if (verdict := self._report(training)) is not None:
                verdict.show()
        console.info(
            f"Training ended after {console.duration(time.monotonic() - started)}. The model is in {params.model_dir}, "
            f"and its report is {files.join(params.model_dir, page.FILE_NAME)}."
        )
        conclusion = Conclusion(self._settings, self._inputs, self._reporter, self._job, self._latest, training.phase)
        return conclusion.run(has_trained=training.step > step)


def _lower_rate(settings: Settings, schedule: object) -> str:
    if not isinstance(schedule, Schedule):
        return "lower learning_rate in the model_fn"
    name = settings.params.rule.rate_setting
    return f"{name} below {getattr(settings.params, name) or schedule.peak:g}"


def run(
    settings: Settings,
    data: DataSet,
    origin: Origin,
    engine: Engine,
    job: Job,
    stopwatch: Stopwatch,
    known: Provenance,
) -> Outcome:
    params, folder = settings.params, CheckpointFolder(settings.params.model_dir)
    if engine.largest(origin.step) != -engine.largest(-origin.step):
        raise UserError("The workers see different checkpoints. They must share --model_dir, as a bucket or a mount.")
    if params.exports:
        writing.precheck(params)
    with runtime.on_this_cpu():
        classifier = Classifier(params, class_weights.resolve(params, data.split("train")))
    estimator = estimator_for(classifier, origin, engine, teacher.joined_to(job.model_fn, params, data, origin.step))
    if params.preview:
        console.titled(lines := summary.of_training(params, estimator.spec))
        lines = summary.of_model(params, engine.devices, data, origin) + lines
        preview(settings, data.split("train"), lines, summary.rates(params, estimator.spec))
        return Outcome()
    confidence.before_training(settings, data, engine.devices.is_chief)
    inputs = Inputs(settings, data, classifier, estimator, stopwatch, job.features)
    try:
        return _Run(settings, data, estimator, inputs, stopwatch, known, job).train(origin.checkpoint)
    except DivergedError as error:
        steps = folder.steps()
        kept = f"The checkpoint of step {steps[-1]} is intact" if steps else "No checkpoint was written"
        raise UserError(f"{error} {kept}. Try a {_lower_rate(settings, estimator.spec.learning_rate)}.") from None
