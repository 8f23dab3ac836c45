"""Rebuilds a trained network for inference: batch norm folded into the convolutions, and no layer that only trains."""

import collections
import enum
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers as keras_layers

from resnet.models import layer_graph, noise
from resnet.models.builder import builder_for
from resnet.models.keras_backbone import LiveNormalization
from resnet.models.network import Network
from resnet.settings.params import Params

_CONVOLUTIONS = (keras_layers.Conv2D, keras_layers.DepthwiseConv2D, keras_layers.SeparableConv2D)


class Int8(enum.Enum):
    """How activations are rounded."""

    FIXED_RANGES = enum.auto()
    BY_IMAGE = enum.auto()


def _is_linear(layer: Any) -> bool:
    return layer.activation is tf_keras.activations.linear


def _scale_and_shift(norm: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns what a batch norm multiplies each channel by in inference, and what it then adds."""
    gamma = norm.gamma.numpy() if norm.scale else 1
    beta = norm.beta.numpy() if norm.center else 0
    scale = gamma / np.sqrt(norm.moving_variance.numpy().astype(float) + norm.epsilon)
    return scale, beta - scale * norm.moving_mean.numpy()


def _apply_folded(conv: Any, norm: Any, x: Any) -> Any:
    """Returns the output of one new convolution that does the work of `conv` and `norm`."""
    scale, shift = _scale_and_shift(norm)
    kernels = conv.get_weights()
    bias = kernels.pop() if conv.use_bias else 0
    last_kernel = kernels.pop()
    is_depthwise = type(conv) is keras_layers.DepthwiseConv2D
    kernel_scale = scale.reshape(last_kernel.shape[2:]) if is_depthwise else scale
    kernels.append(last_kernel * kernel_scale + 0.0)  # Adding zero turns a pruned weight's -0.0 into 0.0.

    config = conv.get_config()
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    config["use_bias"] = True
    layer = type(conv).from_config(config)
    x = layer(x)
    layer.set_weights([*kernels, bias * scale + shift])
    return x


def _apply_as_depthwise(norm: Any, x: Any) -> Any:
    """Returns the output of a new depthwise convolution that does the work of `norm`.

    In int8 a depthwise kernel has a scale for each channel. A product has one for all, and so has each row of the
    dense layer that the converter would fold it into: there, one nearly constant feature rounds the others to zero.
    """
    scale, shift = _scale_and_shift(norm)
    layer = keras_layers.DepthwiseConv2D(1, name=norm.name)
    is_flat = x.shape.rank == 2
    if is_flat:
        x = keras_layers.Reshape((1, 1, len(scale)))(x)
    x = layer(x)
    layer.set_weights([scale[None, None, :, None], shift])
    if is_flat:
        x = keras_layers.Flatten()(x)
    return x


def _as_rescaling(layer: LiveNormalization) -> Any:
    """Returns a stock layer that does the same."""
    scale = 1 / np.maximum(np.sqrt(layer.variance.numpy()), tf_keras.backend.epsilon())
    shift = -scale * layer.mean.numpy()
    return keras_layers.Rescaling(scale.tolist(), shift.tolist(), name=layer.name)


def _is_lone_norm(node: Any) -> bool:
    """Returns whether it is a batch norm of the last axis that the converter cannot fold into the layer before it."""
    if type(node.layer) is not keras_layers.BatchNormalization:
        return False
    [source] = layer_graph.inputs_of(node)
    rank = source.shape.rank
    is_of_last_axis = rank in (2, 4) and list(node.layer.axis) == [rank - 1]
    layer_before = source.node.layer
    is_foldable = type(layer_before) is keras_layers.Dense and _is_linear(layer_before)
    return is_of_last_axis and not is_foldable


def _foldable_norms(calls: list[Any], outputs: list[Any]) -> dict[int, Any]:
    """Returns, by the id of each convolution's call whose output only a batch norm reads, that norm's call."""
    readers = collections.Counter(id(tensor) for tensor in outputs)
    for node in calls:
        readers.update(id(tensor) for tensor in layer_graph.inputs_of(node))
    uses = collections.Counter(id(node.layer) for node in calls)

    norms = {}
    for node in calls:
        if type(node.layer) is not keras_layers.BatchNormalization or list(node.layer.axis) != [3]:
            continue
        [source] = layer_graph.inputs_of(node)
        conv = source.node.layer
        is_linear_convolution = type(conv) in _CONVOLUTIONS and _is_linear(conv)
        if is_linear_convolution and readers[id(source)] == 1 and uses[id(conv)] == 1:
            norms[id(source.node)] = node
    return norms


def _follows_a_kernel(node: Any) -> bool:
    return getattr(node.keras_inputs[0].node.layer, "activation", None) is tf_keras.activations.exponential


def _apply_unrounded(dense: Any, x: Any) -> Any:
    """Returns the dense layer's output from products and a sum, which the converter leaves in float32.

    A kernel head's logits are small differences of large terms, and 8 bits cannot hold them.
    """
    kernel, bias = dense.get_weights()
    return tf.reduce_sum(x[:, None, :] * kernel.T, 2) + bias


def _apply_unfolded(norm: Any, x: Any) -> Any:
    """Returns the norm's output in float32. A bound that is never reached keeps it out of the next layer's kernel."""
    scale, shift = _scale_and_shift(norm)
    return tf.maximum(x * scale.astype(np.float32) + shift.astype(np.float32), -1e30)


def _rebuilt_nested_model(model: tf_keras.Model, fold: bool, int8: Int8 | None) -> tf_keras.Model:
    inputs = [tf_keras.Input(tensor.shape[1:]) for tensor in model.inputs]
    outputs = _rebuilt(model.inputs, model.outputs, inputs, fold=fold, int8=int8)
    return tf_keras.Model(inputs, outputs, name=model.name)


def _rebuilt(
    inputs: list[Any], outputs: list[Any], new_inputs: list[Any], fold: bool, int8: Int8 | None, features: Any = None
) -> list[Any]:
    """Makes the calls from `inputs` to `outputs` again, from `new_inputs`, and returns the new outputs.

    The tensor `features` gets a layer named embeddings, by which a Keras file's user finds it.
    """
    calls = layer_graph.calls(outputs)
    norm_after = _foldable_norms(calls, outputs) if fold else {}
    folded_away = {id(node) for node in norm_after.values()}
    new_tensors = {id(old): new for old, new in zip(inputs, new_inputs, strict=True)}

    def replaced(value: Any) -> Any:
        return new_tensors.get(id(value), value)

    for node in calls:
        if node.is_input:
            continue
        layer = node.layer
        arguments = tf.nest.map_structure(replaced, node.call_args)
        options = tf.nest.map_structure(replaced, node.call_kwargs)
        if id(node) in folded_away or isinstance(layer, noise.Dropout | noise.DropBlock):
            result = arguments[0]
        elif id(node) in norm_after:
            result = _apply_folded(layer, norm_after[id(node)].layer, arguments[0])
        elif int8 is Int8.BY_IMAGE and layer.name == "logits" and _follows_a_kernel(node):
            result = _apply_unrounded(layer, arguments[0])
        elif int8 is Int8.BY_IMAGE and _is_lone_norm(node):
            result = _apply_unfolded(layer, arguments[0])
        elif int8 and _is_lone_norm(node):
            result = _apply_as_depthwise(layer, arguments[0])
        elif isinstance(layer, LiveNormalization):
            result = _as_rescaling(layer)(*arguments)
        elif layer_graph.is_nested_graph(layer):
            result = _rebuilt_nested_model(layer, fold, int8)(*arguments)
        else:
            result = layer(*arguments, **options)
        if node.outputs is features:
            result = keras_layers.Activation("linear", name="embeddings")(result)
        for old, new in zip(tf.nest.flatten(node.outputs), tf.nest.flatten(result), strict=True):
            new_tensors[id(old)] = new
    return [new_tensors[id(tensor)] for tensor in outputs]


def _normalized(pixels: Any, params: Params) -> Any:
    """Returns what the network takes, from RGB pixels in 0..255, by stock layers."""
    mean = np.array(params.mean_rgb)
    deviation = np.array(params.stddev_rgb)
    scale = 1 / 255 / deviation
    offset = -mean / deviation
    x = keras_layers.Rescaling(scale.tolist(), offset.tolist(), name="normalize_pixels")(pixels)
    if params.takes_bgr:
        reverse = keras_layers.Conv2D(3, 1, use_bias=False, name="rgb_to_bgr")
        x = reverse(x)
        reverse.set_weights([np.eye(3)[None, None, ::-1]])
    return x


def for_inference(network: Network, params: Params, int8: Int8 | None = None) -> tf_keras.Model:
    """Returns the model from `pixels`, centre crops in 0..255, to the logits and the embeddings.

    `int8` suits it to rounding.
    """
    pixels = tf_keras.Input(params.image_shape, name="pixels")
    [features] = network.cut("backbone")
    outputs = _rebuilt(
        inputs=network.model.inputs,
        outputs=[network.model.output, features],
        new_inputs=[_normalized(pixels, params)],
        # Folding gives each channel its own scale, which would undo the sharing of clustered weights.
        fold=bool(int8) or not params.weight_clusters,
        int8=int8,
        features=features,
    )
    model = tf_keras.Model(pixels, outputs, name="classifier")
    builder_for(params).make_portable(model)
    return model
