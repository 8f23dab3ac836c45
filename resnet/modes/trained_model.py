"""The trained model of a command that does not train, with whatever its options ask for fitted."""

import dataclasses
from collections.abc import Mapping

from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.evaluation import fitting
from resnet.startup.context import Context
from resnet.trained import opening
from resnet.trained.model import TrainedModel


def _open(context: Context, uses_averages: bool) -> TrainedModel:
    model = opening.open_model(context.origin, context.params, context.settings.given, uses_averages)
    if not (model.has_averages or model.export):
        for name in ("moving_average_decay", "export_moving_average"):
            if context.settings.given.get(name):
                console.notice(f"{name} has no effect: these weights were trained without a moving average.")
    return model


def notice_unfitted_thresholds(model: TrainedModel) -> None:
    if model.task.has_thresholds and not (model.task.thresholds or model.export):
        console.notice("Every tag's threshold is 0.5. To choose them on validation, run --mode=eval first.")


def warn_of_unknown_classes(counts: Mapping[str, int]) -> None:
    """`counts` has the number of labelled images of each class that the model lacks."""
    if counts:
        listed = short_list((f"{name} ({count:,})" for name, count in counts.items()), 10)
        console.warning(
            f"{sum(counts.values()):,} images are of classes that the model lacks, and count as wrong in the accuracy: "
            f"{listed}."
        )


def for_evaluation(context: Context) -> TrainedModel:
    """Returns the model with the weights' moving average, if the run kept one.

    No metric depends on the out-of-distribution detector, so it is left out where the data could not fit it.
    """
    model = _open(context, uses_averages=context.params.moving_average_decay > 0)
    lacks_fit = any(map(model.lacks_fit, model.members))
    if lacks_fit and model.options.reject_unknown and "train" not in context.data.splits:
        console.notice("reject_unknown is not fitted yet, and this data has no training images to fit it on.")
        model = dataclasses.replace(model, options=dataclasses.replace(model.options, reject_unknown=0.0))
    return fitting.fit_if_missing(model, context)


def for_predictions(context: Context) -> TrainedModel:
    """Returns the model with the weights' moving average, if the run kept one."""
    model = _open(context, uses_averages=context.params.moving_average_decay > 0)
    notice_unfitted_thresholds(model)
    return fitting.fit_if_missing(model, context)


def for_export(context: Context) -> TrainedModel:
    """Returns the model with the moving average only if export_moving_average asks for it, as in tensorflow/tpu."""
    model = _open(context, uses_averages=context.params.export_moving_average)
    notice_unfitted_thresholds(model)
    return fitting.fit_if_missing(model, context)
