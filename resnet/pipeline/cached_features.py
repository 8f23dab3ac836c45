"""Computes the output of frozen layers once for a split, and feeds it in place of the images."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console
from resnet.common.estimator.specs import InputContext
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import data_order
from resnet.pipeline.features import CACHED, POSITION


class CachedFeatures:
    """The features and classes of the first `count` examples, in file order. Each has `size` float32 values."""

    def __init__(
        self, source: ImageNetInput, count: int, size: int, batch_size: int, frozen_layers: Callable[[Any], np.ndarray]
    ) -> None:
        self._split, done = source.split, 0
        self._features, self._labels = np.empty((count, size), np.float32), np.empty(count, np.int32)
        with console.Progress(f"Frozen layers, {self._split.name} split", count, "images") as progress:
            for features, labels, _ in source.evaluation(InputContext(batch_size), count):
                rows = slice(done, done := done + len(labels))
                self._features[rows], self._labels[rows] = frozen_layers(features), labels
                progress.advance(len(labels))

    def _batch(self, rows: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        # A Python function, since a tensor would be a second copy of all the features.
        features, labels = tf.numpy_function(
            lambda rows: (self._features[rows], self._labels[rows]), [rows], [tf.float32, tf.int32], stateful=False
        )
        return {CACHED: tf.ensure_shape(features, rows.shape + self._features.shape[1:])}, tf.ensure_shape(
            labels, rows.shape
        )

    def training(self, context: InputContext, seed: int) -> tf.data.Dataset:
        """The batches that the records would give: row numbers go through the same shuffles in their place."""
        ends = list(itertools.accumulate((shard.count or 0 for shard in self._split.shards), initial=0))
        spans = tf.data.Dataset.from_tensor_slices((np.array(ends[:-1], np.int64), np.array(ends[1:], np.int64)))
        rows = data_order.training_stream(
            self._split, lambda _: spans.map(tf.data.Dataset.range), seed, context, parallel=False
        )

        def batch(positions: tf.Tensor, rows: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            features, labels = self._batch(rows)
            return features | {POSITION: positions[0]}, labels

        return rows.batch(context.batch_size, drop_remainder=True).map(batch).prefetch(2)

    def evaluation(self, context: InputContext) -> tf.data.Dataset:
        rows = data_order.evaluation_stream(tf.data.Dataset.range(len(self._labels)), context)
        batches = rows.batch(context.batch_size, drop_remainder=context.static_shapes)
        return batches.map(lambda rows, weights: (*self._batch(rows), weights))
