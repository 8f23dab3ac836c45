"""Whether to fine-tune, which ResNet, for how long, and with which teacher. It imports no TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence

from resnet.common.config.schema import Values
from resnet.search import candidates
from resnet.search.candidates import Pass
from resnet.search.record import Trial

_MOST_ERROR_OVER_THE_LEADERS = 1.25  # Fine-tuning does not close a wider gap.
_SHARE_FOR_A_TEACHER = 0.15
SHARE_PLANNED = 0.9  # Of the time that is left.


def is_resnet(one_pass: Pass) -> bool:
    return candidates.weights_of(one_pass).resnet_depth is not None


def _error(trial: Trial) -> float:
    """Returns the share of mistakes; or in regression the loss, which is the share of the variance that is left."""
    return 1 - trial.metrics["top_1_accuracy"] if "top_1_accuracy" in trial.metrics else trial.metrics["loss"]


def _teacher(ranked: Sequence[Trial], most_seconds: float, trying: Callable[[Pass], float]) -> Pass | None:
    """Returns the best pass of another family that was tried, or else the highest that takes little time."""
    tried = [trial.features for trial in ranked if not is_resnet(trial.features)]
    quick = [rung for rung in reversed(candidates.ladder({})) if not is_resnet(rung) and trying(rung) <= most_seconds]
    return next(iter([*tried, *quick]), None)


def next_pass(
    ranked: Sequence[Trial],
    given: Values,
    tried: Sequence[Pass],
    left: float,
    trying: Callable[[Pass], float],
    finishing: Callable[[Pass], float],
) -> Pass | None:
    """Returns the largest ResNet that there is time to fine-tune, or None. `ranked` has the leader first.

    `trying` and `finishing` are those of `planning.next_pass`.
    """
    resnet = next((trial for trial in ranked if is_resnet(trial.features)), None)
    if resnet is None or _error(resnet) > _MOST_ERROR_OVER_THE_LEADERS * _error(ranked[0]):
        return None
    teacher = _teacher(ranked, _SHARE_FOR_A_TEACHER * left, trying)
    left -= trying(teacher) if teacher else 0
    view = {"resize_mode": resnet.features.resize_mode, "eval_flip": resnet.features.eval_flip}
    depth = candidates.weights_of(resnet.features).resnet_depth
    for rung in reversed(candidates.ladder(given | view | {"resnet_depth": depth})):
        if candidates.weights_of(rung).backbone_lr_factor is None:
            continue
        if any(earlier.epochs and earlier.frozen == rung for earlier in tried):
            return None
        for epochs in reversed(candidates.FINE_TUNING_EPOCHS):
            option = dataclasses.replace(rung, epochs=epochs, teacher=teacher)
            if trying(option) <= SHARE_PLANNED * (left - max(finishing(option), finishing(ranked[0].features))):
                return option
    return None
