"""The classifier as an Estimator sees it: the network's passes, with the loss, the metrics and the optimizer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from resnet import (
    backbones,
    keras_backbone,
    layer_graph,
    losses,
    network,
    noise_layers,
    optimization,
    phases,
    quantization,
    resnet_model,
    wide_batch_norm,
    winograd,
)
from resnet.common.specs import EstimatorSpec, Features, Phase
from resnet.compression import Compression
from resnet.resnet_layers import Layers
from resnet.resnet_params import Params

# A batch of features has one of these keys.
IMAGES = "images"  # NHWC in 0..255.
TRANSPOSED_IMAGES = "transposed_images"  # HWCN, which a TPU receives faster.
KEPT = "kept"  # The output of the frozen layers, as one row for each image.
# A training batch also has this: how many examples of the run come before its first.
POSITION = "position"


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


def as_rows(tensors: tf.Tensor | list[tf.Tensor]) -> tf.Tensor:
    flat = [tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in tf.nest.flatten(tensors)]
    return tf.cast(tf.concat(flat, 1), tf.float32)


class Classifier:
    """The forward passes of one network. `schedule_offset` is the Schedule's `offset`."""

    def __init__(self, params: Params, schedule_offset: float = 0.0, class_weights: Sequence[float] = ()) -> None:
        self._params, self._offset, self._class_weights = params, schedule_offset, class_weights
        self.plans = phases.plan(params, schedule_offset)
        self.compression: Compression | None = None  # Made by model_fn.

    @functools.cached_property
    def network(self) -> network.Network:
        params = self._params
        layers = Layers(
            params.data_format,
            params.precision,
            params.bn_momentum,
            params.seed,
            params.sync_batch_norm,
            params.norm_act_layer,
        )
        if params.backbone == backbones.RESNET:
            regularizers = resnet_model.Regularizers(
                params.drop_connect_rate or 0.0,
                params.dropblock_groups,
                params.dropblock_keep_prob or 0.9,
                params.dropblock_size,
            )
            backbone = resnet_model.build(params.architecture, params.image_size, layers, regularizers)
        else:
            backbone = keras_backbone.build(params.backbone, params.image_size, layers)
        built = network.with_head(backbone, params.head, params.num_label_classes, params.dropout_rate or 0.0, layers)
        if params.tuned_cpu_kernels:
            wide_batch_norm.speed_up(built.model)
            winograd.speed_up(built.model)
        if params.quantization_aware:
            quantization.make_aware(built.model)
        return built

    @functools.cached_property
    def _halves(self) -> tuple[tf_keras.Model, tf_keras.Model]:
        return self.network.up_to(self._params.freeze), self.network.after(self._params.freeze)

    @functools.cached_property
    def _kept_shapes(self) -> list[list[int]]:
        return [tensor.shape[1:].as_list() for tensor in self.network.cut(self._params.freeze)]

    @property
    def kept_size(self) -> int:
        return sum(map(math.prod, self._kept_shapes))

    def _from_rows(self, rows: tf.Tensor) -> list[tf.Tensor]:
        pieces = tf.split(rows, [math.prod(shape) for shape in self._kept_shapes], 1)
        return [tf.reshape(piece, [-1, *shape]) for piece, shape in zip(pieces, self._kept_shapes, strict=True)]

    def normalized(self, features: Features) -> tf.Tensor:
        params = self._params
        if TRANSPOSED_IMAGES in features:
            images = tf.transpose(features[TRANSPOSED_IMAGES], [3, 0, 1, 2])
        else:
            images = features[IMAGES]
        mean, deviation = tf.constant(params.mean_rgb) * 255.0, tf.constant(params.stddev_rgb) * 255.0
        images = (tf.cast(images, tf.float32) - mean) / deviation
        return tf.reverse(images, [3]) if params.takes_bgr else images

    def frozen_output(self, features: Features) -> tf.Tensor:
        return as_rows(in_inference(self._halves[0], self.normalized(features)))

    def infer(self, features: Features) -> tf.Tensor:
        if KEPT in features:
            return in_inference(self._halves[1], self._from_rows(features[KEPT]))
        return self._evaluated(self.network.model, features)[0]

    def _evaluated(self, model: tf_keras.Model, features: Features) -> list[tf.Tensor]:
        forward = functools.partial(in_inference, model)
        return with_mirror_image(forward, self.normalized(features), self._params.eval_flip)

    @functools.cached_property
    def _with_features(self) -> tf_keras.Model:
        return tf_keras.Model(self.network.model.input, [self.network.model.output, *self.network.cut("backbone")])

    def with_embeddings(self, features: Features) -> tf.Tensor:
        """Each image's logits, followed by its pooled features."""
        return as_rows([tf.cast(x, tf.float32) for x in self._evaluated(self._with_features, features)])

    def _frozen_pass(self, features: Features) -> tf.Tensor:
        frozen, top = self._halves
        if KEPT in features:
            return top(self._from_rows(features[KEPT]), training=True)
        return top(tf.nest.flatten(in_inference(frozen, self.normalized(features))), training=True)

    def _whole_pass(self, features: Features) -> tf.Tensor:
        return self.network.model(self.normalized(features), training=True)

    def _phase(self, first_step: int, trained: tf_keras.Model, run: Callable[[Features], tf.Tensor]) -> Phase:
        examples = (self._params.train_steps + self._offset) * self._params.train_batch_size

        def forward(features: Features) -> tf.Tensor:
            position = features[POSITION]
            with noise_layers.drawing_at(position, tf.minimum(tf.cast(position, tf.float32) / examples, 1.0)):
                return run(features)

        variables, trainable = layer_graph.named_variables(trained.layers), set(map(id, trained.trainable_weights))
        moving = {
            name: layer.momentum
            for prefix, layer in layer_graph.leaves(trained.layers)
            for name in (f"{prefix}/moving_mean", f"{prefix}/moving_variance")
            if name in variables and layer.trainable
        }
        moving |= dict.fromkeys(filter(quantization.is_range, variables), 0.0)
        return Phase(first_step, forward, [name for name in variables if id(variables[name]) in trainable], moving)

    def model_fn(self, params: Params) -> EstimatorSpec:
        model, parts = self.network.model, self.network.parts
        variables = layer_graph.named_variables(model.layers)
        if params.trains and params.compresses:
            self.compression = Compression(params, variables)
        return EstimatorSpec(
            variables=variables,
            infer=self.infer,
            phases=[
                self._phase(plan.first_step, self._halves[1], self._frozen_pass)
                if plan.frozen
                else self._phase(plan.first_step, model, self._whole_pass)
                for plan in self.plans
            ],
            loss=losses.for_training(params, self._class_weights),
            train_metric=losses.top_k_hits(1),
            eval_metrics={
                "top_1_accuracy": losses.top_k_hits(1),
                "top_5_accuracy": losses.top_k_hits(5),
                "loss": losses.cross_entropy(0.0),
            },
            rule=optimization.rule(params),
            decayed=optimization.decayed(params, variables),
            learning_rate=optimization.schedule(params, self._offset),
            rate_factors={
                name: optimization.rate_factor(params, parts[layer.name])
                for layer in model.layers
                for name in layer_graph.named_variables([layer])
            },
            clip_norm=params.clip_gradient_norm,
            average_decay=params.moving_average_decay,
            constraints=self.compression.constraints if self.compression else {},
            describe=losses.answer,
        )
