import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet.pipeline import preprocessing
from resnet.settings.params import Params
from tests.helpers import encoded, picture


def test_the_antialiased_centre_crop_is_pillows():
    image = picture((120, 120, 120), size=(150, 100))
    params = Params(image_size=32, eval_crop_fraction=0.8, eval_resize="antialiased_bicubic")
    expected = np.asarray(image.resize((60, 40), Image.Resampling.BICUBIC).crop((14, 4, 46, 36)), float)
    assert np.abs(preprocessing.fitted(tf.constant(np.asarray(image)), params).numpy() - expected).max() <= 1


def test_the_default_centre_crop_is_tensorflow_tpus():
    image = np.asarray(picture((120, 120, 120), size=(301, 256)))
    np.testing.assert_array_equal(preprocessing.fitted(tf.constant(image), Params()), image[16:240, 39:263])


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 2**40))
def test_a_random_crop_lies_inside_the_image(height, width, position):
    seed = tf.constant([0, position], tf.int64)
    top, left, rows, columns = preprocessing.random_box(tf.constant([height, width, 3]), seed, Params()).numpy()
    assert 0 <= top < top + rows <= height
    assert 0 <= left < left + columns <= width


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_both_pipelines_take_the_same_crop_and_flip(kind):
    ramp = np.dstack([*np.meshgrid(np.arange(240), np.arange(200)), np.zeros((200, 240))]).astype(np.uint8)
    data = tf.constant(encoded(Image.fromarray(ramp), kind))

    def crops(**values):
        params = Params(image_size=64, **values)
        return np.array([preprocessing.for_training(data, tf.constant(i, tf.int64), params) for i in range(30)])

    basic, optimized = crops(input_pipeline="basic"), crops()
    assert (basic.dtype, optimized.dtype) == (np.float32, np.uint8)
    assert np.abs(basic - optimized).mean() < 3
    assert 5 < (basic[:, 0, 0, 0] > basic[:, 0, -1, 0]).sum() < 25
    assert len({crop.tobytes() for crop in optimized}) > 25
    assert not np.array_equal(optimized, crops(seed=1))


RAMP = tf.constant(
    encoded(Image.fromarray(np.dstack([*np.meshgrid(range(200), range(200)), np.eye(200) * 255]).astype(np.uint8)))
)


def training_crops(**values):
    params = Params(image_size=32, random_flip=False, **values)
    return np.array([preprocessing.for_training(RAMP, tf.constant(at, tf.int64), params) for at in range(20)], float)


def test_the_crops_settings():
    centre = preprocessing.for_evaluation(RAMP, Params(image_size=32))
    np.testing.assert_array_equal(training_crops(random_crop=False), [centre] * 20)
    small, large = (
        np.ptp(training_crops(min_crop_area=least)[..., :2], (1, 2)).prod(1) / 200**2 for least in (0.08, 0.7)
    )
    assert small.min() < 0.3 < 0.6 < large.min()


def test_bicubic_comes_within_a_level_of_tensorflow_tpus_pixels_with_either_decoding():
    def error(**values):
        return np.abs(training_crops(**values) - training_crops(input_pipeline="basic").clip(0, 255)).mean()

    assert error(train_resize="bicubic") < 1 < error()
    assert error(train_resize="bicubic", fast_jpeg_decode=False) < 1


def test_the_accurate_decoding_is_pillows():
    params = Params(image_size=32, random_flip=False, train_resize="bicubic", fast_jpeg_decode=False)
    lossless = tf.constant(encoded(Image.open(io.BytesIO(RAMP.numpy())), "PNG"))
    expected = np.array([preprocessing.for_training(lossless, tf.constant(at, tf.int64), params) for at in range(20)])
    accurate, fast = (
        np.abs(training_crops(train_resize="bicubic", fast_jpeg_decode=fast) - expected).mean()
        for fast in (False, True)
    )
    assert accurate < 0.1 < fast
