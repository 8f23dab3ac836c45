"""From the settings to the schedule, and to each variable's learning rate and weight decay."""

from collections.abc import Mapping

import tensorflow as tf

from resnet.catalog.architecture import LAST_STAGE
from resnet.common.optim.schedules import Schedule
from resnet.settings.params import Params

_BATCH_OF_BASE_RATE = 256


def schedule(params: Params) -> Schedule:
    """Returns the learning rate as a function of the step."""
    total_steps = params.train_steps + params.schedule_offset
    peak = params.base_learning_rate * params.train_batch_size / _BATCH_OF_BASE_RATE
    warmup_epochs = params.warmup_epochs
    recipe = params.rule.fixed_recipe(params.train_batch_size)
    if recipe:
        recipe_rate, recipe_warmup_epochs = recipe
        peak = getattr(params, params.rule.rate_setting) or recipe_rate
        is_short_run = recipe_warmup_epochs * params.steps_per_epoch > total_steps / 2
        if warmup_epochs is None and not is_short_run:  # A short run warms up for the usual share of its steps.
            warmup_epochs = recipe_warmup_epochs
    return Schedule(
        kind=params.lr_schedule,
        peak=peak,
        total_steps=total_steps,
        steps_per_epoch=params.steps_per_epoch,
        warmup_epochs=warmup_epochs,
        offset=params.schedule_offset,
        start=params.start_learning_rate,
        floor=params.min_learning_rate,
        hold_epochs=params.hold_epochs,
        decay_per_epoch=params.lr_decay_per_epoch,
    )


def decayed(params: Params, variables: Mapping[str, tf.Variable]) -> set[str]:
    """Returns the names of the variables that weight decay applies to.

    Kernels, known by their rank. Biases too, as in tensorflow/tpu, but not where each layer has its own rate.
    """
    names = {name for name, variable in variables.items() if len(variable.shape) > 1}
    if params.rule.decays_biases:
        names |= {name for name in variables if name.endswith("/bias")}
    return names


def rate_factor(params: Params, part: int) -> float:
    """Returns what the learning rate is multiplied by for the layers of `part`, an index into PARTS."""
    if part > LAST_STAGE:
        return 1.0
    return params.backbone_lr_factor * params.layer_lr_decay ** (LAST_STAGE - part)
