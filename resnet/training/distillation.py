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
from resnet.training.model_fn import Classifier, in_inference, pixels


@dataclasses.dataclass(frozen=True)
class Teacher:
    """`classes` has its class for each of the student's."""

    params: Params
    arrays: Arrays
    classes: Sequence[int]


def _resizing(before: int, after: int) -> np.ndarray:
    """Antialiased bilinear weights along one axis, as a matrix: XLA has no such resize."""
    distances = (np.arange(after)[:, None] + 0.5) * before / after - 0.5 - np.arange(before)
    weights = np.maximum(1 - np.abs(distances) / max(before / after, 1), 0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _resized(images: tf.Tensor, size: sizes.Size) -> tf.Tensor:
    (_, height, width, _), (rows, columns), images = images.shape, sizes.sides(size), tf.cast(images, tf.float32)
    if (height, width) == (rows, columns):
        return images
    images = tf.matmul(_resizing(height, rows), tf.reshape(images, [-1, height, width * 3]))
    across = np.kron(_resizing(width, columns).T, np.eye(3, dtype=np.float32))
    return tf.reshape(tf.matmul(tf.reshape(images, [-1, width * 3]), across), [-1, rows, columns, 3])


def divergence(taught: tf.Tensor, logits: tf.Tensor, temperature: float, has_tags: bool) -> tf.Tensor:
    """Kullback and Leibler's, for each example, times the square that keeps its gradient's size at any temperature."""
    both = [one / temperature for one in (taught, logits)]
    theirs, ours = (tf.math.log_sigmoid(tf.concat([x, -x], 1)) if has_tags else tf.nn.log_softmax(x) for x in both)
    return temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - ours), 1)


def taught(spec: EstimatorSpec, student: Params, teacher: Teacher) -> EstimatorSpec:
    """Call it in the engine's scope. The teacher's variables are in no checkpoint."""
    classifier = Classifier(teacher.params)
    variables = layer_graph.named_variables(classifier.network.model.layers)
    for name, variable in variables.items():
        variable.assign(teacher.arrays[name])

    def distillation_loss(
        features: Features, labels: tf.Tensor, logits: tf.Tensor, losses: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        crops = classifier.normalized({IMAGES: _resized(pixels(features), teacher.params.image_size)})
        answers = tf.gather(in_inference(classifier.network.model, crops), list(teacher.classes), axis=1)
        has_label = features.get(LABELLED, tf.ones_like(losses, tf.bool))
        share = (1 - student.teacher_weight) * tf.cast(has_label, tf.float32)
        distance = divergence(answers, logits, student.teacher_temperature, student.multi_label)
        if labels.dtype.is_integer:
            labels = tf.where(has_label, labels, tf.argmax(answers, 1, labels.dtype))
        else:
            guesses = tf.cast(answers > 0, tf.float32) if student.multi_label else tf.nn.softmax(answers)
            labels = tf.where(has_label[:, None], labels, guesses)
        return labels, share * tf.reshape(losses, [-1]) + (1 - share) * distance

    unsaved = {f"teacher/{name}": variable for name, variable in variables.items()}
    return dataclasses.replace(spec, distillation_loss=distillation_loss, unsaved={**spec.unsaved, **unsaved})
