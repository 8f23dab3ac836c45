"""The input of evaluation, without TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from resnet.images import cropping
from resnet.pipeline import preprocessing
from resnet.settings.params import SCHEMA, Params


@settings(max_examples=60)
@given(
    st.integers(9, 90),
    st.integers(9, 90),
    st.sampled_from(["bicubic", "antialiased_bicubic", "antialiased_bilinear"]),
    st.sampled_from([0.875, 0.95, 1.0]),
    st.sampled_from([24, (12, 30), (25, 9)]),
    st.sampled_from(["crop", "squash", "pad"]),
)
def test_pillows_centre_crop_equals_tensorflows(width, height, resize, fraction, size, mode):
    coarse = np.random.default_rng(width).integers(40, 216, (height // 2, width // 2, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
    values = {"image_size": size, "resize_mode": mode, "eval_resize": resize, "eval_crop_fraction": fraction}
    theirs = preprocessing.fitted(tf.constant(np.asarray(image)), Params(**values))
    np.testing.assert_allclose(cropping.fitted(image, values).astype(int), theirs, atol=2)


@pytest.mark.parametrize(("mode", "rows"), [("squash", slice(0, 16)), ("pad", slice(6, 10))])
def test_the_edge_of_a_wide_image_is_kept(mode, rows):
    image = Image.new("RGB", (256, 64))
    image.paste((255, 255, 255), (0, 0, 48, 64))
    pixels = cropping.fitted(image, {"image_size": 16, "resize_mode": mode, "eval_resize": "antialiased_bilinear"})
    expected = np.full((16, 2), cropping.PADDING)
    expected[rows] = 255, 0
    np.testing.assert_array_equal(pixels[:, [0, -1], 0], expected)


@pytest.mark.parametrize("raw", ["64,256", "64x256", "[64, 256]", (64, 256), " 64 × 256"])
def test_a_height_and_a_width_however_they_are_written(raw):
    assert SCHEMA.parse({"image_size": raw}) == {"image_size": (64, 256)}
    assert SCHEMA.parse({"image_size": "64,64"}) == {"image_size": 64}
