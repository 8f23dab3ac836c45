"""Finds image files, recognises them by content, and turns any of them into an upright RGB image."""

import dataclasses
import importlib
import io
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from resnet.common.base import runtime
from resnet.common.storage import files

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30
_MOST_PIXELS_FOR_TENSORFLOW = 170_000_000  # Its decoders stop at 512 MiB of output.
# Pillow's still images, but for those that run another program (EPS) or need a plug-in. TGA has no mark, so it is last.
_FORMATS: tuple[str, ...] = (
    "JPEG",
    "PNG",
    "GIF",
    "BMP",
    "WEBP",
    "TIFF",
    "AVIF",
    "JPEG2000",
    "PPM",
    "PSD",
    "QOI",
    "DDS",
    "SGI",
    "SUN",
)
_FORMATS += ("ICO", "PCX", "DIB", "TGA")
_FIRST_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP", re.DOTALL)
_HEIF = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_LATER_MAGIC = re.compile(
    _HEIF.pattern + rb"|.{4}(ftypavi[fs]|jP  )|\xff\x4f\xff\x51|8BPS|qoif|P[56]\s+\d+\s", re.DOTALL
)
# A file with one of these endings is meant as an image, so it is reported if it cannot be read.
_FIRST_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".gif",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".heic",
    ".avif",
)
_EXTENSIONS: tuple[str, ...] = (
    *_FIRST_EXTENSIONS,
    ".heif",
    ".hif",
    ".jp2",
    ".j2k",
    ".jpx",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".psd",
)
_EXTENSIONS += (".qoi", ".dds", ".sgi", ".ras", ".ico", ".pcx", ".dib", ".tga")
_NEVER_IMAGES = (".xml", ".json")  # Some sets have one for each image, and opening them all would take minutes.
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
    is_blank: bool


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def is_named_as_image(path: str) -> bool:
    return path.lower().endswith(_EXTENSIONS)


def _head(path: str) -> bytes:
    return files.read_bytes(path, 16) if files.is_remote(path) or os.path.isfile(path) else b""


def is_image(path: str) -> bool:
    if is_named_as_image(path) or path.lower().endswith(_NEVER_IMAGES):
        return is_named_as_image(path)
    return bool(_FIRST_MAGIC.match(head := _head(path)) or _LATER_MAGIC.match(head))


def is_of_first_formats(path: str) -> bool:
    """Whether format version 1 took it for an image."""
    return path.lower().endswith(_FIRST_EXTENSIONS) or bool(_FIRST_MAGIC.match(_head(path)))


def walk(folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the images at any depth, in name order, as paths relative to `folder` with forward slashes."""
    real = folder if files.is_remote(folder) else os.path.realpath(folder)
    if real in _above:  # A link back to a folder above.
        return
    for name in files.list_dir(folder):
        path = files.join(folder, name)
        if is_junk(name):
            continue
        if not (files.is_remote(path) and is_named_as_image(name)) and files.is_dir(path):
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


def _openers(data: bytes) -> Iterator[Any]:
    """Image.open would apply Pillow's limit on pixels, which belongs to the calling program. Ours is below."""
    Image.init()
    for opener, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts is None or accepts(data[:16].ljust(16, b"\0")) is True:
            yield opener
    if _HEIF.match(data):
        try:
            yield importlib.import_module("pillow_heif").HeifImageFile
        except ImportError:
            raise BadImageError("reading HEIC needs pillow-heif: pip install pillow-heif") from None


def open_header(data: bytes) -> Image.Image:
    """Recognises an image and checks its size, without decoding it."""
    if not data:
        raise BadImageError("the file is empty")
    for opener in _openers(data):
        try:
            image: Image.Image = opener(io.BytesIO(data))
            break
        except Image.DecompressionBombError as error:
            raise BadImageError(str(error)) from None
        except Exception:  # Pillow's parsers raise many types.
            continue
    else:
        raise BadImageError("not a readable JPEG, PNG, HEIC, AVIF, WebP, GIF, BMP, TIFF or other still image")
    if image.width * image.height > MAX_PIXELS:
        raise BadImageError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1


def _in_eight_bits(image: Image.Image, is_measured: bool) -> Image.Image:
    """Values in a usual range keep their brightness. Others, such as kelvin, are spread from black to white."""
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if not is_measured:
        values = values >> 8
    elif least >= -0.05 * most and most <= 255:
        values = values * (255 if most <= 1.05 and image.mode == "F" else 1)
    else:
        values = (values.astype(np.float64) - least) * 255 / ((most - least) or 1)
    return Image.fromarray(np.nan_to_num(values).clip(0, 255).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def upright_rgb(image: Image.Image, max_short_side: int | None = None) -> Image.Image:
    """Decodes with Pillow, to the picture that a viewer shows: what is transparent is white."""
    is_measured = image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM"))
    scale = min(1.0, math.sqrt(_MOST_PIXELS_FOR_TENSORFLOW / (image.width * image.height)))
    short_side = min(max(int(min(image.size) * scale), 1), max_short_side or MAX_PIXELS)
    try:
        image.draft(None, (short_side, short_side))  # A JPEG can be decoded at a fraction of its size.
        image.load()
        if _orientation(image) in range(2, 9):
            image = ImageOps.exif_transpose(image)
        image = _on_white(_in_eight_bits(image, is_measured) if image.mode.startswith(("I", "F")) else image)
    except Image.DecompressionBombError as error:
        raise BadImageError(str(error)) from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise BadImageError(f"damaged or cut short ({error})") from None
    if min(image.size) > short_side:
        width, height = (max(round(side * short_side / min(image.size)), 1) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image


def _as_tensorflow_sees(data: bytes) -> np.ndarray | None:
    tf = runtime.tensorflow()
    try:
        with runtime.on_this_cpu():
            return np.asarray(tf.io.decode_jpeg(data, channels=3, ratio=8))  # The whole stream, for little work.
    except tf.errors.InvalidArgumentError:
        return None


def _is_blank(pixels: np.ndarray) -> bool:
    return pixels.size > 3 and pixels.tobytes() == pixels[0, 0].tobytes() * (pixels.size // 3)


def as_jpeg(data: bytes, max_short_side: int | None = None) -> Jpeg:
    """Returns an upright RGB JPEG. A file that already is one keeps its bytes, and so loses nothing."""
    image = open_header(data)
    plain = image.format in ("JPEG", "MPO") and image.mode == "RGB" and _orientation(image) not in range(2, 9)
    fits = (
        min(image.size) <= (max_short_side or MAX_PIXELS) and image.width * image.height <= _MOST_PIXELS_FOR_TENSORFLOW
    )
    if plain and fits and (small := _as_tensorflow_sees(data)) is not None:
        return Jpeg(data, *image.size, _is_blank(small))
    options = _FAITHFUL if min(image.size) <= (max_short_side or MAX_PIXELS) else _QUICK
    image, output = upright_rgb(image, max_short_side), io.BytesIO()
    image.info.clear()
    try:
        image.save(output, "JPEG", **options)
    except OSError:
        raise BadImageError(f"{image.width} x {image.height} is longer than a JPEG can be") from None
    return Jpeg(output.getvalue(), *image.size, image.getcolors(1) is not None)


def as_bmp(image: Image.Image) -> bytes:
    """For an image that TensorFlow's decoders refuse. Raises BadImageError."""
    output = io.BytesIO()
    upright_rgb(image).save(output, "BMP")
    return output.getvalue()
