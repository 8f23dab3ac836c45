"""Dropout, stochastic depth, DropBlock and EvoNorm against their papers, and the losses."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from resnet.common.base.errors import UserError
from resnet.datasets import class_weights
from resnet.models import noise
from resnet.models.evonorm import EvoNorm
from resnet.settings.params import Params
from resnet.tasks.single_label import SingleLabel
from resnet.tasks.task import LossOptions
from resnet.training.model_fn import Classifier
from tests.reference_data import TIMM_METHODS


def in_training(layer, shape, position=0, progress=1.0):
    with noise.drawing_at(tf.constant(position, tf.int64), tf.constant(progress)):
        return layer(tf.ones(shape), training=True).numpy()


def test_dropout_depends_on_the_seed_the_layer_and_the_position_alone():
    def draw(seed=0, name="a", position=0):
        return in_training(noise.Dropout(0.25, seed, name=name), [100, 100], position)

    assert (np.mean(draw() == 0), draw().mean()) == pytest.approx((0.25, 1), abs=0.02)
    np.testing.assert_array_equal(draw(), draw())
    assert not any(np.array_equal(draw(), other) for other in (draw(seed=1), draw(name="b"), draw(position=8)))
    assert noise.Dropout(0.25, 0)(tf.ones([9, 9]), training=False).numpy().all()


def test_stochastic_depth_drops_whole_examples():
    rows = in_training(noise.Dropout(0.2, 0, (None, 1, 1, 1)), [2000, 2, 2, 3]).reshape(2000, -1)
    assert {tuple(set(row)) for row in rows} == {(0,), (1.25,)}
    assert np.mean(rows == 0) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(("side", "progress"), [(14, 1.0), (14, 0.5), (14, 0.0), (2, 1.0)])
def test_dropblock_drops_squares_at_the_scheduled_rate(side, progress):
    output = in_training(noise.DropBlock(0.1, 3, "channels_last", 0), [64, side, side, 64], progress=progress)
    assert (np.mean(output == 0), output.mean()) == pytest.approx((0.1 * progress, 1), abs=0.012)
    dropped, size = np.float32(output == 0), min(side, 3)
    corners = np.pad(-tf.nn.max_pool2d(-dropped, size, 1, "VALID"), [[0, 0], [size - 1] * 2, [size - 1] * 2, [0, 0]])
    np.testing.assert_array_equal(tf.nn.max_pool2d(corners, size, 1, "VALID"), dropped)


def test_the_rates_of_each_stage_are_tensorflow_tpus():
    values = {"drop_connect_rate": 0.1, "dropblock_groups": (3, 4), "dropblock_keep_prob": 0.8, "dropout_rate": 0.3}
    params = Params(resnet_depth=10, width_multiplier=0.125, image_size=32, precision="float32", **values)
    layers = Classifier(params).network.model.layers
    rates = [layer.rate for layer in layers if isinstance(layer, noise.Dropout)]
    assert rates == pytest.approx([0.04, 0.06, 0.08, 0.1, 0.3])
    blocks = {layer.name[:6]: layer.final_rate for layer in layers if isinstance(layer, noise.DropBlock)}
    assert blocks == pytest.approx({"stage3": 0.05, "stage4": 0.2})


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("kind", ["evonorm_b0", "evonorm_s0"])
def test_evonorm_in_training_follows_the_paper(kind, data_format):
    x = np.random.default_rng(0).normal(np.arange(64) / 20, 2, (4, 3, 3, 64)).astype(np.float32)
    if kind == "evonorm_b0":
        expected = x / np.maximum(np.sqrt(x.var((0, 1, 2)) + 1e-5), x + np.sqrt(x.var((1, 2), keepdims=True) + 1e-5))
    else:
        variance = np.repeat(x.reshape(4, 3, 3, 32, 2).var((1, 2, 4)), 2, axis=1)[:, None, None]
        expected = x / (1 + np.exp(-x)) / np.sqrt(variance + 1e-5)
    order = (0, 1, 2, 3) if data_format == "channels_last" else (0, 3, 1, 2)
    layer = EvoNorm(kind, data_format, 0.9, False)
    np.testing.assert_allclose(layer(x.transpose(order), training=True), expected.transpose(order), atol=1e-5)
    if kind == "evonorm_b0":
        np.testing.assert_allclose(layer.moving_variance, 0.9 + 0.1 * x.var((0, 1, 2)), rtol=1e-5)


LOGITS = tf.constant(np.random.RandomState(1).standard_normal((4, 5)), tf.float32)
IDS = tf.constant([0, 1, 2, 4])
SHARES = 0.7 * tf.one_hot(IDS, 5) + 0.3 * tf.one_hot(IDS[::-1], 5)


@pytest.mark.parametrize("threshold", [None, 0.2])
def test_binary_cross_entropy_equals_timms(threshold):
    loss = SingleLabel().training_loss(
        LossOptions(loss="binary_cross_entropy", label_smoothing=0.1, bce_target_threshold=threshold)
    )
    assert np.mean(loss(SHARES, LOGITS)) == pytest.approx(TIMM_METHODS["bce"][str(threshold)], rel=1e-5)


def test_class_weights_equal_keras_sample_weights():
    weights = (1.0, 2.0, 0.5, 9.0, 0.0)
    keras = tf_keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    ours = SingleLabel().training_loss(LossOptions(label_smoothing=0.1), weights)(IDS, LOGITS)
    assert np.mean(ours) == pytest.approx(float(keras(tf.one_hot(IDS, 5), LOGITS, tf.gather(weights, IDS))))


def test_class_weights_in_each_spelling():
    assert SingleLabel().balanced_weights([30, 10, 0], 40) == pytest.approx((40 / 60, 40 / 20, 1))
    assert class_weights.listed(["2", "1e-1"], ["a", "b"]) == (2, 0.1)
    assert class_weights.listed(["b:c:3"], ["a", "b:c"]) == (1, 3)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["1"], "1 numbers, but there are 2"),
        (["rosse:2"], "Did you mean rose"),
        (["1", "nan"], "'nan'"),
        (["0", "0"], "all 0"),
    ],
)
def test_bad_class_weights_are_named(entries, message):
    with pytest.raises(UserError, match=message):
        class_weights.listed(entries, ["rose", "tulip"])


def test_the_stems_and_shortcuts_settings_and_dropblocks_size():
    def built(**values):
        params = Params(resnet_depth=10, width_multiplier=0.125, image_size=32, precision="float32", **values)
        return {layer.name: layer for layer in Classifier(params).network.model.layers}

    small = built(small_image_stem=True, resnetd_shortcut=True, dropblock_groups=(4,), dropblock_size=3)
    assert (small["stem_conv"].kernel_size, small["stage1_block1_relu"].output.shape[1]) == ((3, 3), 32)
    assert (small["stage2_block1_shortcut_conv"].strides, small["stage2_block1_shortcut_pool"].strides) == (
        (1, 1),
        (2, 2),
    )
    assert small["stage4_block1_dropblock_1"].size == 3
    strided = built(replace_stem_max_pool=True)
    assert ("stem_pool" in strided, strided["stem_pool_conv"].output.shape[1]) == (False, 8)
