"""DINOv2's vision transformer (Oquab et al., 2023) as a backbone.

Its feature map has the class token beside each patch, so the usual pooling gives the class token and the mean patch.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.catalog import sizes
from resnet.catalog.transformer import EPSILON, PATCH, Transformer
from resnet.images.cropping import keys_kernel
from resnet.models import layer_graph, noise, patches
from resnet.models.layers import POLICIES, Layers
from resnet.models.network import Backbone


def _bicubic(before: int, after: int) -> np.ndarray:
    """The matrix that resizes one axis as PyTorch does, with no antialiasing."""
    at = (np.arange(after) + 0.5) * before / after - 0.5
    taps, matrix = np.floor(at)[:, None] + np.arange(-1, 3), np.zeros((after, before), np.float32)
    np.add.at(
        matrix, (np.arange(after)[:, None], taps.clip(0, before - 1).astype(int)), keys_kernel(at[:, None] - taps)
    )
    return matrix


def _initial(seed: int, name: str) -> Any:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02, seed=noise.seed_for(seed, name))


class Tokens(tf_keras.layers.Layer):
    """Puts the class token before the patches, and adds each one's position, resized from the grid that is stored."""

    def __init__(self, grid: int, seed: int, **options: Any) -> None:
        super().__init__(**options)
        self._grid, self._seed = grid, seed

    def build(self, shape: tf.TensorShape) -> None:
        self._class_token, self._positions = (
            self.add_weight(name, [count * shape[-1]], initializer=_initial(self._seed, name))
            for name, count in (("class_token", 1), ("positions", self._grid**2 + 1))
        )

    def call(self, grid: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = grid.shape
        down, across = (tf.constant(_bicubic(self._grid, count), grid.dtype) for count in (rows, columns))
        stored = tf.reshape(self._positions[width:], [self._grid, -1])
        positions = tf.matmul(across, tf.reshape(tf.matmul(down, stored), [rows, self._grid, width]))
        added = tf.concat([[self._class_token + self._positions[:width]], tf.reshape(positions, [-1, width])], 0)
        return tf.pad(tf.reshape(grid, [-1, rows * columns, width]), [[0, 0], [1, 0], [0, 0]]) + added


class PerToken(tf_keras.layers.Dense):
    """As one matrix product, which compilers fuse with its bias and GELU, and whose shapes LiteRT can tell."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.reshape(super().call(tf.reshape(tokens, [-1, tokens.shape[2]])), [-1, tokens.shape[1], self.units])


def _unfused(layer: PerToken, stock: Any, tokens: tf.Tensor) -> tf.Tensor:
    rows = tf.matmul(tf.reshape(tokens, [-1, tokens.shape[2]]), layer.kernel)
    return layer.activation(tf.nn.bias_add(tf.reshape(rows, [-1, tokens.shape[1], layer.units]), layer.bias))


def speed_up(model: tf_keras.Model) -> None:
    """A reshape before the bias keeps oneDNN from its fused product, which on AVX2 makes the network a fifth slower."""
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, PerToken):
            patches.wrap(layer, "call", functools.partial(_unfused, layer))


class SelfAttention(tf_keras.layers.Layer):
    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self._heads = heads

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        _, tokens, width = inputs[0].shape
        each = width // self._heads
        query, key, value = (tf.transpose(tf.reshape(x, [-1, tokens, self._heads, each]), [0, 2, 1, 3]) for x in inputs)
        shares = tf.nn.softmax(tf.matmul(query * each**-0.5, key, transpose_b=True))
        return tf.reshape(tf.transpose(tf.matmul(shares, value), [0, 2, 1, 3]), [-1, tokens, width])


class ScaledResidual(tf_keras.layers.Layer):
    def build(self, shapes: list[tf.TensorShape]) -> None:
        self._factors = self.add_weight("factors", shapes[0][-1:], initializer="ones")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return inputs[0] + inputs[1] * self._factors


def gelu(x: tf.Tensor) -> tf.Tensor:
    """The exact one, in the form that oneDNN and the converters recognise."""
    return 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5)))


class SwiGlu(tf_keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        gate, value = tf.split(x, 2, -1)
        return gate * tf.sigmoid(gate) * value


class TokenNorm(tf_keras.layers.LayerNormalization):
    """With half of the stock layer's passes over the tokens."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        x = tf.cast(tokens, tf.float32)
        x -= tf.reduce_mean(x, -1, keepdims=True)
        x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + self.epsilon)
        return tf.cast(tf.nn.bias_add(x * self.gamma, self.beta), tokens.dtype)


class AsMap(tf_keras.layers.Layer):
    """The map is one column of patches, since training may have other image sizes than evaluation."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        _, count, width = tokens.shape
        first, rest = tf.split(tokens, [1, count - 1], 1)
        return tf.reshape(tf.concat([tf.tile(first, [1, count - 1, 1]), rest], 2), [-1, count - 1, 1, 2 * width])


def build(shape: Transformer, image_size: sizes.Size, layers: Layers) -> Backbone:
    policy = POLICIES[layers.precision]

    def dense(x: Any, block: str, name: str, activation: Any = None) -> Any:
        initializer, units = _initial(layers.seed, f"{block}_{name}"), shape.dense_layers()[name][1]
        return PerToken(units, activation, kernel_initializer=initializer, name=f"{block}_{name}", dtype=policy)(x)

    def norm(x: Any, name: str) -> Any:
        return TokenNorm(epsilon=EPSILON, name=name, dtype=policy)(x)

    images, initializer = tf_keras.Input(sizes.shape(image_size), name="images"), _initial(layers.seed, "patches")
    x = tf_keras.layers.Conv2D(
        shape.vit_width, PATCH, PATCH, kernel_initializer=initializer, name="patches", dtype=policy
    )(images)
    ends = {0: (x := Tokens(shape.vit_grid, layers.seed, name="tokens", dtype=policy)(x))}
    for number in range(1, shape.vit_layers + 1):
        block = f"block{number}"
        normed = norm(x, f"{block}_norm1")
        views = [dense(normed, block, name) for name in ("query", "key", "value")]
        attended = SelfAttention(shape.vit_heads, name=f"{block}_attention", dtype=policy)(views)
        x = ScaledResidual(name=f"{block}_scale1", dtype=policy)([x, dense(attended, block, "projection")])
        inner = dense(norm(x, f"{block}_norm2"), block, "fc1", None if shape.vit_swiglu else gelu)
        inner = SwiGlu(name=f"{block}_gate", dtype=policy)(inner) if shape.vit_swiglu else inner
        x = ScaledResidual(name=f"{block}_scale2", dtype=policy)([x, dense(inner, block, "fc2")])
        ends[shape.stage_of(number)] = x
    ends[4] = norm(x, "final_norm")
    maps = {stage: AsMap(name=f"stage{stage}_map", dtype=policy)(tokens) for stage, tokens in ends.items()}
    parts = {node.layer.name: part for part in sorted(maps, reverse=True) for node in layer_graph.calls([maps[part]])}
    return Backbone(images, maps, parts)
