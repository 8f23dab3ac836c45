"""Several networks of one kind as one, which averages their probabilities. What they have in common runs once."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.catalog.architecture import PARTS
from resnet.models import layer_graph
from resnet.models.network import Network

_TINY = 1e-30


def prefix(member: int) -> str:
    """Before the names of a member's variables. The first keeps its own."""
    return f"member{member + 1}/" if member else ""


class MeanProbability(tf_keras.layers.Layer):
    """From each member's logits to the logits of their mean probability."""

    def __init__(self, has_tags: bool, **options: Any) -> None:
        super().__init__(**options)
        self.has_tags = has_tags

    def call(self, members: list[tf.Tensor]) -> tf.Tensor:
        def log_mean(shares: Any) -> tf.Tensor:
            return tf.math.log(sum(shares, _TINY) / len(members))

        if self.has_tags:
            return log_mean(map(tf.sigmoid, members)) - log_mean(tf.sigmoid(-one) for one in members)
        return log_mean(map(tf.nn.softmax, members))


@dataclasses.dataclass(frozen=True)
class _Ensemble(Network):
    first: Network

    def cut(self, part: str) -> list[Any]:
        """Its features are the first member's."""
        return self.first.cut(part)


def averaged(members: Sequence[Network], differing: Collection[str], has_tags: bool) -> Network:
    """`differing` names the variables that are not the same in all."""
    first, head = members[0], PARTS.index("head")
    changed = (one for one in first.model.layers if not layer_graph.named_variables([one]).keys().isdisjoint(differing))
    shared = min((first.parts[layer.name] for layer in changed), default=head) - 1
    outputs = [first.model.output]
    for number, member in enumerate(members[1:], 1):
        own, common = (one.cut(PARTS[shared]) if shared >= 0 else one.model.inputs for one in (member, first))
        outputs.append(tf_keras.Model(own, member.model.output, name=prefix(number).rstrip("/"))(common))
    mean = MeanProbability(has_tags, name="mean_probability", dtype="float32")(outputs)
    model = tf_keras.Model(first.model.input, mean, name="classifier")
    return _Ensemble(
        model, {layer.name: first.parts.get(layer.name, head) for layer in model.layers}, first.maps, first
    )


def members_of(logits: Any) -> list[Any]:
    """The logits that a model's output averages; or that output alone."""
    return list(logits.node.keras_inputs) if isinstance(logits.node.layer, MeanProbability) else [logits]
