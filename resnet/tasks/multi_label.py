"""Multi-label classification: an image has any number of the classes as tags, and each has its own sigmoid."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base.runtime import tf
from resnet.tasks import metrics
from resnet.tasks.classification import Classification
from resnet.tasks.single_label import LEAST_PROBABILITY, log_mean, top_k_hits
from resnet.tasks.task import LossOptions, PerExample, Scores, Task

_DEFAULT_THRESHOLD = 0.5
_HIGHEST_COMPARABLE_LOGIT = 8.0  # Near a probability of 1, float32 has few digits left.
_TINY = 1e-12
FEWEST_IMAGES_FOR_A_THRESHOLD = 10
CAUTIOUS_THRESHOLDS = (0.25, 0.75)


def _fitted_threshold(is_true: np.ndarray, scores: np.ndarray) -> float:
    """Returns the threshold with a tag's best F1. One image can drag that anywhere, so with few it stays near 0.5."""
    best = metrics.best_threshold(is_true, scores)
    if best is None:
        return _DEFAULT_THRESHOLD
    if is_true.sum() < FEWEST_IMAGES_FOR_A_THRESHOLD:
        return float(np.clip(best, *CAUTIOUS_THRESHOLDS))
    return best


def _tag_hits(k: int) -> PerExample:
    """Returns a metric that is 1 where one of the `k` likeliest tags is true; without a true one, if none is likely."""

    def hits(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        likeliest_true = tf.argmax(tf.where(labels > 0, logits, logits.dtype.min), 1, tf.int32)
        has_no_tag = tf.reduce_max(labels, 1) <= 0
        none_is_likely = tf.cast(tf.reduce_max(logits, 1) < 0, tf.float32)
        return tf.where(has_no_tag, none_is_likely, top_k_hits(k)(likeliest_true, logits))

    return hits


def _tag_loss(smoothing: float, positive_weights: Sequence[float] = ()) -> PerExample:
    """Returns the sum of the tags' binary cross-entropies. A weight is that of a tag's presence against its absence."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        targets = labels * (1.0 - smoothing) + smoothing / 2
        weights = tf.constant(positive_weights or 1.0, tf.float32)
        if_present = weights * targets * tf.nn.softplus(-logits)
        if_absent = (1 - targets) * tf.nn.softplus(logits)
        return tf.reduce_sum(if_present + if_absent, 1)

    return loss


@dataclasses.dataclass(frozen=True)
class MultiLabel(Classification):
    """A label has 0 or 1 for each tag. A tag is given where its probability reaches its threshold."""

    name = "multi_label"
    setting = "multi_label"
    main_metric = "mean_average_precision"
    whole_set_metrics = ("mean_average_precision", "macro_f1", "micro_f1", "balanced_accuracy", "roc_auc")
    exact_match_title = "All tags right"
    has_label_rows = True
    has_thresholds = True
    needs_all_probabilities = True
    extra_outputs = ("tags",)

    def labels(self, class_ids: Sequence[Sequence[int]], num_classes: int) -> np.ndarray:
        rows = [np.bincount(np.array(tags, int), minlength=num_classes) for tags in class_ids]
        return np.array(rows, np.float32)

    def look_up_labels(self, class_ids: Sequence[Sequence[int]], rows: tf.Tensor, num_classes: int) -> tf.Tensor:
        # A table of padded ids is far smaller than one of rows. one_hot turns the padding into zeros.
        width = max(1, *map(len, class_ids))
        padded = [list(tags) + [-1] * (width - len(tags)) for tags in class_ids]
        ids = tf.gather(tf.constant(padded, tf.int32), rows)
        return tf.reduce_sum(tf.one_hot(ids, num_classes), 1)

    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return labels

    def caption(self, label: np.ndarray, class_names: Sequence[str]) -> str:
        present = [(name, share) for name, share in zip(class_names, label, strict=True) if share]
        return ", ".join(f"{share:.0%} {name}" if share < 1 else name for name, share in present)

    def balanced_weights(self, class_counts: Sequence[int], num_images: int) -> tuple[float, ...]:
        """The images with a tag count as much as those without it."""
        return tuple(max(num_images - count, 1) / max(count, 1) for count in class_counts)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-np.logaddexp(0, -logits, dtype=np.float64)))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        present = np.maximum(probabilities, LEAST_PROBABILITY)
        absent = np.maximum(1 - probabilities, np.finfo(np.float32).epsneg)
        return np.asarray(np.log(present) - np.log(absent))

    def comparable_logits(self, logits: np.ndarray, widest: float) -> np.ndarray:
        return np.asarray(logits.clip(-widest, min(widest, _HIGHEST_COMPARABLE_LOGIT)))

    def log_odds(self, logits: np.ndarray, class_id: int) -> float:
        return float(logits[class_id])

    def thresholds_in_force(self, num_classes: int) -> tuple[float, ...]:
        """Returns each tag's operating point, else its fitted threshold, else 0.5."""
        thresholds = list(self.thresholds or (_DEFAULT_THRESHOLD,) * num_classes)
        for point in self.operating_points:
            thresholds[point.class_id] = point.threshold
        return tuple(thresholds)

    def has_class(self, labels: np.ndarray, class_id: int) -> np.ndarray:
        return np.asarray(labels[:, class_id] > 0)

    def is_given(self, probabilities: Any) -> Any:
        """Returns whether each tag reaches its threshold. It takes an array or a tensor."""
        return probabilities >= self.thresholds_in_force(probabilities.shape[-1])

    def answer(self, probabilities: np.ndarray) -> list[int]:
        return list(np.flatnonzero(self.is_given(probabilities)).tolist())

    def suggest_label(self, label: np.ndarray, probabilities: np.ndarray) -> tuple[tuple[int, ...], float]:
        likely = tuple(np.flatnonzero(probabilities > 0.5).tolist())
        return likely, float(np.abs(probabilities - label).max())

    def decisions(self, probabilities: Any) -> dict[str, Any]:
        return {"tags": self.is_given(probabilities)}

    def fit_thresholds(self, labels: np.ndarray, probabilities: np.ndarray) -> Task:
        return self.with_thresholds(list(map(_fitted_threshold, labels.T > 0, probabilities.T)))

    def at_temperature(self, temperature: float) -> Task:
        if temperature == 1:
            return self
        odds_against = [max(1 - value, _TINY) / max(value, _TINY) for value in self.thresholds]
        return self.with_thresholds([1 / (1 + odds ** (1 / temperature)) for odds in odds_against])

    def describe(self, num_classes: int) -> dict[str, Any]:
        return super().describe(num_classes) | {"thresholds": self.thresholds_in_force(num_classes)}

    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        assert probabilities is not None, "needs_all_probabilities has them kept"
        is_true = labels > 0
        is_given = self.is_given(probabilities)
        examples = is_true.sum(0)
        predicted = is_given.sum(0)
        correct = (is_true & is_given).sum(0)
        totals = [counts.sum(keepdims=True) for counts in (examples, predicted, correct)]
        balanced_accuracies = map(metrics.balanced_accuracy, is_true.T.astype(int), is_given.T.astype(int))
        return {
            "mean_average_precision": metrics.mean(map(metrics.average_precision, is_true.T, probabilities.T)),
            "macro_f1": metrics.f1(examples, predicted, correct),
            "micro_f1": metrics.f1(*totals),
            "balanced_accuracy": metrics.mean(balanced_accuracies),
            "roc_auc": metrics.mean(map(metrics.roc_auc, is_true.T, probabilities.T)),
        }

    def confidence_and_outcome(self, labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.ravel(), labels.ravel()

    def expected_logit_sum(self, labels: np.ndarray, logits: np.ndarray, doubt: float) -> float:
        targets = labels * (1 - 2 * doubt) + doubt
        return float((targets * logits).sum())

    def chance_loss(self, num_classes: int) -> float:
        return num_classes * math.log(2)

    def headline(self, metrics: Mapping[str, float], num_classes: int) -> str:
        def percent(name: str) -> str:
            return f"{metrics[name]:.2%}" if name in metrics else "n/a"

        return f"mAP {percent('mean_average_precision')}, macro-F1 {percent('macro_f1')}"

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def activation_layer(self, name: str) -> Any:
        import tf_keras

        return tf_keras.layers.Activation("sigmoid", name=name)

    def ensemble_logits(self, member_logits: Sequence[tf.Tensor]) -> tf.Tensor:
        log_present = log_mean([tf.sigmoid(logits) for logits in member_logits])
        log_absent = log_mean([tf.sigmoid(-logits) for logits in member_logits])
        return log_present - log_absent

    def class_scores(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def training_loss(self, options: LossOptions, class_weights: Sequence[float] = ()) -> PerExample:
        return _tag_loss(options.label_smoothing, class_weights)

    def eval_metrics(self) -> dict[str, PerExample]:
        return {"top_1_accuracy": _tag_hits(1), "top_5_accuracy": _tag_hits(5), "loss": _tag_loss(0.0)}

    def log_probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(tf.concat([logits, -logits], 1))

    def pseudo_labels(self, logits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.cast(logits > 0, tf.float32)
