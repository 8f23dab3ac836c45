"""From an encoded image to the network's input: the random crop and flip, and the single centre crop."""

import tensorflow as tf

from resnet.images import decoding
from resnet.pipeline.image_ops import to_uint8
from resnet.settings.params import Params

_CROP_PADDING = 32
_ASPECT_RATIOS = (3 / 4, 4 / 3)
_ANTIALIASED_KERNELS = {"antialiased_bicubic": "keyscubic", "antialiased_bilinear": "triangle"}


def _tpu_bicubic(image: tf.Tensor, size: int) -> tf.Tensor:
    """TensorFlow 1's resize, on which tensorflow/tpu's weights were trained: no half-pixel centres, no antialiasing."""
    return tf.raw_ops.ResizeBicubic(images=image[None], size=[size, size])[0]


def _follows_pillow(params: Params) -> bool:
    """Whether evaluation decodes and resizes as Pillow does, and not as tensorflow/tpu does."""
    return params.eval_resize in _ANTIALIASED_KERNELS


def crop_fraction(params: Params) -> float:
    return params.eval_crop_fraction or params.image_size / (params.image_size + _CROP_PADDING)


def _center_box(shape: tf.Tensor, params: Params) -> tf.Tensor:
    """Returns top, left, height and width."""
    side = tf.maximum(tf.cast(crop_fraction(params) * tf.cast(tf.reduce_min(shape[:2]), tf.float32), tf.int32), 1)
    return tf.concat([(shape[:2] - side + 1) // 2, [side, side]], 0)


def _crop(image: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    return image[box[0] : box[0] + box[2], box[1] : box[1] + box[3]]


def center_crop(image: tf.Tensor, params: Params) -> tf.Tensor:
    """The uint8 input for a decoded image, the same in evaluation, prediction and the export."""
    size = params.image_size
    if not _follows_pillow(params):
        resized = _tpu_bicubic(_crop(image, _center_box(tf.shape(image), params)), size)
    else:
        # As timm does: resize the short side, then crop. One op does both and computes only the pixels kept.
        sides = tf.cast(tf.shape(image)[:2], tf.float64)
        scaled = tf.floor(sides * int(size / crop_fraction(params)) / tf.reduce_min(sides))
        resized = tf.raw_ops.ScaleAndTranslate(
            images=image[None],
            size=[size, size],
            scale=tf.cast(scaled / sides, tf.float32),
            translation=tf.cast(-tf.round((scaled - size) / 2), tf.float32),
            kernel_type=_ANTIALIASED_KERNELS[params.eval_resize],
        )[0]
    return tf.ensure_shape(to_uint8(resized), [size, size, 3])


def random_box(shape: tf.Tensor, seed: tf.Tensor, params: Params) -> tf.Tensor:
    """Draws tensorflow/tpu's crop, which is the centre crop when ten draws fail. Returns top, left, height, width."""
    begin, size, _ = tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=shape,
        bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
        min_object_covered=0.1,
        seed=seed,
        aspect_ratio_range=_ASPECT_RATIOS,
        area_range=(params.min_crop_area, 1.0),
        max_attempts=10,
    )
    failed = tf.reduce_all(tf.equal(size[:2], shape[:2]))
    return tf.where(failed, _center_box(shape, params), tf.concat([begin[:2], size[:2]], 0))


def _decode_whole_then_crop(encoded: tf.Tensor, seed: tf.Tensor, params: Params) -> tf.Tensor:
    image = decoding.decode(encoded)
    return _crop(image, random_box(tf.shape(image), seed, params))


def _decode_only_the_crop(encoded: tf.Tensor, seed: tf.Tensor, params: Params) -> tf.Tensor:
    return tf.io.decode_and_crop_jpeg(
        encoded,
        random_box(tf.io.extract_jpeg_shape(encoded), seed, params),
        channels=3,
        fancy_upscaling=not params.fast_jpeg_decode,
        dct_method="INTEGER_FAST" if params.fast_jpeg_decode else "INTEGER_ACCURATE",
    )


def _optimized_crop(encoded: tf.Tensor, seed: tf.Tensor, params: Params, all_jpeg: bool) -> tf.Tensor:
    if all_jpeg:
        crop = _decode_only_the_crop(encoded, seed, params)
    else:
        crop = tf.cond(
            tf.io.is_jpeg(encoded),
            lambda: _decode_only_the_crop(encoded, seed, params),
            lambda: _decode_whole_then_crop(encoded, seed, params),
        )
    if params.train_resize == "bicubic":
        return to_uint8(_tpu_bicubic(crop, params.image_size))
    resized = tf.raw_ops.ResizeBilinear(images=crop[None], size=[params.image_size] * 2, half_pixel_centers=True)
    return tf.cast(tf.squeeze(resized, 0), tf.uint8)  # Bilinear stays in range, and half a level of bias is harmless.


def for_evaluation(encoded: tf.Tensor, params: Params) -> tf.Tensor:
    """For a record. Its pixels are taken as stored, as in training: our converter has turned them upright."""
    return center_crop(decoding.decode(encoded, accurate=_follows_pillow(params)), params)


def for_serving(encoded: tf.Tensor, params: Params) -> tf.Tensor:
    """For a photograph as it comes from a camera."""
    return center_crop(decoding.decode_upright(encoded, accurate=_follows_pillow(params)), params)


def for_training(encoded: tf.Tensor, position: tf.Tensor, params: Params, all_jpeg: bool = False) -> tf.Tensor:
    """A random crop and flip that depend only on the seed and on `position`, the example's place in the run.

    The basic pipeline gives float32, the optimized one uint8.
    """
    crop_seed, flip_seed = (tf.stack([2 * params.seed + draw, position]) for draw in (0, 1))
    if not params.random_crop:
        image = for_evaluation(encoded, params)
    elif params.input_pipeline == "basic":
        image = _tpu_bicubic(_decode_whole_then_crop(encoded, crop_seed, params), params.image_size)
    else:
        image = _optimized_crop(encoded, crop_seed, params, all_jpeg)
    if params.random_flip:
        flips = tf.raw_ops.StatelessRandomUniform(shape=[], seed=flip_seed) < 0.5
        image = tf.reverse(image, tf.ones([tf.cast(flips, tf.int32)], tf.int32))  # Axis 1, or no axis and no copy.
    return tf.ensure_shape(image, [params.image_size, params.image_size, 3])
