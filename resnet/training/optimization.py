"""From the settings to the schedule, and each variable's share of the rate and the decay."""

from collections.abc import Mapping

import tensorflow as tf

from resnet.catalog.architecture import PARTS
from resnet.common.optim.schedules import Schedule
from resnet.settings.params import Params


def schedule(params: Params) -> Schedule:
    peak, warmup = params.base_learning_rate * params.train_batch_size / 256, params.warmup_epochs
    total_steps = params.train_steps + params.schedule_offset
    if recipe := params.rule.own_recipe(params.train_batch_size):
        peak, epochs = getattr(params, params.rule.rate_setting) or recipe[0], recipe[1]
        if warmup is None and epochs * params.steps_per_epoch <= total_steps / 2:  # A short run gets the usual share.
            warmup = epochs
    return Schedule(
        params.lr_schedule,
        peak,
        total_steps,
        params.steps_per_epoch,
        warmup,
        params.schedule_offset,
        params.start_learning_rate,
        params.min_learning_rate,
        params.hold_epochs,
        params.lr_decay_per_epoch,
    )


def decayed(params: Params, variables: Mapping[str, tf.Variable]) -> set[str]:
    """Kernels, known by their rank. Biases too, as in tensorflow/tpu, but not where each layer has its own rate."""
    biases = {name for name in variables if name.endswith("/bias") and params.rule.decays_biases}
    return biases | {name for name, variable in variables.items() if len(variable.shape) > 1}


def rate_factor(params: Params, part: int) -> float:
    """For the layers of `part`, an index into PARTS."""
    stages_back = PARTS.index("backbone") - part
    return 1.0 if stages_back < 0 else params.backbone_lr_factor * params.layer_lr_decay**stages_back
