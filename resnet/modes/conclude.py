"""After a run's last step: the checkpoint that later commands will use is calibrated, scored, judged and exported."""

import dataclasses

from resnet.common.estimator.training import Training
from resnet.evaluation import fitting, operating
from resnet.evaluation.scoring import Scorer
from resnet.export import writing
from resnet.modes import trained_model
from resnet.report.reporter import Reporter
from resnet.report.results import Results
from resnet.run.inputs import Inputs
from resnet.startup.context import Context, HeldOut, Outcome
from resnet.tasks.scored import Scored
from resnet.trained import confidence_store, opening
from resnet.trained import origin as origins
from resnet.trained.model import TrainedModel
from resnet.trained.origin import Origin
from resnet.trained.runner import ModelRunner


def _is_adjusted(model: TrainedModel) -> bool:
    """Returns whether it answers otherwise than its checkpoint did during training."""
    return model.temperature != 1 or bool(model.operating_points)


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """`latest_scores` are of this command's last evaluation, if it made one."""

    context: Context
    inputs: Inputs
    scorer: Scorer
    reporter: Reporter
    results: Results
    latest_scores: Scored | None
    training: Training

    def _open(self, origin: Origin, uses_averages: bool) -> TrainedModel:
        return opening.open_model(origin, self.context.params, self.context.settings.given, uses_averages)

    def _fitted(self, origin: Origin, uses_averages: bool) -> TrainedModel:
        """Returns the model with what its options ask for. A command that names them fits again on new validation."""
        context = self.context
        model = self._open(origin, uses_averages)
        validation = context.data.splits.get("validation")
        if validation is None:  # An input_fn for training alone. The first evaluation will fit it.
            return model
        fit = model.members[0].fit
        is_asked_for = any(confidence_store.given_options(context.settings.given).values())
        if is_asked_for and fit and fit.validation_identity != validation.identity:
            model = fitting.fit_confidence(model, context, self.inputs)
        return fitting.fit_if_missing(model, context, self.inputs)

    def _score(self, model: TrainedModel) -> Scored:
        """Returns the model's scores, and leaves its weights on the devices."""
        model.load_into(self.inputs.executor)
        if self.latest_scores is not None and self.latest_scores.step == model.step and not _is_adjusted(model):
            return self.latest_scores
        shares_features = self.context.job.shared_features is not None
        input_fn = self.inputs.evaluation(shares_features, self.training.phase)
        evaluated = self.scorer.run(input_fn, self.inputs.eval_count, task=model.task)
        fits_thresholds = self.context.params.eval_split == "validation" and not model.task.thresholds
        scored = self.scorer.score(model.step, model.task, evaluated, fits_thresholds)
        if fits_thresholds:
            fitting.store_thresholds(self.context, scored, model.temperature)
        return scored

    def _report_is_outdated(self, model: TrainedModel) -> bool:
        if self.latest_scores is not None or _is_adjusted(model):
            return True
        return bool(self.context.engine.largest(self.reporter.shows_another_model(model)))

    def _report(self, model: TrainedModel, scored: Scored) -> None:
        """The last step's adjusted scores also take the place of its plain ones in eval_results.json."""
        is_latest = _is_adjusted(model) and model.step == self.training.step
        if is_latest:
            self.results.show_and_save(scored.step, scored.metrics)
        runner = None
        if self.context.engine.devices.is_one_process:  # Else the other hosts would have to join in each call.
            runner = ModelRunner(self.inputs.classifier, self.inputs.executor, scored.task)
        self.reporter.add_evaluation(scored, runner, is_latest=is_latest)

    def _score_if_needed(self, model: TrainedModel) -> Scored | None:
        if not self.context.params.evaluates:
            return None
        if self._report_is_outdated(model):
            scored = self._score(model)
            self._report(model, scored)
            return scored
        return self._score(model) if self.context.job.returns_scores else None

    def _export(self, origin: Origin) -> str:
        context = self.context
        model = self._open(origin, context.params.export_moving_average)  # With the thresholds that scoring stored.
        trained_model.notice_unfitted_thresholds(model)
        model = fitting.fit_if_missing(model, context)
        has_trained = self.training.step > context.origin.step
        refit_on = operating.images_to_refit_on(model, context)
        return writing.export(model, context.settings.given, context.data, refit_on, skips_repeat=not has_trained)

    def run(self) -> Outcome:
        context = self.context
        params = context.params
        context.engine.barrier()  # The chief has then saved what all are about to read.
        origin = origins.in_model_folder(params.model_dir, params.checkpoint)
        has_averages = params.moving_average_decay > 0
        if has_averages and not params.export_moving_average:
            self._fitted(origin, uses_averages=False)  # For an export, which may come when the data is gone.
        model = self._fitted(origin, uses_averages=has_averages)
        scored = self._score_if_needed(model)
        self.reporter.add_model(model)
        self.reporter.look_for_mirrored_classes()
        self.reporter.write_page()
        self.reporter.judge(with_findings=not context.job.is_one_of_the_folds)  # They are judged together.
        export_path = self._export(origin) if params.exports and context.is_chief else ""
        if scored is None or not context.job.returns_scores:
            return Outcome(export_path=export_path)
        return Outcome(scored.as_result(params.eval_split), export_path, HeldOut(params, context.data, scored))
