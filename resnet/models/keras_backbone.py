"""Makes a backbone of a Keras Applications model, or of the user's own."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers as keras_layers

from resnet.catalog import backbones, sizes
from resnet.catalog.architecture import LAST_STAGE
from resnet.common.base.errors import UserError
from resnet.models import layer_graph, noise
from resnet.models.builder import Builder
from resnet.models.layers import POLICIES, Layers
from resnet.models.network import Backbone
from resnet.settings.params import Params


class LiveNormalization(keras_layers.Layer):
    """Keras's Normalization copies its variables into constants, so weights that are loaded later would not count."""

    def build(self, input_shape: tf.TensorShape) -> None:
        options = {"shape": input_shape[-1:], "trainable": False, "experimental_autocast": False}
        self.mean = self.add_weight("mean", initializer="zeros", **options)
        self.variance = self.add_weight("variance", initializer="ones", **options)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        deviation = tf.maximum(tf.sqrt(self.variance), tf_keras.backend.epsilon())
        return (inputs - tf.cast(self.mean, inputs.dtype)) / tf.cast(deviation, inputs.dtype)


@contextlib.contextmanager
def _repeatably(precision: str, seed: int) -> Iterator[None]:
    """Sets, and then restores, the global state that stock models take their policy, layout, weights and names from."""
    random_state = random.getstate()
    policy = tf_keras.mixed_precision.global_policy()
    layout = tf_keras.backend.image_data_format()
    try:
        tf_keras.backend.reset_uids()
        random.seed(seed)
        tf_keras.mixed_precision.set_global_policy(POLICIES[precision])
        tf_keras.backend.set_image_data_format("channels_last")
        yield
    finally:
        random.setstate(random_state)
        tf_keras.mixed_precision.set_global_policy(policy)
        tf_keras.backend.set_image_data_format(layout)


def _registered_model(build: Callable[[Any], Any], shape: tuple[int, int, int]) -> tf_keras.Model:
    """Returns what `build` applies. One whole model is taken out of its wrapping, so that it has stages."""
    images = tf_keras.Input(shape)
    model = tf_keras.Model(images, build(images))
    last = model.layers[-1]
    is_only_layer = len(model.layers) == 2 and getattr(last, "input_shape", None) == model.input_shape
    if is_only_layer and layer_graph.is_nested_graph(last):
        return tf_keras.Model(last.inputs, last.outputs)
    return model


def stock_model(name: str, image_size: sizes.Size, precision: str = "float32", seed: int = 0, **options: Any) -> Any:
    """Returns the model as Keras or the user's script builds it. `options` go to a Keras Applications constructor."""
    shape = sizes.shape(image_size)
    registered_build = backbones.find(name).build
    with _repeatably(precision, seed):
        if registered_build:
            return _registered_model(registered_build, shape)
        defaults = {"include_top": False, "weights": None, "input_shape": shape}
        constructor = getattr(tf_keras.applications, name)
        return constructor(**(defaults | options))


def _adapted_layer(layer: Any, layers: Layers) -> Any:
    """Returns the layer itself, or a replacement that obeys the run's settings and draws repeatably."""
    identity = {"name": layer.name, "dtype": layer.dtype_policy}
    if isinstance(layer, keras_layers.SpatialDropout2D):
        return noise.Dropout(layer.rate, layers.seed, noise_shape=(None, 1, 1, None), **identity)
    if isinstance(layer, keras_layers.Dropout):
        return noise.Dropout(layer.rate, layers.seed, noise_shape=layer.noise_shape, **identity)
    if isinstance(layer, keras_layers.Normalization) and layer.weights:
        return LiveNormalization(**identity)
    if isinstance(layer, keras_layers.BatchNormalization) and layers.sync_batch_norm:
        return keras_layers.BatchNormalization.from_config(layer.get_config() | {"synchronized": True})
    if layer_graph.is_nested_graph(layer):
        return _adapted_model(layer, layers)
    return layer


def _adapted_model(model: tf_keras.Model, layers: Layers) -> tf_keras.Model:
    """Returns the model itself, or a clone with the same weights in which some layers are replaced."""
    replacements = {}
    for layer in model.layers:
        adapted = _adapted_layer(layer, layers)
        if adapted is not layer:
            replacements[layer.name] = adapted
    if not replacements:
        return model
    clone = tf_keras.models.clone_model(model, clone_function=lambda layer: replacements.get(layer.name, layer))
    for layer in model.layers:
        if layer.name in replacements and not isinstance(layer, tf_keras.Model):
            for new, old in zip(replacements[layer.name].weights, layer.weights, strict=False):
                new.assign(old)
    return clone


def _halvings(node: Any) -> int:
    """Returns how many times a call halves the resolution."""
    if not isinstance(node.layer, tf_keras.Model):
        strides = getattr(node.layer, "strides", (1,))
        return round(math.log2(strides[0]))
    before = node.keras_inputs[0].shape
    after = tf.nest.flatten(node.outputs)[0].shape
    if before.rank == after.rank == 4:
        return round(math.log2(before[1] / after[1]))
    return 0


def _in_stages(images: Any, features: Any) -> Backbone:
    """Returns the backbone between these tensors.

    A stage is the layers at one resolution, counted back from the lowest that has weights, which is stage 4.
    """
    calls = layer_graph.calls([features])
    levels: dict[str, int] = {}
    for node in calls:
        input_levels = [levels[tensor.node.layer.name] for tensor in layer_graph.inputs_of(node)]
        levels[node.layer.name] = max(input_levels, default=0) + _halvings(node)
    deepest = max((levels[node.layer.name] for node in calls if node.layer.weights), default=0)

    parts = {name: min(max(level - deepest + LAST_STAGE, 0), LAST_STAGE) for name, level in levels.items()}
    parts[images.node.layer.name] = 0

    ends = {}
    for node in calls:
        for tensor in tf.nest.flatten(node.outputs):
            if tensor.shape.rank == 4:
                ends[parts[tensor.node.layer.name]] = tensor
    ends[LAST_STAGE] = features
    return Backbone(images, ends, parts)


def build(name: str, image_size: sizes.Size, layers: Layers) -> Backbone:
    """Returns the backbone of this name, with its initial weights. Raises UserError if a user's cannot be one."""
    model = _adapted_model(stock_model(name, image_size, layers.precision, layers.seed), layers)
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, keras_layers.BatchNormalization):
            layer.momentum = layers.bn_momentum
    features = model.outputs[0]
    if len(model.outputs) > 1 or features.shape.rank != 4:
        raise UserError(f"The backbone {name} must give one feature map, [batch, height, width, channels].")
    if backbones.is_registered(name) and model.losses:
        raise UserError(f"The backbone {name} has regularizers or losses of its own. Use weight_decay, or a model_fn.")
    if backbones.find(name).default_head.head_layers:  # ConvNeXt's last norm belongs after the pooling.
        features = features.node.keras_inputs[0]
    return _in_stages(model.inputs[0], features)


def activations(model: tf_keras.Model) -> int:
    """Returns the number of values that the layers with a kernel put out for one image."""
    total = 0
    for node in layer_graph.calls(model.outputs):
        if layer_graph.is_nested_graph(node.layer):
            total += activations(node.layer)
        elif any(weight.shape.rank > 1 for weight in node.layer.weights):
            for tensor in tf.nest.flatten(node.outputs):
                total += math.prod(size or 1 for size in tensor.shape)
    return total


def _build_for_run(params: Params, layers: Layers) -> Backbone:
    return build(params.backbone, params.image_size, layers)


BUILDER = Builder(_build_for_run)
