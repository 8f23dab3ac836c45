"""Builds a ResNet's backbone."""

import dataclasses
from typing import Any

import tf_keras

from resnet.catalog import sizes
from resnet.catalog.architecture import LAST_STAGE, Architecture, Block
from resnet.models import grouped
from resnet.models.builder import Builder
from resnet.models.layers import Layers
from resnet.models.network import Backbone
from resnet.settings.params import Params


@dataclasses.dataclass(frozen=True)
class Regularizers:
    """Stochastic depth and DropBlock. Both grow with the stage, as in tensorflow/tpu."""

    drop_connect_rate: float = 0.0
    dropblock_groups: tuple[int, ...] = ()
    dropblock_keep_prob: float = 0.9
    dropblock_size: int = 7

    def skip_rate(self, stage: int) -> float:
        """Returns the chance that an example skips a block of this stage."""
        return self.drop_connect_rate * (stage + 1) / 5

    def dropblock_rate(self, stage: int) -> float:
        """Returns the share of this stage's activations that DropBlock zeroes at the end of the run."""
        if stage not in self.dropblock_groups:
            return 0.0
        return (1 - self.dropblock_keep_prob) / 4 ** (LAST_STAGE - stage)


def _block(x: Any, block: Block, pre_activation: bool, layers: Layers, regularizers: Regularizers) -> Any:
    def dropblock(inputs: Any, place: int | str) -> Any:
        rate = regularizers.dropblock_rate(block.stage)
        return layers.dropblock(inputs, rate, regularizers.dropblock_size, f"{block.name}_dropblock_{place}")

    shortcut = x
    if pre_activation:
        x = layers.norm_act(x, block.norms[0])
    if block.shortcut:
        shortcut = layers.halve(x, f"{block.name}_shortcut_pool") if block.pools_shortcut else x
        shortcut = layers.conv(shortcut, block.shortcut)
    if block.shortcut_norm:
        shortcut = layers.norm(shortcut, block.shortcut_norm)

    inner_norms = block.norms[1:] if pre_activation else block.norms[:-1]
    for number, (conv, norm) in enumerate(zip(block.convs[:-1], inner_norms, strict=True), 1):
        x = layers.conv(x, conv)
        x = layers.norm_act(x, norm)
        x = dropblock(x, number)
    x = layers.conv(x, block.convs[-1])
    if not pre_activation:  # With it, no norm starts at zero: a ReLU follows each, and would pass no gradient.
        x = layers.norm(x, block.norms[-1], starts_at_zero=True)
        x = dropblock(x, len(block.convs))
    if block.excitation:
        x = layers.excite(x, block.excitation, f"{block.name}_se")
    x = layers.dropout(x, regularizers.skip_rate(block.stage), f"{block.name}_skip", whole_examples=True)

    x = layers.add(x, dropblock(shortcut, "shortcut"), f"{block.name}_add")
    if not pre_activation:
        x = layers.relu(x, f"{block.name}_relu")
    return x


def build(architecture: Architecture, image_size: sizes.Size, layers: Layers, regularizers: Regularizers) -> Backbone:
    """Returns the backbone of this architecture, with its initial weights."""
    images = tf_keras.Input(sizes.shape(image_size), name="images")
    x = layers.to_data_format(images)
    for conv, norm in architecture.stem():
        x = layers.conv(x, conv)
        if norm:
            x = layers.norm_act(x, norm)
    if architecture.has_max_pool:
        x = layers.max_pool(x, even_padding=architecture.resnet_variant != "tpu", name="stem_pool")
    ends = {0: x}
    for block in architecture.blocks():
        x = _block(x, block, architecture.pre_activation, layers, regularizers)
        ends[block.stage] = x
    if architecture.final_norm:
        ends[LAST_STAGE] = layers.norm_act(x, architecture.final_norm)
    return Backbone.from_ends(images, ends)


def _build_for_run(params: Params, layers: Layers) -> Backbone:
    return build(params.as_a(Architecture), params.image_size, layers, params.as_a(Regularizers))


BUILDER = Builder(_build_for_run, make_portable=grouped.make_portable)
