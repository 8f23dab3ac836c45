"""--mode=eval: once, or following a running job."""

from resnet import export_input, export_runners
from resnet.common import console, files
from resnet.common.checkpoints import CheckpointFolder
from resnet.common.confusion import Confusion
from resnet.exports import Export
from resnet.job import Job
from resnet.job_input import JobInput
from resnet.reporting import Reporter
from resnet.results import Results


def _evaluate_export(job: Job, export: Export) -> None:
    runner, folder = export_runners.load(export), job.params.model_dir
    evaluated = export_input.evaluate(job, runner)
    Results(job).show_and_save(runner.description.global_step, evaluated.metrics, export=export.path)
    console.info(evaluated.pace.describe())
    if folder:
        confusion = Confusion.of(job.params.class_names, *evaluated.examples[:, :2].T.astype(int))
        files.write_text(files.join(folder, "per_class.csv"), confusion.as_csv())


def run(job: Job) -> None:
    if job.export is not None:
        _evaluate_export(job, job.export)
        return
    params, results, inputs, reporter = job.params, Results(job), JobInput(job), Reporter(job)
    folder, checkpoint, timeout = CheckpointFolder(params.model_dir), job.checkpoint, params.eval_timeout
    input_fn = inputs.evaluation(repeated=timeout is not None)
    while True:
        step = checkpoint.step if checkpoint else 0
        evaluated = job.estimator.evaluate(input_fn, inputs.eval_count)
        results.add_evaluation(step, evaluated.metrics)
        console.info(evaluated.pace.describe())
        reporter.add_evaluation(step, evaluated.examples)
        reporter.write_page()
        if timeout is None or checkpoint is None or (checkpoint.final and folder.steps()[-1] == step):
            return
        if not folder.wait_for_step_after(step, timeout):
            console.info(f"No new checkpoint came in {timeout:g} s. The last one evaluated is step {step:,}.")
            return
        checkpoint = folder.load_newest()
        if checkpoint is None or checkpoint.step <= step:
            return
        job.estimator.load_weights(job.weights_of(checkpoint))
