"""Builds a ResNet's backbone."""

import dataclasses
from typing import Any

import tf_keras

from resnet.catalog import sizes
from resnet.catalog.architecture import Architecture, Block
from resnet.models import layer_graph
from resnet.models.layers import Layers
from resnet.models.network import Backbone


@dataclasses.dataclass(frozen=True)
class Regularizers:
    """Stochastic depth and DropBlock. Both grow with the stage, as in tensorflow/tpu."""

    drop_connect_rate: float = 0.0
    dropblock_groups: tuple[int, ...] = ()
    dropblock_keep_prob: float = 0.9
    dropblock_size: int = 7

    def skip_rate(self, stage: int) -> float:
        return self.drop_connect_rate * (stage + 1) / 5

    def dropblock_rate(self, stage: int) -> float:
        return (1 - self.dropblock_keep_prob) / 4 ** (4 - stage) if stage in self.dropblock_groups else 0.0


def _block(layers: Layers, x: Any, block: Block, pre_activation: bool, regularizers: Regularizers) -> Any:
    def dropblock(x: Any, place: object) -> Any:
        rate, size = regularizers.dropblock_rate(block.stage), regularizers.dropblock_size
        return layers.dropblock(x, rate, size, f"{block.name}_dropblock_{place}")

    shortcut, inner_norms = x, block.norms[1:] if pre_activation else block.norms[:-1]
    if pre_activation:
        x = layers.norm_act(x, block.norms[0])
    if block.shortcut:
        shortcut = layers.halve(x, f"{block.name}_shortcut_pool") if block.pools_shortcut else x
        shortcut = layers.conv(shortcut, block.shortcut)
    if block.shortcut_norm:
        shortcut = layers.norm(shortcut, block.shortcut_norm)
    for number, (conv, norm) in enumerate(zip(block.convs[:-1], inner_norms, strict=True), 1):
        x = dropblock(layers.norm_act(layers.conv(x, conv), norm), number)
    x = layers.conv(x, block.convs[-1])
    if not pre_activation:  # With it, no norm starts at zero: a ReLU follows each, and would pass no gradient.
        x = dropblock(layers.norm(x, block.norms[-1], starts_at_zero=True), len(block.convs))
    if block.excitation:
        x = layers.excite(x, block.excitation, f"{block.name}_se")
    x = layers.dropout(x, regularizers.skip_rate(block.stage), f"{block.name}_skip", whole_examples=True)
    x = layers.add(x, dropblock(shortcut, "shortcut"), f"{block.name}_add")
    return x if pre_activation else layers.relu(x, f"{block.name}_relu")


def build(architecture: Architecture, image_size: sizes.Size, layers: Layers, regularizers: Regularizers) -> Backbone:
    images = tf_keras.Input(sizes.shape(image_size), name="images")
    x = layers.arrange(images)
    for conv, norm in architecture.stem():
        x = layers.conv(x, conv)
        x = layers.norm_act(x, norm) if norm else x
    if architecture.has_max_pool:
        x = layers.max_pool(x, architecture.resnet_variant != "tpu", "stem_pool")
    ends = {0: x}
    for block in architecture.blocks():
        x = ends[block.stage] = _block(layers, x, block, architecture.pre_activation, regularizers)
    if architecture.final_norm:
        ends[4] = layers.norm_act(x, architecture.final_norm)
    parts = {node.layer.name: part for part in sorted(ends, reverse=True) for node in layer_graph.calls([ends[part]])}
    return Backbone(images, ends, parts)
