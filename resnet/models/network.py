"""Puts a head on any backbone, as one flat functional model, and cuts that where layers are frozen."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import tf_keras

from resnet.catalog.architecture import PARTS
from resnet.catalog.head import Head
from resnet.common.base.errors import UserError
from resnet.models import layer_graph
from resnet.models.layers import Layers

_LAST_STAGE, _HEAD = PARTS.index("backbone"), PARTS.index("head")


@dataclasses.dataclass(frozen=True)
class Backbone:
    """`ends` has the feature map that ends the stem (0) and each stage. `parts` has that number for each layer."""

    images: Any
    ends: Mapping[int, Any]
    parts: Mapping[str, int]


def _pooling(kind: str, stage: int) -> str:
    return f"head_{kind}_of_stage{stage}"


def _of_any_size(model: tf_keras.Model) -> tf_keras.Model:
    """Shapes are static, which some layers need; but training may use other image sizes than evaluation."""
    model.input_spec = None
    return model


@dataclasses.dataclass(frozen=True)
class Network:
    """`model` takes normalised NHWC images to float32 logits. `parts` has each layer's index in PARTS.

    `maps` are the backbone's `ends`.
    """

    model: tf_keras.Model
    parts: Mapping[str, int]
    maps: Mapping[int, Any]

    @functools.cached_property
    def _calls(self) -> list[Any]:
        return layer_graph.calls([self.model.output])

    def cut(self, part: str) -> list[Any]:
        """The tensors that later layers read from `part` and those before it. Most networks have one."""
        last = PARTS.index(part)
        later = (node for node in self._calls if self.parts[node.layer.name] > last)
        read = (tensor for node in later for tensor in layer_graph.inputs_of(node))
        return list({id(tensor): tensor for tensor in read if self.parts[tensor.node.layer.name] <= last}.values())

    def last_stage_in_features(self, head: Head) -> slice:
        """Where its first pooling lies among the pooled features. Earlier stages see much the same in any image."""
        names = [_pooling(kind, stage) for stage in head.head_stages for kind in head.head_pooling.split("_")]
        ends = [0, *itertools.accumulate(self.model.get_layer(name).output.shape[-1] for name in names)]
        at = head.head_stages.index(_LAST_STAGE) * len(head.head_pooling.split("_"))
        return slice(ends[at], ends[at + 1])

    def up_to(self, part: str) -> tf_keras.Model:
        return _of_any_size(tf_keras.Model(self.model.input, self.cut(part)))

    def after(self, part: str) -> tf_keras.Model:
        return _of_any_size(tf_keras.Model(self.cut(part), self.model.output))


def _pooled(backbone: Backbone, head: Head, layers: Layers) -> tuple[list[Any], dict[str, int]]:
    """Each pooling belongs to its stage, so that what is cached of a frozen stage is small."""
    pooled, parts = [], {}
    for stage in head.head_stages:
        if stage not in backbone.ends:
            raise UserError(f"head_stages has {stage}, but this backbone is too shallow to have that stage.")
        for kind in head.head_pooling.split("_"):
            name = _pooling(kind, stage)
            pooled.append(layers.pool(backbone.ends[stage], kind, name))
            parts[name] = stage
    return pooled, parts


def with_head(backbone: Backbone, head: Head, classes: int, dropout_rate: float, layers: Layers) -> Network:
    pooled, parts = _pooled(backbone, head, layers)
    x = layers.concatenate(pooled, "head_features")
    parts |= {"head_features": _LAST_STAGE, **backbone.parts}
    for name, layer in head.layers.items():
        x = layers.hidden(x, layer, name)
    logits = layers.logits(layers.dropout(x, dropout_rate, "head_dropout"), classes)
    model = _of_any_size(tf_keras.Model(backbone.images, logits, name="classifier"))
    return Network(model, {layer.name: parts.get(layer.name, _HEAD) for layer in model.layers}, backbone.ends)
