"""--mode=eval: once, or following a running job."""

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.engine import Engine
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets.discovery import DataSet
from resnet.evaluation import answering, scoring
from resnet.evaluation.scoring import Scorer
from resnet.inference import runners
from resnet.inference.exports import Export
from resnet.report.reporter import Reporter, write_per_class
from resnet.report.results import Results
from resnet.report.stored import Measured
from resnet.run.inputs import Inputs
from resnet.settings.params import Params
from resnet.settings.resolution import Settings
from resnet.startup.job import Job
from resnet.startup.provenance import Provenance
from resnet.tasks.scored import Scored
from resnet.trained.origin import Origin, estimator_for
from resnet.training.model_fn import Classifier


def _of_export(params: Params, data: DataSet, export: Export, results: Results) -> Scored:
    runner = runners.load(export)
    evaluated = answering.evaluate(runner, data.split(params.eval_split), params)
    scored = scoring.scored(runner.description.global_step, evaluated, runner.description.task)
    results.show_and_save(scored.step, scored.metrics, export=export.path)
    console.info(evaluated.pace.describe())
    if params.model_dir:
        write_per_class(params, scored)
    return scored


def _takes_the_place_of(headline: Measured | None, scored: Scored, settings: Settings) -> bool:
    """The page begins with the checkpoint that commands use by default, on the split that it was first scored on."""
    if headline is None:
        return True
    count = scored.metrics["num_examples"]
    is_like = headline.split == settings.params.eval_split and headline.metrics.get("num_examples", count) == count
    return is_like and (headline.step == scored.step or "checkpoint" not in settings.given)


def run(
    settings: Settings, data: DataSet, origin: Origin, engine: Engine, job: Job, stopwatch: Stopwatch, known: Provenance
) -> Scored:
    """Returns the last evaluation. One of other data stays out of the run's logs."""
    params, results = settings.params, Results(settings.params, engine.devices.is_chief)
    if origin.export:
        return _of_export(params, data, origin.export, results)
    estimator = estimator_for(classifier := Classifier(params), origin, engine, job.model_fn)
    inputs, scorer = Inputs(settings, data, classifier, estimator, stopwatch), Scorer(params, estimator, job.metrics)
    reporter = Reporter(params, data, engine.devices.is_chief, stopwatch)
    folder, timeout = CheckpointFolder(params.model_dir), params.eval_timeout
    input_fn = inputs.evaluation(repeated=timeout is not None)
    while True:
        scored, evaluated = scorer.evaluate(step := origin.step, input_fn, inputs.eval_count)
        if is_own := known.is_own(params.eval_split):
            results.add_evaluation(step, scored.metrics)
        else:
            results.show_and_save(step, scored.metrics, data=data.location)
        console.info(evaluated.pace.describe())
        is_headline = is_own and _takes_the_place_of(reporter.headline, scored, settings)
        reporter.add_evaluation(scored, answering.on_one_host(classifier, estimator), is_headline)
        reporter.write_page()
        if is_headline and timeout is None:
            reporter.judge()
        if timeout is None or origin.checkpoint is None:
            return scored
        if origin.checkpoint.final and max(folder.steps(), default=step) == step:
            return scored
        if not folder.wait_for_step_after(step, timeout):
            console.info(f"No new checkpoint came in {timeout:g} s. The last one evaluated is step {step:,}.")
            return scored
        if (origin := Origin(folder.load_newest())).step <= step:
            return scored
        origin.load_into(estimator, params)
