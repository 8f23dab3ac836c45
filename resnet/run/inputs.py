"""A run's input functions: images through the pipeline, or cached features while layers are frozen."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console, machine
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import InputContext, InputFn, until_the_end
from resnet.datasets.discovery import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import cached_features
from resnet.pipeline.cached_features import CachedFeatures, Rows
from resnet.pipeline.features import POSITION
from resnet.settings import phases
from resnet.settings.resolution import Settings
from resnet.training.model_fn import Classifier


class Inputs:
    """Each `between_batches` is called during a long preparation, and may raise to end it.

    `shared` holds the frozen layers' output by shard, for the runs of other folds.
    """

    def __init__(
        self,
        settings: Settings,
        data: DataSet,
        classifier: Classifier,
        estimator: Executor,
        stopwatch: Stopwatch,
        shared: dict[str, Rows] | None = None,
    ) -> None:
        self._shared = shared
        self._params, self.data, self._phases = settings.params, data, phases.of(settings.params)
        self.classifier, self.estimator, self._stopwatch = classifier, estimator, stopwatch
        self._eval_limit = settings.given.get("num_eval_images")
        self._budget = machine.MemoryBudget(self._params.cache_memory_mb * 2**20 if self._params.use_cache else 0)
        self._cached: dict[str, CachedFeatures | None] = {}

    @functools.cached_property
    def _train(self) -> ImageNetInput:
        return ImageNetInput(self.data.for_training, self._params, self._budget)

    @functools.cached_property
    def _eval(self) -> ImageNetInput:
        return ImageNetInput(self.data.split(self._params.eval_split), self._params, self._budget)

    @property
    def eval_count(self) -> int:
        return min(self._params.num_eval_images, self._eval.split.count)

    def _cache(self, source: ImageNetInput, count: int, between_batches: Callable[[], None]) -> CachedFeatures | None:
        def frozen_layers(features: Any) -> np.ndarray:
            between_batches()
            return self.estimator.predict(features, self.classifier.frozen_output)

        def compute(part: Split) -> Rows:
            own = source if part is split else ImageNetInput(part, self._params)
            return cached_features.computed(own, min(count, part.count), self._params.eval_batch_size, frozen_layers)

        split, shared = source.split, self._shared
        size = self.classifier.cached_size * (1 if shared is None else 2)
        can_cache = self._params.use_cache and split.shards and split.counted
        if split.name not in self._cached and can_cache and self.estimator.engine.devices.is_one_process:
            self._cached[split.name] = None
            if self._budget.take(4 * count * size):
                with self._stopwatch.timing("frozen layers"):
                    rows = compute(split) if shared is None else cached_features.through(shared, split, compute)
                    self._cached[split.name] = CachedFeatures(split, rows)
            else:
                console.notice(
                    f"The frozen layers' output for the {split.name} split ({count * size / 2**18:,.0f} MiB) does not "
                    "fit cache_memory_mb, so it is computed on every pass. freeze=backbone needs far less."
                )
        return self._cached.get(split.name)

    def training(self, context: InputContext) -> tf.data.Dataset:
        phase = self._phases[context.phase]
        if not phase.augmented and (cached := self._cached.get("train")):
            return cached.training(context, self._params.seed)
        return self._train.training(context, phase.augmented, phase.image_size)

    def prepare_training(self, phase: int, between_batches: Callable[[], None]) -> None:
        """Computes what can be cached for `phase`. The input function itself may not run the model."""
        if not self._phases[phase].frozen:
            self._cached.clear()
        elif not (self._params.augment_while_frozen or self._params.teacher):  # A teacher needs the images.
            self._cache(self._train, self._train.split.count, between_batches)

    def evaluation(
        self, repeated: bool, phase: int | None = None, between_batches: Callable[[], None] = lambda: None
    ) -> InputFn:
        """`repeated` says that caching pays; `phase` is the training phase, if the weights are being trained."""
        is_traced = self._cached.get("train") is not None  # Then caching spares a trace of the whole network.
        is_frozen = phase is not None and self._phases[phase].frozen
        pays = (repeated or is_traced) and is_frozen and not self._params.eval_flip
        if pays and (cached := self._cache(self._eval, self.eval_count, between_batches)):
            return cached.evaluation
        return lambda context: self._eval.evaluation(context, self._eval_limit, cache=repeated)

    def outputs(self, name: str, most: int) -> list[np.ndarray]:
        """The labels, logits and embeddings of a split's centre crops; or of `most`, drawn as for training."""
        split, context = self.data.split(name), InputContext(self._params.eval_batch_size)
        source, cached, found = ImageNetInput(split, self._params), self._cached.get(name), []
        if split.count <= most:
            batches = (cached or source).evaluation(context)
        else:
            drawn = cached.training(context, self._params.seed) if cached else source.training(context, augment=False)
            batches = drawn.take(max(most // context.batch_size, 1))
        with console.Progress(f"Features, {name} split", min(split.count, most), "images") as progress:
            for features, labels, *_ in until_the_end(batches):
                features.pop(POSITION, None)
                found.append((labels.numpy(), self.estimator.predict(features, self.classifier.with_embeddings)))
                progress.advance(len(labels))
        labels, rows = map(np.concatenate, zip(*found, strict=True))
        return [labels, *np.split(rows, [self._params.num_label_classes], 1)]
