"""Losses and metrics, one value for each example. Labels are class ids, or each class's share or presence."""

from collections.abc import Sequence

import tensorflow as tf

from resnet.common.estimator.specs import PerExample
from resnet.settings.params import Params


def _shares(labels: tf.Tensor, classes: int) -> tf.Tensor:
    return tf.one_hot(labels, classes) if labels.dtype.is_integer else labels


def _smoothed(labels: tf.Tensor, classes: int, smoothing: float) -> tf.Tensor:
    return _shares(labels, classes) * (1.0 - smoothing) + smoothing / classes


def top_k_hits(k: int) -> PerExample:
    def hits(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        ids = labels if labels.dtype.is_integer else tf.argmax(labels, 1, tf.int32)
        # Ties go to the lower class, as in predictions; tf.math.in_top_k would call an all-equal output right.
        # top_k would sort, with shapes that are not static. A NaN is ahead of everything, and so never right.
        classes = tf.range(logits.shape[-1], dtype=ids.dtype)
        true = tf.reduce_sum(tf.where(tf.equal(classes, ids[:, None]), logits, 0.0), 1, keepdims=True)
        ahead = ~((logits < true) | (tf.equal(logits, true) & (classes >= ids[:, None])))
        return tf.cast(tf.reduce_sum(tf.cast(ahead, tf.int32), 1) < min(k, logits.shape[-1]), tf.float32)

    return hits


def tag_hits(k: int) -> PerExample:
    """Whether one of the `k` likeliest tags is the image's; or for an image with none, whether none is likely."""

    def hits(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        best_true = tf.argmax(tf.where(labels > 0, logits, logits.dtype.min), 1, tf.int32)
        has_none, none_likely = tf.reduce_max(labels, 1) <= 0, tf.cast(tf.reduce_max(logits, 1) < 0, tf.float32)
        return tf.where(has_none, none_likely, top_k_hits(k)(best_true, logits))

    return hits


def tag_loss(smoothing: float, weights: Sequence[float] = ()) -> PerExample:
    """The sum over the tags. A weight is that of a tag's presence, against its absence."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        targets, factors = labels * (1.0 - smoothing) + smoothing / 2, tf.constant(weights or 1.0, tf.float32)
        return tf.reduce_sum(factors * targets * tf.nn.softplus(-logits) + (1 - targets) * tf.nn.softplus(logits), 1)

    return loss


def answer(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The class, or the first tag; the likeliest class, and its probability among the classes."""
    labels = labels if labels.dtype.is_integer else tf.argmax(labels, 1, tf.int32)
    ids = (tf.cast(ids, tf.float32) for ids in (labels, tf.argmax(logits, 1, tf.int32)))
    return tf.stack([*ids, tf.reduce_max(tf.nn.softmax(logits), 1)], 1)


def cross_entropy(smoothing: float) -> PerExample:
    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax_cross_entropy_with_logits(_smoothed(labels, logits.shape[-1], smoothing), logits)

    return loss


def eval_metrics(params: Params) -> dict[str, PerExample]:
    if params.multi_label:
        return {"top_1_accuracy": tag_hits(1), "top_5_accuracy": tag_hits(5), "loss": tag_loss(0.0)}
    return {"top_1_accuracy": top_k_hits(1), "top_5_accuracy": top_k_hits(5), "loss": cross_entropy(0.0)}


def binary_cross_entropy(smoothing: float, threshold: float | None) -> PerExample:
    """The mean over the classes, as in timm. With a threshold, each class above it counts as wholly present."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        targets = _smoothed(labels, logits.shape[-1], smoothing)
        if threshold is not None:
            targets = tf.cast(targets > threshold, tf.float32)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)

    return loss


def for_training(params: Params, class_weights: Sequence[float] = ()) -> PerExample:
    if params.multi_label:
        return tag_loss(params.label_smoothing, class_weights)
    plain = cross_entropy(params.label_smoothing)
    if params.loss == "binary_cross_entropy":
        plain = binary_cross_entropy(params.label_smoothing, params.bce_target_threshold)

    def weighted(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        weights = tf.reduce_sum(_shares(labels, len(class_weights)) * tf.constant(class_weights, tf.float32), axis=1)
        return weights * plain(labels, logits)

    return weighted if class_weights else plain
