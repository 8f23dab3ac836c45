"""A job's input functions: images through the pipeline, or kept features while layers are frozen."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from resnet import kept_features
from resnet.common import console, machine
from resnet.common.specs import InputContext, InputFn
from resnet.imagenet_input import ImageNetInput
from resnet.job import Job
from resnet.kept_features import KeptFeatures


class JobInput:
    """Each `between_batches` is called during a long preparation, and may raise to end it."""

    def __init__(self, job: Job) -> None:
        self._job, self._params = job, job.params
        self._budget = machine.MemoryBudget(self._params.cache_memory_mb * 2**20 if self._params.use_cache else 0)
        self._kept: dict[str, KeptFeatures | None] = {}

    def _pipeline(self, split: str) -> ImageNetInput:
        job = self._job
        calls = self._params.num_parallel_calls
        return ImageNetInput(job.require_data().split(split), job.label_map, self._params, self._budget, calls)

    @functools.cached_property
    def _train(self) -> ImageNetInput:
        return self._pipeline("train")

    @functools.cached_property
    def _eval(self) -> ImageNetInput:
        return self._pipeline(self._params.eval_split)

    @property
    def eval_count(self) -> int:
        return min(self._params.num_eval_images, self._eval.split.count)

    def _is_frozen(self, phase: int) -> bool:
        return self._job.classifier.plans[phase].frozen

    def _keep(self, source: ImageNetInput, count: int, between_batches: Callable[[], None]) -> KeptFeatures | None:
        def frozen_layers(batches: Iterable[Any]) -> Iterator[tuple[np.ndarray, Any]]:
            for result in job.estimator.predict(batches, job.classifier.frozen_output):
                between_batches()
                yield result

        job, split = self._job, source.split
        if split.name not in self._kept:
            shape = (job.classifier.kept_size,)
            size = kept_features.size_in_bytes(count, shape)
            self._kept[split.name] = None
            if not (self._params.use_cache and split.shards and split.counted and job.devices.is_one_process):
                return None
            if self._budget.take(size):
                batch_size = self._params.eval_batch_size
                with job.stopwatch.timing("frozen layers"):
                    self._kept[split.name] = KeptFeatures(source, count, shape, batch_size, frozen_layers)
            else:
                console.notice(
                    f"The frozen layers' output for the {split.name} split ({size / 2**20:,.0f} MiB) does not fit "
                    "cache_memory_mb, so it is computed on every pass. freeze=backbone needs far less."
                )
        return self._kept[split.name]

    def training(self, context: InputContext) -> tf.data.Dataset:
        plan = self._job.classifier.plans[context.phase]
        if not plan.augmented and (kept := self._kept.get("train")):
            return kept.training(context, self._params.seed)
        return self._train.training(context, plan.augmented, plan.image_size)

    def prepare_training(self, phase: int, between_batches: Callable[[], None]) -> None:
        """Computes what can be kept for `phase`. The input function itself may not run the model."""
        if not self._is_frozen(phase):
            self._kept.clear()
        elif not self._params.augment_while_frozen:
            self._keep(self._train, self._train.split.count, between_batches)

    def evaluation(
        self, repeated: bool, phase: int | None = None, between_batches: Callable[[], None] = lambda: None
    ) -> InputFn:
        """`repeated` says that caching pays; `phase` is the training phase, if the weights are being trained."""
        is_traced = self._kept.get("train") is not None  # Then keeping spares a trace of the whole network.
        frozen = (repeated or is_traced) and phase is not None and self._is_frozen(phase)
        if frozen and not self._params.eval_flip and (kept := self._keep(self._eval, self.eval_count, between_batches)):
            return kept.evaluation
        limit = self._params.num_eval_images if "num_eval_images" in self._job.settings.given else None
        return lambda context: self._eval.evaluation(context, limit, cache=repeated)
