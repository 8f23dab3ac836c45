"""Puts a head on any backbone, as one flat functional model, and cuts that where layers are frozen."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tf_keras

from resnet.catalog.architecture import LAST_STAGE, PARTS
from resnet.catalog.head import Head
from resnet.common.base.errors import UserError
from resnet.models import layer_graph
from resnet.models.layers import Layers

_HEAD = PARTS.index("head")


@dataclasses.dataclass(frozen=True)
class Backbone:
    """`ends` has the feature map that ends the stem (0) and each stage. `parts` has that number for each layer."""

    images: Any
    ends: Mapping[int, Any]
    parts: Mapping[str, int]

    @classmethod
    def from_ends(cls, images: Any, ends: Mapping[int, Any]) -> "Backbone":
        """Returns the backbone in which each layer belongs to the first stage whose end depends on it."""
        parts = {}
        for stage in sorted(ends, reverse=True):
            for node in layer_graph.calls([ends[stage]]):
                parts[node.layer.name] = stage
        return cls(images, ends, parts)


def _poolings(head: Head) -> list[tuple[int, str, str]]:
    """Returns the stage, the kind and the layer's name of each pooling, in the order of the pooled features."""
    kinds = head.head_pooling.split("_")
    return [(stage, kind, f"head_{kind}_of_stage{stage}") for stage in head.head_stages for kind in kinds]


def _model_of_any_size(inputs: Any, outputs: Any, name: str | None = None) -> tf_keras.Model:
    """Returns a model that does not check its inputs' shapes.

    They are static, which some layers need; but training may use other image sizes than evaluation.
    """
    model = tf_keras.Model(inputs, outputs, name=name)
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
        """Returns the tensors that later layers read from `part` and those before it. Most networks have one."""
        last = PARTS.index(part)
        crossing = {}
        for node in self._calls:
            if self.parts[node.layer.name] <= last:
                continue
            for tensor in layer_graph.inputs_of(node):
                if self.parts[tensor.node.layer.name] <= last:
                    crossing[id(tensor)] = tensor
        return list(crossing.values())

    def last_stage_in_features(self, head: Head) -> slice:
        """Returns where the last stage's first pooling lies among the pooled features.

        Earlier stages see much the same in any image.
        """
        start = 0
        for stage, _, name in _poolings(head):
            width = self.model.get_layer(name).output.shape[-1]
            if stage == LAST_STAGE:
                return slice(start, start + width)
            start += width
        raise ValueError("The head does not pool the last stage.")

    def up_to(self, part: str) -> tf_keras.Model:
        """Returns the model from the images to the cut after `part`."""
        return _model_of_any_size(self.model.input, self.cut(part))

    def after(self, part: str) -> tf_keras.Model:
        """Returns the model from the cut after `part` to the logits."""
        return _model_of_any_size(self.cut(part), self.model.output)


def with_head(backbone: Backbone, head: Head, classes: int, dropout_rate: float, layers: Layers) -> Network:
    """Returns the whole network. Raises UserError if the head pools a stage that the backbone lacks."""
    parts = {"head_features": LAST_STAGE}
    pooled = []
    for stage, kind, name in _poolings(head):
        if stage not in backbone.ends:
            raise UserError(f"head_stages has {stage}, but this backbone is too shallow to have that stage.")
        pooled.append(layers.pool(backbone.ends[stage], kind, name))
        for node in layer_graph.calls(pooled[-1:]):
            parts.setdefault(node.layer.name, stage)  # So that what is cached of a frozen stage is small.
    parts.update(backbone.parts)

    x = layers.concatenate(pooled, "head_features")
    for name, layer in head.layers.items():
        x = layers.hidden(x, layer, name)
    x = layers.dropout(x, dropout_rate, "head_dropout")
    logits = layers.logits(x, classes)

    model = _model_of_any_size(backbone.images, logits, name="classifier")
    all_parts = {layer.name: parts.get(layer.name, _HEAD) for layer in model.layers}
    return Network(model, all_parts, backbone.ends)
