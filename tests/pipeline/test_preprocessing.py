import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet.images import decoding
from resnet.pipeline import preprocessing
from resnet.settings.params import Params
from tests.helpers import encoded, picture
from tests.odd_images import ROTATIONS, odd_red_images, rotated, upright

decode_upright = tf.function(decoding.decode_upright, autograph=False)
exif_orientation = tf.function(decoding.exif_orientation, autograph=False)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("endian", "<>")
def test_the_graph_turns_photographs_upright(kind, endian):
    for orientation in ROTATIONS:
        image = decode_upright(tf.constant(rotated(orientation, kind, endian))).numpy()
        assert np.abs(image - np.asarray(upright(), float)).mean() < 8, orientation


@given(st.sampled_from([b"", b"\xff\xd8Exif\0\0II*\0", b"\x89PNGeXIfMM\0*", b"RIFFEXIF"]), st.binary(max_size=40))
def test_damaged_exif_data_is_harmless(start, rest):
    assert 1 <= exif_orientation(tf.constant(start + rest)) <= 8


@pytest.mark.parametrize("name", sorted(set(odd_red_images()) - {"scan.TIF", "palette.bmp"}))
def test_red_stays_red_in_the_graph(name):
    image = decode_upright(tf.constant(odd_red_images()[name])).numpy()
    np.testing.assert_allclose(image.mean((0, 1)), (255, 0, 0), atol=8)


def test_a_palette_bmp_is_refused_rather_than_misread():
    with pytest.raises(tf.errors.InvalidArgumentError, match="24 or 32 bits"):
        decode_upright(tf.constant(odd_red_images()["palette.bmp"]))


def test_the_antialiased_centre_crop_is_pillows():
    image = picture((120, 120, 120), size=(150, 100))
    params = Params(image_size=32, eval_crop_fraction=0.8, eval_resize="antialiased_bicubic")
    expected = np.asarray(image.resize((60, 40), Image.Resampling.BICUBIC).crop((14, 4, 46, 36)), float)
    assert np.abs(preprocessing.center_crop(tf.constant(np.asarray(image)), params).numpy() - expected).max() <= 1


def test_the_default_centre_crop_is_tensorflow_tpus():
    image = np.asarray(picture((120, 120, 120), size=(301, 256)))
    np.testing.assert_array_equal(preprocessing.center_crop(tf.constant(image), Params()), image[16:240, 39:263])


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
