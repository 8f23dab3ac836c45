"""The layers of a ResNet and of a head, set up as tensorflow/tpu has them. A plain ResNet needs only stock ones."""

import dataclasses
import math
from typing import Any

import tf_keras
from tf_keras import layers as keras_layers

from resnet.catalog.architecture import BATCH_NORM_EPSILON, Conv, Norm
from resnet.catalog.head import HeadLayer
from resnet.models import noise
from resnet.models.evonorm import EvoNorm

POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}
_LAYER_NORM_EPSILON = 1e-6
_POOLINGS = {
    "avg": keras_layers.GlobalAveragePooling2D,
    "max": keras_layers.GlobalMaxPooling2D,
    "flatten": keras_layers.Flatten,
}


@dataclasses.dataclass(frozen=True)
class Layers:
    """Each method applies new layers to a tensor, and returns their output.

    Each layer gets its own dtype policy and seed, so nothing global is touched. The fields are the settings of the
    same names.
    """

    data_format: str = "channels_last"
    precision: str = "float32"
    bn_momentum: float = 0.9
    seed: int = 0
    sync_batch_norm: bool = False
    norm_act_layer: str = "bn_relu"

    def named(self, name: str) -> dict[str, Any]:
        """Returns the options that every layer takes: its name and the run's dtype policy."""
        return {"name": name, "dtype": POLICIES[self.precision]}

    def seed_for(self, name: str) -> int:
        """Returns the seed for the initial weights of the layer `name`."""
        return noise.seed_for(self.seed, name)

    def to_data_format(self, images: Any) -> Any:
        """The network takes channels_last whatever its own layout."""
        if self.data_format == "channels_last":
            return images
        return keras_layers.Permute((3, 1, 2), **self.named("to_channels_first"))(images)

    def _pad(self, x: Any, amount: int, name: str) -> Any:
        return keras_layers.ZeroPadding2D(amount, self.data_format, **self.named(f"{name}_pad"))(x)

    def conv(self, x: Any, conv: Conv, activation: str | None = None) -> Any:
        # SAME padding with a stride would depend on the input's size; tensorflow/tpu and timm pad evenly instead.
        if conv.stride > 1 and conv.size > 1:
            x = self._pad(x, conv.size // 2, conv.name)
        return keras_layers.Conv2D(
            filters=conv.filters,
            kernel_size=conv.shape[:2],
            strides=conv.stride,
            padding="same" if conv.stride == 1 else "valid",
            data_format="channels_last" if conv.is_along_channels else self.data_format,
            groups=conv.groups,
            activation=activation,
            use_bias=conv.has_bias,
            kernel_initializer=tf_keras.initializers.VarianceScaling(seed=self.seed_for(conv.name)),
            **self.named(conv.name),
        )(x)

    def norm(self, x: Any, norm: Norm, starts_at_zero: bool = False) -> Any:
        return keras_layers.BatchNormalization(
            axis=3 if self.data_format == "channels_last" and x.shape.rank == 4 else 1,
            momentum=self.bn_momentum,
            epsilon=BATCH_NORM_EPSILON,
            gamma_initializer="zeros" if starts_at_zero else "ones",
            synchronized=self.sync_batch_norm,
            **self.named(norm.name),
        )(x)

    def relu(self, x: Any, name: str) -> Any:
        return keras_layers.ReLU(**self.named(name))(x)

    def norm_act(self, x: Any, norm: Norm) -> Any:
        """A batch norm and its ReLU, or the EvoNorm that stands for both."""
        if self.norm_act_layer == "bn_relu":
            return self.relu(self.norm(x, norm), f"{norm.name}_relu")
        return EvoNorm(
            kind=self.norm_act_layer,
            data_format=self.data_format,
            momentum=self.bn_momentum,
            synchronized=self.sync_batch_norm,
            **self.named(norm.name),
        )(x)

    def add(self, x: Any, shortcut: Any, name: str) -> Any:
        return keras_layers.Add(**self.named(name))([x, shortcut])

    def max_pool(self, x: Any, even_padding: bool, name: str) -> Any:
        if even_padding:  # Zeros are as good as minus infinity here, after a ReLU.
            x = self._pad(x, 1, name)
        return keras_layers.MaxPooling2D(
            pool_size=3,
            strides=2,
            padding="valid" if even_padding else "same",
            data_format=self.data_format,
            **self.named(name),
        )(x)

    def halve(self, x: Any, name: str) -> Any:
        return keras_layers.AveragePooling2D(
            pool_size=2, strides=2, padding="same", data_format=self.data_format, **self.named(name)
        )(x)

    def excite(self, x: Any, convs: tuple[Conv, ...], name: str) -> Any:
        """Squeeze-and-excitation with two convolutions, or efficient channel attention with one."""
        mean = keras_layers.GlobalAveragePooling2D(self.data_format, keepdims=True, **self.named(f"{name}_squeeze"))(x)
        if convs[0].is_along_channels:
            channels = math.prod(mean.shape[1:])
            column = keras_layers.Reshape((channels, 1, 1), **self.named(f"{name}_column"))(mean)
            gates = self.conv(column, convs[0], "sigmoid")
            gates = keras_layers.Reshape(mean.shape[1:], **self.named(f"{name}_gates"))(gates)
        else:
            squeezed = self.conv(mean, convs[0], "relu")
            gates = self.conv(squeezed, convs[1], "sigmoid")
        return keras_layers.Multiply(**self.named(name))([x, gates])

    def dropout(self, x: Any, rate: float, name: str, whole_examples: bool = False) -> Any:
        if not rate:
            return x
        noise_shape = (None, 1, 1, 1) if whole_examples else None
        return noise.Dropout(rate, self.seed, noise_shape, **self.named(name))(x)

    def dropblock(self, x: Any, final_rate: float, size: int, name: str) -> Any:
        if not final_rate:
            return x
        return noise.DropBlock(final_rate, size, self.data_format, self.seed, **self.named(name))(x)

    def pool(self, x: Any, kind: str, name: str) -> Any:
        if kind == "dev":
            return self._deviation(x, name)
        return _POOLINGS[kind](self.data_format, **self.named(name))(x)

    def _deviation(self, x: Any, name: str) -> Any:
        """Half the mean absolute deviation, which unlike the standard deviation can be made of stock layers."""
        mean = keras_layers.GlobalAveragePooling2D(self.data_format, keepdims=True, **self.named(f"{name}_mean"))(x)
        centred = keras_layers.Subtract(**self.named(f"{name}_centred"))([x, mean])
        return self.pool(self.relu(centred, f"{name}_above"), "avg", name)

    def concatenate(self, pooled: list[Any], name: str) -> Any:
        if len(pooled) == 1:
            return pooled[0]
        return keras_layers.Concatenate(**self.named(name))(pooled)

    def hidden(self, x: Any, layer: HeadLayer, name: str) -> Any:
        """One of `head_layers`."""
        if layer.kind == "dropout":
            return self.dropout(x, layer.rate, name)
        if layer.kind == "batch_norm":
            return self.norm(x, Norm(name, x.shape[-1]))
        if layer.kind == "layer_norm":
            return keras_layers.LayerNormalization(epsilon=_LAYER_NORM_EPSILON, **self.named(name))(x)
        if layer.kind == "rbf":
            return self._gaussian_kernel(x, layer.units, name)
        if layer.activation == "hard_swish":
            return self._hard_swish(self._dense(x, layer.units, None, name), name)
        return self._dense(x, layer.units, layer.activation, name)

    def _dense(self, x: Any, units: int, activation: str | None, name: str) -> Any:
        initializer = tf_keras.initializers.GlorotUniform(self.seed_for(name))
        return keras_layers.Dense(units, activation, kernel_initializer=initializer, **self.named(name))(x)

    def _gaussian_kernel(self, x: Any, centres: int, name: str) -> Any:
        """exp(-d²/2) for each centre, where d² is the mean squared difference, from stock layers.

        The dense layer's kernel is the centres over the width, and its bias minus half their mean squares.
        """
        products = self._dense(x, centres, None, name)
        squares = keras_layers.Dot(axes=1, **self.named(f"{name}_squares"))([x, x])
        own_part = keras_layers.Rescaling(-0.5 / x.shape[-1], **self.named(f"{name}_own_part"))(squares)
        exponents = keras_layers.Add(**self.named(f"{name}_exponents"))([products, own_part])
        return keras_layers.Activation("exponential", **self.named(f"{name}_kernel"))(exponents)

    def _hard_swish(self, x: Any, name: str) -> Any:
        """From stock layers, since tf-keras has no such activation."""
        shifted = keras_layers.Rescaling(scale=1 / 6, offset=0.5, **self.named(f"{name}_shift"))(x)
        gate = keras_layers.ReLU(max_value=1.0, **self.named(f"{name}_gate"))(shifted)
        return keras_layers.Multiply(**self.named(f"{name}_hard_swish"))([x, gate])

    def logits(self, x: Any, classes: int) -> Any:
        """Always float32: logits in 16 bits lose accuracy and save no time."""
        initializer = tf_keras.initializers.RandomNormal(stddev=0.01, seed=self.seed_for("logits"))
        return keras_layers.Dense(classes, kernel_initializer=initializer, name="logits", dtype="float32")(x)
