"""A run's input functions: images through the pipeline, or cached features while layers are frozen."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from resnet.common.base import console, machine
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import InputContext, InputFn, elements_of
from resnet.datasets.data_set import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import cached_features
from resnet.pipeline.cached_features import CachedFeatures, Rows
from resnet.pipeline.features import POSITION
from resnet.settings import phases
from resnet.settings.resolution import Settings
from resnet.training.model_fn import Classifier

_FLOAT_BYTES = 4


class SplitOutputs(NamedTuple):
    labels: np.ndarray
    logits: np.ndarray
    embeddings: np.ndarray


class Inputs:
    """Each `between_batches` is called during a long preparation, and may raise to end it.

    `shared_features` holds the frozen layers' output by shard, for the runs of other folds.
    """

    def __init__(
        self,
        settings: Settings,
        data: DataSet,
        classifier: Classifier,
        executor: Executor,
        stopwatch: Stopwatch,
        shared_features: dict[str, Rows] | None = None,
    ) -> None:
        params = settings.params
        self.data = data
        self.classifier = classifier
        self.executor = executor
        self._params = params
        self._phases = phases.of(params)
        self._stopwatch = stopwatch
        self._shared_features = shared_features
        self._eval_limit = settings.given.get("num_eval_images")
        self._budget = machine.MemoryBudget(params.cache_memory_mb * 2**20 if params.use_cache else 0)
        self._cached: dict[str, CachedFeatures | None] = {}  # By split. None for one that does not fit.

    @functools.cached_property
    def _train_input(self) -> ImageNetInput:
        return ImageNetInput(self.data.for_training, self._params, self._budget)

    @functools.cached_property
    def _eval_input(self) -> ImageNetInput:
        return ImageNetInput(self.data.split(self._params.eval_split), self._params, self._budget)

    @property
    def eval_count(self) -> int:
        return min(self._params.num_eval_images, self._eval_input.split.count)

    def _frozen_output(self, source: ImageNetInput, count: int, between_batches: Callable[[], None]) -> Rows:
        """Returns the frozen layers' output for the first `count` images, with their labels."""

        def frozen_layers(features: Any) -> np.ndarray:
            between_batches()
            return self.executor.predict(features, self.classifier.frozen_output)

        def compute(part: Split) -> Rows:
            images = source if part is source.split else ImageNetInput(part, self._params)
            return cached_features.computed(images, min(count, part.count), self._params.eval_batch_size, frozen_layers)

        with self._stopwatch.timing("frozen layers"):
            if self._shared_features is None:
                return compute(source.split)
            return cached_features.through(self._shared_features, source.split, compute)

    def _cache(self, source: ImageNetInput, count: int, between_batches: Callable[[], None]) -> CachedFeatures | None:
        """Returns a split's cached features, computing them the first time; None if they cannot be cached."""
        split = source.split
        is_alone = self.executor.engine.devices.is_one_process
        if split.name in self._cached or not (self._params.use_cache and split.shards and split.counted and is_alone):
            return self._cached.get(split.name)
        copies = 1 if self._shared_features is None else 2
        size = _FLOAT_BYTES * count * self.classifier.cached_size * copies
        self._cached[split.name] = None
        if self._budget.take(size):
            self._cached[split.name] = CachedFeatures(split, self._frozen_output(source, count, between_batches))
        else:
            console.notice(
                f"The frozen layers' output for the {split.name} split ({size / 2**20:,.0f} MiB) does not "
                "fit cache_memory_mb, so it is computed on every pass. freeze=backbone needs far less."
            )
        return self._cached[split.name]

    def training(self, context: InputContext) -> tf.data.Dataset:
        phase = self._phases[context.phase]
        cached = self._cached.get("train")
        if cached and not phase.augmented:
            return cached.training(context, self._params.seed)
        return self._train_input.training(context, phase.augmented, phase.image_size)

    def prepare_training(self, phase: int, between_batches: Callable[[], None]) -> None:
        """Computes what can be cached for `phase`. The input function itself may not run the model."""
        if not self._phases[phase].frozen:
            self._cached.clear()
        elif not (self._params.augment_while_frozen or self._params.teacher):  # A teacher needs the images.
            self._cache(self._train_input, self._train_input.split.count, between_batches)

    def evaluation(
        self, repeated: bool, phase: int | None = None, between_batches: Callable[[], None] = lambda: None
    ) -> InputFn:
        """Returns the evaluation's input. `repeated` says that caching pays; `phase` is that of training, if any."""
        trains_on_cache = self._cached.get("train") is not None  # Then caching spares a trace of the whole network.
        is_frozen = phase is not None and self._phases[phase].frozen
        if (repeated or trains_on_cache) and is_frozen and not self._params.eval_flip:
            cached = self._cache(self._eval_input, self.eval_count, between_batches)
            if cached:
                return cached.evaluation
        return lambda context: self._eval_input.evaluation(context, self._eval_limit, cache=repeated)

    def _centre_crops(self, name: str, most: int, in_order: bool) -> tf.data.Dataset:
        """Returns batches of a whole split; or of about `most` images, in order or drawn as for training."""
        split = self.data.split(name)
        context = InputContext(self._params.eval_batch_size)
        images = ImageNetInput(split, self._params)
        cached = self._cached.get(name)
        if split.count <= most:
            return (cached or images).evaluation(context)
        if in_order:
            return images.evaluation(context, most)
        drawn = cached.training(context, self._params.seed) if cached else images.training(context, augment=False)
        return drawn.take(max(most // context.batch_size, 1))

    def outputs(self, name: str, most: int, embeds: bool = True) -> SplitOutputs:
        """Returns what the network makes of a split's centre crops, or of `most` of them.

        Without `embeds` there are no embeddings, and those `most` are the first.
        """
        labels = []
        rows = []
        count = min(self.data.split(name).count, most)
        with console.Progress(f"Features, {name} split", count, "images") as progress:
            for features, batch_labels, *_ in elements_of(self._centre_crops(name, most, in_order=not embeds)):
                features.pop(POSITION, None)
                labels.append(batch_labels.numpy())
                rows.append(self.executor.predict(features, self.classifier.with_embeddings if embeds else None))
                progress.advance(len(batch_labels))
        logits, embeddings = np.split(np.concatenate(rows), [self._params.num_label_classes], 1)
        return SplitOutputs(np.concatenate(labels), logits, embeddings)
