"""What happens to training images after the crop: a shift, a policy, jitter and erasing; then mixup or CutMix."""

import math

import tensorflow as tf

from resnet.models.noise import seed_for
from resnet.pipeline import augment_policies, image_ops
from resnet.settings.params import Params

_LEAST_ERASED_AREA = 0.02
_MOST_ERASED_AREA = 1 / 3
_LEAST_ERASED_ASPECT = 0.3
_ERASING_ATTEMPTS = 10
# ImageNet's figures, not mean_rgb: some backbones normalise inside themselves.
_NOISE_MEANS = (123.7, 116.3, 103.5)
_NOISE_DEVIATION = 0.226 * 255


def _seed(params: Params, purpose: str, position: tf.Tensor) -> tf.Tensor:
    return tf.stack([seed_for(params.seed, purpose), position])


def _uniform(shape: list[int], params: Params, purpose: str, position: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=_seed(params, purpose, position))


def _shifted(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    margin = min(params.random_shift, *image.shape[:2])
    padded = tf.pad(image, [[margin, margin], [margin, margin], [0, 0]])
    corner = tf.cast(_uniform([2], params, "shift", position) * (2 * margin + 1), tf.int32)
    return tf.slice(padded, tf.pad(corner, [[0, 1]]), image.shape)


def _jittered(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    def factor(strength: float, draw: tf.Tensor) -> tf.Tensor | None:
        low = max(1.0 - strength, 0.0)
        high = 1.0 + strength
        return low + (high - low) * draw if high > low else None

    strengths = params.color_jitter * 3 if len(params.color_jitter) == 1 else params.color_jitter
    draws = tf.unstack(_uniform([3], params, "jitter", position))
    brightness, contrast, saturation = map(factor, strengths, draws)
    return image_ops.enhance(image, brightness, contrast, saturation)


def _erased(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    """Zhong et al.'s random erasing, with noise that is standard normal once the image is normalised."""
    sides = image.shape[:2].as_list()
    area_draws, aspect_draws, other_draws = tf.unstack(_uniform([3, _ERASING_ATTEMPTS], params, "erasing", position))

    def erase() -> tf.Tensor:
        areas = math.prod(sides) * (_LEAST_ERASED_AREA + (_MOST_ERASED_AREA - _LEAST_ERASED_AREA) * area_draws)
        aspects = tf.exp((2 * aspect_draws - 1) * math.log(_LEAST_ERASED_ASPECT))
        sizes = tf.round(tf.sqrt(tf.stack([areas * aspects, areas / aspects], 1)))
        first_that_fits = tf.argmax(tf.reduce_all(sizes < sides, 1))
        size = tf.minimum(sizes[first_that_fits], sides)
        top, left = tf.unstack(tf.cast(other_draws[1:3] * (sides - size + 1), tf.int32))
        height, width = tf.unstack(tf.cast(size, tf.int32))
        noise = tf.raw_ops.StatelessRandomNormal(shape=[height, width * 3], seed=_seed(params, "noise", position))
        patch = image_ops.to_uint8(noise * _NOISE_DEVIATION + tf.tile(_NOISE_MEANS, [width]))
        return image_ops.paste(image, tf.reshape(patch, [height, width, 3]), top, left)

    return tf.cond(other_draws[0] < params.random_erasing, erase, lambda: image)


def for_image(image: tf.Tensor, position: tf.Tensor, params: Params) -> tf.Tensor:
    """Returns the image after all that `params` asks for but mixing. `position` is its place in the run."""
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
    if params.random_erasing:
        image = _erased(image, position, params)
    return image


def _beta(alpha: float, seed: tf.Tensor) -> tf.Tensor:
    pair = tf.random.stateless_gamma([2], seed, tf.constant(alpha, tf.float64), dtype=tf.float64)
    return tf.cast(pair[0] / (pair[0] + pair[1]), tf.float32)


def _mixup(images: tf.Tensor, weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    partners = tf.reverse(images, [0])
    blend = weight * tf.cast(images, tf.float32) + (1 - weight) * tf.cast(partners, tf.float32)
    return tf.cast(blend + 0.5, tf.uint8), weight


def _cutmix(images: tf.Tensor, weight: tf.Tensor, centre: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the images, and the weight that is left to each once the box is clipped to the image."""
    sides = images.shape[1:3].as_list()
    half_size = tf.cast(sides * tf.sqrt(1 - weight), tf.int32) // 2
    first, end = image_ops.clipped_box(sides, half_size, centre)
    patches = tf.reverse(images[:, first[0] : end[0], first[1] : end[1]], [0])
    pasted_fraction = tf.cast(tf.reduce_prod(end - first), tf.float32) / math.prod(sides)
    return image_ops.paste(images, patches, top=first[0], left=first[1]), 1 - pasted_fraction


def mixed(images: tf.Tensor, labels: tf.Tensor, position: tf.Tensor, params: Params) -> tuple[tf.Tensor, tf.Tensor]:
    """Mixes each image with its mirror in the batch, in one proportion for all. Returns the images and soft labels.

    Without mixup or CutMix, both are returned as they are.
    """
    if not (params.mixup_alpha or params.cutmix_alpha):
        return images, labels
    if images.dtype != tf.uint8:
        images = image_ops.to_uint8(images)
    draws = _uniform([3], params, "mixing", position)
    seed = _seed(params, "share", position)

    def mixup() -> tuple[tf.Tensor, tf.Tensor]:
        return _mixup(images, _beta(params.mixup_alpha, seed))

    def cutmix() -> tuple[tf.Tensor, tf.Tensor]:
        return _cutmix(images, _beta(params.cutmix_alpha, seed), centre=draws[1:])

    if params.mixup_alpha and params.cutmix_alpha:
        mixed_images, weight = tf.cond(draws[0] < 0.5, mixup, cutmix)
    elif params.mixup_alpha:
        mixed_images, weight = mixup()
    else:
        mixed_images, weight = cutmix()
    targets = tf.one_hot(labels, params.num_label_classes) if labels.dtype.is_integer else labels
    soft_labels = weight * targets + (1 - weight) * tf.reverse(targets, [0])
    return tf.ensure_shape(mixed_images, images.shape), soft_labels
