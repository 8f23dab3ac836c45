"""Single-label classification: each image has one class, and the classes share a softmax."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base.runtime import tf
from resnet.tasks import metrics
from resnet.tasks.classification import Classification
from resnet.tasks.task import LossOptions, PerExample, Scores

LEAST_PROBABILITY = 1e-38
PLAIN_ACCURACY = "accuracy_without_threshold"
_LEAST_MEAN = 1e-30
_LEAST_SHARE_IN_A_CAPTION = 0.005


def log_mean(probabilities: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the logarithm of their mean, which is finite even where all are zero."""
    return tf.math.log(sum(probabilities, _LEAST_MEAN) / len(probabilities))


def _one_hot(labels: tf.Tensor, num_classes: int) -> tf.Tensor:
    """Returns a row for each label. Mixup's and CutMix's labels are rows already."""
    return tf.one_hot(labels, num_classes) if labels.dtype.is_integer else labels


def _smoothed(labels: tf.Tensor, num_classes: int, smoothing: float) -> tf.Tensor:
    return _one_hot(labels, num_classes) * (1.0 - smoothing) + smoothing / num_classes


def top_k_hits(k: int) -> PerExample:
    """Returns a metric that is 1 where the true class is among the `k` likeliest."""

    def hits(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        true_ids = labels if labels.dtype.is_integer else tf.argmax(labels, 1, tf.int32)
        # Ties go to the lower class, as in predictions; tf.math.in_top_k would call an all-equal output right.
        # top_k would sort, with shapes that are not static. A NaN is ahead of everything, and so never right.
        all_ids = tf.range(logits.shape[-1], dtype=true_ids.dtype)
        is_true_class = tf.equal(all_ids, true_ids[:, None])
        true_logit = tf.reduce_sum(tf.where(is_true_class, logits, 0.0), 1, keepdims=True)
        loses_the_tie = tf.equal(logits, true_logit) & (all_ids >= true_ids[:, None])
        is_ahead = ~((logits < true_logit) | loses_the_tie)
        rank = tf.reduce_sum(tf.cast(is_ahead, tf.int32), 1)
        return tf.cast(rank < min(k, logits.shape[-1]), tf.float32)

    return hits


def cross_entropy(smoothing: float) -> PerExample:
    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        targets = _smoothed(labels, logits.shape[-1], smoothing)
        return tf.nn.softmax_cross_entropy_with_logits(targets, logits)

    return loss


def binary_cross_entropy(smoothing: float, threshold: float | None) -> PerExample:
    """Returns the mean over the classes, as in timm. With a threshold, each class above it counts as wholly present."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        targets = _smoothed(labels, logits.shape[-1], smoothing)
        if threshold is not None:
            targets = tf.cast(targets > threshold, tf.float32)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)

    return loss


@dataclasses.dataclass(frozen=True)
class SingleLabel(Classification):
    """A label is a class's id. An operating point's class is answered from its threshold on, and never below."""

    name = "single_label"
    setting = ""  # It is the task when no setting selects another.
    main_metric = "top_1_accuracy"
    whole_set_metrics = ("macro_f1", "balanced_accuracy", "roc_auc", "quadratic_kappa")
    exact_match_title = "Accuracy"
    fine_tuning_label_smoothing = 0.1

    def labels(self, class_ids: Sequence[Sequence[int]], num_classes: int) -> np.ndarray:
        return np.array([class_id for (class_id,) in class_ids], np.int32)

    def look_up_labels(self, class_ids: Sequence[Sequence[int]], rows: tf.Tensor, num_classes: int) -> tf.Tensor:
        return tf.gather(tf.constant(self.labels(class_ids, num_classes)), rows)

    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return np.asarray(labels[:, None] == np.arange(num_classes), np.float32)

    def caption(self, label: np.ndarray, class_names: Sequence[str]) -> str:
        if label.ndim == 0:
            return class_names[int(label)]
        blended = [index for index in np.argsort(-label)[:2] if label[index] >= _LEAST_SHARE_IN_A_CAPTION]
        return " + ".join(f"{label[index]:.0%} {class_names[index]}" for index in blended)

    def balanced_weights(self, class_counts: Sequence[int], num_images: int) -> tuple[float, ...]:
        """Every class that has images counts the same, and the mean weight of an image stays 1."""
        total = sum(class_counts)
        present = np.count_nonzero(class_counts)
        return tuple(float(total / (present * count)) if count else 1.0 for count in class_counts)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        exponentials = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
        return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(np.maximum(probabilities, LEAST_PROBABILITY)))

    def comparable_logits(self, logits: np.ndarray, widest: float) -> np.ndarray:
        clipped = np.maximum(logits - logits.max(-1, keepdims=True), -widest)
        return np.asarray(clipped - clipped.mean(-1, keepdims=True))

    def log_odds(self, logits: np.ndarray, class_id: int) -> float:
        others = np.logaddexp.reduce(np.delete(logits, class_id))
        return float(logits[class_id] - others)

    def first_classes(self, probabilities: np.ndarray) -> np.ndarray:
        for point in self.operating_points:
            is_its_class = np.arange(probabilities.shape[-1]) == point.class_id
            is_reached = probabilities[..., point.class_id, None] >= point.threshold
            probabilities = np.where(is_its_class, np.where(is_reached, np.inf, -np.inf), probabilities)
        return np.asarray(probabilities.argmax(-1))

    def first_classes_in_graph(self, probabilities: tf.Tensor) -> tf.Tensor:
        for point in self.operating_points:
            is_its_class = tf.range(probabilities.shape[-1]) == point.class_id
            is_reached = probabilities[:, point.class_id, None] >= point.threshold
            probabilities = tf.where(is_its_class, tf.where(is_reached, np.inf, -np.inf), probabilities)
        return tf.argmax(probabilities, axis=1)

    def answer(self, probabilities: np.ndarray) -> list[int]:
        return [int(self.first_classes(probabilities))]

    def has_class(self, labels: np.ndarray, class_id: int) -> np.ndarray:
        return np.asarray(labels == class_id)

    def suggest_label(self, label: np.ndarray, probabilities: np.ndarray) -> tuple[tuple[int, ...], float]:
        rival = np.delete(probabilities, label).max()
        doubt = float(rival / (rival + probabilities[label]))
        return (int(probabilities.argmax()),), doubt

    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        roc_auc = None
        if probabilities is not None:
            class_ids = [1] if probabilities.shape[1] == 2 else np.unique(labels).tolist()
            roc_auc = metrics.mean(metrics.roc_auc(labels == index, probabilities[:, index]) for index in class_ids)
        decided: Scores = {}
        if self.operating_points and probabilities is not None:
            decided["top_1_accuracy"] = float(np.mean(labels == likeliest))
            decided[PLAIN_ACCURACY] = float(np.mean(labels == probabilities.argmax(1)))
        return decided | {
            "macro_f1": metrics.macro_f1(labels, likeliest),
            "balanced_accuracy": metrics.balanced_accuracy(labels, likeliest),
            "roc_auc": roc_auc,
            "quadratic_kappa": metrics.quadratic_kappa(labels, likeliest),
        }

    def confidence_and_outcome(self, labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.max(1), probabilities.argmax(1) == labels

    def expected_logit_sum(self, labels: np.ndarray, logits: np.ndarray, doubt: float) -> float:
        count, num_classes = logits.shape
        of_true_classes = logits[np.arange(count), labels].sum(dtype=float)
        of_other_classes = logits.sum(dtype=float) - of_true_classes
        return float((1 - doubt) * of_true_classes + doubt * of_other_classes / (num_classes - 1))

    def chance_loss(self, num_classes: int) -> float:
        return math.log(num_classes)

    def headline(self, metrics: Mapping[str, float], num_classes: int) -> str:
        text = f"top-1 {metrics['top_1_accuracy']:.2%}"
        if num_classes > 5:
            text += f", top-5 {metrics['top_5_accuracy']:.2%}"
        return text

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)

    def activation_layer(self, name: str) -> Any:
        import tf_keras

        return tf_keras.layers.Softmax(name=name)

    def ensemble_logits(self, member_logits: Sequence[tf.Tensor]) -> tf.Tensor:
        return log_mean([tf.nn.softmax(logits) for logits in member_logits])

    def class_scores(self, logits: tf.Tensor) -> tf.Tensor:
        return logits - tf.reduce_mean(logits, 1, keepdims=True)

    def training_loss(self, options: LossOptions, class_weights: Sequence[float] = ()) -> PerExample:
        if options.loss == "binary_cross_entropy":
            unweighted = binary_cross_entropy(options.label_smoothing, options.bce_target_threshold)
        else:
            unweighted = cross_entropy(options.label_smoothing)
        if not class_weights:
            return unweighted

        def weighted(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
            targets = _one_hot(labels, len(class_weights))
            weights = tf.reduce_sum(targets * tf.constant(class_weights, tf.float32), axis=1)
            return weights * unweighted(labels, logits)

        return weighted

    def eval_metrics(self) -> dict[str, PerExample]:
        return {"top_1_accuracy": top_k_hits(1), "top_5_accuracy": top_k_hits(5), "loss": cross_entropy(0.0)}

    def log_probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(logits)

    def pseudo_labels(self, logits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return tf.argmax(logits, 1, like.dtype) if like.dtype.is_integer else tf.nn.softmax(logits)
