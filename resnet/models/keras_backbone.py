"""Makes a backbone of a Keras Applications model, or of the user's own."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.catalog import backbones, sizes
from resnet.common.base.errors import UserError
from resnet.models import layer_graph, noise
from resnet.models.layers import POLICIES, Layers
from resnet.models.network import Backbone

_LAST_STAGE = 4


class LiveNormalization(tf_keras.layers.Layer):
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
    """Stock models take their policy, layout, first weights and layer names from global state."""
    backend, policies = tf_keras.backend, tf_keras.mixed_precision
    state, policy, layout = random.getstate(), policies.global_policy(), backend.image_data_format()
    try:
        backend.reset_uids()
        random.seed(seed)
        policies.set_global_policy(POLICIES[precision])
        backend.set_image_data_format("channels_last")
        yield
    finally:
        random.setstate(state)
        policies.set_global_policy(policy)
        backend.set_image_data_format(layout)


def stock_model(name: str, image_size: sizes.Size, precision: str = "float32", seed: int = 0, **options: Any) -> Any:
    """`options` go to a Keras Applications constructor."""
    shape = sizes.shape(image_size)
    with _repeatably(precision, seed):
        if build := backbones.find(name).build:
            images = tf_keras.Input(shape)
            model = tf_keras.Model(images, build(images))
            inner = model.layers[-1]  # One whole model is taken out of its wrapping, so that it has stages.
            is_whole = len(model.layers) == 2 and getattr(inner, "input_shape", None) == model.input_shape
            if is_whole and getattr(inner, "inputs", None):
                return tf_keras.Model(inner.inputs, inner.outputs)
            return model
        options = {"include_top": False, "weights": None, "input_shape": shape} | options
        return getattr(tf_keras.applications, name)(**options)


def _stand_in(layer: Any, layers: Layers) -> Any:
    """The layer itself, or one that obeys the run's settings and draws repeatably."""
    stock, common = tf_keras.layers, {"name": layer.name, "dtype": layer.dtype_policy}
    if isinstance(layer, stock.Dropout):
        shape = (None, 1, 1, None) if isinstance(layer, stock.SpatialDropout2D) else layer.noise_shape
        return noise.Dropout(layer.rate, layers.seed, shape, **common)
    if isinstance(layer, stock.Normalization) and layer.weights:
        return LiveNormalization(**common)
    if isinstance(layer, stock.BatchNormalization) and layers.sync_batch_norm:
        return stock.BatchNormalization.from_config(layer.get_config() | {"synchronized": True})
    if isinstance(layer, tf_keras.Model) and getattr(layer, "inputs", None):
        return _adapted(layer, layers)
    return layer


def _adapted(model: tf_keras.Model, layers: Layers) -> tf_keras.Model:
    stand_ins = {
        layer.name: _stand_in(layer, layers)
        for layer in model.layers
        if not isinstance(layer, tf_keras.layers.InputLayer)
    }
    replaced = [layer for layer in model.layers if stand_ins.get(layer.name, layer) is not layer]
    if not replaced:
        return model
    clone = tf_keras.models.clone_model(model, clone_function=lambda layer: stand_ins.get(layer.name, layer))
    for layer in (layer for layer in replaced if not isinstance(layer, tf_keras.Model)):
        for new, old in zip(stand_ins[layer.name].weights, layer.weights, strict=False):
            new.assign(old)
    return clone


def _halvings(node: Any) -> int:
    if isinstance(node.layer, tf_keras.Model):
        before, after = node.keras_inputs[0].shape, tf.nest.flatten(node.outputs)[0].shape
        return round(math.log2(before[1] / after[1])) if before.rank == after.rank == 4 else 0
    return round(math.log2(getattr(node.layer, "strides", (1,))[0]))


def _in_stages(images: Any, features: Any) -> Backbone:
    """A stage is the layers at one resolution, counted back from the lowest that has weights, which is stage 4."""
    calls = layer_graph.calls([features])
    levels: dict[str, int] = {}
    for node in calls:
        reached = max((levels[tensor.node.layer.name] for tensor in layer_graph.inputs_of(node)), default=0)
        levels[node.layer.name] = reached + _halvings(node)
    deepest = max((levels[node.layer.name] for node in calls if node.layer.weights), default=0)
    parts = {name: min(max(level - deepest + _LAST_STAGE, 0), _LAST_STAGE) for name, level in levels.items()}
    parts[images.node.layer.name] = 0
    maps = (tensor for node in calls for tensor in tf.nest.flatten(node.outputs) if tensor.shape.rank == 4)
    ends = {parts[tensor.node.layer.name]: tensor for tensor in maps}
    return Backbone(images, ends | {_LAST_STAGE: features}, parts)


def build(name: str, image_size: sizes.Size, layers: Layers) -> Backbone:
    model = _adapted(stock_model(name, image_size, layers.precision, layers.seed), layers)
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, tf_keras.layers.BatchNormalization):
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
    """The number of values that the layers with a kernel put out for one image."""
    total = 0
    for node in layer_graph.calls(model.outputs):
        if isinstance(node.layer, tf_keras.Model) and getattr(node.layer, "outputs", None):
            total += activations(node.layer)
        elif any(weight.shape.rank > 1 for weight in node.layer.weights):
            total += sum(math.prod(size or 1 for size in tensor.shape) for tensor in tf.nest.flatten(node.outputs))
    return total
