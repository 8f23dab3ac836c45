"""The stock Keras layers of a ResNet, set up as tensorflow/tpu has them."""

import dataclasses
import zlib
from typing import Any

import tf_keras

from resnet.architecture import Conv, Norm

BATCH_NORM_EPSILON = 1e-5
_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


@dataclasses.dataclass(frozen=True)
class Layers:
    """Applies new layers to a tensor. Each gets its own dtype policy and seed, so nothing global is touched."""

    data_format: str = "channels_last"
    precision: str = "float32"
    bn_momentum: float = 0.9
    seed: int = 0
    sync_batch_norm: bool = False

    def _common(self, name: str) -> dict[str, str]:
        return {"name": name, "dtype": _POLICIES[self.precision]}

    def _seed_for(self, name: str) -> int:
        return zlib.crc32(f"{self.seed}/{name}".encode()) % 2**31

    def arrange(self, images: Any) -> Any:
        """The network takes channels_last whatever its own layout."""
        if self.data_format == "channels_last":
            return images
        return tf_keras.layers.Permute((3, 1, 2), **self._common("to_channels_first"))(images)

    def _pad(self, x: Any, amount: int, name: str) -> Any:
        return tf_keras.layers.ZeroPadding2D(amount, self.data_format, **self._common(f"{name}_pad"))(x)

    def conv(self, x: Any, conv: Conv) -> Any:
        # SAME padding with a stride would depend on the input's size; both peers pad evenly instead.
        if conv.stride > 1 and conv.size > 1:
            x = self._pad(x, conv.size // 2, conv.name)
        return tf_keras.layers.Conv2D(
            conv.filters,
            conv.size,
            conv.stride,
            "same" if conv.stride == 1 else "valid",
            self.data_format,
            use_bias=False,
            kernel_initializer=tf_keras.initializers.VarianceScaling(seed=self._seed_for(conv.name)),
            **self._common(conv.name),
        )(x)

    def norm(self, x: Any, norm: Norm, starts_at_zero: bool = False) -> Any:
        return tf_keras.layers.BatchNormalization(
            axis=3 if self.data_format == "channels_last" else 1,
            momentum=self.bn_momentum,
            epsilon=BATCH_NORM_EPSILON,
            gamma_initializer="zeros" if starts_at_zero else "ones",
            synchronized=self.sync_batch_norm,
            **self._common(norm.name),
        )(x)

    def relu(self, x: Any, name: str) -> Any:
        return tf_keras.layers.ReLU(**self._common(name))(x)

    def norm_relu(self, x: Any, norm: Norm) -> Any:
        return self.relu(self.norm(x, norm), f"{norm.name}_relu")

    def add(self, x: Any, shortcut: Any, name: str) -> Any:
        return tf_keras.layers.Add(**self._common(name))([x, shortcut])

    def max_pool(self, x: Any, even_padding: bool, name: str) -> Any:
        if even_padding:  # Zeros are as good as minus infinity here, after a ReLU.
            x = self._pad(x, 1, name)
        padding = "valid" if even_padding else "same"
        return tf_keras.layers.MaxPooling2D(3, 2, padding, self.data_format, **self._common(name))(x)

    def average(self, x: Any, name: str) -> Any:
        return tf_keras.layers.GlobalAveragePooling2D(self.data_format, **self._common(name))(x)

    def dense(self, x: Any, units: int, name: str) -> Any:
        """Always float32: logits in 16 bits lose accuracy and save no time."""
        initializer = tf_keras.initializers.RandomNormal(stddev=0.01, seed=self._seed_for(name))
        return tf_keras.layers.Dense(units, kernel_initializer=initializer, name=name, dtype="float32")(x)
