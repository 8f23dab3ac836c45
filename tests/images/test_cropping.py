"""The centre crop without TensorFlow."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from resnet.images import cropping
from resnet.pipeline import preprocessing
from resnet.settings.params import Params


@settings(max_examples=25)
@given(
    st.integers(9, 90),
    st.integers(9, 90),
    st.sampled_from(["bicubic", "antialiased_bicubic", "antialiased_bilinear"]),
    st.sampled_from([0.875, 0.95, 1.0]),
)
def test_pillows_centre_crop_equals_tensorflows(width, height, resize, fraction):
    coarse = np.random.default_rng(width).integers(40, 216, (height // 2, width // 2, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)
    values = {"image_size": 24, "eval_resize": resize, "eval_crop_fraction": fraction}
    theirs = preprocessing.center_crop(tf.constant(np.asarray(image)), Params(**values))
    np.testing.assert_allclose(cropping.center_crop(image, values).astype(int), theirs, atol=2)
