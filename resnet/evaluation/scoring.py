"""From an evaluation's outputs to the metrics of the whole set, and to the thresholds of tags."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.estimator.evaluation import Evaluated
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import InputFn, OfWholeSet
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings.params import Params
from resnet.tasks import calibration, kinds, thresholds
from resnet.tasks.kinds import Task
from resnet.tasks.scored import Scored

_MOST_OUTPUTS_FOR_ROC_AUC = 2**25  # ImageNet has more, and would spend seconds on it at every evaluation.


def keeps_outputs(params: Params, count: int) -> bool:
    is_asked = params.multi_label or params.num_folds or params.early_stopping_metric == "roc_auc"
    return bool(is_asked) or count * params.num_label_classes <= _MOST_OUTPUTS_FOR_ROC_AUC


def _one_number(name: str, value: object) -> float:
    if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "fiub":
        raise UserError(f"The whole-set metric {name} must give one number, not {type(value).__name__} {array.shape}.")
    return float(array.item())


def scored(
    step: int, evaluated: Evaluated, task: Task, fits: bool = False, own: Mapping[str, OfWholeSet] | None = None
) -> Scored:
    """With `fits`, thresholds are chosen on these examples. A metric that is not defined on them is left out."""
    labels, probabilities = (
        evaluated.labels,
        None if evaluated.outputs is None else task.probabilities(evaluated.outputs),
    )
    task = task.fitted_to(labels, probabilities) if fits and probabilities is not None else task
    found = task.scores(labels, evaluated.examples[:, 1].astype(int), probabilities)
    is_tags = task.has_tags and probabilities is not None
    bins = (
        calibration.reliability(task, labels, np.asarray(probabilities))
        if is_tags
        else calibration.of_answers(evaluated.examples)
    )
    found["calibration_error"] = calibration.error(bins)
    for name, metric in (own or {}).items():
        found[name] = _one_number(name, metric(labels.copy(), np.array(probabilities)))
    whole = {name: value for name, value in found.items() if value is not None and math.isfinite(value)}
    return Scored(
        step, task, evaluated.metrics | whole | evaluated.metrics, evaluated.examples, labels, probabilities, bins
    )


class Scorer:
    """Evaluates a live model. A checkpoint's thresholds are chosen at its first evaluation on validation."""

    def __init__(self, params: Params, estimator: Executor, own: Mapping[str, OfWholeSet]) -> None:
        self._params, self._estimator, self._own = params, estimator, {**estimator.spec.whole_set_metrics, **own}

    def require(self, metric: str) -> None:
        known = [
            *self._estimator.spec.eval_metrics,
            *self._params.task.whole_set_metrics,
            "calibration_error",
            *self._own,
        ]
        if metric not in known:
            raise UserError(
                f"early_stopping_metric must be one of {', '.join(known)}, not {metric!r}.{did_you_mean(metric, known)}"
            )

    def evaluate(
        self,
        step: int,
        input_fn: InputFn,
        count: int,
        anew: bool = False,
        after_batch: Callable[[], None] = lambda: None,
    ) -> tuple[Scored, Evaluated]:
        """`anew` says that the weights were only just trained."""
        params = self._params
        evaluated = self._estimator.evaluate(
            input_fn, count, after_batch, keeps_outputs(params, count) or bool(self._own)
        )
        is_stored = params.multi_label and params.model_dir and step in CheckpointFolder(params.model_dir).steps()
        known, temperature = () if anew else params.learnt.thresholds, params.learnt.temperature
        if is_stored and not anew:  # The file has those of the checkpoint's own logits.
            known = calibration.thresholds_at(thresholds.read(params.model_dir, step), temperature)
        fits = params.eval_split == "validation" and not known
        result = scored(step, evaluated, kinds.of(params.multi_label, known), fits, self._own)
        if fits and is_stored and self._estimator.engine.devices.is_chief:
            thresholds.write(params.model_dir, step, calibration.thresholds_at(result.task.thresholds, 1 / temperature))
        return result, evaluated
