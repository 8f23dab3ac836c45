"""The two tasks: how each reads logits, what it answers, and how it is scored."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from resnet.tasks import metrics

_LEAST_PROBABILITY, _USUAL_THRESHOLD = 1e-38, 0.5
Scores = dict[str, float | None]


def is_better_lower(metric: str) -> bool:
    return metric.endswith(("loss", "error"))


@dataclasses.dataclass(frozen=True)
class OneClass:
    """Labels are class ids. In every array the last axis is the classes'."""

    thresholds: tuple[float, ...] = ()
    has_tags: ClassVar[bool] = False
    whole_set_metrics: ClassVar[tuple[str, ...]] = ("macro_f1", "balanced_accuracy", "roc_auc", "quadratic_kappa")

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        exponentials = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
        return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.maximum(probabilities, _LEAST_PROBABILITY)))

    def comparable(self, logits: np.ndarray, most: float) -> np.ndarray:
        """Without what probabilities cannot show: a constant, and whatever is further than `most` from the best."""
        logits = np.maximum(logits - logits.max(-1, keepdims=True), -most)
        return np.asarray(logits - logits.mean(-1, keepdims=True))

    def labels(self, truths: Sequence[Sequence[int]], classes: int) -> np.ndarray:
        """From the classes of each image."""
        return np.array([own for (own,) in truths], np.int32)

    def chosen(self, probabilities: np.ndarray) -> list[int]:
        """For one image."""
        return [int(probabilities.argmax())]

    def fitted_to(self, labels: np.ndarray, probabilities: np.ndarray) -> "OneClass":
        return self

    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        area = None
        if probabilities is not None:
            classes = [1] if probabilities.shape[1] == 2 else np.unique(labels).tolist()
            area = metrics.mean(metrics.roc_auc(labels == index, probabilities[:, index]) for index in classes)
        return {
            "macro_f1": metrics.macro_f1(labels, likeliest),
            "balanced_accuracy": metrics.balanced_accuracy(labels, likeliest),
            "roc_auc": area,
            "quadratic_kappa": metrics.quadratic_kappa(labels, likeliest),
        }

    def headline(self, found: Mapping[str, float], classes: int) -> str:
        return f"top-1 {found['top_1_accuracy']:.2%}" + f", top-5 {found['top_5_accuracy']:.2%}" * (classes > 5)


@dataclasses.dataclass(frozen=True)
class Tags(OneClass):
    """A label has 0 or 1 for each tag. A tag is given from its threshold on."""

    has_tags = True
    whole_set_metrics = ("mean_average_precision", "macro_f1", "micro_f1", "balanced_accuracy", "roc_auc")

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-np.logaddexp(0, -logits, dtype=np.float64)))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        absent = np.maximum(1 - probabilities, np.finfo(np.float32).epsneg)
        return np.asarray(super().logits(probabilities) - np.log(absent))

    def comparable(self, logits: np.ndarray, most: float) -> np.ndarray:
        return np.asarray(logits.clip(-most, min(most, 8.0)))  # Near 1, float32 has few digits left.

    def labels(self, truths: Sequence[Sequence[int]], classes: int) -> np.ndarray:
        return np.array([np.bincount(np.array(own, int), minlength=classes) for own in truths], np.float32)

    def cutoffs(self, classes: int) -> tuple[float, ...]:
        return self.thresholds or (_USUAL_THRESHOLD,) * classes

    def given(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities >= self.cutoffs(probabilities.shape[-1]))

    def chosen(self, probabilities: np.ndarray) -> list[int]:
        return list(np.flatnonzero(self.given(probabilities)).tolist())

    def fitted_to(self, labels: np.ndarray, probabilities: np.ndarray) -> "Tags":
        found = map(metrics.best_threshold, labels.T > 0, probabilities.T)
        return Tags(tuple(_USUAL_THRESHOLD if one is None else one for one in found))

    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        assert probabilities is not None, "the outputs for tags are always kept"
        true, given = labels > 0, self.given(probabilities)
        counts = [one.sum(0) for one in (true, given, true & given)]
        return {
            "mean_average_precision": metrics.mean(map(metrics.average_precision, true.T, probabilities.T)),
            "macro_f1": metrics.f1(*counts),
            "micro_f1": metrics.f1(*(one.sum(keepdims=True) for one in counts)),
            "balanced_accuracy": metrics.mean(map(metrics.balanced_accuracy, true.T * 1, given.T * 1)),
            "roc_auc": metrics.mean(map(metrics.roc_auc, true.T, probabilities.T)),
        }

    def headline(self, found: Mapping[str, float], classes: int) -> str:
        shown = {"mAP": found.get("mean_average_precision"), "macro-F1": found.get("macro_f1")}
        return ", ".join(f"{name} {'n/a' if value is None else f'{value:.2%}'}" for name, value in shown.items())


Task = OneClass
METRICS = {
    "top_1_accuracy",
    "top_5_accuracy",
    "loss",
    "calibration_error",
    *OneClass.whole_set_metrics,
    *Tags.whole_set_metrics,
}


def of(multi_label: bool, thresholds: Sequence[float] = ()) -> Task:
    return Tags(tuple(thresholds)) if multi_label else OneClass()
