"""Each augmentation against Pillow, or against its paper."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from resnet.pipeline import augment_policies, augmentation, image_ops
from resnet.pipeline.augment_policies import OPERATIONS
from resnet.settings.params import Params

SIDE, GREY = 56, (128, 128, 128)
_COARSE = np.random.default_rng(0).integers([20, 40, 60], [240, 200, 180], (9, 9, 3)).astype(np.uint8)
PHOTO = Image.fromarray(_COARSE).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
PIXELS = np.asarray(PHOTO)


def affine(*matrix):
    return PHOTO.transform(PHOTO.size, Image.Transform.AFFINE, matrix, Image.Resampling.NEAREST, fillcolor=GREY)


# What tensorflow/tpu's level 7 means.
AT_LEVEL_7 = {
    "rotate": PHOTO.rotate(21, fillcolor=GREY),
    "shear_x": affine(1, 0.21, 0, 0, 1, 0),
    "shear_y": affine(1, 0, 0, 0.21, 1, 0),
    "translate_x": affine(1, 0, 17.5, 0, 1, 0),
    "translate_y": affine(1, 0, 0, 0, 1, 17.5),
    "autocontrast": ImageOps.autocontrast(PHOTO),
    "equalize": ImageOps.equalize(PHOTO),
    "invert": ImageOps.invert(PHOTO),
    "posterize": ImageOps.posterize(PHOTO, 2),
    "solarize": ImageOps.solarize(PHOTO, 179),
    "solarize_add": PHOTO.point(lambda value: value + 77 if value < 128 else value),
    "color": ImageEnhance.Color(PHOTO).enhance(1.36),
    "contrast": ImageEnhance.Contrast(PHOTO).enhance(1.36),
    "brightness": ImageEnhance.Brightness(PHOTO).enhance(1.36),
    "sharpness": ImageEnhance.Sharpness(PHOTO).enhance(1.36),
}


def operate(name, level, increasing=False, draws=(0.9, 0.5, 0.5), pixels=PIXELS):
    index = tf.constant(OPERATIONS.index(name))
    result = augment_policies.operate(
        tf.constant(pixels), index, tf.constant(float(level)), tf.constant(draws), increasing
    )
    return result.numpy()


def assert_close(ours, theirs, levels=2):
    """A warp may round the other way for a few pixels."""
    assert np.mean(np.abs(np.asarray(ours, int) - np.asarray(theirs, int)) > levels) < 0.005


def at_positions(function, count):
    return np.array(list(tf.data.Dataset.range(count).map(function).as_numpy_iterator()))


@pytest.mark.parametrize("name", AT_LEVEL_7)
def test_each_operation_equals_pillows(name):
    assert not np.array_equal(AT_LEVEL_7[name], PIXELS)
    assert_close(
        operate(name, 7), AT_LEVEL_7[name], 2 if name in ("color", "contrast", "brightness", "sharpness") else 0
    )


def test_timms_levels_and_the_other_direction():
    assert_close(operate("solarize", 7, True), ImageOps.solarize(PHOTO, 77), 0)
    assert_close(operate("posterize", 3, True), ImageOps.posterize(PHOTO, 3), 0)
    assert_close(operate("color", 5, True, (0.1, 0, 0)), ImageEnhance.Color(PHOTO).enhance(0.55))
    assert_close(operate("rotate", 7, draws=(0.1, 0, 0)), PHOTO.rotate(-21, fillcolor=GREY))


def test_cutout_greys_a_square_that_the_edge_may_cut():
    expected = PIXELS.copy()
    expected[18:38, :10] = 128
    np.testing.assert_array_equal(operate("cutout", 10, draws=(0.0, 0.5, 0.0)), expected)


@pytest.mark.parametrize("name", ["autocontrast", "equalize"])
def test_a_flat_image_is_left_alone(name):
    flat = np.full((8, 8, 3), 77, np.uint8)
    np.testing.assert_array_equal(operate(name, 9, pixels=flat), flat)


def choices(count, **values):
    params = Params(**values)

    def choose(position):
        indices, levels, _ = augment_policies.choose(params, tf.stack([1, position]))
        return tf.stack([tf.cast(indices, tf.float32), levels])

    return at_positions(choose, count)


def test_randaugment_draws_every_operation_evenly_at_one_level():
    found = choices(1600, augment_name="randaugment", randaug_num_layers=3, randaug_magnitude=15)
    counts = collections.Counter(found[:, 0].ravel().tolist())
    assert (found.shape[2], set(found[:, 1].ravel()), sorted(counts)) == (3, {15}, list(range(16)))
    assert 240 < min(counts.values()) <= max(counts.values()) < 360


def test_timms_randaugment_skips_half_and_varies_the_level():
    found = choices(2000, augment_name="randaugment_timm", randaug_magnitude=7)
    assert np.mean(found[:, 0] == len(OPERATIONS)) == pytest.approx(0.5, abs=0.03)
    assert OPERATIONS.index("cutout") not in found[:, 0]
    assert (found[:, 1].mean(), found[:, 1].std()) == pytest.approx((7, 0.5), abs=0.03)


def test_autoaugment_applies_each_operation_as_often_as_its_policy_says():
    found = choices(4000, augment_name="autoaugment")[:, 0]
    for index, name in enumerate(OPERATIONS):
        chances = [chance for row in augment_policies.AUTOAUGMENT for op, chance, _ in row if op == name]
        assert np.sum(found == index) / len(found) == pytest.approx(sum(chances) / 25, abs=0.025)


def test_colour_jitter_equals_pillows_three_in_a_row():
    expected = ImageEnhance.Brightness(PHOTO).enhance(0.8)
    expected = ImageEnhance.Color(ImageEnhance.Contrast(expected).enhance(0.7)).enhance(1.3)
    assert_close(image_ops.enhance(tf.constant(PIXELS), *tf.constant([0.8, 0.7, 1.3])), expected, 3)


def augmented(count, pixels=PIXELS, **values):
    params = Params(**values)
    return at_positions(lambda position: augmentation.for_image(tf.constant(pixels), position, params), count)


def test_jitter_covers_its_range_and_saturation_alone_keeps_grey():
    grey = np.full((8, 8, 3), 100, np.uint8)
    levels = augmented(300, grey, color_jitter=(0.4,))
    assert (levels.min(), levels.max()) == pytest.approx((60, 140), abs=2)
    assert set(augmented(20, grey, color_jitter=(0, 0, 1.0)).ravel()) == {100}


def test_erasing_fills_one_rectangle_of_the_papers_sizes():
    erased = augmented(400, np.zeros_like(PIXELS), random_erasing=0.25).any(axis=3)
    hit = erased[erased.any(axis=(1, 2))]
    heights, widths = hit.any(axis=2).sum(axis=1), hit.any(axis=1).sum(axis=1)
    assert len(hit) / len(erased) == pytest.approx(0.25, abs=0.06)
    np.testing.assert_allclose(hit.sum(axis=(1, 2)), heights * widths, atol=1)
    assert 0.015 < (heights * widths).min() / SIDE**2 < 0.05 < 0.3 < (heights * widths).max() / SIDE**2 < 0.35
    assert 0.25 < (heights / widths).min() < 0.5 < 2 < (heights / widths).max() < 4


def test_a_shift_reaches_every_offset():
    dot = np.zeros((9, 9, 3), np.uint8)
    dot[4, 4] = 255
    places = {tuple(np.argwhere(image[..., 0])[0] - 4) for image in augmented(300, dot, random_shift=2)}
    assert places == {(row, column) for row in range(-2, 3) for column in range(-2, 3)}


def mixed(count, **values):
    """A black image of class 0 and a white one of class 2."""
    params, images = Params(num_label_classes=3, **values), np.uint8([0, 255])[:, None, None, None] + 0 * PIXELS
    batches = tf.data.Dataset.range(count).map(
        lambda at: augmentation.mixed(tf.constant(images), tf.constant([0, 2]), at, params)
    )
    return [np.array(part) for part in zip(*batches.as_numpy_iterator(), strict=True)]


@pytest.mark.parametrize("values", [{"mixup_alpha": 0.4}, {"cutmix_alpha": 1.0}, {"mixup_alpha": 2, "cutmix_alpha": 1}])
def test_mixed_labels_are_the_shares_of_the_pixels(values):
    images, labels = mixed(300, **values)
    np.testing.assert_allclose(images.mean(axis=(2, 3, 4)) / 255, labels[:, :, 2], atol=0.003)
    np.testing.assert_allclose(labels.sum(axis=2), 1, atol=1e-6)
    blended = np.mean([len(np.unique(pair[0])) == 1 for pair in images])
    assert blended == pytest.approx(("mixup_alpha" in values) / len(values), abs=0.08)


@pytest.mark.parametrize("alpha", [0.1, 1.0])
def test_mixups_share_is_a_beta_draw(alpha):
    shares = mixed(1000, mixup_alpha=alpha)[1][:, 0, 0]
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 1 / (8 * alpha + 4)), rel=0.08)
