"""Training on a teacher's answers (Hinton et al., 2015). The teacher runs inside the step, on the student's crops."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from resnet.catalog import sizes
from resnet.common.estimator.specs import EstimatorSpec, Features
from resnet.common.storage.checkpoints import Arrays
from resnet.models import layer_graph
from resnet.pipeline.features import IMAGES, LABELLED
from resnet.settings.params import Params
from resnet.tasks import classification
from resnet.tasks.classification import Classification
from resnet.training.model_fn import Classifier, in_inference, pixels


def _resize_matrix(before: int, after: int) -> np.ndarray:
    """Returns antialiased bilinear weights along one axis: XLA has no such resize."""
    distances = (np.arange(after)[:, None] + 0.5) * before / after - 0.5 - np.arange(before)
    weights = np.maximum(1 - np.abs(distances) / max(before / after, 1), 0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _resized(images: tf.Tensor, size: sizes.Size) -> tf.Tensor:
    _, height, width, _ = images.shape
    rows, columns = sizes.sides(size)
    images = tf.cast(images, tf.float32)
    if (height, width) == (rows, columns):
        return images
    images = tf.matmul(_resize_matrix(height, rows), tf.reshape(images, [-1, height, width * 3]))
    across = np.kron(_resize_matrix(width, columns).T, np.eye(3, dtype=np.float32))
    images = tf.matmul(tf.reshape(images, [-1, width * 3]), across)
    return tf.reshape(images, [-1, rows, columns, 3])


def kl_divergence(task: Classification, teacher_logits: tf.Tensor, logits: tf.Tensor, temperature: float) -> tf.Tensor:
    """Returns it for each example, times the square that keeps its gradient's size at any temperature."""
    teacher = task.log_probabilities(teacher_logits / temperature)
    student = task.log_probabilities(logits / temperature)
    return temperature**2 * tf.reduce_sum(tf.exp(teacher) * (teacher - student), 1)


def with_teacher(
    spec: EstimatorSpec, student: Params, teacher: Classifier, weights: Arrays, class_ids: Sequence[int]
) -> EstimatorSpec:
    """Returns the spec with the distillation loss. `class_ids` has the teacher's class for each of the student's.

    Call it in the engine's scope. The teacher's variables are in no checkpoint.
    """
    task = classification.required(student.task)
    variables = layer_graph.named_variables(teacher.network.model.layers)
    for name, variable in variables.items():
        variable.assign(weights[name])

    def distillation_loss(
        features: Features, labels: tf.Tensor, logits: tf.Tensor, losses: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        crops = teacher.normalized({IMAGES: _resized(pixels(features), teacher.params.image_size)})
        teacher_logits = tf.gather(in_inference(teacher.network.model, crops), list(class_ids), axis=1)
        has_label = features.get(LABELLED, tf.ones_like(losses, tf.bool))
        label_weight = (1 - student.teacher_weight) * tf.cast(has_label, tf.float32)
        divergence = kl_divergence(task, teacher_logits, logits, student.teacher_temperature)
        keeps_label = has_label if labels.shape.rank == 1 else has_label[:, None]
        labels = tf.where(keeps_label, labels, task.pseudo_labels(teacher_logits, like=labels))
        return labels, label_weight * tf.reshape(losses, [-1]) + (1 - label_weight) * divergence

    unsaved = {f"teacher/{name}": variable for name, variable in variables.items()}
    return dataclasses.replace(spec, distillation_loss=distillation_loss, unsaved={**spec.unsaved, **unsaved})
