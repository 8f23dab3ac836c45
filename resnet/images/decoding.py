"""Decodes images inside a TensorFlow graph, so that an export needs no code beside it."""

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_JPEG_HEADER_BYTES = 2**18
_EXIF_BYTES = 2**16


def _decode_bmp(encoded: tf.Tensor) -> tf.Tensor:
    # TensorFlow would take a palette's indices for shades of grey, and say nothing.
    bits = tf.strings.substr(encoded + b"\0" * 30, 28, 2)
    has_no_palette = tf.equal(bits, b"\x18\0") | tf.equal(bits, b"\x20\0")
    with tf.control_dependencies([tf.debugging.Assert(has_no_palette, ["A BMP image must have 24 or 32 bits."])]):
        return tf.raw_ops.DecodeImage(contents=encoded, channels=3, expand_animations=False)


def _on_white(image: tf.Tensor) -> tf.Tensor:
    """For RGB, with or without alpha."""
    colour, alpha = image[:, :, :3], image[:, :, 3:]

    def blended() -> tf.Tensor:
        ink = (255 - tf.cast(colour, tf.int32)) * tf.cast(alpha, tf.int32)
        return tf.cast(255 - (ink + 127) // 255, tf.uint8)

    return tf.cond(tf.reduce_all(tf.equal(alpha, 255)), lambda: colour, blended)


def _decode_gif(encoded: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder leaves what is transparent black. So that entry of the palette is made white and opaque."""

    def byte(at: tf.Tensor | int) -> tf.Tensor:
        return tf.cast(tf.io.decode_raw(tf.strings.substr(encoded + b"\0" * 2048, at, 1), tf.uint8)[0], tf.int32)

    def replaced(data: tf.Tensor, at: tf.Tensor, new: bytes) -> tf.Tensor:
        return tf.strings.substr(data, 0, at) + new + tf.strings.substr(data, at + len(new), -1)

    colours = tf.where(byte(10) >= 128, tf.bitwise.left_shift(2, byte(10) % 8), 0)
    after_palette = tf.strings.substr(encoded + b"\0" * 2048, 13 + 3 * colours, 1024)
    control = 13 + 3 * colours + 1024 - tf.strings.length(_after(after_palette, b"\x21\xf9\x04"))
    is_clear = (control < 13 + 3 * colours + 1024) & tf.equal(byte(control) % 2, 1) & (byte(control + 3) < colours)
    opaque = tf.cond(
        is_clear,
        lambda: replaced(replaced(encoded, 13 + 3 * byte(control + 3), b"\xff" * 3), control, b"\0"),
        lambda: encoded,
    )
    return tf.raw_ops.DecodeImage(contents=opaque, channels=3, expand_animations=False)


def decode(encoded: tf.Tensor, accurate: bool = False) -> tf.Tensor:
    """JPEG, PNG, GIF, BMP or WebP bytes to uint8 RGB, on white. An animation gives its first frame.

    `accurate` decodes a JPEG as Pillow does; otherwise it is decoded as in tensorflow/tpu, with the fast DCT.
    """
    decoders = {
        b"\xff\xd8": lambda: tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE" if accurate else ""),
        # This decoder refuses to change the number of channels, so it is asked for what the file has.
        b"RI": lambda: _on_white(tf.raw_ops.DecodeWebP(contents=encoded)[0]),
        b"\x89P": lambda: _on_white(tf.io.decode_png(encoded, 4)),
        b"GI": lambda: _decode_gif(encoded),
        b"BM": lambda: _decode_bmp(encoded),
    }
    image = tf.switch_case(
        tf.argmax(tf.concat([tf.equal(tf.strings.substr(encoded, 0, 2), list(decoders)), [True]], 0), 0, tf.int32),
        [*decoders.values(), lambda: tf.raw_ops.DecodeImage(contents=encoded, channels=3, expand_animations=False)],
    )
    return tf.ensure_shape(image, [None, None, 3])


def _after(data: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """The bytes after the first `marker`; none if there is none."""
    return tf.concat([tf.raw_ops.StringSplitV2(input=[data], sep=marker, maxsplit=1).values, [b"", b""]], 0)[1]


def _exif_block(encoded: tf.Tensor) -> tf.Tensor:
    """Returns the bytes from the start of the file's EXIF data, which has the layout of a TIFF file."""
    magic = tf.strings.substr(encoded, 0, 4)

    def in_webp() -> tf.Tensor:
        chunk = tf.strings.substr(_after(encoded, b"EXIF") + b"\0" * 4, 4, _EXIF_BYTES)
        return tf.where(tf.equal(tf.strings.substr(chunk, 0, 4), b"Exif"), _after(chunk, b"Exif\0\0"), chunk)

    return tf.case(
        [(tf.equal(magic, b"\x89PNG"), lambda: _after(encoded, b"eXIf")), (tf.equal(magic, b"RIFF"), in_webp)],
        default=lambda: _after(tf.strings.substr(encoded, 0, _JPEG_HEADER_BYTES), b"Exif\0\0"),
    )


def exif_orientation(encoded: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF orientation, from 1 to 8. Absent or damaged data gives 1, which is upright."""
    block = tf.strings.substr(_exif_block(encoded) + b"\0" * 8, 0, _EXIF_BYTES)
    header = tf.strings.substr(block, 0, 4)
    little, big = tf.equal(header, b"II*\0"), tf.equal(header, b"MM\0*")
    data = tf.cast(tf.io.decode_raw(block, tf.uint8), tf.int32)

    def short(at: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(data, tf.minimum(at + offset, tf.size(data) - 1)) for offset in (0, 1))
        return tf.where(little, first + 256 * second, 256 * first + second)

    directory = short(tf.where(little, 4, 6))  # The low half of a 32-bit offset: the block is under 64 KiB.
    entries = directory + 2 + 12 * tf.range(short(directory))
    values = tf.where(tf.equal(short(entries), _ORIENTATION_TAG), short(entries + 8), 0)
    orientation = tf.reduce_max(tf.concat([values, [1]], 0))
    return tf.where((little | big) & (orientation <= 8), orientation, 1)


def decode_upright(encoded: tf.Tensor, accurate: bool = False) -> tf.Tensor:
    """Decodes a photograph and turns it as its EXIF orientation says."""
    image, orientation = decode(encoded, accurate), exif_orientation(encoded)
    image = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    # Whether rows and columns are then reversed, for each orientation.
    reversals = tf.constant([[0, 0], [0, 1], [1, 1], [1, 0]] * 2)[orientation - 1]
    return tf.ensure_shape(tf.reverse(image, tf.where(reversals > 0)[:, 0]), [None, None, 3])
