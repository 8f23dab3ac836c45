"""Regression: each image has one number or several. The activation gives the logits their units."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base.runtime import tf
from resnet.tasks import metrics
from resnet.tasks.task import LossOptions, PerExample, Scores, Task, Truth

METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float | None]] = {
    "mae": lambda labels, values: float(np.mean(np.abs(values - labels))),
    "rmse": lambda labels, values: float(np.sqrt(np.mean((values - labels) ** 2))),
    "r2": metrics.r2,
    "spearman": metrics.spearman,
}


def number_text(value: float, digits: int = 4) -> str:
    """Returns so many significant digits, or all those before the point."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.{digits}g}"


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """A label is a row of numbers, in their own units. `mean` and `stddev` are those of the training images'."""

    mean: tuple[float, ...] = (0.0,)
    stddev: tuple[float, ...] = (1.0,)

    name = "regression"
    setting = "regression"
    main_metric = "r2"
    quality_metric = "r2"
    train_metric_name = "train_r2"
    output_name = "values"
    whole_set_metrics = tuple(METRICS)
    refused_settings = ("multi_label", "teacher", "corrections", "target_recall", "target_precision")
    has_label_rows = True
    needs_all_probabilities = True

    @classmethod
    def from_settings(cls, value_of: Callable[[str], Any]) -> Task:
        return cls(
            mean=tuple(value_of("target_mean") or cls.mean), stddev=tuple(value_of("target_stddev") or cls.stddev)
        )

    def as_settings(self) -> dict[str, Any]:
        return super().as_settings() | {"target_mean": self.mean, "target_stddev": self.stddev}

    def labels(self, class_ids: Sequence[Truth], num_classes: int) -> np.ndarray:
        return np.array(np.broadcast_to(class_ids, (len(class_ids), num_classes)), np.float32)

    def look_up_labels(self, class_ids: Sequence[Truth], rows: tf.Tensor, num_classes: int) -> tf.Tensor:
        return tf.gather(tf.constant(self.labels(class_ids, num_classes)), rows)

    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return labels

    def target_logits(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return self.logits(labels).astype(np.float32)

    def caption(self, label: np.ndarray, class_names: Sequence[str]) -> str:
        return self.in_words(label, class_names)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits * np.array(self.stddev) + self.mean)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray((probabilities - np.array(self.mean)) / self.stddev)

    def comparable_logits(self, logits: np.ndarray, widest: float) -> np.ndarray:
        return logits

    def log_odds(self, logits: np.ndarray, class_id: int) -> float:
        return float(logits[class_id])

    def answer(self, probabilities: np.ndarray) -> Truth:
        return list(probabilities.tolist())

    def first_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return np.zeros(probabilities.shape[:-1], int)

    def error(self, truth: Truth, answer: Truth) -> float:
        return float(np.mean(np.abs(np.subtract(answer, truth))))

    def describe_error(self, total: float, count: int) -> str:
        return f"Mean absolute error: {number_text(total / count)} ({count:,} labelled images)."

    def in_words(self, probabilities: np.ndarray, class_names: Sequence[str]) -> str:
        if len(class_names) == 1:
            return number_text(probabilities[0])
        return ", ".join(f"{name} {number_text(value)}" for name, value in zip(class_names, probabilities, strict=True))

    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        """With several numbers, each metric is the mean of theirs."""
        assert probabilities is not None, "needs_all_probabilities has them kept"
        columns = labels.T.astype(float)
        return {name: metrics.mean(map(metric, columns, probabilities.T)) for name, metric in METRICS.items()}

    def chance_loss(self, num_classes: int) -> float:
        return 1.0

    def headline(self, metrics: Mapping[str, float], num_classes: int) -> str:
        r2 = f"{metrics['r2']:.4f}" if "r2" in metrics else "n/a"
        return f"R2 {r2}, MAE {number_text(metrics.get('mae', np.nan))}"

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        return logits * tf.constant(self.stddev, tf.float32) + tf.constant(self.mean, tf.float32)

    def activation_layer(self, name: str) -> Any:
        import tf_keras

        return tf_keras.layers.Rescaling(list(self.stddev), list(self.mean), name=name)

    def ensemble_logits(self, member_logits: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.add_n(member_logits) / len(member_logits)

    def class_scores(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def _squared_error(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns it in standard deviations, so that no number outweighs another by its unit."""
        standardised = (labels - tf.constant(self.mean, tf.float32)) / tf.constant(self.stddev, tf.float32)
        return tf.reduce_mean(tf.square(logits - standardised), 1)

    def training_loss(self, options: LossOptions, class_weights: Sequence[float] = ()) -> PerExample:
        return self._squared_error

    def eval_metrics(self) -> dict[str, PerExample]:
        return {"loss": self._squared_error}

    def train_metric(self) -> PerExample:
        return lambda labels, logits: 1 - self._squared_error(labels, logits)
