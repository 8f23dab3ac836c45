"""What happens to training images after the crop: a shift, a policy, jitter and erasing; then mixup or CutMix."""

import math

import tensorflow as tf

from resnet.models.noise import seed_for
from resnet.pipeline import augment_policies, image_ops
from resnet.settings.params import Params

_ERASED_AREAS, _LEAST_ERASED_ASPECT, _ERASING_ATTEMPTS = (0.02, 1 / 3), 0.3, 10


def _seed(params: Params, purpose: str, position: tf.Tensor) -> tf.Tensor:
    return tf.stack([seed_for(params.seed, purpose), position])


def _uniform(shape: list[int], params: Params, purpose: str, position: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=_seed(params, purpose, position))


def _shifted(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    most = min(params.random_shift, *image.shape[:2])
    corner = tf.cast(_uniform([2], params, "shift", position) * (2 * most + 1), tf.int32)
    return tf.slice(tf.pad(image, [[most, most], [most, most], [0, 0]]), tf.pad(corner, [[0, 1]]), image.shape)


def _jittered(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    strengths = params.color_jitter * 3 if len(params.color_jitter) == 1 else params.color_jitter
    draws = tf.unstack(_uniform([3], params, "jitter", position))
    ranges = [(max(1.0 - strength, 0.0), 1.0 + strength) for strength in strengths]
    factors = [
        low + (high - low) * draw if high > low else None for (low, high), draw in zip(ranges, draws, strict=True)
    ]
    return image_ops.enhance(image, *factors)


def _erased(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    """Zhong et al.'s random erasing, with noise that is standard normal once the image is normalised."""
    sides, draws = image.shape[:2].as_list(), _uniform([3, _ERASING_ATTEMPTS], params, "erasing", position)

    def erase() -> tf.Tensor:
        areas = math.prod(sides) * (_ERASED_AREAS[0] + (_ERASED_AREAS[1] - _ERASED_AREAS[0]) * draws[0])
        aspects = tf.exp((2 * draws[1] - 1) * math.log(_LEAST_ERASED_ASPECT))
        sizes = tf.round(tf.sqrt(tf.stack([areas * aspects, areas / aspects], 1)))
        size = tf.minimum(sizes[tf.argmax(tf.reduce_all(sizes < sides, 1))], sides)
        corner = tf.cast(draws[2, 1:3] * (sides - size + 1), tf.int32)
        shape = tf.concat([tf.cast(size, tf.int32), [3]], 0)
        noise = tf.raw_ops.StatelessRandomNormal(shape=[shape[0], shape[1] * 3], seed=_seed(params, "noise", position))
        # ImageNet's figures, not mean_rgb: some backbones normalise inside themselves.
        patch = image_ops.to_uint8(noise * (0.226 * 255) + tf.tile([123.7, 116.3, 103.5], shape[1:2]))
        return image_ops.paste(image, tf.reshape(patch, shape), corner[0], corner[1])

    return tf.cond(draws[2, 0] < params.random_erasing, erase, lambda: image)


def for_image(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    if params.random_shift:
        image = _shifted(image, position, params)
    if not (params.augment_name or any(params.color_jitter) or params.random_erasing):
        return image
    if image.dtype != tf.uint8:
        image = image_ops.to_uint8(image)
    if params.augment_name:
        image = augment_policies.apply(image, params, _seed(params, "policy", position))
    if any(params.color_jitter):
        image = _jittered(image, position, params)
    return _erased(image, position, params) if params.random_erasing else image


def _beta(alpha: float, seed: tf.Tensor) -> tf.Tensor:
    pair = tf.random.stateless_gamma([2], seed, tf.constant(alpha, tf.float64), dtype=tf.float64)
    return tf.cast(pair[0] / (pair[0] + pair[1]), tf.float32)


def _mixup(images: tf.Tensor, share: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def blend(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        return tf.cast(share * tf.cast(own, tf.float32) + (1 - share) * tf.cast(other, tf.float32) + 0.5, tf.uint8)

    return blend(images, tf.reverse(images, [0])), share


def _cutmix(images: tf.Tensor, share: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    sides = images.shape[1:3].as_list()
    first, end = image_ops.clipped_box(sides, tf.cast(sides * tf.sqrt(1 - share), tf.int32) // 2, places)
    patches = tf.reverse(images[:, first[0] : end[0], first[1] : end[1]], [0])
    share = 1 - tf.cast(tf.reduce_prod(end - first), tf.float32) / math.prod(sides)
    return image_ops.paste(images, patches, first[0], first[1]), share


def mixed(images: tf.Tensor, ids: tf.Tensor, position: tf.Tensor, params: Params) -> tuple[tf.Tensor, tf.Tensor]:
    """Mixes each image with its mirror in the batch, in one proportion for all. The labels become shares."""
    if not (params.mixup_alpha or params.cutmix_alpha):
        return images, ids
    if images.dtype != tf.uint8:
        images = image_ops.to_uint8(images)
    draws, seed = _uniform([3], params, "mixing", position), _seed(params, "share", position)
    ways = []
    if params.mixup_alpha:
        ways.append(lambda: _mixup(images, _beta(params.mixup_alpha, seed)))
    if params.cutmix_alpha:
        ways.append(lambda: _cutmix(images, _beta(params.cutmix_alpha, seed), draws[1:]))
    result, share = tf.cond(draws[0] < 0.5, *ways) if len(ways) == 2 else ways[0]()
    own = tf.one_hot(ids, params.num_label_classes) if ids.dtype.is_integer else ids
    return tf.ensure_shape(result, images.shape), share * own + (1 - share) * tf.reverse(own, [0])
