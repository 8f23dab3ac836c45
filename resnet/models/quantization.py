"""Quantisation-aware training: the network's layers round as LiteRT's int8 kernels do.

The layers stay stock ones under their own names, in nested models too. Only their calls change.
"""

import collections
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.common.optim.weight_average import per_replica
from resnet.models import layer_graph, noise, patches

RANGE = "quantized_output"  # The variables with a layer's range have this name, with _min and _max.
_STOCK = tf_keras.layers
_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")
_WITH_KERNELS = (_STOCK.Conv2D, _STOCK.DepthwiseConv2D, _STOCK.SeparableConv2D, _STOCK.Dense)
_ROUNDED = (*_WITH_KERNELS, _STOCK.BatchNormalization, _STOCK.ReLU, _STOCK.Activation, _STOCK.Add, _STOCK.Multiply)


def is_range(variable: str) -> bool:
    return variable.rpartition("/")[2].startswith(RANGE)


def _rounded_kernel(kernel: tf.Tensor, is_depthwise: bool) -> tf.Tensor:
    """Symmetric, with a scale for each output channel. Folding a batch norm in later changes only those scales."""
    values = tf.cast(kernel, tf.float32)
    most = tf.reduce_max(tf.abs(values), [0, 1] if is_depthwise else list(range(values.shape.rank - 1)), keepdims=True)
    step = tf.maximum(most, 1e-12) / 127
    return tf.cast(values + tf.stop_gradient(tf.round(values / step) * step - values), kernel.dtype)


def _round_kernels(layer: Any) -> None:
    names = [name for name in _KERNELS if getattr(layer, name, None) is not None]

    def rounded(call: Any, *arguments: Any, **options: Any) -> Any:
        kernels = {name: _rounded_kernel(tf.convert_to_tensor(getattr(layer, name)), "depth" in name) for name in names}
        with patches.standing_in(layer, kernels):
            return call(*arguments, **options)

    patches.wrap(layer, "call", rounded)


def _round_output(layer: Any, quantizer: Any) -> None:
    """In training the range is the batch's own, so no step reads a stored one, and it can be measured as BN's is."""
    limits, options = {}, per_replica() | {"dtype": tf.float32, "experimental_autocast": False}
    for end, start in (("min", -6.0), ("max", 6.0)):
        initializer = tf_keras.initializers.Constant(start)
        limits[f"{end}_var"] = layer.add_weight(f"{RANGE}_{end}", initializer=initializer, **options)

    def rounded(call: Any, *arguments: Any, **options: Any) -> Any:
        outputs = call(*arguments, **options)
        return tf.cast(quantizer(tf.cast(outputs, tf.float32), noise.is_training(), limits), outputs.dtype)

    patches.wrap(layer, "call", rounded)


def _is_relu(layer: Any) -> bool:
    return isinstance(layer, _STOCK.ReLU) or (
        isinstance(layer, _STOCK.Activation) and layer.activation is tf_keras.activations.relu
    )


def _with_outputs_in_memory(model: tf_keras.Model) -> Iterator[Any]:
    """Not a convolution before its batch norm, nor anything before its ReLU: LiteRT fuses those."""
    calls, readers = layer_graph.calls(model.outputs), collections.defaultdict(list)
    for node in calls:
        for tensor in layer_graph.inputs_of(node):
            readers[id(tensor.node)].append(node.layer)
    for node in calls:
        layer, after = node.layer, readers[id(node)]
        is_folded = isinstance(layer, _WITH_KERNELS) and any(
            isinstance(one, _STOCK.BatchNormalization) for one in after
        )
        is_fused = len(after) == 1 and (is_folded or _is_relu(after[0]))
        if isinstance(layer, tf_keras.Model) and getattr(layer, "outputs", None):
            yield from _with_outputs_in_memory(layer)
        elif isinstance(layer, _ROUNDED) and not is_fused:
            yield layer


def make_aware(model: tf_keras.Model) -> None:
    import tensorflow_model_optimization as tfmot

    quantizer = tfmot.quantization.keras.quantizers.LastValueQuantizer(
        8, per_axis=False, symmetric=False, narrow_range=False
    )
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, _WITH_KERNELS):
            _round_kernels(layer)
    for layer in dict.fromkeys(_with_outputs_in_memory(model)):
        _round_output(layer, quantizer)
