"""The classifier as an Estimator sees it: the network's passes, with the loss, the metrics and the optimizer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.common.estimator.engine import Engine
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import EstimatorSpec, Features, RunConfig, TrainingPass
from resnet.models import builder, ensemble, grad_cam, layer_graph, noise, quantization, winograd
from resnet.models.network import Network
from resnet.pipeline.features import ASKED, CACHED, IMAGES, POSITION, TRANSPOSED_IMAGES
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.tasks.task import LossOptions
from resnet.training import compression, optimization

ModelFn = Callable[[EstimatorSpec], EstimatorSpec]  # The user's: from our spec to the one to use.


@winograd.forward_only()
def in_inference(model: tf_keras.Model, inputs: tf.Tensor | list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
    """Runs a lone image twice: at batch 1, oneDNN's convolutions are hundreds of times slower on AVX2 processors."""
    first = tf.nest.flatten(inputs)[0]
    if (first.shape[0] or 0) > 1:
        return model(inputs, training=False)
    count = first.shape[0] or tf.shape(first)[0]
    doubled = tf.nest.map_structure(lambda x: tf.concat([x, x[: tf.maximum(2 - count, 0)]], 0), inputs)
    return tf.nest.map_structure(lambda x: x[:count], model(doubled, training=False))


def with_mirror_image(forward: Callable[[tf.Tensor], Any], images: tf.Tensor, flips: bool) -> list[tf.Tensor]:
    """The outputs of `forward`. With `flips`, the first, the logits, is averaged with that of the mirrored images."""
    if not flips:
        return list(tf.nest.flatten(forward(images)))
    logits, *others = tf.nest.flatten(forward(tf.concat([images, tf.reverse(images, [2])], 0)))
    return [tf.add_n(tf.split(logits, 2)) / 2, *(tf.split(other, 2)[0] for other in others)]


def pixels(features: Features) -> tf.Tensor:
    return features[IMAGES] if IMAGES in features else tf.transpose(features[TRANSPOSED_IMAGES], [3, 0, 1, 2])


def as_rows(tensors: tf.Tensor | list[tf.Tensor]) -> tf.Tensor:
    flat = [tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in tf.nest.flatten(tensors)]
    return tf.cast(tf.concat(flat, 1), tf.float32)


def run_config(params: Params, device: str) -> RunConfig:
    return RunConfig(
        params.train_batch_size,
        params.eval_batch_size,
        params.iterations_per_loop,
        accumulation_steps=params.grad_accum_steps,
        refresh_batches=params.bn_refresh_batches,
        jit_compile=params.jit_compile,
        static_shapes=params.jit_compile or device != "CPU",
        scales_loss=params.precision == "float16",
    )


class Classifier:
    """The forward passes of one network."""

    def __init__(self, params: Params, class_weights: Sequence[float] = ()) -> None:
        self.params = params
        self._class_weights = class_weights

    @functools.cached_property
    def network(self) -> Network:
        return self._build_network()

    def _build_network(self) -> Network:
        return builder.build_network(self.params)

    @functools.cached_property
    def _halves(self) -> tuple[tf_keras.Model, tf_keras.Model]:
        return self.network.up_to(self.params.freeze), self.network.after(self.params.freeze)

    @functools.cached_property
    def _cached_shapes(self) -> list[list[int]]:
        return [tensor.shape[1:].as_list() for tensor in self.network.cut(self.params.freeze)]

    @property
    def cached_size(self) -> int:
        return sum(map(math.prod, self._cached_shapes))

    def _from_rows(self, rows: tf.Tensor) -> list[tf.Tensor]:
        pieces = tf.split(rows, [math.prod(shape) for shape in self._cached_shapes], 1)
        return [tf.reshape(piece, [-1, *shape]) for piece, shape in zip(pieces, self._cached_shapes, strict=True)]

    def normalized(self, features: Features) -> tf.Tensor:
        params = self.params
        mean, deviation = tf.constant(params.mean_rgb) * 255.0, tf.constant(params.stddev_rgb) * 255.0
        images = (tf.cast(pixels(features), tf.float32) - mean) / deviation
        return tf.reverse(images, [3]) if params.takes_bgr else images

    def frozen_output(self, features: Features) -> tf.Tensor:
        return as_rows(in_inference(self._halves[0], self.normalized(features)))

    def infer(self, features: Features) -> tf.Tensor:
        if CACHED in features:
            return in_inference(self._halves[1], self._from_rows(features[CACHED]))
        return self._evaluated(self.network.model, features)[0]

    def _evaluated(self, model: tf_keras.Model, features: Features) -> list[tf.Tensor]:
        forward = functools.partial(in_inference, model)
        return with_mirror_image(forward, self.normalized(features), self.params.eval_flip)

    @functools.cached_property
    def _with_features(self) -> tf_keras.Model:
        return tf_keras.Model(self.network.model.input, [self.network.model.output, *self.network.cut("backbone")])

    @functools.cached_property
    def _top_with_features(self) -> tf_keras.Model:
        return tf_keras.Model(self.network.cut(self.params.freeze), self._with_features.outputs)

    def with_embeddings(self, features: Features) -> tf.Tensor:
        """Each image's logits, followed by its pooled features."""
        if CACHED not in features:
            both = self._evaluated(self._with_features, features)
        elif self.params.freeze == "backbone":
            both = [self.infer(features), features[CACHED]]
        else:
            both = in_inference(self._top_with_features, self._from_rows(features[CACHED]))
        return as_rows([tf.cast(x, tf.float32) for x in both])

    @functools.cached_property
    def grad_cam(self) -> Callable[[Features], tf.Tensor]:
        """For each place in each image, what it adds to the logit of the class under ASKED."""
        explain = grad_cam.explainer(self.network, self.params)
        return lambda features: explain(self.normalized(features), features[ASKED])

    def _frozen_pass(self, features: Features) -> tf.Tensor:
        frozen, top = self._halves
        if CACHED in features:
            return top(self._from_rows(features[CACHED]), training=True)
        return top(tf.nest.flatten(in_inference(frozen, self.normalized(features))), training=True)

    def _whole_pass(self, features: Features) -> tf.Tensor:
        return self.network.model(self.normalized(features), training=True)

    def _training_pass(self, phase: phases.Phase) -> TrainingPass:
        trained, run = (self._halves[1], self._frozen_pass) if phase.frozen else (self.network.model, self._whole_pass)
        examples = (self.params.train_steps + self.params.schedule_offset) * self.params.train_batch_size

        def forward(features: Features) -> tf.Tensor:
            position = features[POSITION]
            with noise.drawing_at(position, tf.minimum(tf.cast(position, tf.float32) / examples, 1.0)):
                return run(features)

        variables, trainable = layer_graph.named_variables(trained.layers), set(map(id, trained.trainable_weights))
        statistics = {
            name: layer.momentum
            for prefix, layer in layer_graph.leaves(trained.layers)
            for name in (f"{prefix}/moving_mean", f"{prefix}/moving_variance")
            if name in variables and layer.trainable
        }
        statistics |= dict.fromkeys(filter(quantization.is_range, variables), 0.0)
        names = [name for name in variables if id(variables[name]) in trainable]
        return TrainingPass(phase.first_step, forward, names, statistics)

    def model_fn(self) -> EstimatorSpec:
        params, model, parts = self.params, self.network.model, self.network.parts
        variables = layer_graph.named_variables(model.layers)
        unsaved, constraints = compression.constrain(params, variables)
        return EstimatorSpec(
            variables=variables,
            infer=self.infer,
            passes=list(map(self._training_pass, phases.of(params))),
            loss=params.task.training_loss(params.as_a(LossOptions), self._class_weights),
            train_metric=params.task.eval_metrics()["top_1_accuracy"],
            eval_metrics=params.task.eval_metrics(),
            rule=params.rule(params.momentum, params.weight_decay),
            decayed=optimization.decayed(params, variables),
            learning_rate=optimization.schedule(params),
            rate_factors={
                name: optimization.rate_factor(params, parts[layer.name])
                for layer in model.layers
                for name in layer_graph.named_variables([layer])
            },
            clip_norm=params.clip_gradient_norm,
            average_decay=params.moving_average_decay,
            constraints=constraints,
            unsaved=unsaved,
            describe=params.task.summarize_examples,
        )


class EnsembleClassifier(Classifier):
    """The mean of `size` networks' probabilities, for inference. Only their `differing` variables are not shared."""

    def __init__(self, params: Params, size: int, differing: Collection[str]) -> None:
        super().__init__(dataclasses.replace(params, freeze="none"))
        self._size = size
        self._differing = differing

    def _build_network(self) -> Network:
        build_member = super()._build_network
        members = [build_member() for _ in range(self._size)]
        return ensemble.averaged(members, self._differing, self.params.task)


def build_executor(classifier: Classifier, engine: Engine, model_fn: ModelFn | None = None) -> Executor:
    """Returns the classifier on the engine's devices, with its initial weights."""

    def spec() -> EstimatorSpec:
        return model_fn(classifier.model_fn()) if model_fn else classifier.model_fn()

    return Executor(spec, run_config(classifier.params, engine.devices.kind), engine)
