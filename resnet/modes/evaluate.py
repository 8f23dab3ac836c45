"""--mode=eval: once, or following a running job."""

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.engine import Engine
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets.discovery import DataSet
from resnet.inference import runners
from resnet.report.reporter import Reporter, write_per_class
from resnet.report.results import Results
from resnet.run import answering
from resnet.run.inputs import Inputs
from resnet.run.origin import ModelFn, Origin, estimator_for
from resnet.settings.resolution import Settings
from resnet.training.model_fn import Classifier


def run(
    settings: Settings, data: DataSet, origin: Origin, engine: Engine, model_fn: ModelFn | None, stopwatch: Stopwatch
) -> None:
    params, results = settings.params, Results(settings.params, engine.devices.is_chief)
    if origin.export:
        runner = runners.load(origin.export)
        evaluated = answering.evaluate(runner, data.split(params.eval_split), params)
        results.show_and_save(runner.description.global_step, evaluated.metrics, export=origin.export.path)
        console.info(evaluated.pace.describe())
        if params.model_dir:
            write_per_class(params, evaluated.examples)
        return
    estimator = estimator_for(classifier := Classifier(params), origin, engine, model_fn)
    inputs = Inputs(settings, data, classifier, estimator, stopwatch)
    reporter = Reporter(params, data, engine.devices.is_chief, stopwatch)
    folder, timeout = CheckpointFolder(params.model_dir), params.eval_timeout
    input_fn = inputs.evaluation(repeated=timeout is not None)
    while True:
        step, evaluated = origin.step, estimator.evaluate(input_fn, inputs.eval_count)
        results.add_evaluation(step, evaluated.metrics)
        console.info(evaluated.pace.describe())
        reporter.add_evaluation(step, evaluated.examples)
        reporter.write_page()
        if timeout is None or origin.checkpoint is None or (origin.checkpoint.final and folder.steps()[-1] == step):
            return
        if not folder.wait_for_step_after(step, timeout):
            console.info(f"No new checkpoint came in {timeout:g} s. The last one evaluated is step {step:,}.")
            return
        if (origin := Origin(folder.load_newest())).step <= step:
            return
        origin.load_into(estimator, params)
