"""ResNeXt's grouped convolutions as a few dense ones, whose kernels are zero between the groups.

Keras sends a grouped one through XLA, which is slow on a CPU and which the converters do not take, and TensorFlow's own
has no gradient there.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.models import layer_graph, patches

_MOST_CHANNELS = 64  # Of each dense one. Narrower ones waste fewer products, but make too large a graph.


def _in_bundles(layer: Any, stock: Any, inputs: tf.Tensor) -> tf.Tensor:
    width, axis = layer.filters // layer.groups, 3 if layer.data_format == "channels_last" else 1
    groups = max(n for n in range(1, max(_MOST_CHANNELS // width, 1) + 1) if layer.groups % n == 0)
    bundles, kernel = layer.groups // groups, tf.convert_to_tensor(layer.kernel)
    own = tf.constant(np.tile(np.kron(np.eye(groups), np.ones((width, width))), bundles), kernel.dtype)
    pairs = zip(
        tf.split(inputs, bundles, axis), tf.split(tf.tile(kernel, [1, 1, groups, 1]) * own, bundles, 3), strict=True
    )
    outputs = tf.concat([layer.convolution_op(*pair) for pair in pairs], axis)
    return tf.nn.bias_add(outputs, layer.bias, "NHWC" if axis == 3 else "NCHW") if layer.use_bias else outputs


def make_portable(model: tf_keras.Model) -> None:
    """For a ResNet's, which have as many inputs as filters, and no activation."""
    for _, layer in layer_graph.leaves(model.layers):
        if type(layer) is tf_keras.layers.Conv2D and layer.groups > 1:
            patches.wrap(layer, "call", functools.partial(_in_bundles, layer))
