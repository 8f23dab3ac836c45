"""An input_fn's arrays, which reach the network without being encoded."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from resnet.common.base.errors import UserError
from resnet.common.estimator.specs import InputContext
from resnet.datasets import streams
from resnet.datasets.tfrecords import record_scan
from resnet.imagenet_input import ImageNetInput
from resnet.images import decoding
from resnet.pipeline.features import IMAGES
from resnet.settings.params import Params
from tests import helpers

LABELS = [0, 1, 1, 2, 1]


def arrays(*channels):
    """Each is of another size."""
    random = np.random.default_rng(0)
    return [random.integers(0, 256, (12 + index, 20 - index, *channels), np.uint8) for index in range(len(LABELS))]


def split_of(images, spec):
    signature = (spec, tf.TensorSpec([], tf.int32))
    dataset = tf.data.Dataset.from_generator(lambda: zip(images, LABELS, strict=True), output_signature=signature)
    data = streams.discover({"train": lambda params: dataset}, helpers.resolved().draft)
    return dataclasses.replace(data.split("train"), classes=range(3))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_an_array_gives_the_pixels_of_its_png(channels):
    pixels = arrays(channels)[0]
    expected = decoding.decode(tf.io.encode_png(pixels))
    for_any_shape = tf.function(decoding.as_rgb, input_signature=[tf.TensorSpec([None] * 3, tf.uint8)], autograph=False)
    np.testing.assert_array_equal(decoding.as_rgb(tf.constant(pixels)), expected)
    np.testing.assert_array_equal(for_any_shape(pixels), expected)


def test_arrays_are_cropped_and_ordered_as_their_files_are_and_never_encoded(monkeypatch):
    def batches(split):
        source = ImageNetInput(split, Params(image_size=8, transpose_input=False, num_parallel_calls=1))
        training = tf.autograph.experimental.do_not_convert(source.training)(InputContext(4)).take(3)
        evaluation = tf.autograph.experimental.do_not_convert(source.evaluation)(InputContext(2, static_shapes=True))
        return [[features[IMAGES], *rest] for data in (training, evaluation) for features, *rest in data]

    grey = arrays()
    files = [helpers.encoded(Image.fromarray(pixels), "PNG") for pixels in grey]
    expected = batches(split_of(files, tf.TensorSpec([], tf.string)))
    monkeypatch.delattr(tf.io, "encode_png")
    actual = batches(split_of(grey, tf.TensorSpec([None, None], tf.uint8)))
    assert len(actual) == 6
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_host_gets_arrays_and_encodes_them_on_demand():
    images = arrays(3)
    split = split_of(images, tf.TensorSpec([None, None, 3], tf.uint8))
    assert [example.classes for example in split.examples()] == [(label,) for label in LABELS]
    assert record_scan.count_labels(split) == {0: 1, 1: 3, 2: 1}
    [(position, example)] = split.examples_at({3})
    assert (position, example.size()) == (3, (17, 15))
    np.testing.assert_array_equal(example.image, images[3])
    np.testing.assert_array_equal(tf.io.decode_png(example.encoded()), images[3])


def test_too_many_channels_are_refused_at_once():
    with pytest.raises(UserError, match=r"uint8 \[height, width, channels\], but these are uint8 \(None, None, 5\)"):
        split_of(arrays(5), tf.TensorSpec([None, None, 5], tf.uint8))
