"""The input pipelines, `basic` and `optimized`. Both give the same examples in the same order."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from resnet.catalog import sizes
from resnet.common.base.machine import MemoryBudget
from resnet.common.estimator.specs import InputContext, untuned
from resnet.datasets.tfrecords.records import Split
from resnet.pipeline import augmentation, data_order, preprocessing
from resnet.pipeline.features import IMAGES, LABELLED, POSITION, TRANSPOSED_IMAGES
from resnet.settings.params import Params

_PREFETCHED_BATCHES = 2


class ImageNetInput:
    """Makes the datasets of one split. Without a `budget`, nothing is cached."""

    def __init__(self, split: Split, params: Params, budget: MemoryBudget | None = None) -> None:
        self.split, self._params = split, params
        self._optimized = params.input_pipeline == "optimized"
        self._budget = budget if budget and self._optimized and not split.is_stream else MemoryBudget(0)
        self._parallel_calls = params.num_parallel_calls if self._optimized else None
        self._sources: dict[tuple[int, int], tf.data.Dataset] = {}
        self._eval_sets: dict[InputContext, tf.data.Dataset] = {}

    def _cached_sources(self, context: InputContext, split: Split) -> tf.data.Dataset:
        """Caching shard by shard lets part of a large data set be cached, and leaves the order untouched."""
        if (host := (context.host, context.hosts)) not in self._sources:
            granted = tf.data.Dataset.from_tensor_slices([self._budget.take(shard.size) for shard in split.shards])
            sources = tf.data.Dataset.zip(granted, split.sources()).map(
                lambda is_granted, source: tf.cond(is_granted, source.cache, lambda: source)
            )
            self._sources[host] = sources.cache()  # Every epoch must get the same caches.
        return self._sources[host]

    def _parse(self, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        keys = self.split.keys
        parsed = tf.io.parse_single_example(record, keys.features())
        return parsed[keys.image], parsed[keys.label]

    def _parse_either(self, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """With whether it has a label. A bare JPEG file has none, and gets the first in its place."""
        is_bare, first = tf.io.is_jpeg(record), tf.constant(self.split.keys.first_label, tf.int64)
        return *tf.cond(is_bare, lambda: (record, first), lambda: self._parse(record)), ~is_bare

    def _classes(self, labels: tf.Tensor) -> tf.Tensor:
        # On the host, gather fails on a label out of range, which one_hot would turn into a target of zeros.
        class_ids = self.split.tag_sets or [(index,) for index in self.split.classes]
        rows = labels - self.split.keys.first_label
        return self._params.task.look_up_labels(class_ids, rows, self._params.num_label_classes)

    def _features(self, images: tf.Tensor, context: InputContext) -> dict[str, tf.Tensor]:
        if not self._optimized:
            images = tf.cast(images, tf.float32)
        if self._params.transpose_input and context.static_shapes:
            return {TRANSPOSED_IMAGES: tf.transpose(images, [1, 2, 3, 0])}
        return {IMAGES: images}

    def _map(self, dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
        return dataset.map(function, self._parallel_calls, deterministic=True if self._optimized else None)

    def _map_batches(
        self, batches: tf.data.Dataset, function: Callable[..., Any], context: InputContext, mixes: bool = False
    ) -> tf.data.Dataset:
        """One thread transposes or mixes about 5,000 images a second, and one TPU core can take as many."""
        if self._optimized and (mixes or (self._params.transpose_input and context.static_shapes)):
            return batches.map(function, 2 * context.replicas // context.hosts, deterministic=True)
        return batches.map(function)

    def _finish(self, batches: tf.data.Dataset, context: InputContext) -> tf.data.Dataset:
        batches, options = untuned(batches), tf.data.Options()
        options.deterministic = True
        options.threading.max_intra_op_parallelism = 1
        if self._optimized:
            return batches.prefetch(_PREFETCHED_BATCHES * context.replicas // context.hosts).with_options(options)
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        return batches.with_options(options)

    def _constant(self, context: InputContext, size: sizes.Size) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        images = tf.zeros([context.batch_size, *sizes.shape(size)], tf.uint8)
        rows = tf.zeros([context.batch_size], tf.int32)
        labels = self._params.task.look_up_labels([(0,)], rows, self._params.num_label_classes)
        return self._features(images, context), labels

    def training(
        self, context: InputContext, augment: bool = True, image_size: sizes.Size | None = None
    ) -> tf.data.Dataset:
        params = dataclasses.replace(self._params, image_size=image_size or self._params.image_size)
        if not self.split.shards:
            features, labels = self._constant(context, params.image_size)
            position = tf.constant(context.examples_seen, tf.int64)
            return tf.data.Dataset.from_tensors((features | {POSITION: position}, labels)).repeat()
        mixes = augment and bool(params.mixup_alpha or params.cutmix_alpha)
        all_labelled = all(shard.has_labels for shard in self.split.shards)

        def example(position: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, ...]:
            encoded, *labelling = self._parse(record) if all_labelled else self._parse_either(record)
            if not augment:
                return preprocessing.for_evaluation(encoded, params), position, *labelling
            image = preprocessing.for_training(encoded, position, params, self.split.all_jpeg)
            return augmentation.for_image(image, position, params), position, *labelling

        def batch(images: tf.Tensor, positions: tf.Tensor, labels: tf.Tensor, has_label: Any = None) -> tuple[Any, Any]:
            labels, more = self._classes(labels), {POSITION: positions[0]}
            if has_label is not None:
                more[LABELLED] = has_label & tf.reverse(has_label, [0]) if mixes else has_label
            if augment:
                images, labels = augmentation.mixed(images, labels, positions[0], params)
            return self._features(images, context) | more, labels

        read, repeats = functools.partial(self._cached_sources, context), params.repeated_augmentation if augment else 1
        records = data_order.training_stream(self.split, read, params.seed, context, self._optimized, repeats)
        batches = self._map(records, example).batch(context.batch_size, drop_remainder=True)
        return self._finish(self._map_batches(batches, batch, context, mixes), context)

    def _fake_evaluation(self, context: InputContext, limit: int) -> tf.data.Dataset:
        features, labels = self._constant(context, self._params.image_size)
        rows = data_order.evaluation_stream(
            tf.data.Dataset.range(limit), dataclasses.replace(context, static_shapes=True)
        )
        return rows.batch(context.batch_size, drop_remainder=True).map(lambda _, weights: (features, labels, weights))

    def evaluation(self, context: InputContext, limit: int | None = None, cache: bool = False) -> tf.data.Dataset:
        """Every example once, in file order. `cache` keeps the decoded images for the next call, if they fit."""
        if context in self._eval_sets:
            return self._eval_sets[context]
        count = min(limit or self.split.count, self.split.count)
        if not self.split.shards:
            return self._fake_evaluation(context, count)

        def example(record: tf.Tensor, weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            encoded, label = self._parse(record)
            return preprocessing.for_evaluation(encoded, self._params), label, weight

        records = data_order.in_file_order(self.split).take(-1 if limit is None else limit)
        examples = self._map(data_order.evaluation_stream(records, context), example)
        batches = self._map_batches(
            examples.batch(context.batch_size, drop_remainder=context.static_shapes),
            lambda images, labels, weights: (self._features(images, context), self._classes(labels), weights),
            context,
        )
        if cache and self._budget.take(count * math.prod(self._params.image_shape) // context.hosts):
            self._eval_sets[context] = self._finish(batches.cache(), context)
            return self._eval_sets[context]
        return self._finish(batches, context)
