"""The interface of a kind of task. A new kind is one subclass, and one row of `kinds.TASKS`."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from resnet.common.base.runtime import tf
from resnet.tasks.operating_point import OperatingPoint

Scores = dict[str, float | None]  # None for a metric that is not defined on these examples.
Truth = Sequence[Any]  # What an image is known to be: the ids of its classes, or its numbers.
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

    In every array the last axis is that of the network's outputs, which are called classes whatever they stand for, as
    their activation is called probabilities. `thresholds` is empty until it is fitted, and for a task without any.
    """

    thresholds: tuple[float, ...] = ()
    operating_points: tuple[OperatingPoint, ...] = ()

    name: ClassVar[str]
    setting: ClassVar[str]  # The boolean setting that selects it, and its key in an export's description.
    main_metric: ClassVar[str]  # The default of early_stopping_metric.
    whole_set_metrics: ClassVar[tuple[str, ...]]  # The keys of `scores`.
    quality_metric: ClassVar[str]  # It is 1 for a perfect model.
    train_metric_name: ClassVar[str]  # The column of `train_metric` in the logs.
    output_name: ClassVar[str]  # Of the activation, in the exports.
    has_classes: ClassVar[bool] = False
    fewest_outputs: ClassVar[int] = 1
    refused_settings: ClassVar[tuple[str, ...]] = ()
    fine_tuning_label_smoothing: ClassVar[float] = 0.0
    has_label_rows: ClassVar[bool] = False  # Whether a label is a row with a value for each class, and not one id.
    has_thresholds: ClassVar[bool] = False
    needs_all_probabilities: ClassVar[bool] = False  # Whether `scores` does, however large the set.
    extra_outputs: ClassVar[tuple[str, ...]] = ()  # The keys of `decisions`, and so columns of predictions.csv.

    @classmethod
    def from_settings(cls, value_of: Callable[[str], Any]) -> Task:
        """Returns the task of which `as_settings` gave these values."""
        return cls()

    # Labels.

    @abc.abstractmethod
    def labels(self, class_ids: Sequence[Truth], num_classes: int) -> np.ndarray:
        """Returns the labels of images that have these classes."""

    @abc.abstractmethod
    def look_up_labels(self, class_ids: Sequence[Truth], rows: tf.Tensor, num_classes: int) -> tf.Tensor:
        """Returns `labels(class_ids)[rows]` in TensorFlow. A row out of range is an error."""

    @abc.abstractmethod
    def targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns the probabilities that a perfect model would give."""

    @abc.abstractmethod
    def caption(self, label: np.ndarray, class_names: Sequence[str]) -> str:
        """Returns a training image's label in words. Mixup and CutMix may have blended it."""

    @abc.abstractmethod
    def target_logits(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Returns the logits to which a head is fitted by least squares."""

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
    def answer(self, probabilities: np.ndarray) -> Truth:
        """Returns what the model says of one image."""

    def first_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns, for each image, the one class that stands for its answer."""
        return np.asarray(probabilities.argmax(-1))

    @abc.abstractmethod
    def error(self, truth: Truth, answer: Truth) -> float:
        """Returns how wrong one image's answer is, with 0 for a perfect one."""

    @abc.abstractmethod
    def describe_error(self, total: float, count: int) -> str:
        """Returns a sentence on so many images, whose `error` has this sum."""

    @abc.abstractmethod
    def in_words(self, probabilities: np.ndarray, class_names: Sequence[str]) -> str:
        """Returns one image's answer, for the terminal."""

    def decisions(self, probabilities: Any) -> dict[str, Any]:
        """Returns the `extra_outputs`, each with a boolean for every class. It takes an array or a tensor."""
        return {}

    # Thresholds, and what is stored of a task.

    def with_thresholds(self, thresholds: Sequence[float]) -> Task:
        return dataclasses.replace(self, thresholds=tuple(thresholds))

    def with_operating_points(self, points: Sequence[OperatingPoint]) -> Task:
        return dataclasses.replace(self, operating_points=tuple(points))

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
        points = [dataclasses.asdict(point) for point in self.operating_points]
        return self.as_settings() | ({"operating_points": points} if points else {})

    # Metrics of a whole set, in NumPy.

    @abc.abstractmethod
    def scores(self, labels: np.ndarray, likeliest: np.ndarray, probabilities: np.ndarray | None) -> Scores:
        """Returns the `whole_set_metrics`. `likeliest` is `first_classes`."""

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
        """Returns the metrics that are means over the examples, with `loss` among them."""

    @abc.abstractmethod
    def train_metric(self) -> PerExample:
        """Returns the metric whose mean training logs beside the loss."""

    def first_classes_in_graph(self, probabilities: tf.Tensor) -> tf.Tensor:
        """Returns `first_classes` in TensorFlow."""
        return tf.argmax(probabilities, axis=1)

    def summarize_examples(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns a row for each example: its (first) class, the likeliest class, and that one's softmax."""
        true_ids = labels if labels.dtype.is_integer else tf.argmax(labels, 1, tf.int32)
        predicted_ids = tf.argmax(logits, 1, tf.int32)
        confidence = tf.reduce_max(tf.nn.softmax(logits), 1)
        return tf.stack([tf.cast(true_ids, tf.float32), tf.cast(predicted_ids, tf.float32), confidence], 1)
