"""Quantisation-aware training: the network's layers round as LiteRT's int8 kernels do.

The layers stay stock ones under their own names, in nested models too. Only their calls change.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers as keras_layers

from resnet.common.optim.weight_average import per_replica
from resnet.models import layer_graph, noise, patches

RANGE = "quantized_output"  # The variables with a layer's range have this name, with _min and _max.
_INITIAL_LIMIT = 6.0
_ACTIVATION_STEPS = 255
_KERNEL_STEPS_EACH_WAY = 127
_NARROWEST_RANGE = 1e-30  # Below this, the reciprocal of a step overflows float32.
_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")
_LAYERS_WITH_KERNELS = (
    keras_layers.Conv2D,
    keras_layers.DepthwiseConv2D,
    keras_layers.SeparableConv2D,
    keras_layers.Dense,
)
_LAYERS_WITH_ROUNDED_OUTPUTS = (
    *_LAYERS_WITH_KERNELS,
    keras_layers.BatchNormalization,
    keras_layers.ReLU,
    keras_layers.Activation,
    keras_layers.Add,
    keras_layers.Multiply,
)


def is_range(variable: str) -> bool:
    """Returns whether the variable of this name is one end of a layer's range."""
    return layer_graph.kind_of(variable).startswith(RANGE)


def _rounded_to_multiples(values: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """Returns the nearest multiples of `step`, with the straight-through gradient."""
    return values + tf.stop_gradient(tf.round(values / step) * step - values)


def _rounded_kernel(kernel: tf.Tensor, is_depthwise: bool) -> tf.Tensor:
    """Returns it rounded symmetrically, with a scale for each output channel.

    Folding a batch norm in later changes only those scales.
    """
    values = tf.cast(kernel, tf.float32)
    input_axes = [0, 1] if is_depthwise else list(range(values.shape.rank - 1))
    largest = tf.reduce_max(tf.abs(values), input_axes, keepdims=True)
    step = tf.maximum(largest, 1e-12) / _KERNEL_STEPS_EACH_WAY
    return tf.cast(_rounded_to_multiples(values, step), kernel.dtype)


def _round_kernels(layer: Any) -> None:
    names = [name for name in _KERNELS if getattr(layer, name, None) is not None]

    def call_with_rounded_kernels(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        kernels = {}
        for name in names:
            kernel = tf.convert_to_tensor(getattr(layer, name))
            kernels[name] = _rounded_kernel(kernel, is_depthwise=name == "depthwise_kernel")
        with patches.standing_in(layer, kernels):
            return call(*arguments, **options)

    patches.wrap(layer, "call", call_with_rounded_kernels)


def _rounded_in_training(values: tf.Tensor, stored_min: tf.Variable, stored_max: tf.Variable) -> tf.Tensor:
    """Returns the values rounded within the batch's own range, and stores that range.

    No step reads a stored range, so the ranges can be measured again at any time, as batch norm's statistics are.
    """
    # LiteRT needs zero to be within every range.
    low = tf.stop_gradient(tf.minimum(tf.reduce_min(values), 0.0))
    high = tf.stop_gradient(tf.maximum(tf.reduce_max(values), 0.0))
    stored_min.assign(low)
    stored_max.assign(high)
    # A residual branch starts as all zeros, and XLA divides by the width of the range. Any other range keeps zeros.
    high = tf.where(high - low < _NARROWEST_RANGE, 1.0, high)
    return tf.quantization.fake_quant_with_min_max_vars(values, low, high, num_bits=8)


def _rounded_in_inference(values: tf.Tensor, stored_min: tf.Variable, stored_max: tf.Variable) -> tf.Tensor:
    """Returns the values rounded as coarsely as the stored range implies, but not clipped to it.

    That range is an average training batch's, so many images exceed it. Neither training, which takes each batch's
    own range, nor the int8 export, which is calibrated to the extremes of many images, clips those.
    """
    width = stored_max - stored_min
    is_empty = width < _NARROWEST_RANGE
    step = tf.where(is_empty, 1.0, width) / _ACTIVATION_STEPS
    return tf.where(is_empty, values, _rounded_to_multiples(values, step))


def _add_limit(layer: Any, name: str, initial: float) -> tf.Variable:
    initializer = tf_keras.initializers.Constant(initial)
    return layer.add_weight(
        name, initializer=initializer, dtype=tf.float32, experimental_autocast=False, **per_replica()
    )


def _round_output(layer: Any) -> None:
    stored_min = _add_limit(layer, f"{RANGE}_min", -_INITIAL_LIMIT)
    stored_max = _add_limit(layer, f"{RANGE}_max", _INITIAL_LIMIT)

    def call_and_round(call: Callable[..., Any], *arguments: Any, **options: Any) -> tf.Tensor:
        outputs = call(*arguments, **options)
        rounded = _rounded_in_training if noise.is_training() else _rounded_in_inference
        return tf.cast(rounded(tf.cast(outputs, tf.float32), stored_min, stored_max), outputs.dtype)

    patches.wrap(layer, "call", call_and_round)


def _is_relu(layer: Any) -> bool:
    if isinstance(layer, keras_layers.Activation):
        return layer.activation is tf_keras.activations.relu
    return isinstance(layer, keras_layers.ReLU)


def _is_fused(layer: Any, readers: list[Any]) -> bool:
    """Returns whether LiteRT fuses the layer with the next: a convolution with its batch norm, anything with a ReLU."""
    if len(readers) != 1:
        return False
    if isinstance(readers[0], keras_layers.BatchNormalization):
        return isinstance(layer, _LAYERS_WITH_KERNELS)
    return _is_relu(readers[0])


def _layers_to_round(model: tf_keras.Model) -> Iterator[Any]:
    """Yields the layers whose outputs LiteRT keeps in memory, and so in 8 bits. A shared layer may come twice."""
    calls = layer_graph.calls(model.outputs)
    readers = collections.defaultdict(list)
    for node in calls:
        for tensor in layer_graph.inputs_of(node):
            readers[id(tensor.node)].append(node.layer)
    for node in calls:
        layer = node.layer
        if layer_graph.is_nested_graph(layer):
            yield from _layers_to_round(layer)
        elif isinstance(layer, _LAYERS_WITH_ROUNDED_OUTPUTS) and not _is_fused(layer, readers[id(node)]):
            yield layer


def make_aware(model: tf_keras.Model) -> None:
    """Makes the model's layers round their kernels and outputs, and gives each rounded output a stored range."""
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, _LAYERS_WITH_KERNELS):
            _round_kernels(layer)
    for layer in dict.fromkeys(_layers_to_round(model)):
        _round_output(layer)
