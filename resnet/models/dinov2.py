"""DINOv2's vision transformer (Oquab et al., 2023) as a backbone.

Its feature map has the class token beside each patch, so the usual pooling gives the class token and the mean patch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from resnet.catalog import sizes
from resnet.catalog.architecture import LAST_STAGE
from resnet.catalog.transformer import EPSILON, PATCH, Transformer
from resnet.images.cropping import keys_kernel
from resnet.models import layer_graph, noise, patches
from resnet.models.builder import Builder
from resnet.models.layers import Layers
from resnet.models.network import Backbone
from resnet.settings.params import Params


def bicubic_matrix(old_size: int, new_size: int) -> np.ndarray:
    """Returns the matrix that resizes one axis as PyTorch does, with no antialiasing."""
    centres = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    rows = np.arange(new_size)[:, None]
    columns = taps.clip(0, old_size - 1).astype(int)
    matrix = np.zeros((new_size, old_size), np.float32)
    np.add.at(matrix, (rows, columns), keys_kernel(centres[:, None] - taps))
    return matrix


def _initializer(seed: int, name: str) -> Any:
    return tf_keras.initializers.TruncatedNormal(stddev=0.02, seed=noise.seed_for(seed, name))


class Tokens(tf_keras.layers.Layer):
    """Puts the class token before the patches, and adds each one's position, resized from the grid that is stored."""

    def __init__(self, grid: int, seed: int, **options: Any) -> None:
        super().__init__(**options)
        self._grid = grid
        self._seed = seed

    def _add_flat_tokens(self, name: str, count: int, width: int) -> tf.Variable:
        return self.add_weight(name, [count * width], initializer=_initializer(self._seed, name))

    def build(self, shape: tf.TensorShape) -> None:
        self._class_token = self._add_flat_tokens("class_token", count=1, width=shape[-1])
        self._positions = self._add_flat_tokens("positions", count=self._grid**2 + 1, width=shape[-1])

    def call(self, grid: tf.Tensor) -> tf.Tensor:
        _, rows, columns, width = grid.shape
        resize_rows = tf.constant(bicubic_matrix(self._grid, rows), grid.dtype)
        resize_columns = tf.constant(bicubic_matrix(self._grid, columns), grid.dtype)
        positions = tf.reshape(self._positions[width:], [self._grid, -1])
        positions = tf.reshape(tf.matmul(resize_rows, positions), [rows, self._grid, width])
        positions = tf.matmul(resize_columns, positions)
        class_token = self._class_token + self._positions[:width]
        added = tf.concat([[class_token], tf.reshape(positions, [-1, width])], 0)
        tokens = tf.reshape(grid, [-1, rows * columns, width])
        return tf.pad(tokens, [[0, 0], [1, 0], [0, 0]]) + added


class PerToken(tf_keras.layers.Dense):
    """As one matrix product, which compilers fuse with its bias and GELU, and whose shapes LiteRT can tell."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        _, count, width = tokens.shape
        rows = super().call(tf.reshape(tokens, [-1, width]))
        return tf.reshape(rows, [-1, count, self.units])


class SelfAttention(tf_keras.layers.Layer):
    """From the queries, the keys and the values to what each token attends to."""

    def __init__(self, heads: int, **options: Any) -> None:
        super().__init__(**options)
        self._heads = heads

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        _, tokens, width = inputs[0].shape
        head_width = width // self._heads

        def by_head(x: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(x, [-1, tokens, self._heads, head_width]), [0, 2, 1, 3])

        query, key, value = map(by_head, inputs)
        attention = tf.nn.softmax(tf.matmul(query * head_width**-0.5, key, transpose_b=True))
        attended = tf.transpose(tf.matmul(attention, value), [0, 2, 1, 3])
        return tf.reshape(attended, [-1, tokens, width])


class ScaledResidual(tf_keras.layers.Layer):
    """Adds a branch to the shortcut, with a learnt factor for each channel (LayerScale)."""

    def build(self, shapes: list[tf.TensorShape]) -> None:
        self._factors = self.add_weight("factors", shapes[0][-1:], initializer="ones")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        shortcut, branch = inputs
        return shortcut + branch * self._factors


def gelu(x: tf.Tensor) -> tf.Tensor:
    """Returns the exact GELU, in the form that oneDNN and the converters recognise."""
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
        patch_count = count - 1
        class_token, patch_tokens = tf.split(tokens, [1, patch_count], 1)
        side_by_side = tf.concat([tf.tile(class_token, [1, patch_count, 1]), patch_tokens], 2)
        return tf.reshape(side_by_side, [-1, patch_count, 1, 2 * width])


def _norm(x: Any, layers: Layers, name: str) -> Any:
    return TokenNorm(epsilon=EPSILON, **layers.named(name))(x)


def _block(x: Any, shape: Transformer, layers: Layers, block: str) -> Any:
    def dense(inputs: Any, role: str, activation: Any = None) -> Any:
        name = f"{block}_{role}"
        _, units = shape.dense_layers()[role]
        initializer = _initializer(layers.seed, name)
        return PerToken(units, activation, kernel_initializer=initializer, **layers.named(name))(inputs)

    normed = _norm(x, layers, f"{block}_norm1")
    query = dense(normed, "query")
    key = dense(normed, "key")
    value = dense(normed, "value")
    attended = SelfAttention(shape.vit_heads, **layers.named(f"{block}_attention"))([query, key, value])
    x = ScaledResidual(**layers.named(f"{block}_scale1"))([x, dense(attended, "projection")])

    normed = _norm(x, layers, f"{block}_norm2")
    if shape.vit_swiglu:
        gate_and_value = dense(normed, "fc1")
        hidden = SwiGlu(**layers.named(f"{block}_gate"))(gate_and_value)
    else:
        hidden = dense(normed, "fc1", gelu)
    return ScaledResidual(**layers.named(f"{block}_scale2"))([x, dense(hidden, "fc2")])


def build(shape: Transformer, image_size: sizes.Size, layers: Layers) -> Backbone:
    """Returns the backbone of this shape, with its initial weights."""
    images = tf_keras.Input(sizes.shape(image_size), name="images")
    x = tf_keras.layers.Conv2D(
        filters=shape.vit_width,
        kernel_size=PATCH,
        strides=PATCH,
        kernel_initializer=_initializer(layers.seed, "patches"),
        **layers.named("patches"),
    )(images)
    x = Tokens(shape.vit_grid, layers.seed, **layers.named("tokens"))(x)
    last_tokens = {0: x}
    for number in range(1, shape.vit_layers + 1):
        x = _block(x, shape, layers, f"block{number}")
        last_tokens[shape.stage_of(number)] = x
    last_tokens[LAST_STAGE] = _norm(x, layers, "final_norm")
    ends = {stage: AsMap(**layers.named(f"stage{stage}_map"))(tokens) for stage, tokens in last_tokens.items()}
    return Backbone.from_ends(images, ends)


def _build_for_run(params: Params, layers: Layers) -> Backbone:
    return build(params.as_a(Transformer), params.image_size, layers)


def _unfused(layer: PerToken, stock_call: Callable[..., tf.Tensor], tokens: tf.Tensor) -> tf.Tensor:
    _, count, width = tokens.shape
    rows = tf.matmul(tf.reshape(tokens, [-1, width]), layer.kernel)
    products = tf.reshape(rows, [-1, count, layer.units])
    return layer.activation(tf.nn.bias_add(products, layer.bias))


def speed_up(model: tf_keras.Model) -> None:
    """A reshape before the bias keeps oneDNN from its fused product, which on AVX2 makes the network a fifth slower."""
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, PerToken):
            patches.wrap(layer, "call", functools.partial(_unfused, layer))


def _column_as_grid(heat_maps: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
    """Returns the values of a column of patches, in their places over the images."""
    _, height, width, _ = images.shape
    return tf.reshape(heat_maps, [-1, height // PATCH, width // PATCH])


BUILDER = Builder(_build_for_run, tune_for_cpu=speed_up, as_grid=_column_as_grid)
