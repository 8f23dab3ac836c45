"""ResNeXt's grouped convolutions as a few dense ones, whose kernels are zero between the groups.

Keras sends a grouped one through XLA, which is slow on a CPU and which the converters do not take, and TensorFlow's own
has no gradient there.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.models import layer_graph, patches

_MAX_BUNDLE_CHANNELS = 64  # Narrower bundles waste fewer products, but make too large a graph.


def _convolve_in_bundles(layer: Any, stock_call: Callable[..., tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
    """Returns the layer's outputs. A bundle is a few neighbouring groups, which share one dense convolution."""
    is_channels_last = layer.data_format == "channels_last"
    channel_axis = 3 if is_channels_last else 1
    group_width = layer.filters // layer.groups
    max_groups = max(_MAX_BUNDLE_CHANNELS // group_width, 1)
    groups_per_bundle = max(count for count in range(1, max_groups + 1) if layer.groups % count == 0)
    bundles = layer.groups // groups_per_bundle

    kernel = tf.convert_to_tensor(layer.kernel)
    block_diagonal = np.kron(np.eye(groups_per_bundle), np.ones((group_width, group_width)))
    within_groups = tf.constant(np.tile(block_diagonal, bundles), kernel.dtype)
    bundle_inputs = tf.split(inputs, bundles, channel_axis)
    dense_kernel = tf.tile(kernel, [1, 1, groups_per_bundle, 1]) * within_groups
    bundle_kernels = tf.split(dense_kernel, bundles, 3)
    bundle_outputs = [
        layer.convolution_op(bundle_input, bundle_kernel)
        for bundle_input, bundle_kernel in zip(bundle_inputs, bundle_kernels, strict=True)
    ]
    outputs = tf.concat(bundle_outputs, channel_axis)
    if layer.use_bias:
        outputs = tf.nn.bias_add(outputs, layer.bias, "NHWC" if is_channels_last else "NCHW")
    return outputs


def make_portable(model: tf_keras.Model) -> None:
    """Patches a ResNet's grouped convolutions, which have as many inputs as filters, and no activation."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.Conv2D and layer.groups > 1:
            patches.wrap(layer, "call", functools.partial(_convolve_in_bundles, layer))
