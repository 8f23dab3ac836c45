"""Gives a model the operating points that its targets ask for, from its answers for images that it never saw."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.datasets.data_set import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.evaluation import own_data
from resnet.run.inputs import Inputs
from resnet.startup.context import Context
from resnet.startup.provenance import Provenance
from resnet.tasks import classification, margins, operating_point
from resnet.tasks.operating_point import OperatingPoint, Target
from resnet.tasks.scored import Scored
from resnet.trained import confidence_store, held_out_store
from resnet.trained.held_out_store import HeldOutAnswers
from resnet.trained.model import TrainedModel

_SETTINGS = " and ".join(held_out_store.SETTINGS)
_MOST_PROBABILITIES = 2**26


def _key(model: TrainedModel) -> str:
    """Its weights have the temperature in them."""
    return confidence_store.key(model.weights, model.params)


def store_out_of_fold(model: TrainedModel, scored: Scored, train: Split) -> None:
    """Keeps the answers for a model that was fitted on all of `train`, so that any later command can set a target."""
    if scored.task.has_classes and scored.probabilities is not None:
        answers = HeldOutAnswers("train", train.identity, scored.labels, scored.probabilities)
        held_out_store.write(model.params.model_dir, _key(model), model.step, answers)


def before_training(context: Context, needs_validation: bool = True) -> None:
    """Refuses targets that could not be fitted afterwards, and remembers the others."""
    given = context.settings.given
    if held_out_store.targets_in_force(context.params, given) and needs_validation and not context.job.input_fns:
        own_data.require_real_validation(context.data, _SETTINGS)
    if context.is_chief:
        held_out_store.remember_targets(context.params.model_dir, given)


def _data_of(context: Context, has_it: str, identity: str = "") -> tuple[DataSet, bool]:
    """Returns data that has this split, the model's own if that can be found; and whether it is the model's own."""
    data = context.data_if_read and own_data.of_the_command(context)
    if data and has_it in data.splits:
        is_own = Provenance(context.settings, data, context.origin).validates_the_model
        if data.splits[has_it].identity == identity or (is_own and not identity):
            return data, True
    own = own_data.of_the_model(context)
    if own is not None:
        return own, True
    data = data or own_data.of_the_command(context)
    return data, Provenance(context.settings, data, context.origin).validates_the_model


def _validation_answers(model: TrainedModel, context: Context, live: Inputs | None) -> HeldOutAnswers:
    """Runs the model over its validation split. It leaves the model's weights loaded in `live`."""
    if model.is_ensemble:
        raise UserError(
            f"{_SETTINGS} need the folds' out-of-fold answers, and {model.params.model_dir} has none for these "
            "weights. Repeat the training command, which trains nothing more. Export a moving average, if it has one."
        )
    try:
        data, is_own = (live.data, True) if live else _data_of(context, "validation")
        own_data.require_real_validation(data, _SETTINGS)
    except UserError as error:
        raise UserError(
            f"{_SETTINGS} are fitted on the model's validation images: {error} "
            "To go without, pass --target_recall=none."
        ) from None
    is_alone = context.engine.devices.is_one_process
    with contextlib.nullcontext() if is_alone else runtime.on_this_cpu():
        inputs = live if live and is_alone else own_data.new_inputs(context, data)
        model.load_into(inputs.executor)
        outputs = inputs.outputs("validation", _MOST_PROBABILITIES // model.params.num_label_classes, embeds=False)
    probabilities = model.task.probabilities(outputs.logits).astype(np.float32)
    answers = HeldOutAnswers("validation", data.split("validation").identity, outputs.labels, probabilities)
    if not is_own:
        console.notice("The threshold is fitted on other data than the model's own, so it holds for this command only.")
    elif model.params.model_dir and context.is_chief:
        held_out_store.write(model.params.model_dir, _key(model), model.step, answers)
    return answers


def _fit(model: TrainedModel, target: Target, answers: HeldOutAnswers) -> OperatingPoint:
    name = model.params.class_names[target.class_id]
    is_true = classification.required(model.task).has_class(answers.labels, target.class_id)
    scores = answers.probabilities[:, target.class_id].astype(float)
    source = "out-of-fold" if answers.split == "train" else answers.split
    if not is_true.any():
        raise UserError(f"No {source} image is {name}, so no threshold can be fitted for it. Add some.")
    point = operating_point.fit(target, is_true, scores)
    is_answered = scores >= point.threshold
    found = f"{np.sum(is_answered & is_true):,} of {point.examples:,} {source} images of it"
    false_alarms = f"{np.sum(is_answered & ~is_true):,} false alarms among {np.sum(~is_true):,} others"
    aim = f"{name} from a probability of {point.threshold:.4g}, for a {point.metric} of {100 * point.target:g}%"
    console.titled([("Threshold", f"{aim}. It finds {found}, with {false_alarms}")])
    if point.is_loose:
        fewest = margins.fewest_images(point.target)
        remedy = "No threshold assures more with this model."
        if point.examples < fewest:
            remedy = f"It takes {fewest:,} such images at least. --time_limit and --num_folds hold every image out."
        console.warning(
            f"The threshold for {name} is loose: {point.examples:,} {source} images of it assure a {point.metric} of "
            f"only {point.assured:.1%} on new ones. {remedy}"
        )
    return point


def with_targets(model: TrainedModel, targets: Sequence[Target], answers: HeldOutAnswers) -> TrainedModel:
    """Returns the model with a point for each target, and says what each costs."""
    points = tuple(_fit(model, target, answers) for target in targets)
    return dataclasses.replace(model, operating_points=points, held_out=answers)


def from_out_of_fold(model: TrainedModel, given: Values) -> TrainedModel:
    """Returns the model with the points in force, after `store_out_of_fold`."""
    targets = held_out_store.targets_in_force(model.params, given)
    if not targets:
        return model
    answers = held_out_store.read(model.params.model_dir, _key(model))
    if answers is None:
        raise UserError(f"{_SETTINGS} need every out-of-fold probability, and there are too many to keep.")
    held_out_store.remember_targets(model.params.model_dir, given)
    return with_targets(model, targets, answers)


def fit_if_asked(model: TrainedModel, context: Context, live: Inputs | None = None) -> TrainedModel:
    """Returns the model with the points in force. `live` is a training run's own input, with its cached features."""
    given = context.settings.given
    if model.export or context.params.follows_training:
        return model
    targets = held_out_store.targets_in_force(model.params, given)
    if not targets:
        return model
    answers = held_out_store.read(model.params.model_dir, _key(model))
    if answers is None or (live and answers.identity != live.data.split(answers.split).identity):
        answers = _validation_answers(model, context, live)
    model = with_targets(model, targets, answers)
    if context.is_chief:
        held_out_store.remember_targets(model.params.model_dir, given)
    return model


def images_to_refit_on(model: TrainedModel, context: Context) -> Split | None:
    """Returns the images of `model.held_out`, if a format to be exported rounds enough to need its own thresholds."""
    answers = model.held_out
    if answers is None or not model.params.exports_rounded:
        return None
    problem = "A rounded export gets thresholds of its own, from the images that the model's were fitted on"
    try:
        data, _ = _data_of(context, answers.split, answers.identity)
        split = data.split(answers.split)
    except UserError as error:
        raise UserError(f"{problem}: {error}") from None
    if split.identity != answers.identity:
        raise UserError(f"{problem}, but the {answers.split} split of {data.location} is another. Give that data.")
    return split
