"""From an evaluation's outputs to the metrics of the whole set. It writes nothing."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.estimator.evaluation import Evaluated
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import InputFn, WholeSetMetric
from resnet.settings.params import Params
from resnet.startup.job import Job
from resnet.tasks import calibration
from resnet.tasks.calibration import Bin
from resnet.tasks.scored import Scored
from resnet.tasks.task import Task

_MOST_OUTPUTS_FOR_ROC_AUC = 2**25  # ImageNet has more, and would spend seconds on it at every evaluation.


def keeps_outputs(params: Params, count: int) -> bool:
    """Returns whether an evaluation of `count` images keeps every logit."""
    is_needed = params.task.needs_all_probabilities or params.early_stopping_metric == "roc_auc"
    return bool(is_needed) or count * params.num_label_classes <= _MOST_OUTPUTS_FOR_ROC_AUC


def _as_number(name: str, value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiub":
        raise UserError(f"The whole-set metric {name} must give one number, not {type(value).__name__} {array.shape}.")
    return float(array.item())


def _reliability(task: Task, examples: np.ndarray, labels: np.ndarray, probabilities: np.ndarray | None) -> list[Bin]:
    if task.needs_all_probabilities and probabilities is not None:
        return calibration.reliability(task, labels, probabilities)
    true_ids, predicted_ids, confidence = examples.T
    return calibration.binned(confidence, true_ids == predicted_ids)


def score(
    step: int,
    task: Task,
    mean_metrics: Mapping[str, float],
    examples: np.ndarray,
    labels: np.ndarray,
    probabilities: np.ndarray | None,
    users_metrics: Mapping[str, WholeSetMetric] | None = None,
) -> Scored:
    """Returns `mean_metrics` with those of the whole set. One that is not defined on these examples is left out."""
    bins = _reliability(task, examples, labels, probabilities)
    whole_set = task.scores(labels, examples[:, 1].astype(int), probabilities)
    whole_set["calibration_error"] = calibration.error(bins)
    for name, metric in (users_metrics or {}).items():
        whole_set[name] = _as_number(name, metric(labels.copy(), np.array(probabilities)))
    metrics = dict(mean_metrics)
    for name, value in whole_set.items():
        if value is not None and math.isfinite(value):
            metrics.setdefault(name, value)
    return Scored(step, task, metrics, examples, labels, probabilities, bins)


def score_outputs(
    step: int,
    task: Task,
    evaluated: Evaluated,
    fits_thresholds: bool = False,
    users_metrics: Mapping[str, WholeSetMetric] | None = None,
) -> Scored:
    """Returns an evaluation's scores. With `fits_thresholds`, its task has the thresholds that suit these examples."""
    probabilities = None if evaluated.outputs is None else task.probabilities(evaluated.outputs)
    if fits_thresholds and probabilities is not None:
        task = task.fit_thresholds(evaluated.labels, probabilities)
    return score(step, task, evaluated.metrics, evaluated.examples, evaluated.labels, probabilities, users_metrics)


class Scorer:
    """Evaluates whatever weights an executor holds, with the user's metrics too."""

    def __init__(self, params: Params, executor: Executor, job: Job) -> None:
        self._params = params
        self._executor = executor
        self._users_metrics = {**executor.spec.whole_set_metrics, **job.metrics}
        self._always_keeps_outputs = job.returns_probabilities or bool(self._users_metrics)

    def require(self, metric: str) -> None:
        """Refuses an early_stopping_metric that no evaluation will have."""
        known = [
            *self._executor.spec.eval_metrics,
            *self._params.task.whole_set_metrics,
            "calibration_error",
            *self._users_metrics,
        ]
        if metric not in known:
            raise UserError(
                f"early_stopping_metric must be one of {', '.join(known)}, not {metric!r}.{did_you_mean(metric, known)}"
            )

    def run(self, input_fn: InputFn, count: int, after_batch: Callable[[], None] = lambda: None) -> Evaluated:
        """Returns the outputs for `count` images."""
        keeps = self._always_keeps_outputs or keeps_outputs(self._params, count)
        return self._executor.evaluate(input_fn, count, after_batch, keeps)

    def score(self, step: int, task: Task, evaluated: Evaluated, fits_thresholds: bool) -> Scored:
        return score_outputs(step, task, evaluated, fits_thresholds, self._users_metrics)
