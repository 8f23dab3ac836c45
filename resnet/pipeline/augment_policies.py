"""RandAugment and AutoAugment (Cubuk et al.): which operations an image gets, and how strong."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from resnet.pipeline import image_ops
from resnet.settings.params import Params

_WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
OPERATIONS = (
    *_WARPS,
    "autocontrast",
    "equalize",
    "invert",
    "posterize",
    "solarize",
    "solarize_add",
    "color",
    "contrast",
    "brightness",
    "sharpness",
    "cutout",
)
_NO_OPERATION = len(OPERATIONS)
_DEFAULT_LAYERS = 2
_DEFAULT_MAGNITUDE = 9
_LEVEL_DEVIATION = 0.5
# AutoAugment's ImageNet policy as Google's TPU code has it. Each row is two of: operation, chance, level.
AUTOAUGMENT = (
    (("equalize", 0.8, 1), ("shear_y", 0.8, 4)),
    (("color", 0.4, 9), ("equalize", 0.6, 3)),
    (("color", 0.4, 1), ("rotate", 0.6, 8)),
    (("solarize", 0.8, 3), ("equalize", 0.4, 7)),
    (("solarize", 0.4, 2), ("solarize", 0.6, 2)),
    (("color", 0.2, 0), ("equalize", 0.8, 8)),
    (("equalize", 0.4, 8), ("solarize_add", 0.8, 3)),
    (("shear_x", 0.2, 9), ("rotate", 0.6, 8)),
    (("color", 0.6, 1), ("equalize", 1.0, 2)),
    (("invert", 0.4, 9), ("rotate", 0.6, 0)),
    (("equalize", 1.0, 9), ("shear_y", 0.6, 3)),
    (("color", 0.4, 7), ("equalize", 0.6, 0)),
    (("posterize", 0.4, 6), ("autocontrast", 0.4, 7)),
    (("solarize", 0.6, 8), ("color", 0.6, 9)),
    (("solarize", 0.2, 4), ("rotate", 0.8, 9)),
    (("rotate", 1.0, 7), ("translate_y", 0.8, 9)),
    (("shear_x", 0.0, 0), ("solarize", 0.8, 4)),
    (("shear_y", 0.8, 0), ("color", 0.6, 4)),
    (("color", 1.0, 0), ("rotate", 0.6, 2)),
    (("equalize", 0.8, 4), ("equalize", 0.0, 8)),
    (("equalize", 1.0, 4), ("autocontrast", 0.6, 2)),
    (("shear_y", 0.4, 7), ("solarize_add", 0.6, 7)),
    (("posterize", 0.8, 2), ("solarize", 0.6, 10)),
    (("solarize", 0.6, 8), ("equalize", 0.6, 1)),
    (("color", 0.8, 6), ("rotate", 0.4, 5)),
)


def operate(image: tf.Tensor, index: tf.Tensor, level: tf.Tensor, draws: tf.Tensor, increasing: bool) -> tf.Tensor:
    """Applies OPERATIONS[index], or nothing for an index beyond them. `draws` is three uniform numbers.

    `increasing` is timm's reading of the level, in which a higher one is always stronger. Lengths are tensorflow/tpu's
    at 224 px, and scale with the image.
    """
    height, width = image.shape[:2]

    def signed(at_level_10: float) -> tf.Tensor:
        return tf.where(draws[0] < 0.5, -at_level_10 / 10, at_level_10 / 10) * level

    def integer(at_level_10: float) -> tf.Tensor:
        return tf.cast(level * at_level_10 / 10, tf.int32)

    def factor() -> tf.Tensor:
        return tf.maximum(1.0 + signed(0.9), 0.1) if increasing else 0.1 + 0.18 * level

    def warp() -> tf.Tensor:
        shear = signed(0.3)
        shift_x = signed(width * 100 / 224)
        shift_y = signed(height * 100 / 224)
        matrices = [  # In the order of _WARPS.
            image_ops.rotation(image, signed(30.0)),
            [[1.0, shear, 0.0], [0.0, 1.0, 0.0]],
            [[1.0, 0.0, 0.0], [shear, 1.0, 0.0]],
            [[1.0, 0.0, shift_x], [0.0, 1.0, 0.0]],
            [[1.0, 0.0, 0.0], [0.0, 1.0, shift_y]],
        ]
        matrix = tf.gather(tf.convert_to_tensor(matrices), index)
        return image_ops.warp(image, [tf.unstack(row) for row in tf.unstack(matrix)])

    branches: list[Callable[[], tf.Tensor]] = [
        warp,
        lambda: image_ops.autocontrast(image),
        lambda: image_ops.equalize(image),
        lambda: image_ops.invert(image),
        lambda: image_ops.posterize(image, 4 - integer(4) if increasing else integer(4)),
        lambda: image_ops.solarize(image, 256 - integer(256) if increasing else integer(256)),
        lambda: image_ops.solarize_add(image, integer(110)),
        lambda: image_ops.enhance(image, saturation=factor()),
        lambda: image_ops.enhance(image, contrast=factor()),
        lambda: image_ops.enhance(image, brightness=factor()),
        lambda: image_ops.sharpness(image, factor()),
        lambda: image_ops.cutout(image, integer(min(height, width) * 40 / 224), draws[1:3]),
        lambda: image,
    ]
    branch = tf.maximum(index - len(_WARPS) + 1, 0)  # The warps share the first.
    return tf.ensure_shape(tf.switch_case(branch, branches), image.shape)


class ChosenOperations(NamedTuple):
    """For each operation in turn: its index, its level and its three draws."""

    indices: tf.Tensor
    levels: tf.Tensor
    draws: tf.Tensor


def choose(params: Params, seed: tf.Tensor) -> ChosenOperations:
    layers = 2 if params.augment_name == "autoaugment" else params.randaug_num_layers or _DEFAULT_LAYERS
    uniform = tf.raw_ops.StatelessRandomUniform(shape=[layers, 6], seed=seed)
    draws = uniform[:, :3]
    picks = uniform[:, 3]
    coins = uniform[:, 4]
    if params.augment_name == "autoaugment":
        sub_policy = tf.gather(_autoaugment_table(), tf.cast(picks[0] * len(AUTOAUGMENT), tf.int32))
        indices, chances, levels = tf.unstack(sub_policy, axis=1)
        return ChosenOperations(tf.where(coins < chances, tf.cast(indices, tf.int32), _NO_OPERATION), levels, draws)
    magnitude = float(_DEFAULT_MAGNITUDE if params.randaug_magnitude is None else params.randaug_magnitude)
    if params.augment_name == "randaugment":
        return ChosenOperations(tf.cast(picks * len(OPERATIONS), tf.int32), tf.fill([layers], magnitude), draws)
    # timm's: no cutout, each operation half of the time, and a level that varies.
    indices = tf.cast(picks * (len(OPERATIONS) - 1), tf.int32)
    normal = tf.math.ndtri(uniform[:, 5])
    levels = tf.clip_by_value(magnitude + _LEVEL_DEVIATION * normal, 0.0, max(magnitude, 10.0))
    return ChosenOperations(tf.where(coins < 0.5, indices, _NO_OPERATION), levels, draws)


def _autoaugment_table() -> tf.Tensor:
    """Returns AUTOAUGMENT with each operation's index in place of its name."""
    rows = []
    for sub_policy in AUTOAUGMENT:
        rows.append([(OPERATIONS.index(name), chance, level) for name, chance, level in sub_policy])
    return tf.constant(rows, tf.float32)


def apply(image: tf.Tensor, params: Params, seed: tf.Tensor) -> tf.Tensor:
    indices, levels, draws = choose(params, seed)
    increasing = params.augment_name == "randaugment_timm"
    for layer in range(indices.shape[0]):
        image = operate(image, indices[layer], levels[layer], draws[layer], increasing)
    return image
