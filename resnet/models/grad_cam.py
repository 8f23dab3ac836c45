"""Where a network finds a class: a feature map times the logit's gradient there (Grad-CAM, as Draelos and Carin
amended it). Under an average pooling that is exactly each place's share of the logit."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.catalog.transformer import PATCH
from resnet.models import winograd
from resnet.models.network import Network
from resnet.tasks.task import Task

_FEWEST_PLACES = 16


def explainer(network: Network, task: Task, data_format: str) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """From normalised images and a class for each, to a grid for each: that of the last stage with a useful one."""
    channels = 3 if data_format == "channels_last" else 1

    def places(one: Any) -> int:
        return int(one.shape[1:].num_elements() // one.shape[channels])

    maps = [
        one for _, one in sorted(network.maps.items()) if one.shape.rank == 4 and one.node.layer.name in network.parts
    ]
    chosen = next((one for one in reversed(maps) if places(one) >= _FEWEST_PLACES), maps[0])
    model = tf_keras.Model(network.model.input, [network.model.output, chosen])

    @winograd.forward_only()
    def explain(images: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            logits, found = model(images, training=False)
            lead = task.class_scores(logits)
            asked = tf.reduce_sum(lead * tf.one_hot(classes, logits.shape[1]))
        grid = tf.reduce_sum(tf.cast(tape.gradient(asked, found), tf.float32) * tf.cast(found, tf.float32), channels)
        patches = [side // PATCH for side in images.shape[1:3]]  # A transformer's map is one column of them.
        return tf.reshape(grid, [-1, *patches]) if grid.shape[1:] == (patches[0] * patches[1], 1) else grid

    return explain
