"""Fits the parts of a model that training does not: its thresholds, temperature and out-of-distribution detector.

Each is fitted once for a checkpoint, and stored only if the validation split is the model's own.
"""

import contextlib
import dataclasses

import numpy as np

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets.data_set import DataSet
from resnet.evaluation import operating, own_data
from resnet.report import stored
from resnet.run.inputs import Inputs
from resnet.startup.context import Context
from resnet.startup.provenance import Provenance
from resnet.tasks import calibration, margins, ood, thresholds
from resnet.tasks.scored import Scored
from resnet.trained import confidence_store, opening
from resnet.trained.confidence_store import ConfidenceOptions, Fit
from resnet.trained.model import TrainedModel

_SETTINGS = "calibrate and reject_unknown"
_MOST_VALIDATION_IMAGES = 10_000
_MOST_TRAINING_IMAGES = 5_000
_TRAINING_IMAGES_PER_CLASS = 20


def store_thresholds(context: Context, scored: Scored, temperature: float = 1.0) -> None:
    """Keeps the thresholds that were fitted in an evaluation, if that was of one of the model folder's checkpoints."""
    model_dir = context.params.model_dir
    if not (scored.task.has_thresholds and model_dir and context.is_chief):
        return
    if scored.step in CheckpointFolder(model_dir).steps():
        thresholds.write(model_dir, scored.step, scored.task.at_temperature(1 / temperature).thresholds)


def before_training(context: Context) -> None:
    """Refuses options that could not be fitted afterwards, and remembers the others."""
    model_dir = context.params.model_dir
    given = context.settings.given
    if confidence_store.options_in_force(model_dir, given) and not context.job.input_fns:
        own_data.require_real_validation(context.data, _SETTINGS)
    operating.before_training(context)
    if context.is_chief:
        confidence_store.remember_options(model_dir, given)


def _data_to_fit_on(context: Context, options: ConfidenceOptions) -> DataSet:
    try:
        data = own_data.of_the_command(context)
        if "validation" not in data.splits:  # As in a hold-out.
            data = own_data.of_the_model(context) or data
        own_data.require_real_validation(data, _SETTINGS)
        if options.reject_unknown:
            data.split("train")
    except UserError as error:
        raise UserError(
            f"These weights have no temperature or out-of-distribution threshold yet, and fitting them needs the "
            f"data: {error} To go without, pass --nocalibrate --reject_unknown=0."
        ) from None
    return data


def _report_temperature(
    model: TrainedModel, labels: np.ndarray, logits: np.ndarray, temperature: float
) -> stored.Calibration:
    task = model.params.task
    before = calibration.reliability(task, labels, task.probabilities(logits))
    after = calibration.reliability(task, labels, task.probabilities(logits / temperature))
    change = f"from {calibration.error(before):.1%} to {calibration.error(after):.1%}"
    text = f"a temperature of {temperature:g} takes the calibration error {change}"
    console.titled([("Calibrate", f"{text}, on {len(labels):,} validation images")])
    return stored.Calibration(model.step, temperature, before, after)


def _with_detector(fit: Fit, model: TrainedModel, inputs: Inputs, validation_embeddings: np.ndarray) -> Fit:
    params = model.params
    most = max(_MOST_TRAINING_IMAGES, _TRAINING_IMAGES_PER_CLASS * params.num_label_classes)
    counted_features = inputs.classifier.network.last_stage_in_features(params.head)
    detector = ood.fit(inputs.outputs("train", most).embeddings, params.num_label_classes, counted_features)
    scores = tuple(np.sort(detector.score(validation_embeddings)).tolist())
    fit = dataclasses.replace(fit, validation_scores=scores, detector=detector)
    threshold = fit.ood_threshold(model.options.reject_unknown)
    kept = f"{sum(score >= threshold for score in scores):,} of {len(scores):,} validation images"
    console.titled([("Unknown", f"an image is known from a familiarity of {threshold:.3f}, which keeps {kept}")])
    return fit


def warn_of_a_loose_detector(model: TrainedModel) -> None:
    fit = model.members[0].fit if model.ood_detector else None
    share = model.options.reject_unknown
    if fit and fit.has_margin and margins.failures_allowed(len(fit.validation_scores), share) is None:
        count = len(fit.validation_scores)
        console.warning(
            f"The threshold of reject_unknown is loose: {count:,} held-out images assure that only "
            f"{margins.assured_share(0, count):.0%} of new known images are kept, so it lies below them all, and lets "
            f"more unknown ones through. To keep {100 * share:g}% takes {margins.fewest_images(share):,} such images."
        )


def _fit(model: TrainedModel, inputs: Inputs) -> tuple[Fit, stored.Calibration | None]:
    """Returns the fit, and with calibrate the reliability before and after it. It leaves other weights loaded."""
    dataclasses.replace(model, options=ConfidenceOptions()).load_into(inputs.executor)
    validation = inputs.outputs("validation", _MOST_VALIDATION_IMAGES)
    temperature = calibration.temperature(model.params.task, validation.labels, validation.logits)
    fit = Fit(model.step, inputs.data.split("validation").identity, temperature)
    reliability = None
    if model.options.calibrate and model.task.has_classes:
        reliability = _report_temperature(model, validation.labels, validation.logits, temperature)
    if model.options.reject_unknown:
        fit = _with_detector(fit, model, inputs, validation.embeddings)
    return fit, reliability


def _store(model: TrainedModel, fit: Fit, reliability: stored.Calibration | None) -> None:
    params = model.params
    confidence_store.write(params.model_dir, opening.fit_key(model, model.members[0]), fit)
    is_what_eval_scores = model.uses_averages or not params.moving_average_decay
    if reliability and is_what_eval_scores:
        stored.write(params.model_dir, reliability)


def fit_confidence(model: TrainedModel, context: Context, live: Inputs | None = None) -> TrainedModel:
    """Returns a model of one member with a new fit. `live` is a training run's own input, with its cached features."""
    is_alone = context.engine.devices.is_one_process
    with contextlib.nullcontext() if is_alone else runtime.on_this_cpu():
        inputs = live if live and is_alone else own_data.new_inputs(context, _data_to_fit_on(context, model.options))
        fit, reliability = _fit(model, inputs)
    if not (live or Provenance(context.settings, inputs.data, context.origin).validates_the_model):
        console.notice("That was fitted on other data than the model's own, so it holds for this command only.")
    elif model.params.model_dir and context.is_chief:
        _store(model, fit, reliability)
    return dataclasses.replace(model, members=(dataclasses.replace(model.members[0], fit=fit),))


def fit_if_missing(model: TrainedModel, context: Context, live: Inputs | None = None) -> TrainedModel:
    """Returns the model with all that its options ask for. What is stored already is never fitted again."""
    lacking = [member for member in model.members if model.lacks_fit(member)]
    if lacking and model.is_ensemble:
        raise UserError(
            f"calibrate and reject_unknown are fitted fold by fold, and {lacking[0].folder} lacks that for these "
            "weights. Repeat the training command with them: it trains nothing more."
        )
    if lacking:
        model = fit_confidence(model, context, live)
    if model.options and context.is_chief and not model.is_ensemble:
        confidence_store.remember_options(model.params.model_dir, context.settings.given)
    if lacking or "reject_unknown" in context.settings.given:
        warn_of_a_loose_detector(model)
    return operating.fit_if_asked(model, context, live)
