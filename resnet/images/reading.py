"""Finds image files, recognises them by content, and turns any of them into an upright RGB image."""

import dataclasses
import io
import math
import os
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from resnet.common.base import runtime
from resnet.common.storage import files

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30
_MOST_PIXELS_FOR_TENSORFLOW = 170_000_000  # Its decoders stop at 512 MiB of output.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
# A file with one of these endings is meant as an image, so it is reported if it cannot be read.
_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".heic", ".avif")
_JUNK = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin")
# An image is shrunk for speed, and with halved chroma, as cameras write it, it decodes much faster.
_FAITHFUL, _QUICK = {"quality": 95, "subsampling": 0}, {"quality": 90, "subsampling": 2}


class BadImageError(Exception):
    """The message says why the file cannot be used."""


@dataclasses.dataclass(frozen=True)
class Jpeg:
    data: bytes
    width: int
    height: int


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def is_image(path: str) -> bool:
    if path.lower().endswith(_EXTENSIONS):
        return True
    if not (files.is_remote(path) or os.path.isfile(path)):
        return False
    head = files.read_bytes(path, 16)
    is_bmp = head[:2] == b"BM" and head[6:10] == bytes(4)
    return head.startswith(_MAGIC) or is_bmp or (head[:4] == b"RIFF" and head[8:12] == b"WEBP")


def walk(folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the images at any depth, in name order, as paths relative to `folder` with forward slashes."""
    real = folder if files.is_remote(folder) else os.path.realpath(folder)
    if real in _above:  # A link back to a folder above.
        return
    for name in files.list_dir(folder):
        path = files.join(folder, name)
        if is_junk(name):
            continue
        if not (files.is_remote(path) and name.lower().endswith(_EXTENSIONS)) and files.is_dir(path):
            yield from (f"{name}/{inner}" for inner in walk(path, (*_above, real)))
        elif is_image(path):
            yield name


def read(path: str) -> bytes:
    try:
        if files.stat(path).size > MAX_FILE_BYTES:
            raise BadImageError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20:,} MiB")
        return files.read_bytes(path)
    except OSError as error:
        if files.is_remote(path) and not isinstance(error, FileNotFoundError):
            raise  # The storage has failed, not the image.
        raise BadImageError(error.strerror or str(error)) from None


def open_header(data: bytes) -> Image.Image:
    """Recognises an image and checks its size, without decoding it."""
    if not data:
        raise BadImageError("the file is empty")
    try:
        # Image.open would apply Pillow's limit on pixels, which belongs to the calling program. Ours is below.
        Image.init()
        opener = next(Image.OPEN[name][0] for name in _FORMATS if Image.OPEN[name][1](data[:16]))  # type: ignore[misc]
        image = opener(io.BytesIO(data), "")
    except Image.DecompressionBombError as error:
        raise BadImageError(str(error)) from None
    except Exception:  # Pillow's parsers raise many types.
        raise BadImageError("not a readable JPEG, PNG, GIF, BMP, WebP or TIFF image") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImageError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1


def upright_rgb(image: Image.Image, max_short_side: int | None = None) -> Image.Image:
    """Decodes with Pillow, dropping alpha as TensorFlow's decoders do."""
    scale = min(1.0, math.sqrt(_MOST_PIXELS_FOR_TENSORFLOW / (image.width * image.height)))
    short_side = min(max(int(min(image.size) * scale), 1), max_short_side or MAX_PIXELS)
    try:
        image.draft(None, (short_side, short_side))  # A JPEG can be decoded at a fraction of its size.
        image.load()
        if _orientation(image) in range(2, 9):
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            values = np.nan_to_num(np.asarray(image))
            image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).astype(np.uint8))
        image = image.convert("RGB")
    except Image.DecompressionBombError as error:
        raise BadImageError(str(error)) from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise BadImageError(f"damaged or cut short ({error})") from None
    if min(image.size) > short_side:
        width, height = (max(round(side * short_side / min(image.size)), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image


def _tensorflow_decodes(data: bytes) -> bool:
    tf = runtime.tensorflow()
    try:
        with runtime.on_this_cpu():
            tf.io.decode_jpeg(data, channels=3, ratio=8)  # Reads the whole stream, at a fraction of the work.
    except tf.errors.InvalidArgumentError:
        return False
    return True


def as_jpeg(path: str, max_short_side: int | None = None) -> Jpeg:
    """Returns an upright RGB JPEG. A file that already is one keeps its bytes, and so loses nothing."""
    data = read(path)
    image = open_header(data)
    plain = image.format in ("JPEG", "MPO") and image.mode == "RGB" and _orientation(image) not in range(2, 9)
    fits = (
        min(image.size) <= (max_short_side or MAX_PIXELS) and image.width * image.height <= _MOST_PIXELS_FOR_TENSORFLOW
    )
    if plain and fits and _tensorflow_decodes(data):
        return Jpeg(data, *image.size)
    options = _FAITHFUL if min(image.size) <= (max_short_side or MAX_PIXELS) else _QUICK
    image, output = upright_rgb(image, max_short_side), io.BytesIO()
    image.info.clear()
    try:
        image.save(output, "JPEG", **options)
    except OSError:
        raise BadImageError(f"{image.width} x {image.height} is longer than a JPEG can be") from None
    return Jpeg(output.getvalue(), *image.size)


def as_bmp(image: Image.Image) -> bytes:
    """For an image that TensorFlow's decoders refuse. Raises BadImageError."""
    output = io.BytesIO()
    upright_rgb(image).save(output, "BMP")
    return output.getvalue()
