"""From an evaluation's outputs to the metrics of the whole set. It writes nothing."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.estimator.evaluation import Evaluated
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import InputFn, WholeSetMetric
from resnet.settings.params import Params
from resnet.startup.job import Job
from resnet.tasks import calibration, classification, operating_point
from resnet.tasks.calibration import Bin
from resnet.tasks.operating_point import OperatingPoint
from resnet.tasks.scored import Scored
from resnet.tasks.task import Scores, Task

_MOST_OUTPUTS_FOR_ROC_AUC = 2**25  # ImageNet has more, and would spend seconds on it at every evaluation.


def keeps_outputs(params: Params, count: int, task: Task | None = None) -> bool:
    """Returns whether an evaluation of `count` images keeps every logit. `task` is a trained model's."""
    task = task or params.task
    is_needed = task.needs_all_probabilities or task.operating_points or params.early_stopping_metric == "roc_auc"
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


def _as_decided(task: Task, examples: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns the examples with the classes that the operating point gives, in place of the likeliest."""
    decided = task.first_classes(probabilities)
    return np.column_stack([examples[:, 0], decided, probabilities[np.arange(len(decided)), decided]])


def _at_the_first_point(task: Task, labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    point = task.operating_points[0]
    is_true = classification.required(task).has_class(labels, point.class_id)
    counts = operating_point.Counts.of(is_true, probabilities[:, point.class_id] >= point.threshold)
    return {
        "threshold": point.threshold,
        "recall": counts.recall,
        "precision": counts.precision,
        "false_alarm_rate": counts.false_alarm_rate,
    }


def metric_names(task: Task) -> list[str]:
    """Returns the metrics of the whole set that an evaluation of this task has."""
    return [*task.whole_set_metrics, "calibration_error"] if task.has_classes else list(task.whole_set_metrics)


def with_unknown_classes(scored: Scored, count: int) -> Scored:
    """Returns the scores with so many more images, all wrong. Only the accuracies can count them."""
    known = scored.metrics["num_examples"]
    metrics = scored.metrics | {"num_examples": known + count, "num_of_unknown_classes": count}
    for name in metrics.keys() & {"top_1_accuracy", "top_5_accuracy"}:
        metrics[name] *= known / (known + count)
    return dataclasses.replace(scored, metrics=metrics)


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
    if task.operating_points and probabilities is not None:
        examples = _as_decided(task, examples, probabilities)
    whole_set = task.scores(labels, examples[:, 1].astype(int), probabilities)
    if bins:
        whole_set["calibration_error"] = calibration.error(bins)
    if task.operating_points and probabilities is not None:
        whole_set |= _at_the_first_point(task, labels, probabilities)
    for name, metric in (users_metrics or {}).items():
        whole_set[name] = _as_number(name, metric(labels.copy(), np.array(probabilities)))
    metrics = dict(mean_metrics)
    if task.operating_points:  # The mean that was taken batch by batch is of the likeliest class.
        metrics |= {name: value for name in metrics if (value := whole_set.get(name)) is not None}
    for name, value in whole_set.items():
        if value is not None and math.isfinite(value):
            metrics.setdefault(name, value)
    return Scored(step, task, metrics, examples, labels, probabilities, bins)


def at_operating_points(scored: Scored, points: Sequence[OperatingPoint]) -> Scored:
    """Returns the scores of the same probabilities, with the answers that these points give."""
    if not points:
        return scored
    task = scored.task.with_operating_points(points)
    return score(scored.step, task, scored.metrics, scored.examples, scored.labels, scored.probabilities)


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
        self._always_keeps_outputs = job.is_one_of_the_folds or bool(self._users_metrics)

    def require(self, metric: str) -> None:
        """Refuses an early_stopping_metric that no evaluation will have."""
        known = [*self._executor.spec.eval_metrics, *metric_names(self._params.task), *self._users_metrics]
        if metric not in known:
            raise UserError(
                f"early_stopping_metric must be one of {', '.join(known)}, not {metric!r}.{did_you_mean(metric, known)}"
            )

    def run(
        self, input_fn: InputFn, count: int, after_batch: Callable[[], None] = lambda: None, task: Task | None = None
    ) -> Evaluated:
        """Returns the outputs for `count` images."""
        keeps = self._always_keeps_outputs or keeps_outputs(self._params, count, task)
        return self._executor.evaluate(input_fn, count, after_batch, keeps)

    def score(self, step: int, task: Task, evaluated: Evaluated, fits_thresholds: bool) -> Scored:
        return score_outputs(step, task, evaluated, fits_thresholds, self._users_metrics)
