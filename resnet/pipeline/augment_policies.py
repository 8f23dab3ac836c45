"""RandAugment and AutoAugment (Cubuk et al.): which operations an image gets, and how strong."""

from collections.abc import Callable

import tensorflow as tf

from resnet.pipeline import image_ops
from resnet.settings.params import Params

OPERATIONS = (
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y", "autocontrast", "equalize", "invert"),
    *("posterize", "solarize", "solarize_add", "color", "contrast", "brightness", "sharpness", "cutout"),
)
_WARPS = 5
_DEFAULT_LAYERS, _DEFAULT_MAGNITUDE = 2, 9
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

    def signed(most: float) -> tf.Tensor:
        return tf.where(draws[0] < 0.5, -most / 10, most / 10) * level

    def whole(most: float) -> tf.Tensor:
        return tf.cast(level * most / 10, tf.int32)

    def factor() -> tf.Tensor:
        return tf.maximum(1.0 + signed(0.9), 0.1) if increasing else 0.1 + 0.18 * level

    def warp() -> tf.Tensor:
        shear, across, down = signed(0.3), signed(width * 100 / 224), signed(height * 100 / 224)
        matrices = [
            image_ops.rotation(image, signed(30.0)),
            [[1.0, shear, 0.0], [0.0, 1.0, 0.0]],
            [[1.0, 0.0, 0.0], [shear, 1.0, 0.0]],
            [[1.0, 0.0, across], [0.0, 1.0, 0.0]],
            [[1.0, 0.0, 0.0], [0.0, 1.0, down]],
        ]
        matrix = tf.gather(tf.convert_to_tensor(matrices), index)
        return image_ops.warp(image, [tf.unstack(row) for row in tf.unstack(matrix)])

    branches: list[Callable[[], tf.Tensor]] = [
        warp,
        lambda: image_ops.autocontrast(image),
        lambda: image_ops.equalize(image),
        lambda: image_ops.invert(image),
        lambda: image_ops.posterize(image, 4 - whole(4) if increasing else whole(4)),
        lambda: image_ops.solarize(image, 256 - whole(256) if increasing else whole(256)),
        lambda: image_ops.solarize_add(image, whole(110)),
        lambda: image_ops.enhance(image, saturation=factor()),
        lambda: image_ops.enhance(image, contrast=factor()),
        lambda: image_ops.enhance(image, brightness=factor()),
        lambda: image_ops.sharpness(image, factor()),
        lambda: image_ops.cutout(image, whole(min(height, width) * 40 / 224), draws[1:3]),
        lambda: image,
    ]
    return tf.ensure_shape(tf.switch_case(tf.maximum(index - _WARPS + 1, 0), branches), image.shape)


def choose(params: Params, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each operation in turn: its index, its level and its three draws."""
    layers = 2 if params.augment_name == "autoaugment" else params.randaug_num_layers or _DEFAULT_LAYERS
    draws = tf.raw_ops.StatelessRandomUniform(shape=[layers, 6], seed=seed)
    picks, coins, spreads, nothing = draws[:, 3], draws[:, 4], draws[:, 5], len(OPERATIONS)
    if params.augment_name == "autoaugment":
        table = [[(OPERATIONS.index(name), chance, level) for name, chance, level in row] for row in AUTOAUGMENT]
        row = tf.gather(tf.constant(table, tf.float32), tf.cast(picks[0] * len(table), tf.int32))
        return tf.where(coins < row[:, 1], tf.cast(row[:, 0], tf.int32), nothing), row[:, 2], draws[:, :3]
    magnitude = float(_DEFAULT_MAGNITUDE if params.randaug_magnitude is None else params.randaug_magnitude)
    if params.augment_name == "randaugment":
        return tf.cast(picks * len(OPERATIONS), tf.int32), tf.fill([layers], magnitude), draws[:, :3]
    # timm's: no cutout, each operation half of the time, and a level that varies.
    levels = tf.clip_by_value(magnitude + _LEVEL_DEVIATION * tf.math.ndtri(spreads), 0.0, max(magnitude, 10.0))
    return tf.where(coins < 0.5, tf.cast(picks * (len(OPERATIONS) - 1), tf.int32), nothing), levels, draws[:, :3]


def apply(image: tf.Tensor, params: Params, seed: tf.Tensor) -> tf.Tensor:
    indices, levels, draws = choose(params, seed)
    for layer in range(indices.shape[0]):
        image = operate(image, indices[layer], levels[layer], draws[layer], params.augment_name == "randaugment_timm")
    return image
