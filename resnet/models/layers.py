"""The layers of a ResNet and of a head, set up as tensorflow/tpu has them. A plain ResNet needs only stock ones."""

import dataclasses
import math
from typing import Any

import tf_keras

from resnet.catalog.architecture import Conv, Norm
from resnet.catalog.head import HeadLayer
from resnet.models import noise
from resnet.models.evonorm import EvoNorm

BATCH_NORM_EPSILON = 1e-5
POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}
_LAYER_NORM_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Layers:
    """Applies new layers to a tensor. Each gets its own dtype policy and seed, so nothing global is touched."""

    data_format: str = "channels_last"
    precision: str = "float32"
    bn_momentum: float = 0.9
    seed: int = 0
    sync_batch_norm: bool = False
    norm_act_layer: str = "bn_relu"

    def _common(self, name: str) -> dict[str, Any]:
        return {"name": name, "dtype": POLICIES[self.precision]}

    def _seed_for(self, name: str) -> int:
        return noise.seed_for(self.seed, name)

    def arrange(self, images: Any) -> Any:
        """The network takes channels_last whatever its own layout."""
        if self.data_format == "channels_last":
            return images
        return tf_keras.layers.Permute((3, 1, 2), **self._common("to_channels_first"))(images)

    def _pad(self, x: Any, amount: int, name: str) -> Any:
        return tf_keras.layers.ZeroPadding2D(amount, self.data_format, **self._common(f"{name}_pad"))(x)

    def conv(self, x: Any, conv: Conv, activation: str | None = None) -> Any:
        # SAME padding with a stride would depend on the input's size; both peers pad evenly instead.
        if conv.stride > 1 and conv.size > 1:
            x = self._pad(x, conv.size // 2, conv.name)
        return tf_keras.layers.Conv2D(
            conv.filters,
            conv.shape[:2],
            conv.stride,
            "same" if conv.stride == 1 else "valid",
            "channels_last" if conv.is_along_channels else self.data_format,
            groups=conv.groups,
            activation=activation,
            use_bias=conv.has_bias,
            kernel_initializer=tf_keras.initializers.VarianceScaling(seed=self._seed_for(conv.name)),
            **self._common(conv.name),
        )(x)

    def norm(self, x: Any, norm: Norm, starts_at_zero: bool = False) -> Any:
        return tf_keras.layers.BatchNormalization(
            axis=3 if self.data_format == "channels_last" and x.shape.rank == 4 else 1,
            momentum=self.bn_momentum,
            epsilon=BATCH_NORM_EPSILON,
            gamma_initializer="zeros" if starts_at_zero else "ones",
            synchronized=self.sync_batch_norm,
            **self._common(norm.name),
        )(x)

    def relu(self, x: Any, name: str) -> Any:
        return tf_keras.layers.ReLU(**self._common(name))(x)

    def norm_act(self, x: Any, norm: Norm) -> Any:
        if self.norm_act_layer == "bn_relu":
            return self.relu(self.norm(x, norm), f"{norm.name}_relu")
        options = (self.norm_act_layer, self.data_format, self.bn_momentum, self.sync_batch_norm)
        return EvoNorm(*options, **self._common(norm.name))(x)

    def add(self, x: Any, shortcut: Any, name: str) -> Any:
        return tf_keras.layers.Add(**self._common(name))([x, shortcut])

    def max_pool(self, x: Any, even_padding: bool, name: str) -> Any:
        if even_padding:  # Zeros are as good as minus infinity here, after a ReLU.
            x = self._pad(x, 1, name)
        padding = "valid" if even_padding else "same"
        return tf_keras.layers.MaxPooling2D(3, 2, padding, self.data_format, **self._common(name))(x)

    def halve(self, x: Any, name: str) -> Any:
        return tf_keras.layers.AveragePooling2D(2, 2, "same", self.data_format, **self._common(name))(x)

    def excite(self, x: Any, convs: tuple[Conv, ...], name: str) -> Any:
        mean = tf_keras.layers.GlobalAveragePooling2D(self.data_format, True, **self._common(f"{name}_squeeze"))(x)
        if convs[0].is_along_channels:
            column = tf_keras.layers.Reshape((math.prod(mean.shape[1:]), 1, 1), **self._common(f"{name}_column"))(mean)
            gates = self.conv(column, convs[0], "sigmoid")
            gates = tf_keras.layers.Reshape(mean.shape[1:], **self._common(f"{name}_gates"))(gates)
        else:
            gates = self.conv(self.conv(mean, convs[0], "relu"), convs[1], "sigmoid")
        return tf_keras.layers.Multiply(**self._common(name))([x, gates])

    def dropout(self, x: Any, rate: float, name: str, whole_examples: bool = False) -> Any:
        shape = (None, 1, 1, 1) if whole_examples else None
        return noise.Dropout(rate, self.seed, shape, **self._common(name))(x) if rate else x

    def dropblock(self, x: Any, final_rate: float, size: int, name: str) -> Any:
        if not final_rate:
            return x
        return noise.DropBlock(final_rate, size, self.data_format, self.seed, **self._common(name))(x)

    def pool(self, x: Any, kind: str, name: str) -> Any:
        stock = tf_keras.layers
        layer = {"avg": stock.GlobalAveragePooling2D, "max": stock.GlobalMaxPooling2D, "flatten": stock.Flatten}[kind]
        return layer(self.data_format, **self._common(name))(x)

    def concatenate(self, pooled: list[Any], name: str) -> Any:
        return pooled[0] if len(pooled) == 1 else tf_keras.layers.Concatenate(**self._common(name))(pooled)

    def hidden(self, x: Any, layer: HeadLayer, name: str) -> Any:
        if layer.kind == "dropout":
            return self.dropout(x, layer.rate, name)
        if layer.kind == "batch_norm":
            return self.norm(x, Norm(name, x.shape[-1]))
        if layer.kind == "layer_norm":
            return tf_keras.layers.LayerNormalization(epsilon=_LAYER_NORM_EPSILON, **self._common(name))(x)
        initializer = tf_keras.initializers.GlorotUniform(self._seed_for(name))
        is_stock = layer.activation != "hard_swish"
        activation = layer.activation if is_stock else None
        x = tf_keras.layers.Dense(layer.units, activation, kernel_initializer=initializer, **self._common(name))(x)
        if is_stock:
            return x
        shifted = tf_keras.layers.Rescaling(1 / 6, 0.5, **self._common(f"{name}_shift"))(x)
        gate = tf_keras.layers.ReLU(1.0, **self._common(f"{name}_gate"))(shifted)
        return tf_keras.layers.Multiply(**self._common(f"{name}_hard_swish"))([x, gate])

    def logits(self, x: Any, classes: int) -> Any:
        """Always float32: logits in 16 bits lose accuracy and save no time."""
        initializer = tf_keras.initializers.RandomNormal(stddev=0.01, seed=self._seed_for("logits"))
        return tf_keras.layers.Dense(classes, kernel_initializer=initializer, name="logits", dtype="float32")(x)
