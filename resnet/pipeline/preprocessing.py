"""From an encoded image to the network's input: the random crop and flip, and the one view for evaluation."""

import tensorflow as tf

from resnet.catalog import sizes
from resnet.images import cropping, decoding
from resnet.pipeline.image_ops import to_uint8
from resnet.settings.params import Params

_CROP_PADDING, _GRID = 32, 1024
_ASPECT_RATIOS = (3 / 4, 4 / 3)
_ANTIALIASED_KERNELS = {"antialiased_bicubic": "keyscubic", "antialiased_bilinear": "triangle"}


def _tpu_bicubic(image: tf.Tensor, sides: tf.Tensor | tuple[int, int]) -> tf.Tensor:
    """TensorFlow 1's resize, on which tensorflow/tpu's weights were trained: no half-pixel centres, no antialiasing."""
    return tf.raw_ops.ResizeBicubic(images=image[None], size=sides)[0]


def _follows_pillow(params: Params) -> bool:
    """Whether evaluation decodes and resizes as Pillow does, and not as tensorflow/tpu does."""
    return params.eval_resize in _ANTIALIASED_KERNELS


def crop_fraction(params: Params) -> float:
    side = max(sizes.sides(params.image_size))
    return params.eval_crop_fraction or side / (side + _CROP_PADDING)


def described(params: Params) -> dict[str, object]:
    """As an export states it."""
    return {
        "image_size": params.image_size,
        **({} if params.resize_mode == "crop" else {"resize_mode": params.resize_mode}),
        "eval_crop_fraction": crop_fraction(params),
        "eval_resize": params.eval_resize,
        "mean_rgb": params.mean_rgb,
        "stddev_rgb": params.stddev_rgb,
        "channel_order": "bgr" if params.takes_bgr else "rgb",
        "eval_flip": params.eval_flip,
    }


def _center_box(shape: tf.Tensor, params: Params) -> tf.Tensor:
    """Returns top, left, height and width."""
    (height, width), own = sizes.sides(params.image_size), tf.cast(shape[:2], tf.float32)
    largest = tf.minimum(own, own[::-1] * [height / width, width / height])
    kept = tf.maximum(tf.cast(crop_fraction(params) * largest, tf.int32), 1)
    return tf.concat([(shape[:2] - kept + 1) // 2, kept], 0)


def _crop(image: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    return image[box[0] : box[0] + box[2], box[1] : box[1] + box[3]]


def _scaled(image: tf.Tensor, whole: tf.Tensor, kept: tf.Tensor | tuple[int, int], params: Params) -> tf.Tensor:
    """As timm does: resizes to `whole`, then keeps the middle. One op does both, and computes only the pixels kept."""
    whole = tf.cast(whole, tf.float64)
    return tf.raw_ops.ScaleAndTranslate(
        images=image[None],
        size=kept,
        scale=tf.cast(whole / tf.cast(tf.shape(image)[:2], tf.float64), tf.float32),
        translation=tf.cast(-tf.round((whole - tf.cast(kept, tf.float64)) / 2), tf.float32),
        kernel_type=_ANTIALIASED_KERNELS[params.eval_resize],
    )[0]


def _middle(image: tf.Tensor, params: Params) -> tf.Tensor:
    wanted = sizes.sides(params.image_size)
    if not _follows_pillow(params):
        return to_uint8(_tpu_bicubic(_crop(image, _center_box(tf.shape(image), params)), wanted))
    own, (height, width) = tf.cast(tf.shape(image)[:2], tf.float64), (int(n / crop_fraction(params)) for n in wanted)
    covering = tf.floor(tf.maximum(own * height / own[0], own * width / own[1]))
    return to_uint8(_scaled(image, covering, wanted, params))


def _whole(image: tf.Tensor, params: Params) -> tf.Tensor:
    inner = wanted = tf.constant(sizes.sides(params.image_size))
    if params.resize_mode == "pad":
        own = tf.shape(image)[:2]
        inner = tf.maximum(tf.minimum(wanted, own * wanted[::-1] // own[::-1]), 1)
    resized = to_uint8(_scaled(image, inner, inner, params) if _follows_pillow(params) else _tpu_bicubic(image, inner))
    margins = tf.stack([(wanted - inner) // 2, (wanted - inner + 1) // 2], 1)
    return tf.pad(resized, tf.pad(margins, [[0, 1], [0, 0]]), constant_values=cropping.PADDING)


def fitted(image: tf.Tensor, params: Params) -> tf.Tensor:
    """The uint8 input for a decoded image, the same in evaluation, prediction and the export."""
    return tf.ensure_shape((_middle if params.resize_mode == "crop" else _whole)(image, params), params.image_shape)


def _drawn_box(shape: tf.Tensor | list[int], seed: tf.Tensor, aspect: float, params: Params) -> tf.Tensor:
    begin, size, _ = tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=shape,
        bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
        min_object_covered=0.1,
        seed=seed,
        aspect_ratio_range=[aspect * ratio for ratio in _ASPECT_RATIOS],
        area_range=(params.min_crop_area, 1.0),
        max_attempts=10,
    )
    return tf.concat([begin[:2], size[:2]], 0)


def random_box(shape: tf.Tensor, seed: tf.Tensor, params: Params) -> tf.Tensor:
    """Draws tensorflow/tpu's crop, which is the centre crop when ten draws fail. Returns top, left, height, width.

    Its shape is about the input's, or about the image's own where that is to be squashed or padded.
    """
    if params.resize_mode != "crop":
        box = _drawn_box([_GRID, _GRID, 3], seed, 1.0, params) * tf.tile(shape[:2], [2]) // _GRID
        return tf.maximum(box, [0, 0, 1, 1])
    height, width = sizes.sides(params.image_size)
    box = _drawn_box(shape, seed, width / height, params)
    return tf.where(tf.reduce_all(tf.equal(box[2:], shape[:2])), _center_box(shape, params), box)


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
    sides = sizes.sides(params.image_size)
    if params.train_resize == "bicubic":
        return to_uint8(_tpu_bicubic(crop, sides))
    resized = tf.raw_ops.ResizeBilinear(images=crop[None], size=sides, half_pixel_centers=True)
    return tf.cast(tf.squeeze(resized, 0), tf.uint8)  # Bilinear stays in range, and half a level of bias is harmless.


def for_evaluation(encoded: tf.Tensor, params: Params) -> tf.Tensor:
    """For a record. Its pixels are taken as stored, as in training: our converter has turned them upright."""
    return fitted(decoding.decode(encoded, accurate=_follows_pillow(params)), params)


def for_serving(encoded: tf.Tensor, params: Params) -> tf.Tensor:
    """For a photograph as it comes from a camera."""
    return fitted(decoding.decode_upright(encoded, accurate=_follows_pillow(params)), params)


def for_training(encoded: tf.Tensor, position: tf.Tensor, params: Params, all_jpeg: bool = False) -> tf.Tensor:
    """A random crop and flip that depend only on the seed and on `position`, the example's place in the run.

    The basic pipeline gives float32, the optimized one uint8.
    """
    crop_seed, flip_seed = (tf.stack([2 * params.seed + draw, position]) for draw in (0, 1))
    if not params.random_crop:
        image = for_evaluation(encoded, params)
    elif params.resize_mode == "pad":
        image = fitted(_decode_whole_then_crop(encoded, crop_seed, params), params)
    elif params.input_pipeline == "basic":
        image = _tpu_bicubic(_decode_whole_then_crop(encoded, crop_seed, params), sizes.sides(params.image_size))
    else:
        image = _optimized_crop(encoded, crop_seed, params, all_jpeg)
    if params.random_flip:
        flips = tf.raw_ops.StatelessRandomUniform(shape=[], seed=flip_seed) < 0.5
        image = tf.reverse(image, tf.ones([tf.cast(flips, tf.int32)], tf.int32))  # Axis 1, or no axis and no copy.
    return tf.ensure_shape(image, params.image_shape)
