"""Fine-tunes pretrained weights on some of a split's images, each with a target of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.catalog.head import is_head_variable
from resnet.common.base import runtime
from resnet.common.base.waiting import StopRequest
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.training import LoopHook
from resnet.common.hooks.saving import CheckpointHook
from resnet.common.storage import checkpoints
from resnet.common.storage.checkpoints import Arrays, CheckpointFolder
from resnet.datasets.tfrecords.records import Split
from resnet.imagenet_input import ImageNetInput
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier, build_executor


@dataclasses.dataclass(frozen=True)
class _SomeRows(Split):
    """The images of a split that `is_kept` marks. Each one's label is its row."""

    is_kept: Sequence[bool] = ()

    def sources(self) -> tf.data.Dataset:
        starts = np.cumsum([0, *(shard.count or 0 for shard in self.shards[:-1])], dtype=np.int64)
        is_kept = tf.constant(self.is_kept)

        def kept(start: tf.Tensor, source: tf.data.Dataset) -> tf.data.Dataset:
            return source.enumerate(start).filter(lambda row, _: is_kept[row])

        return tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(starts), super().sources()).map(kept)

    def parse(self, record: Any) -> tuple[tf.Tensor, tf.Tensor]:
        row, stored = record
        image, _ = super().parse(stored)
        return image, row


class _InputWithTargets(ImageNetInput):
    def __init__(self, split: Split, rows: np.ndarray, targets: np.ndarray, params: Params) -> None:
        is_kept = np.isin(np.arange(split.count), rows).tolist()
        fields: dict[str, Any] = dict(vars(split), count=len(rows))
        super().__init__(_SomeRows(**fields, is_kept=is_kept), params)
        self._targets_by_row = np.zeros((split.count, targets.shape[1]), np.float32)
        self._targets_by_row[rows] = targets

    def _targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._targets_by_row, labels)


def can_take_rows_of(split: Split) -> bool:
    return split.counted and not split.is_stream


@dataclasses.dataclass(frozen=True)
class Trainer:
    """`params` are the recipe, and `arrays` the weights that each training starts from."""

    params: Params
    arrays: Arrays
    split: Split
    engine: Engine
    stop_request: StopRequest

    def backbone_after(self, rows: np.ndarray, targets: np.ndarray, folder: str, hook: LoopHook) -> Arrays:
        """Returns the backbone's weights after training on those rows. It resumes from the checkpoint in `folder`."""
        params = self.params
        with runtime.on_this_cpu():
            classifier = Classifier(params)
        executor = build_executor(classifier, self.engine)
        executor.load_weights(self.arrays, skip=list(filter(is_head_variable, executor.spec.variables)))
        images = _InputWithTargets(self.split, rows, targets, params)
        [size] = params.training_sizes
        saved = CheckpointFolder(folder)
        saver = CheckpointHook(
            lambda checkpoint: saved.save(checkpoint, keep=1), (), params.save_checkpoints_secs, self.stop_request
        )
        training = executor.train(
            lambda context: images.training(context, image_size=size),
            params.train_steps,
            [saver, hook],
            saved.load_newest(),
        )
        weights = checkpoints.model_weights(training.snapshot().arrays, averaged=False)
        return {name: array for name, array in weights.items() if not is_head_variable(name)}
