"""--mode=eval: once, or following a running job."""

from resnet.common.base import console
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.evaluation import answering, fitting, scoring
from resnet.evaluation.scoring import Scorer
from resnet.inference import runners
from resnet.inference.exports import Export
from resnet.modes import trained_model
from resnet.report.reporter import Reporter
from resnet.report.results import Results
from resnet.run.inputs import Inputs
from resnet.startup.context import Context, Outcome
from resnet.startup.provenance import Provenance
from resnet.tasks.scored import Scored
from resnet.trained import opening
from resnet.trained.model import TrainedModel
from resnet.trained.origin import Origin


def _with_unknown_classes(context: Context, scored: Scored) -> Scored:
    """A limit on the images leaves those of unknown classes out, since they have no place in the split's order."""
    split = context.params.eval_split
    counts = context.data.unknown_classes.get(split)
    if not counts or len(scored.labels) < context.data.split(split).count:
        return scored
    trained_model.warn_of_unknown_classes(counts)
    return scoring.with_unknown_classes(scored, sum(counts.values()))


def _evaluate_export(context: Context, export: Export) -> Scored:
    params = context.params
    runner = runners.load(export)
    evaluated = answering.evaluate(runner, context.data.split(params.eval_split), params)
    scored = scoring.score_outputs(runner.description.global_step, runner.task, evaluated)
    scored = _with_unknown_classes(context, scored)
    Results(params, context.is_chief).show_and_save(scored.step, scored.metrics, export=export.path)
    console.info(evaluated.pace.describe())
    Reporter(params, context.data, context.is_chief, context.stopwatch).add_export_evaluation(scored, export)
    return scored


class _Evaluator:
    """Evaluates checkpoints of one network on the devices. An evaluation of other data stays out of the run's logs."""

    def __init__(self, context: Context, model: TrainedModel, provenance: Provenance) -> None:
        params = context.params
        self._context = context
        self._params = params
        self._provenance = provenance
        self.runner = model.on_devices(context.engine, context.job.model_fn)
        inputs = Inputs(context.settings, context.data, self.runner.classifier, self.runner.executor, context.stopwatch)
        self._input_fn = inputs.evaluation(repeated=params.follows_training)
        self._count = inputs.eval_count
        self._scorer = Scorer(params, self.runner.executor, context.job)
        self._results = Results(params, context.is_chief)
        self._reporter = Reporter(params, context.data, context.is_chief, context.stopwatch, context.job.caller)

    def _replaces_headline(self, scored: Scored) -> bool:
        """The page begins with the checkpoint that commands use by default, on the split that first scored it."""
        headline = self._reporter.headline
        if headline is None:
            return True
        count = scored.metrics["num_examples"]
        has_same_count = headline.metrics.get("num_examples", count) == count
        is_default_checkpoint = headline.step == scored.step or "checkpoint" not in self._context.settings.given
        return headline.split == self._params.eval_split and has_same_count and is_default_checkpoint

    def _report(self, model: TrainedModel, scored: Scored, is_own_split: bool) -> None:
        is_headline = is_own_split and self._replaces_headline(scored)
        is_alone = self._context.engine.devices.is_one_process  # Else the other hosts would have to join in each call.
        self._reporter.add_evaluation(scored, self.runner if is_alone else None, is_headline)
        if is_headline:
            self._reporter.add_model(model)
        self._reporter.write_page()
        if is_headline and not self._params.follows_training:
            self._reporter.judge()
        elif not is_headline:
            self._reporter.show_slices()

    def evaluate(self, model: TrainedModel) -> Scored:
        """Returns the scores of a model whose weights are loaded. One without thresholds gets them on validation."""
        split = self._params.eval_split
        fits_thresholds = split == "validation" and not model.task.thresholds and self._provenance.validates_the_model
        if not fits_thresholds:
            trained_model.notice_unfitted_thresholds(model)
        evaluated = self._scorer.run(self._input_fn, self._count, task=model.task)
        scored = self._scorer.score(model.step, model.task, evaluated, fits_thresholds)
        if fits_thresholds:
            fitting.store_thresholds(self._context, scored, model.temperature)
        scored = _with_unknown_classes(self._context, scored)
        is_own_split = self._provenance.is_own(split)
        if is_own_split:
            self._results.add_evaluation(scored.step, scored.metrics)
        else:
            self._results.show_and_save(scored.step, scored.metrics, data=self._context.data.location)
        console.info(evaluated.pace.describe())
        self._report(model, scored, is_own_split)
        return scored


def _next_checkpoint(context: Context, origin: Origin) -> Origin | None:
    """Returns the running job's newest checkpoint once it has one after `origin`; None if it has ended or is silent."""
    folder = CheckpointFolder(context.params.model_dir)
    timeout = context.params.eval_timeout or 0
    if origin.checkpoint is None:
        return None
    if origin.checkpoint.final and max(folder.steps(), default=0) <= origin.step:
        return None
    if not folder.wait_for_step_after(origin.step, timeout):
        console.info(f"No new checkpoint came in {timeout:g} s. The last one evaluated is step {origin.step:,}.")
        return None
    newest = folder.load_newest()
    return Origin({folder.path: newest}) if newest and newest.step > origin.step else None


def _evaluate_and_follow(context: Context, model: TrainedModel, provenance: Provenance) -> Scored:
    """Returns the last evaluation."""
    evaluator = _Evaluator(context, model, provenance)
    scored = evaluator.evaluate(model)
    origin = _next_checkpoint(context, context.origin) if context.params.follows_training else None
    while origin is not None:
        model = opening.uncalibrated(origin, context.params, model.uses_averages)
        model.load_into(evaluator.runner.executor)
        scored = evaluator.evaluate(model)
        origin = _next_checkpoint(context, origin)
    return scored


def run(context: Context) -> Outcome:
    split = context.params.eval_split
    provenance = Provenance(context.settings, context.data, context.origin)
    provenance.refuse_moved_classes(context.job.caller)
    provenance.warn_of_seen_images(split)
    model = trained_model.for_evaluation(context)
    if model.export:
        scored = _evaluate_export(context, model.export)
    else:
        scored = _evaluate_and_follow(context, model, provenance)
    return Outcome(scored.as_result(split))
