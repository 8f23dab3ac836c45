"""A recipe's steps as the JAX engine runs them, with no data and no device: for compilers and benchmarks."""

import math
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
    """The training step is that of the largest images and the most trained layers, for one micro-batch."""

    def __init__(self, params: Params, replicas: int) -> None:
        self._params = params
        self._replicas = replicas
        self.spec = Classifier(params).model_fn()
        self.lowered = Lowered(self.spec, run_config(params, "TPU"), replicas)
        last_phase = phases.index_at(params, params.train_steps - 1)
        self.lowered.enter(last_phase, None)

    def _image_specs(self, count: int, size: sizes.Size) -> dict[str, tf.TensorSpec]:
        if self._params.transpose_input:
            return {TRANSPOSED_IMAGES: tf.TensorSpec((*sizes.shape(size), count), tf.uint8)}
        return {IMAGES: tf.TensorSpec((count, *sizes.shape(size)), tf.uint8)}

    @property
    def batch(self) -> tuple[Any, tf.TensorSpec]:
        """The specs of one replica's features and labels, in training."""
        params = self._params
        count = params.train_batch_size // params.grad_accum_steps // self._replicas
        largest_size = max(phase.image_size for phase in phases.of(params))
        features = self._image_specs(count, largest_size) | {POSITION: tf.TensorSpec((), tf.int64)}
        if params.mixup_alpha or params.cutmix_alpha or params.task.has_label_rows:
            return features, tf.TensorSpec((count, params.num_label_classes))
        return features, tf.TensorSpec((count,), tf.int32)

    def training(self) -> Program:
        return self.lowered.training(self.batch)

    def evaluation(self) -> Program:
        count = math.ceil(self._params.eval_batch_size / self._replicas)
        return self.lowered.inference(self.spec.infer, self._image_specs(count, self._params.image_size))

    @property
    def weight_bytes(self) -> int:
        return sum(4 * variable.shape.num_elements() for variable in self.spec.variables.values())

    def flops(self) -> float:
        """Returns the FLOPs of one replica's training program, which is traced for that, and not lowered."""
        self.lowered.traced(self.lowered.on_a_batch, self.batch)
        return self.lowered.step.flops / self._replicas / self._params.grad_accum_steps
