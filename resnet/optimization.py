"""From the settings to the update rule, the schedule and each variable's share of them."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from resnet.architecture import PARTS
from resnet.common import update_rules
from resnet.common.schedules import Schedule
from resnet.resnet_params import Params

_RULES: dict[str, Callable[[float, float], update_rules.Rule]] = {
    "momentum": update_rules.Nesterov,
    "adamw": update_rules.AdamW,
    "lars": update_rules.Lars,
    "lamb": update_rules.Lamb,
}
# tensorflow/tpu's LARS recipe: from which batch on, the peak rate and the epochs of warm-up.
_LARS_RECIPES = ((65536, 35.6, 40.0), (32768, 32.0, 14.0), (16384, 25.0, 5.0), (0, 10.0, 5.0))


def rule(params: Params) -> update_rules.Rule:
    return _RULES[params.optimizer](params.momentum, params.weight_decay)


def schedule(params: Params, offset: float = 0.0) -> Schedule:
    peak, warmup = params.base_learning_rate * params.train_batch_size / 256, params.warmup_epochs
    total_steps = params.train_steps + offset
    if params.optimizer == "lars":
        _, peak, epochs = next(recipe for recipe in _LARS_RECIPES if params.train_batch_size >= recipe[0])
        peak = params.poly_rate or peak
        if warmup is None and epochs * params.steps_per_epoch <= total_steps / 2:  # A short run gets the usual share.
            warmup = epochs
    return Schedule(
        params.lr_schedule,
        peak,
        total_steps,
        params.steps_per_epoch,
        warmup,
        offset,
        params.start_learning_rate,
        params.min_learning_rate,
        params.hold_epochs,
        params.lr_decay_per_epoch,
    )


def decayed(params: Params, variables: Mapping[str, tf.Variable]) -> set[str]:
    """Kernels, known by their rank. Biases too, as in tensorflow/tpu, but not where each layer has its own rate."""
    with_biases = params.optimizer in ("momentum", "adamw")
    return {
        name
        for name, variable in variables.items()
        if len(variable.shape) > 1 or (with_biases and name.endswith("/bias"))
    }


def rate_factor(params: Params, part: int) -> float:
    """For the layers of `part`, an index into PARTS."""
    stages_back = PARTS.index("backbone") - part
    return 1.0 if stages_back < 0 else params.backbone_lr_factor * params.layer_lr_decay**stages_back
