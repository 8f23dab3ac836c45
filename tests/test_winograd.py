import numpy as np
import pytest
import tensorflow as tf

from resnet import winograd
from resnet.common import flops
from resnet.model_fn import IMAGES, Classifier
from resnet.resnet_params import Params


def with_gradients(convolve, images, kernel):
    with tf.GradientTape() as tape:
        tape.watch([images, kernel])
        outputs = convolve(images, kernel)
        loss = tf.reduce_sum(tf.sin(outputs))
    return [outputs, *tape.gradient(loss, [images, kernel])]


def direct(images, kernel):
    return tf.nn.conv2d(images, kernel, 1, "SAME")


@pytest.mark.parametrize(("side", "tile"), [(1, None), (2, None), (3, 3), (5, 2), (5, 3), (7, 4), (8, 4), (14, 4)])
def test_outputs_gradients_and_counted_work_equal_the_direct_convolutions(side, tile):
    def fast(images, kernel):
        return winograd.convolve(images, kernel, tile) if tile else winograd._fastest(None, images, kernel)

    random = np.random.default_rng(side)
    images, kernel = (
        tf.constant(random.normal(0, 0.3, shape), tf.float32) for shape in ((3, side, side, 5), (3, 3, 5, 6))
    )
    for ours, theirs in zip(with_gradients(fast, images, kernel), with_gradients(direct, images, kernel), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())
    traced = tf.function(with_gradients, autograph=False).get_concrete_function(fast, images, kernel)
    assert flops.behind(traced.outputs, "") == 3 * 2 * 3 * 5 * 6 * (9 * side**2 if side > 1 else 1)


def test_a_network_gives_the_same_logits_at_any_batch():
    images, logits = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8), []
    for is_on in (False, True):
        params = Params(resnet_depth=10, image_size=64, precision="float32", pre_activation=True, winograd=is_on)
        infer = tf.function(Classifier(params).infer, autograph=False)
        traced = infer.get_concrete_function({IMAGES: tf.TensorSpec([None, 64, 64, 3], tf.uint8)})
        assert any("counted_as" in op.name for op in traced.graph.get_operations()) == is_on
        logits.append(traced({IMAGES: images}))
    np.testing.assert_allclose(*logits, atol=1e-4 * np.abs(logits[0]).max())
