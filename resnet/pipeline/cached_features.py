"""Computes the output of frozen layers once for a split, and feeds it in place of the images."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console
from resnet.common.estimator.specs import InputContext
from resnet.datasets.tfrecords.records import Split
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import data_order
from resnet.pipeline.features import CACHED, POSITION

Rows = tuple[np.ndarray, np.ndarray]  # Features and labels.
FrozenLayers = Callable[[Any], np.ndarray]


def computed(source: ImageNetInput, count: int, batch_size: int, frozen_layers: FrozenLayers) -> Rows:
    """Of the first `count` examples, in file order."""
    columns: list[np.ndarray] = []
    done = 0
    with console.Progress(f"Frozen layers, {source.split.name} split", count, "images") as progress:
        for features, labels, _ in source.evaluation(InputContext(batch_size), count):
            parts, rows = (frozen_layers(features), labels.numpy()), slice(done, done := done + len(labels))
            columns = columns or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[rows] = part
            progress.advance(len(labels))
    return columns[0], columns[1]


def through(known: dict[str, Rows], split: Split, compute: Callable[[Split], Rows]) -> Rows:
    """For runs that have the same frozen layers and shards in common. `known` is by shard, and gets what it lacks."""
    if missing := [shard for shard in split.shards if shard.path not in known]:
        ends = list(itertools.accumulate(shard.count or 0 for shard in missing))
        pieces = (
            np.split(one, ends[:-1]) for one in compute(dataclasses.replace(split, shards=missing, count=ends[-1]))
        )
        known |= {shard.path: (features, labels) for shard, features, labels in zip(missing, *pieces, strict=True)}
    features, labels = map(np.concatenate, zip(*(known[shard.path] for shard in split.shards), strict=True))
    return features, labels


class CachedFeatures:
    def __init__(self, split: Split, rows: Rows) -> None:
        self._split, (self._features, self._labels) = split, rows

    def _batch(self, rows: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        # A Python function, since a tensor would be a second copy of all the features.
        both = self._features, self._labels
        types = [tf.as_dtype(one.dtype) for one in both]
        found = tf.numpy_function(lambda rows: [one[rows] for one in both], [rows], types, stateful=False)
        features, labels = (tf.ensure_shape(x, rows.shape + one.shape[1:]) for x, one in zip(found, both, strict=True))
        return {CACHED: features}, labels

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
