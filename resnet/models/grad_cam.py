"""Where a network finds a class: a feature map times the logit's gradient there (Grad-CAM, as Draelos and Carin
amended it). Under an average pooling that is exactly each place's share of the logit."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from resnet.models import winograd
from resnet.models.builder import builder_for
from resnet.models.network import Network
from resnet.settings.params import Params

_MIN_PLACES = 16


def _explained_map(network: Network, channel_axis: int) -> Any:
    """Returns the feature map of the last stage that has enough places to be useful, or else of the first."""
    feature_maps = [
        feature_map
        for _, feature_map in sorted(network.maps.items())
        if feature_map.shape.rank == 4 and feature_map.node.layer.name in network.parts
    ]
    for feature_map in reversed(feature_maps):
        places = feature_map.shape[1:].num_elements() // feature_map.shape[channel_axis]
        if places >= _MIN_PLACES:
            return feature_map
    return feature_maps[0]


def explainer(network: Network, params: Params) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Returns the function from normalised images, and a class for each, to a grid over each image."""
    channel_axis = 3 if params.data_format == "channels_last" else 1
    model = tf_keras.Model(network.model.input, [network.model.output, _explained_map(network, channel_axis)])
    as_grid = builder_for(params).as_grid

    @winograd.forward_only()
    def explain(images: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            logits, feature_map = model(images, training=False)
            scores = params.task.class_scores(logits)
            explained_score = tf.reduce_sum(scores * tf.one_hot(classes, logits.shape[1]))
        gradient = tape.gradient(explained_score, feature_map)
        contributions = tf.cast(gradient, tf.float32) * tf.cast(feature_map, tf.float32)
        return as_grid(tf.reduce_sum(contributions, channel_axis), images)

    return explain
