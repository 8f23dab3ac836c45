"""--mode=train and --mode=train_and_eval."""

import time

from resnet import mode_export, model_folder
from resnet.common import console, hooks
from resnet.common.checkpoints import CheckpointFolder
from resnet.common.errors import Stopped, UserError
from resnet.common.signals import StopRequest
from resnet.common.training import DivergedError, Hook, Training
from resnet.job import Job
from resnet.job_input import JobInput
from resnet.results import Results


class _PrepareInput(Hook):
    def __init__(self, inputs: JobInput) -> None:
        self._inputs = inputs

    def before_phase(self, training: Training) -> None:
        self._inputs.prepare_training(training.phase_index)


def _train(job: Job, folder: CheckpointFolder, stop: StopRequest) -> None:
    params, is_chief = job.params, job.devices.is_chief
    results = Results(job)
    evaluated = results.rewind(job.step if job.checkpoint else -1)
    eval_every = params.steps_per_eval if params.mode == "train_and_eval" else None

    def stop_if_asked() -> None:  # Called only where the last step is already saved.
        if stop.signal_number and job.devices.is_one_process:
            raise Stopped(stop.signal_number, "Stopped with nothing lost. The same command resumes.")

    inputs = JobInput(job, stop_if_asked)

    def evaluate(training: Training) -> None:
        repeated = eval_every is not None and eval_every < params.train_steps
        input_fn = inputs.evaluation(training.phase_index, repeated)
        metrics = job.estimator.evaluate(input_fn, inputs.eval_count, stop_if_asked)
        if is_chief:
            folder.offer_best(training.step, metrics["top_1_accuracy"])
        results.add_evaluation(training.step, metrics)

    # The order matters: rows reach the disk before the checkpoint that follows them, and it before its evaluation.
    run_hooks = [
        _PrepareInput(inputs),
        hooks.LoggingHook(params.log_step_count_steps, results.add_training_row),
        hooks.CheckpointHook(
            folder if is_chief else None,
            [every for every in (eval_every, params.save_checkpoints_steps) if every],
            params.save_checkpoints_secs,
            params.keep_checkpoint_max,
            stop,
            before_save=results.flush,
        ),
        *([hooks.EvaluationHook(eval_every, evaluate, evaluated)] if params.evaluates else []),
    ]
    job.estimator.train(inputs.training, params.train_steps, run_hooks, job.checkpoint)


def run(job: Job) -> None:
    params, started = job.params, time.monotonic()
    folder = CheckpointFolder(params.model_dir)
    if job.step >= params.train_steps:
        console.info(
            f"Nothing to train: the run is at step {job.step:,}. Raise --train_epochs or --train_steps to go on."
        )
    if job.devices.is_chief:
        folder.clear_after(job.step)
        model_folder.write(params.model_dir, job.settings)
    try:
        with StopRequest() as stop:
            _train(job, folder, stop)
    except DivergedError as error:
        steps = folder.steps()
        kept = f"The checkpoint of step {steps[-1]} is intact" if steps else "No checkpoint was written"
        raise UserError(f"{error} {kept}. Try a base_learning_rate below {params.base_learning_rate:g}.") from None
    console.info(
        f"Training ended after {console.duration(time.monotonic() - started)}. The model is in {params.model_dir}."
    )
    if params.exports and job.devices.is_chief:
        checkpoint = folder.load_named(params.checkpoint)
        assert checkpoint is not None, "every run ends with a checkpoint"
        mode_export.export(params, checkpoint.arrays, checkpoint.step)
