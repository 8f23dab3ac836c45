"""What the tasks share whose outputs are the probabilities of classes."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from resnet.common.base.runtime import tf
from resnet.tasks.task import PerExample, Task, Truth

_TARGET_LOGIT = 5.0  # The temperature of a head that is fitted to it then stays near 1.


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """Only such a task can be calibrated, weighted, audited, distilled, or given an operating point."""

    quality_metric = "top_1_accuracy"
    train_metric_name = "train_accuracy"
    output_name = "probabilities"
    has_classes = True
    fewest_outputs = 2
    exact_match_title: ClassVar[str]  # What predict calls the share of images whose answer equals their label.

    def target_logits(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return _TARGET_LOGIT * (2 * self.targets(labels, num_classes) - 1)

    def error(self, truth: Truth, answer: Truth) -> float:
        return float(sorted(truth) != list(answer))

    def describe_error(self, total: float, count: int) -> str:
        right = count - round(total)
        return f"{self.exact_match_title}: {right / count:.2%} ({right:,} of {count:,} labelled images)."

    def in_words(self, probabilities: np.ndarray, class_names: Sequence[str]) -> str:
        names = [f"{class_names[index]} ({probabilities[index]:.1%})" for index in self.answer(probabilities)]
        return ", ".join(names) or "no tag"

    def train_metric(self) -> PerExample:
        return self.eval_metrics()["top_1_accuracy"]

    @abc.abstractmethod
    def has_class(self, labels: np.ndarray, class_id: int) -> np.ndarray:
        """Returns whether each image is of that class."""

    @abc.abstractmethod
    def balanced_weights(self, class_counts: Sequence[int], num_images: int) -> tuple[float, ...]:
        """Returns each class's weight in the loss for class_weights=balanced."""

    @abc.abstractmethod
    def suggest_label(self, label: np.ndarray, probabilities: np.ndarray) -> tuple[tuple[int, ...], float]:
        """Returns an image's likeliest classes, and the doubt about its given label, from 0 to 1."""

    @abc.abstractmethod
    def confidence_and_outcome(self, labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probability of each claim that the model makes, and whether it is true."""

    @abc.abstractmethod
    def expected_logit_sum(self, labels: np.ndarray, logits: np.ndarray, doubt: float) -> float:
        """Returns the sum of the logits times their targets, where each label is wrong with the chance `doubt`."""

    @abc.abstractmethod
    def log_probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the log-probability of every outcome, over which the distillation loss sums."""

    @abc.abstractmethod
    def pseudo_labels(self, logits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Returns a teacher's answers as labels of the same type as `like`."""


def required(task: Task) -> Classification:
    """Returns a task that the settings' checks have found to have classes."""
    assert isinstance(task, Classification), f"{task.name} has no classes"
    return task
