"""Builds a ResNet as one flat functional Keras model, and cuts it where layers are frozen."""

import dataclasses
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.architecture import Architecture, Block
from resnet.resnet_layers import Layers


@dataclasses.dataclass(frozen=True)
class Network:
    """`model` takes normalised NHWC images to float32 logits. `ends` has the output of each part that can be frozen."""

    model: tf_keras.Model
    ends: dict[str, Any]

    def up_to(self, part: str) -> tf_keras.Model:
        return tf_keras.Model(self.model.input, self.ends[part])

    def after(self, part: str) -> tf_keras.Model:
        return tf_keras.Model(self.ends[part], self.model.output)


def named_variables(model: tf_keras.Model) -> dict[str, tf.Variable]:
    """Names each variable `layer/kind`, whatever scope or strategy it was made in."""
    return {
        f"{layer.name}/{variable.name.rpartition('/')[2].partition(':')[0]}": variable
        for layer in model.layers
        for variable in layer.weights
    }


def _block(layers: Layers, x: Any, block: Block) -> Any:
    shortcut = x
    if block.shortcut and block.shortcut_norm:
        shortcut = layers.norm(layers.conv(x, block.shortcut), block.shortcut_norm)
    for conv, norm in zip(block.convs[:-1], block.norms[:-1], strict=True):
        x = layers.norm_relu(layers.conv(x, conv), norm)
    x = layers.norm(layers.conv(x, block.convs[-1]), block.norms[-1], starts_at_zero=True)
    return layers.relu(layers.add(x, shortcut, f"{block.name}_add"), f"{block.name}_relu")


def _pre_activation_block(layers: Layers, x: Any, block: Block) -> Any:
    # No batch norm starts at zero here: each is followed by a ReLU, which would then never pass a gradient.
    shortcut = x
    for conv, norm in zip(block.convs, block.norms, strict=True):
        x = layers.norm_relu(x, norm)
        if block.shortcut and conv is block.convs[0]:
            shortcut = layers.conv(x, block.shortcut)
        x = layers.conv(x, conv)
    return layers.add(x, shortcut, f"{block.name}_add")


def build(architecture: Architecture, num_classes: int, image_size: int, layers: Layers) -> Network:
    images = tf_keras.Input((image_size, image_size, 3), name="images")
    x = layers.conv(layers.arrange(images), architecture.stem)
    if not architecture.pre_activation:
        x = layers.norm_relu(x, architecture.outer_norm)
    ends = {"stem": layers.max_pool(x, architecture.resnet_variant == "torchvision", "stem_pool")}
    x = ends["stem"]
    for block in architecture.blocks():
        x = (_pre_activation_block if architecture.pre_activation else _block)(layers, x, block)
        ends[f"stage{block.stage}"] = x
    if architecture.pre_activation:
        x = layers.norm_relu(x, architecture.outer_norm)
    ends["backbone"] = layers.average(x, "average_pool")
    logits = layers.dense(ends["backbone"], num_classes, "logits")
    return Network(tf_keras.Model(images, logits, name=f"resnet{architecture.resnet_depth}"), ends)
