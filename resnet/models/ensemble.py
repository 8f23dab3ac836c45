"""Several networks of one kind as one, which averages their probabilities. What they have in common runs once."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.catalog.architecture import PARTS
from resnet.models import layer_graph
from resnet.models.network import Network
from resnet.tasks.task import Task

_HEAD = PARTS.index("head")


def prefix(member: int) -> str:
    """Returns what stands before the names of a member's variables. The first keeps its own."""
    return f"member{member + 1}/" if member else ""


class MeanProbability(tf_keras.layers.Layer):
    """From each member's logits to the logits of their mean probability."""

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(**options)
        self._ensemble_logits = task.ensemble_logits

    def call(self, member_logits: list[tf.Tensor]) -> tf.Tensor:
        return self._ensemble_logits(member_logits)


@dataclasses.dataclass(frozen=True)
class _Ensemble(Network):
    first: Network

    def cut(self, part: str) -> list[Any]:
        """Its features are the first member's."""
        return self.first.cut(part)


def _last_shared_part(network: Network, differing: Collection[str]) -> str | None:
    """Returns the last part of the network before any variable differs, or None if the stem does."""
    first_differing = _HEAD
    for layer in network.model.layers:
        if not layer_graph.named_variables([layer]).keys().isdisjoint(differing):
            first_differing = min(first_differing, network.parts[layer.name])
    return PARTS[first_differing - 1] if first_differing else None


def averaged(members: Sequence[Network], differing: Collection[str], task: Task) -> Network:
    """Returns their ensemble. `differing` names the variables that are not the same in all."""
    first = members[0]
    shared_part = _last_shared_part(first, differing)

    def after_shared_part(network: Network) -> list[Any]:
        return network.cut(shared_part) if shared_part else list(network.model.inputs)

    member_logits = [first.model.output]
    for index, member in enumerate(members[1:], 1):
        own_layers = tf_keras.Model(after_shared_part(member), member.model.output, name=prefix(index).rstrip("/"))
        member_logits.append(own_layers(after_shared_part(first)))
    mean = MeanProbability(task, name="mean_probability", dtype="float32")(member_logits)
    model = tf_keras.Model(first.model.input, mean, name="classifier")
    parts = {layer.name: first.parts.get(layer.name, _HEAD) for layer in model.layers}
    return _Ensemble(model, parts, first.maps, first)


def members_of(logits: Any) -> list[Any]:
    """Returns the logits that a model's output averages; or that output alone."""
    return list(logits.node.keras_inputs) if isinstance(logits.node.layer, MeanProbability) else [logits]
