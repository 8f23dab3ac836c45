"""Rebuilds a trained network for inference: batch norm folded into the convolutions, and no layer that only trains."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.models import grouped, layer_graph, noise
from resnet.models.keras_backbone import LiveNormalization
from resnet.models.network import Network
from resnet.settings.params import Params

_STOCK, _LINEAR = tf_keras.layers, tf_keras.activations.linear
_CONVOLUTIONS = (_STOCK.Conv2D, _STOCK.DepthwiseConv2D, _STOCK.SeparableConv2D)


def _scale_and_shift(norm: Any) -> tuple[np.ndarray, np.ndarray]:
    deviation = np.sqrt(norm.moving_variance.numpy().astype(float) + norm.epsilon)
    scale = (norm.gamma.numpy() if norm.scale else 1) / deviation
    return scale, (norm.beta.numpy() if norm.center else 0) - scale * norm.moving_mean.numpy()


def _folded(conv: Any, norm: Any, x: Any) -> Any:
    scale, shift = _scale_and_shift(norm)
    weights = conv.get_weights()
    bias = weights.pop() if conv.use_bias else 0
    is_depthwise = type(conv) is _STOCK.DepthwiseConv2D
    weights[-1] = weights[-1] * (scale.reshape(weights[-1].shape[2:]) if is_depthwise else scale) + 0.0  # No -0.
    config = {key: "zeros" if key.endswith("_initializer") else value for key, value in conv.get_config().items()}
    layer = type(conv).from_config(config | {"use_bias": True})
    x = layer(x)
    layer.set_weights([*weights, bias * scale + shift])
    return x


def _as_depthwise(norm: Any, x: Any) -> Any:
    """In int8 a depthwise kernel has a scale for each channel. A product has one for all, and so has each row of the
    dense layer that the converter would fold it into: there, one nearly constant feature rounds the others to zero."""
    scale, shift = _scale_and_shift(norm)
    layer, is_flat = _STOCK.DepthwiseConv2D(1, name=norm.name), x.shape.rank == 2
    x = layer(_STOCK.Reshape((1, 1, len(scale)))(x) if is_flat else x)
    layer.set_weights([scale[None, None, :, None], shift])
    return _STOCK.Flatten()(x) if is_flat else x


def _is_lone_norm(node: Any) -> bool:
    """A batch norm of the last axis that the converter cannot fold into the layer before it."""
    if type(node.layer) is not _STOCK.BatchNormalization:
        return False
    [source] = layer_graph.inputs_of(node)
    is_foldable = type(source.node.layer) is _STOCK.Dense and source.node.layer.activation is _LINEAR
    return (source.shape.rank, *node.layer.axis) in ((2, 1), (4, 3)) and not is_foldable


def _norm_after(calls: list[Any], kept: list[Any]) -> dict[int, Any]:
    """For each convolution whose output only a batch norm reads, that norm's call."""
    readers = collections.Counter(id(tensor) for node in calls for tensor in layer_graph.inputs_of(node))
    readers.update(map(id, kept))
    uses = collections.Counter(id(node.layer) for node in calls)
    pairs = {}
    for node in (node for node in calls if type(node.layer) is _STOCK.BatchNormalization):
        [source] = layer_graph.inputs_of(node)
        conv = source.node.layer
        is_linear = type(conv) in _CONVOLUTIONS and conv.activation is _LINEAR
        if is_linear and readers[id(source)] == uses[id(conv)] == 1 and list(node.layer.axis) == [3]:
            pairs[id(source.node)] = node
    return pairs


def _rebuilt(
    inputs: list[Any], outputs: list[Any], new_inputs: list[Any], fold: bool, int8: bool, features: Any = None
) -> list[Any]:
    """The tensor `features` gets a layer named embeddings, by which a Keras file's user finds it."""
    calls = layer_graph.calls(outputs)
    norms = _norm_after(calls, outputs) if fold else {}
    skipped, new = set(map(id, norms.values())), dict(zip(map(id, inputs), new_inputs, strict=True))

    def replaced(value: Any) -> Any:
        return new.get(id(value), value)

    for node in (node for node in calls if not node.is_input):
        arguments, options = tf.nest.map_structure(replaced, (node.call_args, node.call_kwargs))
        layer = node.layer
        if id(node) in skipped or isinstance(layer, noise.Dropout | noise.DropBlock):
            result = arguments[0]
        elif id(node) in norms:
            result = _folded(layer, norms[id(node)].layer, arguments[0])
        elif int8 and _is_lone_norm(node):
            result = _as_depthwise(layer, arguments[0])
        elif isinstance(layer, LiveNormalization):
            scale = 1 / np.maximum(np.sqrt(layer.variance.numpy()), tf_keras.backend.epsilon())
            shift = -scale * layer.mean.numpy()
            result = _STOCK.Rescaling(scale.tolist(), shift.tolist(), name=layer.name)(*arguments)
        elif isinstance(layer, tf_keras.Model) and getattr(layer, "inputs", None):
            inner = [tf_keras.Input(tensor.shape[1:]) for tensor in layer.inputs]
            model = tf_keras.Model(inner, _rebuilt(layer.inputs, layer.outputs, inner, fold, int8), name=layer.name)
            result = model(*arguments)
        else:
            result = layer(*arguments, **options)
        if node.outputs is features:
            result = _STOCK.Activation("linear", name="embeddings")(result)
        new |= dict(zip(map(id, tf.nest.flatten(node.outputs)), tf.nest.flatten(result), strict=True))
    return [new[id(tensor)] for tensor in outputs]


def for_inference(network: Network, params: Params, int8: bool = False) -> tf_keras.Model:
    """From `pixels`, centre crops in 0..255, to the logits and the embeddings. `int8` suits it to rounding."""
    pixels = tf_keras.Input(params.image_shape, name="pixels")
    mean, deviation = np.array(params.mean_rgb), np.array(params.stddev_rgb)
    x = _STOCK.Rescaling((1 / 255 / deviation).tolist(), (-mean / deviation).tolist(), name="normalize_pixels")(pixels)
    if params.takes_bgr:
        reverse = _STOCK.Conv2D(3, 1, use_bias=False, name="rgb_to_bgr")
        x = reverse(x)
        reverse.set_weights([np.eye(3)[None, None, ::-1]])
    # Folding gives each channel its own scale, which would undo the sharing of clustered weights.
    [features], fold = network.cut("backbone"), int8 or not params.weight_clusters
    outputs = _rebuilt(network.model.inputs, [network.model.output, features], [x], fold, int8, features)
    model = tf_keras.Model(pixels, outputs, name="classifier")
    if params.is_resnet:
        grouped.make_portable(model)
    return model
