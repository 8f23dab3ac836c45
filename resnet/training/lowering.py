"""A recipe's steps as the JAX engine runs them, with no data and no device: for compilers and benchmarks."""

from typing import Any

import tensorflow as tf

from resnet.catalog import sizes
from resnet.common.engines.jax_engine.lowering import Lowered
from resnet.common.engines.jax_engine.program import Program
from resnet.pipeline.features import IMAGES, POSITION, TRANSPOSED_IMAGES
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier, run_config


class Steps:
    """The training step is of the largest images and the most trained layers, and of one part where it accumulates."""

    def __init__(self, params: Params, replicas: int) -> None:
        self._params, self._replicas, self.spec = params, replicas, Classifier(params).model_fn()
        self.lowered = Lowered(self.spec, run_config(params, "TPU"), replicas)
        reached = max(index for index, one in enumerate(self.spec.passes) if one.first_step < params.train_steps)
        self.lowered.enter(reached, None)

    def _images(self, count: int, size: sizes.Size) -> dict[str, tf.TensorSpec]:
        if self._params.transpose_input:
            return {TRANSPOSED_IMAGES: tf.TensorSpec((*sizes.shape(size), count), tf.uint8)}
        return {IMAGES: tf.TensorSpec((count, *sizes.shape(size)), tf.uint8)}

    @property
    def batch(self) -> tuple[Any, tf.TensorSpec]:
        """Of one replica, in training."""
        params = self._params
        count = params.train_batch_size // params.grad_accum_steps // self._replicas
        images = self._images(count, max(phase.image_size for phase in phases.of(params)))
        has_shares = params.mixup_alpha or params.cutmix_alpha or params.task.has_label_rows
        labels = tf.TensorSpec((count, params.num_label_classes)) if has_shares else tf.TensorSpec((count,), tf.int32)
        return images | {POSITION: tf.TensorSpec((), tf.int64)}, labels

    def training(self) -> Program:
        return self.lowered.training(self.batch)

    def evaluation(self) -> Program:
        count = -(-self._params.eval_batch_size // self._replicas)
        return self.lowered.inference(self.spec.infer, self._images(count, self._params.image_size))

    @property
    def weight_bytes(self) -> int:
        return sum(4 * variable.shape.num_elements() for variable in self.spec.variables.values())

    def flops(self) -> float:
        """Of one replica's training program. It is traced, and not lowered."""
        self.lowered.traced(self.lowered.on_a_batch, self.batch)
        return self.lowered.step.flops / self._replicas / self._params.grad_accum_steps
