"""One replica's steps as StableHLO, for compilers and machines that have no TensorFlow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.estimator import step
from resnet.common.estimator.specs import RunConfig
from resnet.pipeline.features import IMAGES, POSITION, TRANSPOSED_IMAGES
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier


class Step:
    """A function with example arguments. Its module takes those, and then the variables that it captured."""

    def __init__(self, function: Any, arguments: Sequence[Any], variables: Sequence[tf.Variable] = ()) -> None:
        self._function = tf.function(function, jit_compile=True, autograph=False)
        self._arguments, self._variables = arguments, variables

    @functools.cached_property
    def text(self) -> str:
        return str(self._function.experimental_get_compiler_ir(*self._arguments)(stage="stablehlo"))

    def trace(self) -> Any:
        return self._function.get_concrete_function(*self._arguments)

    @functools.cached_property
    def _captured(self) -> list[tf.Tensor]:
        return list(self.trace().captured_inputs)

    def values(self) -> list[np.ndarray]:
        variables = {id(variable.handle): variable for variable in self._variables}
        captured = (variables.get(id(tensor), tensor) for tensor in self._captured)
        return [np.asarray(value.numpy()) for value in (*tf.nest.flatten(self._arguments), *captured)]

    def place_of(self, variable: tf.Variable) -> int:
        return len(tf.nest.flatten(self._arguments)) + [id(tensor) for tensor in self._captured].index(
            id(variable.handle)
        )

    def __call__(self) -> Any:
        return self._function(*self._arguments)


class Steps:
    """The steps as the trainer builds them, on random images. The sum of gradients across replicas is not in them.

    The training step is of the largest images and the most trained layers, and of one part where it accumulates.
    """

    def __init__(self, params: Params, replicas: int) -> None:
        self._params, self._replicas = params, replicas
        self._spec = spec = Classifier(params).model_fn()
        reached = max(index for index, one in enumerate(spec.passes) if one.first_step < params.train_steps)
        self.step = step.Step(spec, reached, RunConfig(params.train_batch_size, params.eval_batch_size))
        self._side = max(phase.image_size for phase in phases.of(params))

    def _batch(self, global_size: int, side: int) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        count, random = -(-global_size // self._replicas), np.random.default_rng(0)
        shape = (side, side, 3, count) if self._params.transpose_input else (count, side, side, 3)
        images = tf.constant(random.integers(0, 256, shape, np.uint8))
        labels = tf.constant(random.integers(0, self._params.num_label_classes, count, np.int32))
        return {TRANSPOSED_IMAGES if self._params.transpose_input else IMAGES: images}, labels

    def training(self, rate: float = 0.01) -> Step:
        params = self._params
        features, labels = self._batch(params.train_batch_size // params.grad_accum_steps, self._side)
        if params.mixup_alpha or params.cutmix_alpha:
            labels = tf.one_hot(labels, params.num_label_classes)
        arguments = (features | {POSITION: tf.constant(0, tf.int64)}, labels, tf.constant(rate))
        variables = [*self._spec.variables.values(), *self.step.state.values(), *self.step.totals]
        return Step(self.step.whole, arguments, variables)

    @property
    def weight_bytes(self) -> int:
        return sum(4 * variable.shape.num_elements() for variable in self._spec.variables.values())

    def flops(self) -> float:
        """Of one replica's training step. It is traced, and not compiled."""
        self.training().trace()
        return self.step.flops

    def evaluation(self) -> Step:
        features, _ = self._batch(self._params.eval_batch_size, self._params.image_size)
        return Step(self._spec.infer, (features,))
