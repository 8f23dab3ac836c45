"""--mode=train and --mode=train_and_eval."""

import time

from resnet import mode_export, model_folder, optimization, report_page, reporting
from resnet.common import console, distribution, files, hooks
from resnet.common.checkpoint_hook import CheckpointHook
from resnet.common.checkpoints import Checkpoint, CheckpointFolder
from resnet.common.early_stopping import EarlyStopping
from resnet.common.errors import UserError
from resnet.common.signals import StopRequest
from resnet.common.training import DivergedError, Hook, Training
from resnet.job import Job
from resnet.job_input import JobInput
from resnet.measuring import Measuring
from resnet.results import Results
from resnet.verdict import Verdict


class _Run(Hook):
    """Joins a job's input, hooks and files. Only the chief writes."""

    def __init__(self, job: Job, folder: CheckpointFolder, stop: StopRequest) -> None:
        self._job, self._params, self._folder = job, job.params, folder
        self._results, self._inputs = Results(job), JobInput(job)
        self._measuring, self._reporter = Measuring(job), reporting.Reporter(job)
        self._eval_every = job.params.steps_per_eval if job.params.mode == "train_and_eval" else None
        self._saver = CheckpointHook(
            self._write,
            [every for every in (self._eval_every, job.params.save_checkpoints_steps) if every],
            job.params.save_checkpoints_secs,
            stop,
            job.params.use_async_checkpointing,
            before_save=self._results.flush,
            stopwatch=job.stopwatch,
        )

    def _write(self, checkpoint: Checkpoint) -> None:
        if self._job.devices.is_chief:
            self._folder.save(checkpoint, self._params.keep_checkpoint_max)

    def before_phase(self, training: Training) -> None:
        self._inputs.prepare_training(training.phase_index, lambda: self._saver.stop_if_asked(training))

    def _evaluate(self, training: Training) -> None:
        def stop_if_asked() -> None:
            self._saver.stop_if_asked(training)

        repeated = self._eval_every is not None and self._eval_every < self._params.train_steps
        with self._job.stopwatch.timing("evaluation"):
            input_fn = self._inputs.evaluation(repeated, training.phase_index, stop_if_asked)
            with training.average.in_place():
                evaluated = self._job.estimator.evaluate(input_fn, self._inputs.eval_count, stop_if_asked)
        self._saver.wait()
        compression = self._job.classifier.compression
        if self._job.devices.is_chief and not (compression and training.step < compression.last_pruning):
            self._folder.offer_best(training.step, evaluated.metrics["top_1_accuracy"])
        self._results.add_evaluation(training.step, evaluated.metrics)
        self._reporter.add_evaluation(training.step, evaluated.examples)
        self._stop_early_if_due(training)
        if not training.finished:
            self._report(training)

    def _report(self, training: Training) -> Verdict | None:
        """A command that had nothing to train leaves the verdict of the one that did."""
        self._reporter.add_training_images(self._job.classifier.plans[training.phase_index])
        verdict = self._measuring.verdict(training.step) if self._measuring.has_trained else None
        self._reporter.write_page(verdict)
        return verdict

    def _stop_early_if_due(self, training: Training) -> None:
        """Goes by the log, so that a resumed run counts the evaluations before it."""
        params, metric = self._params, self._params.early_stopping_metric
        if not (params.early_stopping_patience and self._eval_every) or training.finished:
            return
        rule = EarlyStopping(params.early_stopping_patience, params.early_stopping_min_delta, metric == "loss")
        if training.agree(rule.is_due(self._results.history(metric))):
            console.info(
                f"Stopping early at step {training.step:,}: {metric} gained nothing in {rule.patience} "
                f"evaluation{'s' * (rule.patience != 1)}. Eval, predict and export use the best checkpoint. "
                "To go on, raise --early_stopping_patience."
            )
            training.end_here()
            self._saver.save(training)  # Again, marked as final.

    def begin(self, training: Training) -> None:
        self._job.stopwatch.seconds["start-up"] += self._job.stopwatch.unaccounted
        self._stop_early_if_due(training)

    def train(self) -> None:
        job, params = self._job, self._params
        evaluated = self._results.rewind(job.step if job.checkpoint else -1)
        # The order matters: rows reach the disk before the checkpoint that follows them, and it before its evaluation.
        logger = hooks.LoggingHook(params.log_step_count_steps, self._results.add_training_row)
        compression = job.estimator.spec and job.classifier.compression  # Making the spec makes it.
        run_hooks = [self, *self._measuring.hooks(), *([compression] if compression else []), logger, self._saver]
        if params.evaluates:
            needed = job.devices.is_chief and job.step not in evaluated
            run_hooks.append(hooks.EvaluationHook(self._eval_every, self._evaluate, needed))
        training = job.estimator.train(self._inputs.training, params.train_steps, run_hooks, job.checkpoint)
        if (verdict := self._report(training)) is not None:
            verdict.show()


def run(job: Job) -> None:
    if job.params.preview:
        reporting.preview(job)
        return
    params, started, strategy = job.params, time.monotonic(), job.devices.strategy
    folder = CheckpointFolder(params.model_dir)
    if distribution.largest(strategy, job.step) != -distribution.largest(strategy, -job.step):
        raise UserError("The workers see different checkpoints. They must share --model_dir, as a bucket or a mount.")
    if job.step >= params.train_steps:
        console.info(
            f"Nothing to train: the run is at step {job.step:,}. Raise --train_epochs or --train_steps to go on."
        )
    if params.exports:
        mode_export.refuse_before_training(job)
    if job.devices.is_chief:
        folder.clear_after(job.step)
        model_folder.write(params.model_dir, job.settings)
    try:
        with StopRequest() as stop:
            _Run(job, folder, stop).train()
    except DivergedError as error:
        steps = folder.steps()
        kept = f"The checkpoint of step {steps[-1]} is intact" if steps else "No checkpoint was written"
        lower = f"base_learning_rate below {params.base_learning_rate:g}"
        if params.optimizer == "lars":
            lower = f"poly_rate below {optimization.schedule(params).peak:g}"
        raise UserError(f"{error} {kept}. Try a {lower}.") from None
    console.info(
        f"Training ended after {console.duration(time.monotonic() - started)}. The model is in {params.model_dir}, "
        f"and its report is {files.join(params.model_dir, report_page.FILE_NAME)}."
    )
    if params.exports and job.devices.is_chief:
        checkpoint = folder.load_named(params.checkpoint)
        assert checkpoint is not None, "every run ends with a checkpoint"
        mode_export.export(job, checkpoint.arrays, checkpoint.step)
