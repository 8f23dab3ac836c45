"""The interface of a kind of task. A new kind is one subclass, and one row of `kinds.TASKS`."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from resnet.common.base.runtime import tf

Scores = dict[str, float | None]  # None for a metric that is not defined on these examples.
PerExample = Callable[[Any, Any], Any]  # From a batch's labels and logits to a tensor with one value for each example.


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """The fields are the settings of the same names."""

    label_smoothing: float = 0.0
    loss: str = "cross_entropy"
    bce_target_threshold: float | None = None


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """All that depends on the kind of label: its type, the activation, the loss, the metrics and the outputs.

    In every array the last axis is the classes'. `thresholds` is empty until it is fitted, and for a task without any.
    """

    thresholds: tuple[float, ...] = ()

    name: ClassVar[str]
    setting: ClassVar[str]  # The boolean setting that selects it, and its key in an export's description.
    main_metric: ClassVar[str]  # The default of early_stopping_metric.
    whole_set_metrics: ClassVar[tuple[str, ...]]  # The keys of `scores`.
    exact_match_title: ClassVar[str]  # What predict calls the share of images whose answer equals their label.
    fine_tuning_label_smoothing: ClassVar[float] = 0.0
    has_label_rows: ClassVar[bool] = False  # Whether a label is a row with a value for each class, and not one id.
    has_thresholds: ClassVar[bool] = False
    needs_all_probabilities: ClassVar[bool] = False  # Whether `scores` does, however large the set.
    extra_outputs: ClassVar[tuple[str, ...]] = ()  # The keys of `decisions`, and so columns of predictions.csv.

    # Labels.

    @abc.abstractmethod
    def labels(self, class_ids: Sequence[Sequence[int]], num_classes: int) -> np.ndarray:
        """Returns the labels of images that have these classes."""

    @abc.abstractmethod
    def look_up_labels(self, class_ids: Sequence[Sequence[int]], rows: tf.Tensor, num_classes: int) -> tf.Tensor:
        """Returns `labels(class_ids)[rows]` in TensorFlow. A row out of range is an error."""

    @abc.abstractmethod
    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns the probabilities that a perfect model would give."""

    @abc.abstractmethod
    def caption(self, label: np.ndarray, class_names: Sequence[str]) -> str:
        """Returns a training image's label in words. Mixup and CutMix may have blended it."""

    @abc.abstractmethod
    def balanced_weights(self, class_counts: Sequence[int], num_images: int) -> tuple[float, ...]:
        """Returns each class's weight in the loss for class_weights=balanced."""

    # From logits to answers, in NumPy.

    @abc.abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns the activation of the logits, in float64."""

    @abc.abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns logits that give these probabilities."""

    @abc.abstractmethod
    def comparable_logits(self, logits: np.ndarray, widest: float) -> np.ndarray:
        """Returns the logits without what probabilities cannot show, and within `widest` of the highest or of zero."""

    @abc.abstractmethod
    def log_odds(self, logits: np.ndarray, class_id: int) -> float:
        """Returns the log-odds of one class, for one image."""

    @abc.abstractmethod
    def predicted_classes(self, probabilities: np.ndarray) -> list[int]:
        """Returns the answer for one image."""

    @abc.abstractmethod
    def suggest_label(self, label: np.ndarray, probabilities: np.ndarray) -> tuple[tuple[int, ...], float]:
        """Returns an image's likeliest classes, and the doubt about its given label, from 0 to 1."""

    def decisions(self, probabilities: Any) -> dict[str, Any]:
        """Returns the `extra_outputs`, each with a boolean for every class. It takes an array or a tensor."""
        return {}

    # Thresholds, and what is stored of a task.

    def with_thresholds(self, thresholds: Sequence[float]) -> Task:
        return dataclasses.replace(self, thresholds=tuple(thresholds))

    def fit_thresholds(self, labels: np.ndarray, probabilities: np.ndarray) -> Task:
        """Returns the task with the thresholds that suit these examples."""
        return self

    def at_temperature(self, temperature: float) -> Task:
        """Returns the task that gives the same answers once the logits are divided by `temperature`."""
        return self

    def as_settings(self) -> dict[str, Any]:
        """Returns the settings that select this kind of task."""
        return {self.setting: True} if self.setting else {}

    def describe(self, num_classes: int) -> dict[str, Any]:
        """Returns its entries in an export's description."""
        return self.as_settings()

    # Metrics of a whole set, in NumPy.

    @abc.abstractmethod
    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        """Returns the `whole_set_metrics`. `likeliest` has each image's likeliest class."""

    @abc.abstractmethod
    def confidence_and_outcome(self, labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probability of each claim that the model makes, and whether it is true."""

    @abc.abstractmethod
    def expected_logit_sum(self, labels: np.ndarray, logits: np.ndarray, doubt: float) -> float:
        """Returns the sum of the logits times their targets, where each label is wrong with the chance `doubt`."""

    @abc.abstractmethod
    def chance_loss(self, num_classes: int) -> float:
        """Returns the loss of a model that knows nothing."""

    @abc.abstractmethod
    def headline(self, metrics: Mapping[str, float], num_classes: int) -> str:
        """Returns an evaluation's main figures, for the terminal."""

    # In TensorFlow.

    @abc.abstractmethod
    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the probabilities."""

    @abc.abstractmethod
    def activation_layer(self, name: str) -> Any:
        """Returns `activation` as a stock Keras layer."""

    @abc.abstractmethod
    def ensemble_logits(self, member_logits: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the logits of the members' mean probabilities."""

    @abc.abstractmethod
    def class_scores(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns, for each class, the number that Grad-CAM explains."""

    @abc.abstractmethod
    def training_loss(self, options: LossOptions, class_weights: Sequence[float] = ()) -> PerExample:
        """Returns the loss that is minimised."""

    @abc.abstractmethod
    def eval_metrics(self) -> dict[str, PerExample]:
        """Returns top_1_accuracy, top_5_accuracy and loss."""

    @abc.abstractmethod
    def log_probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the log-probability of every outcome, over which the distillation loss sums."""

    @abc.abstractmethod
    def pseudo_labels(self, logits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Returns a teacher's answers as labels of the same type as `like`."""

    def summarize_examples(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns a row for each example: its (first) class, the likeliest class, and that one's softmax."""
        true_ids = labels if labels.dtype.is_integer else tf.argmax(labels, 1, tf.int32)
        predicted_ids = tf.argmax(logits, 1, tf.int32)
        confidence = tf.reduce_max(tf.nn.softmax(logits), 1)
        return tf.stack([tf.cast(true_ids, tf.float32), tf.cast(predicted_ids, tf.float32), confidence], 1)
