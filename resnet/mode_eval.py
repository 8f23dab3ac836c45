"""--mode=eval: once, or following a running job."""

from resnet.common import console
from resnet.common.checkpoints import CheckpointFolder
from resnet.job import Job
from resnet.job_input import JobInput
from resnet.reporting import Reporter
from resnet.results import Results


def run(job: Job) -> None:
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
