"""Decoding inside a graph."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet.images import decoding
from tests.helpers import encoded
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


@pytest.mark.parametrize(("mode", "value", "expected"), [("1", 1, 255), ("L", 100, 100), ("I;16", 100 * 257, 100)])
def test_a_grey_png_of_any_depth_is_opaque(mode, value, expected):
    image = decode_upright(tf.constant(encoded(Image.new(mode, (4, 4), value), "PNG"))).numpy()
    assert (image.shape, set(image.ravel())) == ((4, 4, 3), {expected})
